"""What `gpuflow doctor` says about this machine's devices."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TypeAlias

from gpuflow.devices import nvml
from gpuflow.devices.contract import LimitAction
from gpuflow.devices.discovery import find_gpus, process_memory_bytes
from gpuflow.devices.driver import installation
from gpuflow.devices.driver.accounts import loaded_meter
from gpuflow.devices.faults import first_line
from gpuflow.devices.opening import INSTALL_ADVICE, open_backend
from gpuflow.errors import DeviceError
from gpuflow.settings import Settings
from gpuflow.units import format_size

#: (what, ok, detail). False stops a run; None is a part that is absent, and that a run can do without.
Finding: TypeAlias = tuple[str, bool | None, str]


def diagnose() -> list[Finding]:
    """Where there is a GPU this starts CUDA on the first, as a worker would."""
    settings = Settings.load()
    if settings.backend == "host":
        return [("GPUs", None, 'not used, since the backend is set to "host"'), _host_meter()]
    try:
        gpus = find_gpus()
    except DeviceError as error:
        return [("GPUs", False, str(error)), _host_meter()]
    if not gpus:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "none was found" if listed is None else f"CUDA_VISIBLE_DEVICES={listed!r} allows none"
        if settings.backend == "cuda":
            return [("GPUs", False, f'{cause}, but the backend is set to "cuda"'), _host_meter()]
        return [("GPUs", None, f"{cause}, so tasks run on the CPU, with NumPy"), _host_meter()]
    return [*(_gpu(gpu, settings) for gpu in gpus), *_methods(gpus[0], settings), *_packages(), _host_meter()]


def _gpu(gpu: nvml.Gpu, settings: Settings) -> Finding:
    sensors = nvml.Sensors(gpu, warn=lambda _: None)
    free_bytes = sensors.free_bytes()
    parts = [f"{gpu.uuid}, {format_size(free_bytes)} of {format_size(gpu.total_bytes)} free"]
    if others := (sensors.processes() or {}).keys() - {os.getpid()}:
        parts.append(f"other processes on it: {len(others)}")
    if free_bytes is None:
        return gpu.model or "GPU", True, ", ".join(parts)
    budget_bytes = max(free_bytes - settings.headroom_bytes, 0)
    budget_bytes = min(budget_bytes, settings.capacity_of(gpu.uuid) or budget_bytes)
    parts.append(f"budget {format_size(budget_bytes)} for tasks and the workers' CUDA contexts")
    return gpu.model or "GPU", budget_bytes > 0, ", ".join(parts)


def _methods(gpu: nvml.Gpu, settings: Settings) -> Iterator[Finding]:
    yield _driver_meter(settings)  # first, since its self-test needs a card that may admit only one process
    warnings: list[str] = []
    try:
        backend = open_backend("cuda", worker_name="doctor", warn=warnings.append, kernels=True, driver_meter=False)
        backend.meter(None, lambda _: LimitAction.REFUSE).run(lambda: backend.arrays.empty(1))
    except (RuntimeError, MemoryError) as error:
        yield "CuPy meter", False, first_line(error)
        return
    device = backend.device
    backend.close()
    cupy = f"CuPy {backend.arrays.__version__}, driver {device.driver}"
    yield "CuPy meter", True, f"{device.peak_method} over {device.extra['upstream']} ({cupy})"
    if process_memory_bytes([device.device_id], [os.getpid()]):
        yield "Memory of programs", True, "what the driver meter misses is sampled by NVML (nvml_process)"
    else:
        cause = "NVML does not list this process, and a container needs the host's PIDs"
        yield "Memory of programs", None, f"only what the driver meter sees: {cause}"
    if device.has_energy_counter:
        yield "Energy", True, "measured by the card (nvml_counter), and split among the tasks that share the device"
    else:
        yield "Energy", None, f"unknown: {'a MIG instance' if gpu.is_instance else 'this card'} has no counter"
    if device.extra["mps"]:
        yield "MPS", True, "running, so the kernels of different processes overlap"
    else:
        yield "MPS", None, "not running, so processes on one GPU take turns; the threads of one process do not"
    if refusal := next((warning for warning in warnings if "kernels" in warning), None):
        yield "Kernels", None, refusal
    else:
        yield "Kernels", True, "cupti" if settings.kernels else "cupti, once gpuflow.kernels is set to true"


def _driver_meter(settings: Settings) -> Finding:
    if not settings.driver_meter:
        return "Driver meter", None, "gpuflow.driver-meter is set to false"
    try:
        context_bytes = installation.install().context_bytes
    except DeviceError as error:
        return "Driver meter", None, installation.fallback_warning(error)
    where = " and in this shell" if loaded_meter() else f"; for your own, {installation.HOW_TO_ENABLE}"
    proved = f"passed its self-test, with a CUDA context of {format_size(context_bytes)}"
    return "Driver meter", True, f"{proved}; on in the clusters that gpuflow starts{where}"


def _packages() -> Iterator[Finding]:
    if find_spec("dask_cuda") is None:
        yield "dask-cuda", False, f"missing, so gpuflow cannot start a GPU cluster; {INSTALL_ADVICE}"
    else:
        yield "dask-cuda", True, "installed"


def _host_meter() -> Finding:
    from gpuflow.devices import host

    if host.ram_meter("") is None:
        return "NumPy meter", None, f"{host.NO_EXTENSION}; {host.BUILD_ADVICE}"
    return "NumPy meter", True, "numpy_allocator"
