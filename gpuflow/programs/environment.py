"""A program's environment: the user's, with what only its node can know, and without what Dask sets for a worker."""

import os
import re
from collections.abc import Mapping, MutableMapping
from functools import cache
from pathlib import Path

import dask.config

from gpuflow.devices.driver.installation import folders_without_meter
from gpuflow.devices.node import node_limits

#: The same that Snakemake sets for a rule.
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"),
)
#: Where the user's process and the worker disagree on these, the worker is right.
_OF_THE_NODE = re.compile(
    r"HOSTNAME|TMPDIR|XDG_RUNTIME_DIR|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|CUDA_MPS_\w+_DIRECTORY"
    r"|SLURMD_NODENAME|SLURM_(\w+_ON_NODE|MEM_PER_\w+|JOB_GPUS|TOPOLOGY_\w+)"
)
#: With these, MPI, Lightning or JAX would take a program for one rank among the workers, and wait for the others.
_OF_THE_WORKER = re.compile(
    r"SLURM_(?!JOB|ARRAY_|SUBMIT_|CONF$|CLUSTER_NAME$)\w+|(PMI|PMIX|OMPI|DASK|GPUFLOW)_\w+|RAPIDS_NO_INITIALIZE"
)
#: With these, a program that starts a Dask of its own would join the cluster that it runs on.
_OF_THE_CLUSTER = re.compile(r"DASK_(SCHEDULER_ADDRESS|DISTRIBUTED__COMM__(TLS__\w+|REQUIRE_ENCRYPTION))")
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
#: Dask has no setting for it.
_NANNYS_HASH_SEED = "6640"


def users_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not _OF_THE_CLUSTER.fullmatch(name)}
    undo_nannys_variables(environment)
    return environment


def undo_nannys_variables(environment: MutableMapping[str, str]) -> None:
    """A nanny sets its worker's variables in the process that starts it too."""
    at_start = _environment_at_start()
    for name in _set_by_a_nanny(environment):
        del environment[name]
        if name in at_start:
            environment[name] = at_start[name]


def environment_on_worker(users: Mapping[str, str]) -> dict[str, str]:
    """What the worker has and the user lacks stays, such as a module that was loaded for the workers alone."""
    workers = dict(os.environ)
    for name in _set_by_a_nanny(workers):
        del workers[name]
    environment = {name: value for name, value in workers.items() if not _OF_THE_WORKER.fullmatch(name)} | dict(users)
    for name in _SEARCH_PATHS:
        if name in users and name in workers:
            folders = users[name].split(os.pathsep)
            folders += [folder for folder in workers[name].split(os.pathsep) if folder not in folders]
            environment[name] = os.pathsep.join(folders)
    environment |= {name: value for name, value in workers.items() if _OF_THE_NODE.fullmatch(name)}
    if os.path.isdir(users.get("TMPDIR", "")):
        environment["TMPDIR"] = users["TMPDIR"]
    # The user's driver meter links to the driver of another node, perhaps. A program's meter adds this node's.
    folders = folders_without_meter(environment)
    if folders != list(filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep))):
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    return environment


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(min(threads, node_limits().cores)))


def _set_by_a_nanny(environment: Mapping[str, str]) -> list[str]:
    values = {"PYTHONHASHSEED": _NANNYS_HASH_SEED, **dask.config.get("distributed.nanny.pre-spawn-environ", {})}
    found = [name for name, value in values.items() if value is not None and environment.get(name) == str(value)]
    # A nanny always sets the seed. Without it, a lone OMP_NUM_THREADS=1 is the user's.
    return found if "PYTHONHASHSEED" in found else []


@cache
def _environment_at_start() -> dict[str, str]:
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:  # a client that is not on Linux
        return {}
    return {name: value for name, _, value in (os.fsdecode(entry).partition("=") for entry in entries)}
