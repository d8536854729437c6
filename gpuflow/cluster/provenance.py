"""The row of `runs`: what was run, from which code, with what. And what of that must stay out of the store."""

import hashlib
import os
import platform
import subprocess
import sys
import traceback
from pathlib import Path
from types import FunctionType, ModuleType

from distributed import Client

import gpuflow
from gpuflow.records import Row
from gpuflow.tasks import redact_argv, redact_row, redact_text
from gpuflow.tasks.fingerprints import learn_fingerprints, own_fingerprints

#: Only these are recorded: the rest of an environment may hold secrets.
_ENVIRONMENT = (
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_STEP_ID",
    "SLURM_PROCID",
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_MPS_PIPE_DIRECTORY",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "UCX_TLS",
    "UCX_NET_DEVICES",
)
#: Their versions are recorded even where the script does not import them itself.
_LIBRARIES = (
    *("dask", "distributed", "dask_cuda", "numpy", "scipy", "pandas", "xarray", "skimage", "sklearn"),
    *("cupy", "rmm", "cudf", "numba", "torch", "jax", "snakemake", "zarr", "netCDF4", "h5py"),
)
#: A large checkout on a shared file system must not hold up the run.
_GIT_TIMEOUT_S = 3
_MOST_FRAMES = 20
_LONGEST_ERROR = 2000


def run_row(name: str | None = None, script: str | os.PathLike[str] | None = None) -> Row:
    """Describes the calling process. The script is by default its main module."""
    script = script or getattr(sys.modules.get("__main__"), "__file__", None)
    path = Path(script).absolute() if script else None
    commit = _git(path, "rev-parse", "HEAD")
    row = {
        "name": name or (path.stem if path else "interactive"),
        "command": redact_argv(sys.orig_argv),
        "script_hash": _hash_of(path),
        "git_commit": commit,
        "versions": _versions(),
        "environment": {variable: os.environ[variable] for variable in _ENVIRONMENT if variable in os.environ},
        "extra": {
            "script": str(path) if path else None,
            "git_dirty": bool(_git(path, "status", "--porcelain", "--untracked-files=no")) if commit else None,
        },
    }
    return redact_row(row)


async def tell_of_secrets(client: Client) -> None:
    """Have the scheduler hide what is secret in the environments of this process and of the workers."""
    on_workers = await client.run(own_fingerprints, on_error="ignore")
    await client.run_on_scheduler(learn_fingerprints, set(own_fingerprints()).union(*on_workers.values()))


def _versions() -> dict[str, str]:
    names = (name for name in (*_LIBRARIES, *_imported_by_script()) if name not in sys.stdlib_module_names)
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    found = {name: str(version) for name, version in loaded.items() if version}
    return {"python": platform.python_version(), "gpuflow": gpuflow.__version__, **found}


def _imported_by_script() -> list[str]:
    """The packages of the modules, classes and functions among the main module's variables."""
    packages = set()
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        # By exact type: asking a lazy proxy for its class would load it.
        if issubclass(type(value), ModuleType | type | FunctionType):
            name = value.__name__ if issubclass(type(value), ModuleType) else value.__module__
            packages.add(str(name).partition(".")[0])
    return sorted(packages - {"__main__"})


def _hash_of(path: Path | None) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path and path.is_file() else None
    except OSError:
        return None


def _git(script: Path | None, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=script.parent if script else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def traceback_of(error: BaseException) -> str:
    """Without gpuflow's own frames, and without the lines of source, which may spell a secret."""
    own = os.path.dirname(gpuflow.__file__) + os.sep
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(own)]
    places = [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}' for frame in frames[-_MOST_FRAMES:]]
    message = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR]
    return redact_text("\n".join(["Traceback (most recent call last):", *places, message]))
