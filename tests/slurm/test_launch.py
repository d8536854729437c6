"""`gpuflow launch` under a real Slurm. `with-slurm.sh`, beside this file, provides it."""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.launch.scripts import assert_key_is_private, assert_wants_a_certificate, outcomes, query, write_scripts
from tests.programs import is_alive, listening_sockets, noted_processes, wait_for, write_examples

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif("GPUFLOW_TEST_SLURM" not in os.environ, reason="run it through tests/slurm/with-slurm.sh"),
    pytest.mark.timeout(900),
]

ROOT = Path(__file__).parents[2]
#: The interface between the nodes: "lo" where they share this machine's network.
NETWORK = os.environ.get("GPUFLOW_TEST_SLURM")
#: For anything to happen on a slow machine.
TIMEOUT_S = 300
# Slurm's GPUs here are fakes, which the cuda back end would rightly refuse.
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "DASK_GPUFLOW__BACKEND": "host",
}

DESCRIBE = """
import json, os
from distributed import Client

def describe():
    from gpuflow.devices import node

    node.CPU_COUNT = 64  # as the nodes claim more cores than this machine may have
    limits = node.node_limits()
    return os.environ["SLURMD_NODENAME"], [os.environ.get("CUDA_VISIBLE_DEVICES"), limits.cores, limits.ram_bytes]

with open("nodes.json", "w") as file:
    json.dump(dict(Client().run(describe).values()), file)
"""

# Each node begins a task, which ends only on n1, and only once the test allows it.
GATED = """
import os, time
from distributed import Client, get_worker
from gpuflow.cluster.requests import snapshot_of_run

def work(number):
    while get_worker().name != "n1" or not os.path.exists("go"):
        time.sleep(0.1)
    return number

client = Client()
names = [worker["name"] for worker in client.scheduler_info()["workers"].values()]
futures = [client.submit(work, at, workers=[name], allow_other_workers=True) for at, name in enumerate(names)]
while client.run_on_scheduler(snapshot_of_run)["running"] < len(names):
    time.sleep(0.1)
open("running", "w").close()
print("results", client.gather(futures))
"""


