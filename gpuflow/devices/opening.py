"""Choosing a worker's back end."""

from collections.abc import Callable
from importlib import import_module

from gpuflow.devices.contract import Backend
from gpuflow.devices.discovery import HOST_ADVICE, find_gpus
from gpuflow.devices.faults import first_line
from gpuflow.errors import DeviceError

INSTALL_ADVICE = "install gpuflow[cu12] or gpuflow[cu13], whichever suits the driver"

#: Before it, running out of memory inside a sort could corrupt the result instead of raising.
_OLDEST_CUPY = (14, 1)


def open_backend(
    backend: str,
    *,
    worker_name: str,
    warn: Callable[[str], None],
    kernels: bool = False,
    driver_meter: bool = True,
    pool_limit_bytes: int | None = None,
    overflow_folder: str | None = None,
) -> Backend:
    """Open "cuda", "host", or for "auto" whichever this process has been given.

    `pool_limit_bytes` is the maximum size of the process's RMM pool, which RMM itself does not tell. The host back
    end's overflow goes to a file in `overflow_folder`, by default the system's temporary folder.
    """
    nvml_error = None
    try:
        has_gpu = backend != "host" and bool(find_gpus())
    except DeviceError as error:
        has_gpu, nvml_error = True, error  # CUDA may work all the same
    if not has_gpu:
        if backend == "cuda":
            raise DeviceError(f"the cuda backend needs a GPU, and none is visible; {HOST_ADVICE}")
        from gpuflow.devices.host import HostBackend

        return HostBackend(worker_name, warn, overflow_folder)
    try:
        start_cuda()
    except DeviceError as error:
        raise nvml_error or error from None
    from gpuflow.devices.cuda.backend import CudaBackend

    return CudaBackend(warn, kernels=kernels, driver_meter=driver_meter, pool_limit_bytes=pool_limit_bytes)


def start_cuda() -> None:
    """Check that CUDA works, without making a context."""
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"cannot be imported ({first_line(error)})"
        raise DeviceError(f"a GPU is visible, but CuPy {cause}; {INSTALL_ADVICE}; {HOST_ADVICE}") from None
    version = str(cupy.__version__)
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_CUPY:
        oldest = ".".join(map(str, _OLDEST_CUPY))
        raise DeviceError(f"CuPy {version} is older than {oldest}, the first that is safe at a limit; {INSTALL_ADVICE}")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(f"a GPU is visible, but CUDA cannot use it ({first_line(error)}); {HOST_ADVICE}") from None
