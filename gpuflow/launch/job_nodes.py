"""What a Slurm job holds on each of its nodes, and how to start a step that has all of it.

A step that names no GPUs inherits the job's request, not its allocation: one task of `--gpus-per-task=1` gets one GPU.
So each node gets a step of its own, which asks for what the node has. Its loss then ends no other node's step either.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpuflow.errors import ClusterError
from gpuflow.launch.slurm_job import SlurmJob, ask_slurm

#: A busy controller may fail to answer once or twice.
_TRIES = 4
_PAUSE_S = 2

_ALLOCATION = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES=(\S*)", re.MULTILINE)
#: As in `gpu:2(IDX:0-1)`, `gpu:a100:2(IDX:0,3)` and `gpu(CNT:2)`.
_GPUS = re.compile(r"(?:^|[,/])gpu(?::[^(,]*)?(?::(\d+)\(IDX:|\(CNT:(\d+))")
_OF_A_COMPONENT = re.compile(r"(SLURM_\w+)_(?:HET|PACK)_GROUP_(\d+)")
#: What `sbatch` or an outer `srun` was told, and `srun` would apply to our step.
_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(\w+_PER_TASK|NTASKS\w*|NPROCS|(CPU|GPU|MEM|TRES)_BIND\w*|DISTRIBUTION|ARBITRARY_NODELIST"
    r"|GPUS|GPUS_PER_\w+|CPUS_PER_GPU|(STEP_)?GRES|EXACT|EXCLUSIVE|OVERCOMMIT|HINT)"
)
#: With one of these, the job's request does not tell how many GPUs each node has.
_UNEVEN_GPUS = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU")


@dataclass(frozen=True)
class JobNode:
    #: As Slurm has it, or its number in the job if Slurm did not tell.
    name: str
    #: What has srun choose this node, and give the step its GPUs.
    srun_options: tuple[str, ...]
    gpu_count: int = 0
    #: 0 where Slurm does not allocate memory.
    ram_mib: int = 0
    component: int = 0

    def srun(self, *argv: str) -> list[str]:
        """One task, with all that the job holds here. The script may start steps of its own beside it."""
        # A site's default binding would confine one task to one core. With none, Slurm binds it to all of the step's.
        whole = ["--nodes=1", "--ntasks=1", "--whole", "--overlap", "--mem=0", "--cpu-bind=none"]
        return ["srun", *whole, *self.srun_options, "--job-name=gpuflow", "--export=ALL", "--mpi=none", *argv]

    def step_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Slurm sets no variable for a step's memory, so the step is told here what this node has."""
        kept, memory = {}, {}
        for name, value in environment.items():
            match = _OF_A_COMPONENT.fullmatch(name)
            plain, component = (match[1], int(match[2])) if match else (name, 0)
            if plain.startswith("SLURM_MEM_PER_"):
                if component == self.component:
                    memory[plain] = value
            elif not _LAYOUT.fullmatch(plain):
                kept[name] = value
        return kept | ({"SLURM_MEM_PER_NODE": str(self.ram_mib)} if self.ram_mib else memory)


def nodes_of(job: SlurmJob) -> list[JobNode]:
    for tries_left in reversed(range(_TRIES if shutil.which("scontrol") else 0)):
        records = re.split(r"^JobId=", ask_slurm("scontrol", "--details", "show", "job", job.id), flags=re.MULTILINE)
        by_id = {record.partition(" ")[0]: record for record in reversed(records)}
        components = [list(_nodes_in(by_id.get(each, ""), job, at)) for at, each in enumerate(job.component_ids)]
        if all(components):
            return [node for nodes in components for node in nodes]
        time.sleep(_PAUSE_S if tries_left else 0)
    if job.other_ids or any(name in os.environ for name in _UNEVEN_GPUS):
        raise ClusterError(
            f"`scontrol --details show job {job.id}` does not tell which GPUs the job has on each node, so some could "
            "get no worker; ask for them with --gres=gpu:N, in a job of one component"
        )
    own_name = os.environ.get("SLURMD_NODENAME") if job.nodes == 1 else None
    return [JobNode(own_name or f"#{number}", (f"--relative={number}",)) for number in range(job.nodes)]


def _nodes_in(record: str, job: SlurmJob, component: int) -> Iterator[JobNode]:
    # Slurm compares a step's `--gpus` with only the first type in the job's, as in `--gpus=a100:1,v100:1`.
    gpu_option = "--gpus-per-task" if re.search(r"\bTresPerJob=\S*gpu\S*,\S*gpu", record) else "--gpus"
    held = {name: (int(mib), gres) for names, mib, gres in _ALLOCATION.findall(record) for name in _expand(names)}
    for name, (ram_mib, gres) in held.items():
        options = [f"--het-group={component}"] if job.other_ids else []
        if gpu_count := sum(int(indexed or counted) for indexed, counted in _GPUS.findall(gres)):
            options.append(f"{gpu_option}={gpu_count}")
        elif not gres:
            options.append("--gres=none")
        # Slurm would otherwise refuse the step for the sake of another node that has fewer GPUs.
        if others := [other for other in held if other != name]:
            options.append(f"--exclude={','.join(others)}")
        yield JobNode(name, (*options, f"--nodelist={name}"), gpu_count, ram_mib, component)


def _expand(names: str) -> list[str]:
    if expanded := (ask_slurm("scontrol", "show", "hostnames", names).split() if "[" in names else names.split(",")):
        return expanded
    raise ClusterError(f"`scontrol show hostnames {names}` does not list the job's nodes")
