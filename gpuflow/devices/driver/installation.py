"""Putting the driver meter in front of the real driver, for the processes that are started afterwards.

A folder on `LD_LIBRARY_PATH` holds links to the meter under the driver's names, and one to the real driver. It gets its
name only once the meter has passed its proof with that driver, so a process that has loaded the meter may trust it.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuflow.devices.discovery import find_gpus
from gpuflow.devices.driver.accounts import PAGE_FORMAT
from gpuflow.devices.driver.libraries import library_settings
from gpuflow.errors import DeviceError, GpuflowWarning
from gpuflow.settings import Settings

#: Carries the cause to the workers, so that they neither repeat a proof that has failed nor warn of it again.
FAULT_VARIABLE = "_GPUFLOW_DRIVER_METER_FAULT"
HOW_TO_ENABLE = 'call gpuflow.enable_driver_meter(), or in a shell eval "$(gpuflow env)", before the workers start'

#: As in setup.py.
_DRIVER_LINK = "libgpuflow-driver.so"
#: Importing CuPy from a cold parallel file system can take most of this.
_PROOF_TIMEOUT_S = 120
#: On this process's path: `python -m` would import from the working directory, where anyone may have left a module.
_PROVE = "import sys; sys.path[:] = sys.argv[1:]; from gpuflow.devices.driver import proof; proof.main()"
_FIND_DRIVER = """
import ctypes, os
driver, found = ctypes.CDLL("libcuda.so.1"), (ctypes.c_char_p * 4)()
ctypes.CDLL("libdl.so.2").dladdr(driver.cuInit, found)
os.write(1, found[0])
"""


@dataclass(frozen=True)
class Installation:
    folder: Path
    #: What a process takes from the GPU by using it at all, as measured in the proof.
    context_bytes: int

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What a process with that environment needs besides, to be metered."""
        path = os.pathsep.join([str(self.folder), *folders_without_meter(environment)])
        return {"LD_LIBRARY_PATH": path, **library_settings(environment)}


def enable_driver_meter() -> bool:
    """Load the driver meter into the workers that this process starts from now on. Returns whether that will work.

    The driver meter measures and limits the GPU memory of PyTorch, JAX and other libraries. Call this before you make a
    cluster of your own. Without a GPU it does nothing. If the meter fails its self-test, you get a warning, and
    libraries other than CuPy are sampled and not limited.
    """
    settings = Settings.load()
    try:
        if not settings.driver_meter or settings.backend == "host" or not find_gpus():
            return False
    except DeviceError:  # starting the cluster will say so
        return False
    try:
        os.environ.update(install().variables(os.environ))
    except DeviceError as error:
        if FAULT_VARIABLE not in os.environ:
            os.environ[FAULT_VARIABLE] = str(error)
            warnings.warn(fallback_warning(error), GpuflowWarning, stacklevel=2)
        return False
    return True


def fallback_warning(error: DeviceError) -> str:
    return f"the driver meter is off, so only CuPy is limited and other GPU memory is sampled by NVML: {error}"


def install() -> Installation:
    """Proves the meter unless it has passed with this driver and model of GPU. Raises `DeviceError` with the cause."""
    if cause := os.environ.get(FAULT_VARIABLE):
        raise DeviceError(cause)
    if (meter := next(Path(__file__).absolute().parent.glob("_meter*.so"), None)) is None:
        raise DeviceError("it is not built; reinstall gpuflow where a C compiler is present")
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(folders_without_meter(os.environ))}
    driver = Path(os.fsdecode(_child(["-I", "-S", "-c", _FIND_DRIVER], environment, "finding the driver"))).absolute()
    try:
        builds = [(str(path), os.path.realpath(path), path.stat().st_mtime_ns) for path in (meter, driver)]
        name = hashlib.sha256(repr((builds, PAGE_FORMAT, _model())).encode()).hexdigest()[:16]
        if not (folder := _cache() / name).exists():
            _prove(folder, meter, driver, environment)
        return Installation(folder, json.loads((folder / "proof.json").read_bytes())["context_bytes"])
    except (OSError, ValueError) as error:
        raise DeviceError(f"its folder in {_cache()} cannot be used ({error}); set XDG_CACHE_HOME") from None


def _prove(folder: Path, meter: Path, driver: Path, environment: Mapping[str, str]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    trial = Path(tempfile.mkdtemp(prefix="unproved-", dir=folder.parent))
    try:
        # Libraries open the driver by either name.
        for name, target in (("libcuda.so.1", meter), ("libcuda.so", meter), (_DRIVER_LINK, driver)):
            (trial / name).symlink_to(target)
        variables = {**environment, **Installation(trial, 0).variables(environment)}
        printed = _child(["-c", _PROVE, *map(str, sys.path)], variables, "its self-test")
        (trial / "proof.json").write_bytes(printed.splitlines()[-1])
        with suppress(OSError):  # another process was first
            trial.rename(folder)
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def _child(arguments: list[str], environment: Mapping[str, str], what: str) -> bytes:
    try:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_PROOF_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceError(f"{what} did not finish ({type(error).__name__})") from None
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(f"{what} failed ({last_words or f'exit code {done.returncode}'})")
    return done.stdout


def _model() -> str | None:
    with suppress(DeviceError):
        return next((gpu.model for gpu in find_gpus()), None)
    return None


def _cache() -> Path:
    """Not under /tmp: the path travels to other nodes in a job's environment, where anyone could have made it."""
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpuflow", "driver-meter"
    ).absolute()


def folders_without_meter(environment: Mapping[str, str]) -> list[str]:
    folders = environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return [folder for folder in folders if folder and not os.path.lexists(os.path.join(folder, _DRIVER_LINK))]