class Job:
    def __init__(self, folder, *sbatch_arguments, **variables):
        self._folder = folder
        self.id = slurm("sbatch", "--parsable", *sbatch_arguments, cwd=folder, env=ENVIRONMENT | variables)

    @classmethod
    def launch(cls, folder, sbatch_options, *arguments, **variables):
        line = shlex.join(["exec", "gpuflow", "launch", "--store", "store", *arguments])
        (folder / "job.sh").write_text(f"#!/bin/sh\n{line}\n")
        return cls(folder, *sbatch_options, "job.sh", **variables)

    @property
    def output(self):
        return (self._folder / f"slurm-{self.id}.out").read_text()

    def wait_for(self, name):
        """Until this file exists, and no longer than the job does."""
        wait_for(lambda: (self._folder / name).exists() or not self._is_queued(), TIMEOUT_S, pause_s=0.2)
        assert self._is_queued(), self.output

    def _is_queued(self):
        return self.id in slurm("squeue", "--noheader", "--format=%A").split()

    def wait(self):
        """Returns its state and its exit code."""
        wait_for(lambda: not self._is_queued(), TIMEOUT_S, pause_s=0.2)
        print(self.output)
        first_component = slurm("scontrol", "--oneliner", "show", "job", self.id).splitlines()[0]
        facts = dict(word.partition("=")[::2] for word in first_component.split())
        return facts["JobState"], int(facts["ExitCode"].partition(":")[0])

    def processes(self):
        """Those that work in its folder, and so are ours."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self._folder) and is_alive(process):
                    found.append(process)
        return found


def slurm(*argv, **options):
    return subprocess.check_output(argv, text=True, timeout=TIMEOUT_S, **options).strip()


@pytest.fixture
def folder(tmp_path):
    write_scripts(tmp_path)
    (tmp_path / "describe.py").write_text(DESCRIBE)
    (tmp_path / "gated.py").write_text(GATED)
    return tmp_path


@pytest.fixture(autouse=True)
def _leave_slurm_idle():
    yield
    slurm("scancel", "--user=root")
    # It refuses if the node is up.
    subprocess.run(["scontrol", "update", "NodeName=n2", "State=RESUME"], capture_output=True, timeout=TIMEOUT_S)
    wait_for(lambda: slurm("sinfo", "--noheader", "--partition=main", "--format=%t") == "idle", TIMEOUT_S, pause_s=0.2)


def test_a_script_runs_to_its_end(folder):
    job = Job.launch(folder, ["--time=60"], "code/sum.py", "--exit", "0")
    assert job.wait() == ("COMPLETED", 0)
    assert "sum 2000.0" in job.output and "Traceback" not in job.output and "error" not in job.output.lower()
    assert set(query(folder / "store", "attempts", "status, device_id")) == {("ok", "n1")}
    assert "?token=" in job.output and (folder / f"slurm-{job.id}.out").stat().st_mode & 0o777 == 0o600
    ((name, environment),) = query(folder / "store", "runs", "name, environment")
    assert (name, json.loads(environment)["SLURM_JOB_ID"]) == ("sum", job.id)
    assert outcomes(folder / "store") == ["ok"]
    assert not job.processes() and not list(folder.glob(".gpuflow-tls-*"))


def test_the_particles_sbatch_file_works_as_it_is(tmp_path):
    shutil.copytree(ROOT / "workflows" / "particles", tmp_path, dirs_exist_ok=True)
    job = Job(tmp_path, "job.sbatch", "--config", "build=cpu", "particles=[300,600]", "softenings=[0.1]")
    assert job.wait() == ("COMPLETED", 0)
    assert len((tmp_path / "results" / "summary.csv").read_text().splitlines()) == 3
    attempts = query(tmp_path / "gpuflow-store", "attempts", "kind, status, device_id")
    assert sorted(attempts) == [("build", "ok", None), ("simulate", "ok", "n1"), ("simulate", "ok", "n1")]
    assert not job.processes()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-N2 -n4 --gpus-per-task=1 --mem-per-cpu=1500", {"n1": ["0,1", 2, 3000], "n2": ["0,1", 2, 3000]}),
        ("-N2 --gpus=3 --mem-per-gpu=2000", {"n1": ["0,1", 1, 4000], "n2": ["0", 1, 2000]}),
        ("--exclusive --gres=gpu:1 --nodelist=n1 --mem=2000", {"n1": ["0,1", 8, 2000]}),
        ("--gpus=large:1,small:1 --mem=2000", {"n2": ["0,1", 1, 2000]}),
        ("-c3 --mem=2000 : -n2 --gpus-per-task=1 --mem=3000", {"n1": [None, 3, 2000], "n2": ["0,1", 2, 3000]}),
    ],
    ids=["per-task", "uneven", "exclusive", "two-types", "heterogeneous"],
)
def test_a_nodes_workers_have_all_that_the_job_holds_there(folder, options, expected):
    assert Job.launch(folder, options.split(), "describe.py").wait() == ("COMPLETED", 0)
    seen = json.loads((folder / "nodes.json").read_text())
    assert {node: [gpus, cores, ram_bytes / 2**20] for node, (gpus, cores, ram_bytes) in seen.items()} == expected


def test_the_other_node_takes_over_from_one_that_fails(folder):
    job = Job.launch(folder, ["--nodes=2", "--no-kill", "--gres=gpu:1"], "gated.py")
    job.wait_for("running")
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    wait_for(lambda: "the workers of node n2 have ended" in job.output, TIMEOUT_S)
    (folder / "go").touch()
    assert job.wait() == ("COMPLETED", 0) and "results [0, 1]" in job.output
    attempts = sorted(query(folder / "store", "attempts", "device_id, status"))
    assert attempts == [("n1", "ok"), ("n1", "ok"), ("n2", "lost")]
    assert outcomes(folder / "store") == ["ok"]


def test_salloc_on_one_of_the_nodes(folder):
    slurm("salloc", "--nodes=2", "--gpus=3", "gpuflow", "launch", "describe.py", cwd=folder, env=ENVIRONMENT)
    seen = json.loads((folder / "nodes.json").read_text())
    assert {node: gpus for node, (gpus, *_) in seen.items()} == {"n1": "0,1", "n2": "0"}


def test_a_suspended_job_goes_on_with_the_same_workers(folder):
    job = Job.launch(folder, [], "gated.py", DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL="5s")
    job.wait_for("running")
    slurm("scontrol", "suspend", job.id)
    wait_for(lambda: any(each.status() == "stopped" for each in job.processes() if each.name() == "gpuflow"), TIMEOUT_S)
    time.sleep(6)  # at least the workers' time to live
    slurm("scontrol", "resume", job.id)
    (folder / "go").touch()
    assert job.wait() == ("COMPLETED", 0)
    assert query(folder / "store", "attempts", "status") == [("ok",)]


def test_preemption_is_an_interruption(folder):
    """In its grace time only the job's steps get a signal."""
    job = Job.launch(folder, ["--nodes=2"], "gated.py")
    job.wait_for("running")
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true", cwd="/")
    assert job.wait()[1] == 128 + signal.SIGTERM
    assert outcomes(folder / "store") == ["interrupted"]
    assert not job.processes()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_to_the_steps_is_an_interruption_even_if_the_script_fails_of_it(folder, number):
    job = Job.launch(folder, [], "code/endless.py", DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES="0")
    job.wait_for("pids")
    noted_processes(folder)
    slurm("scancel", f"--signal={number.name}", job.id)
    assert job.wait()[1] == 128 + number
    assert outcomes(folder / "store") == ["interrupted"]
    assert not job.processes()


