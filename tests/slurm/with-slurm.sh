#!/usr/bin/env bash
# Start a private Slurm with two nodes, run a command against it, and stop it again.
#
#     tests/slurm/with-slurm.sh pytest -m slurm tests/slurm
#     tests/slurm/with-slurm.sh bash
#
# Needs root on Debian. Debian's packages are unpacked into build/slurm on first use: nothing is installed, and no file
# of the system changes. The nodes' GPUs are fakes that Slurm hands out.
#
# The nodes n1 and n2 each get a network namespace, with one link between them that is named "cluster". As on Debian,
# each resolves its own name to 127.0.1.1. The controller and the command run on n1. Where the machine allows no
# namespaces, or GPUFLOW_SLURM_NETWORK is "loopback", both nodes use its own loopback instead.
set -euo pipefail

script=$(realpath "$0")
tree=${GPUFLOW_SLURM_TREE:-$(dirname "$script")/../../build/slurm}
tree=$(realpath -m "$tree")

unpack() {
    local packages=(munge libmunge2 slurmctld slurmd slurm-client slurm-wlm-basic-plugins) missing
    local apt=(apt-get -qq -o Acquire::Retries=3 -o APT::Sandbox::User=root)
    rm -rf "$tree"
    mkdir -p "$tree/debs" "$tree/apt/partial"
    apt+=(-o "Dir::State::Lists=$tree/apt" -o "Dir::Cache=$tree/apt")
    # A source that has nothing of Slurm's may fail.
    "${apt[@]}" update || true
    missing=$("${apt[@]}" install --simulate --no-install-recommends "${packages[@]}" | awk '$1 == "Inst" { print $2 }')
    # shellcheck disable=SC2046
    (cd "$tree/debs" && "${apt[@]}" download $(printf '%s\n' "${packages[@]}" "$missing" | sort -u))
    for package in "$tree"/debs/*.deb; do dpkg -x "$package" "$tree"; done
    # Under their packaged names the daemons do not know themselves, and ignore the GPUs.
    for daemon in slurmctld slurmd slurmstepd; do
        [ -e "$tree/usr/sbin/$daemon" ] || ln -s "$daemon-wlm" "$tree/usr/sbin/$daemon"
    done
    rm -rf "$tree/apt"
    touch "$tree/unpacked"
}

has_namespaces() {
    unshare --net --mount sh -c \
        'ip link add one type veth peer name two && mount --bind /etc/hosts /etc/hosts && nsenter -t $$ --net --mount true' \
        2>/dev/null
}

# Runs in a node's own namespaces, with: the state's folder, its name, the other's name, the other's address.
own_hosts='machine=$(uname -n) &&
    printf "%s\n" "127.0.0.1 localhost $machine ${machine%%.*}" "127.0.1.1 $1" "$3 $2" >"$0/hosts-$1" &&
    mount --bind "$0/hosts-$1" /etc/hosts && ip link set lo up'

join_nodes() {
    in_background n2-namespaces unshare --net --mount \
        sh -c "$own_hosts"' && touch "$0/n2-ready" && exec sleep infinity' "$state" n2 n1 192.0.2.1
    on_n2=(nsenter --target "${daemons[0]}" --net --mount)
    wait_until test -e "$state/n2-ready"
    sh -c "$own_hosts" "$state" n1 n2 192.0.2.2
    ip link add cluster type veth peer name cluster netns "${daemons[0]}"
    ip address add 192.0.2.1/24 dev cluster
    ip link set cluster up
    "${on_n2[@]}" ip address add 192.0.2.2/24 dev cluster
    "${on_n2[@]}" ip link set cluster up
    controller=192.0.2.1 addresses=(n1 n2) ports=(6817 6818 6819) listening=
    export GPUFLOW_TEST_SLURM=cluster
}

share_loopback() {
    # Below the ports that the kernel hands out, and apart from those of another Slurm like this one.
    local first=$((10000 + $$ % 6000 * 3))
    controller=127.0.0.1 addresses=(127.0.0.1 127.0.0.1) ports=("$first" $((first + 1)) $((first + 2)))
    listening=CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
    export GPUFLOW_TEST_SLURM=lo
}

configure() {
    ln -s /dev/null "$state/nvidia0"
    ln -s /dev/zero "$state/nvidia1"
    cat >"$state/gres.conf" <<CONF
NodeName=n1 Name=gpu Type=large File=$state/nvidia[0-1]
NodeName=n2 Name=gpu Type=large File=$state/nvidia0
NodeName=n2 Name=gpu Type=small File=$state/nvidia1
CONF
    cat >"$SLURM_CONF" <<CONF
ClusterName=gpuflow
SlurmUser=root
SlurmdUser=root
SlurmctldHost=localhost($controller)
SlurmctldPort=${ports[0]}
$listening
AuthType=auth/munge
AuthInfo=socket=$state/munge.socket
PluginDir=$libraries/slurm-wlm
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/spool-%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd-%n.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=4000
# Only the backfill pass starts a heterogeneous job.
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SlurmdParameters=config_overrides
ReturnToService=2
# A slow machine must not change what happens.
MessageTimeout=60
KillWait=120
MinJobAge=3600
MailProg=/bin/true
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=16000 State=UNKNOWN
NodeName=n1 NodeHostname=localhost NodeAddr=${addresses[0]} Port=${ports[1]} Gres=gpu:large:2
NodeName=n2 NodeHostname=localhost NodeAddr=${addresses[1]} Port=${ports[2]} Gres=gpu:large:1,gpu:small:1
PartitionName=main Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP GraceTime=600
PartitionName=urgent Nodes=n[1-2] MaxTime=INFINITE State=UP PriorityTier=2
CONF
}

wait_until() {
    local deadline=$((SECONDS + 150)) daemon problem="gave up waiting for: $*"
    while [ $SECONDS -lt $deadline ]; do
        if "$@" 2>/dev/null; then return; fi
        for daemon in "${daemons[@]}"; do
            kill -0 "$daemon" 2>/dev/null || { problem="Slurm cannot run on this machine: a daemon has ended"; break 2; }
        done
        sleep 0.2
    done
    tail -n 20 "$state"/*.log >&2 || true
    echo "$0: $problem" >&2
    return 1
}

nodes_are_idle() { [ "$(timeout 5 sinfo --noheader --partition=main --format=%t)" = idle ]; }
queue_is_empty() { [ -z "$(timeout 5 squeue --noheader)" ]; }

# In a session of its own, as Ctrl-C must leave the daemons to end the jobs first.
in_background() {
    local name=$1
    shift
    setsid "$@" >"$state/$name.output.log" 2>&1 </dev/null &
    daemons=($! "${daemons[@]}")
}

start() {
    mungekey --create --keyfile "$state/munge.key"
    in_background munged munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
        --pid-file "$state/munged.pid" --seed-file "$state/munged.seed"
    wait_until test -S "$state/munge.socket"
    in_background slurmctld slurmctld -D -c
    in_background n1 slurmd -D -N n1 -d "$tree/usr/sbin/slurmstepd"
    in_background n2 "${on_n2[@]}" slurmd -D -N n2 -d "$tree/usr/sbin/slurmstepd"
    wait_until nodes_are_idle
    is_up=1
    if ! timeout 120 srun --quiet --nodes=2 --gres=gpu:2 true </dev/null; then
        tail -n 20 "$state"/slurmd-*.log >&2
        echo "$0: Slurm cannot start a job on this machine; slurmd needs root's right to set users and groups" >&2
        return 1
    fi
}

stop() {
    if [ "$is_up" ]; then
        timeout 20 scancel --user=root && wait_until queue_is_empty || true
    fi
    for daemon in "${daemons[@]}"; do
        kill "$daemon" 2>/dev/null || continue
        timeout 20 tail --pid="$daemon" --sleep-interval=0.1 --follow /dev/null || kill -KILL "$daemon" || true
    done
    rm -rf "$state"
}

if [ $# = 0 ] || [ "$(id -u)" != 0 ]; then
    echo "usage, as root: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi
if [ "$1" = --in-namespace ]; then
    shift
    network=join_nodes
else
    [ -e "$tree/unpacked" ] || unpack
    if [ "${GPUFLOW_SLURM_NETWORK:-}" != loopback ]; then
        if has_namespaces; then exec unshare --net --mount "$script" --in-namespace "$@"; fi
        echo "$0: this machine allows no network namespaces, so both nodes use its loopback" >&2
    fi
    network=share_loopback
fi

state=$(mktemp -d /tmp/gpuflow-slurm.XXXXXX)
libraries=$(dirname "$tree"/usr/lib/*/slurm-wlm)
daemons=() on_n2=() is_up=
export SLURM_CONF=$state/slurm.conf
export PATH=$tree/usr/bin:$tree/usr/sbin:$PATH
export LD_LIBRARY_PATH=$libraries:$libraries/slurm-wlm${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
trap stop EXIT
$network
configure
start
"$@"