def test_the_code_of_a_workflow_is_its_snakefile(folder):
    (folder / "Snakefile").write_text('rule only:\n output: "only"\n shell: "touch {output}"\n')
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for arguments in (["init", "-q"], ["add", "Snakefile"], ["commit", "-qm", "first"]):
        slurm(*git, *arguments, cwd=folder)
    job = Job.launch(folder, ["--nodes=2"], "snakemake", "--executor", "gpuflow", "--jobs", "2")
    assert job.wait() == ("COMPLETED", 0)
    code = hashlib.sha256((folder / "Snakefile").read_bytes()).hexdigest(), slurm(*git, "rev-parse", "@", cwd=folder)
    assert query(folder / "store", "runs", "script_hash, git_commit") == [code]


@pytest.mark.skipif(NETWORK == "lo", reason="the nodes have no networks of their own")
def test_two_nodes_admit_no_stranger_and_scancel_leaves_nothing_behind(folder):
    """n1's name resolves to 127.0.1.1 there, which n2 cannot reach."""
    job = Job.launch(folder, ["--nodes=2"], "code/endless.py", TMPDIR=str(folder / "code"))
    job.wait_for("pids")
    noted_processes(folder)
    assert_key_is_private(folder)
    ours = [process for process in job.processes() if not process.name().startswith(("srun", "slurm"))]
    exposed = [address for address in listening_sockets(ours) if address[0] != "127.0.0.1"]
    assert [host for host, _ in exposed] == ["192.0.2.1"] * 3  # the scheduler, and n1's nanny and worker
    for address in exposed:
        assert_wants_a_certificate(address)
    slurm("scancel", job.id)
    assert job.wait()[0] == "CANCELLED"
    assert sorted(query(folder / "store", "devices", "device_id")) == [("n1",), ("n2",)]
    statuses = [status for (status,) in query(folder / "store", "attempts", "status")]
    assert statuses.count("ok") == 5 and "oom" not in statuses
    assert outcomes(folder / "store") == ["interrupted"]
    assert not job.processes() and not list(folder.glob(".gpuflow-tls-*")) and not list(folder.glob("code/gpuflow-*"))


def test_the_store_is_sealed_ahead_of_the_walltime(folder):
    job = Job.launch(folder, ["--time=120"], "--margin", "30m", "code/endless.py")
    job.wait_for("pids")
    noted_processes(folder)
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=25")
    slurm("scancel", "--batch", "--signal=CONT", job.id)  # as after a suspension, so that it asks Slurm again
    assert job.wait() == ("FAILED", 124)
    statuses = [status for (status,) in query(folder / "store", "attempts", "status")]
    assert statuses.count("ok") == 5 and set(statuses) - {"ok"} in ({"cancelled"}, {"lost"})
    assert outcomes(folder / "store") == ["walltime"]
    assert not job.processes()


def test_a_workflow_that_slurm_itself_ends_goes_on_in_the_next_job(folder):
    (folder / "Snakefile").write_text(
        'rule second:\n input: "first"\n output: "second"\n resources: gpu=1\n'
        ' shell: "touch {output}; [ -e pids ] || {{ echo $$ > pids; sleep 600; }}"\n'
        'rule first:\n output: "first"\n shell: "touch {output}"\n'
    )
    snakemake = ["snakemake", "--executor", "gpuflow", "-j", "2", "--rerun-incomplete"]
    job = Job.launch(folder, ["--time=30"], *snakemake)
    job.wait_for("pids")
    slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")  # sooner than gpuflow asks again
    assert job.wait()[0] == "TIMEOUT"
    assert not job.processes()
    before = dict(query(folder / "store", "attempts", "kind, status"))
    assert before["first"] == "ok" and before.get("second", "lost") in ("cancelled", "error", "lost")

    assert Job.launch(folder, ["--time=30"], *snakemake).wait() == ("COMPLETED", 0)
    attempts = query(folder / "store", "attempts", "kind, status")
    assert sorted(kind for kind, status in attempts if status == "ok") == ["first", "second"]
    assert outcomes(folder / "store") in (["interrupted", "ok"], ["walltime", "ok"])  # if it did ask in time


def test_gpus_that_cannot_be_used_are_an_error_that_names_the_node(folder):
    job = Job.launch(folder, ["--gres=gpu:1"], "--backend", "auto", "code/sum.py", "--exit", "0")
    assert job.wait() == ("FAILED", 1)
    assert "no workers could start on node n1" in job.output and "Traceback" not in job.output
    assert not job.processes()


def test_the_manuals_first_job_and_its_resumable_script(tmp_path):
    write_examples("how-to/slurm.md", tmp_path)
    job = Job(tmp_path, "job.sbatch")
    assert job.wait() == ("COMPLETED", 0) and "total 16000000.0" in job.output
    assert len(query(tmp_path / "gpuflow-store", "devices", "device_id")) == 2

    for seed in range(15):
        (tmp_path / f"result-{seed}.txt").touch()
    assert Job.launch(tmp_path, [], "resumable.py").wait() == ("COMPLETED", 0)
    assert query(tmp_path / "store", "attempts", "function").count(("simulate",)) == 5


@pytest.mark.parametrize("name", ["jobqueue.py", "runner.py"])
def test_the_manuals_dask_jobqueue_scripts_with_host_workers(tmp_path, name):
    write_examples("how-to/slurm.md", tmp_path)
    script = tmp_path / name
    rows = script.read_text().replace("ib0", NETWORK).splitlines(keepends=True)
    script.write_text("".join(row for row in rows if '"dask_cuda.' not in row))
    if name == "runner.py":
        job = Job(tmp_path, "runner.sbatch")
        job.wait()
        output = job.output
    else:
        output = slurm("python", name, cwd=tmp_path, env=ENVIRONMENT)
    assert "total 16000000.0" in output
    assert set(query(tmp_path / "gpuflow-store", "attempts", "status, worker[:6]")) == {("ok", "tls://")}
    assert outcomes(tmp_path / "gpuflow-store") == ["ok"]
