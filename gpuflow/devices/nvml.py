"""Everything that gpuflow asks of NVML. None of it creates a CUDA context."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pynvml

from gpuflow.errors import DeviceError

T = TypeVar("T")

#: Hopper's device-wide counters by NVML's ids. NVML gives them in percent; they are recorded as fractions.
_GPM_METRICS = {
    2: "sm_active",
    3: "sm_occupancy",
    4: "integer_active",
    5: "tensor_active",
    10: "dram_bandwidth",
    11: "fp64_active",
    12: "fp32_active",
    13: "fp16_active",
}
#: NVML wants its two samples more than 0.1 s apart.
_GPM_INTERVAL_S = 0.2

#: How NVML says that a device or driver lacks a counter. It may also say so in passing, of one that it has.
_ABSENT = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_NoPermission)


class NoDriver(DeviceError):
    """The machine has no NVIDIA driver at all."""


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG instance of one."""

    uuid: str
    #: The card's.
    index: int
    pci_bus_id: str | None
    model: str | None
    compute_capability: str | None
    total_bytes: int | None
    handle: Any = field(compare=False, repr=False)
    card_uuid: str = ""
    #: None unless it is a card in MIG mode, where only its instances can compute.
    instances: "tuple[Gpu, ...] | None" = None
    #: Only one process at a time may have a context on it. False where NVML does not tell.
    is_exclusive_process: bool = False

    @property
    def is_instance(self) -> bool:
        return self.uuid != self.card_uuid


def cards() -> list[Gpu]:
    """The cards that this process may open, in PCI order."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        raise NoDriver(f"no NVIDIA driver was found ({error})") from None
    except pynvml.NVMLError as error:
        raise DeviceError(f"the NVIDIA driver does not answer (NVML: {error})") from None
    found, failure = [], None
    for index in range(count):
        try:
            found.append(_card(index))
        except pynvml.NVMLError_NoPermission:
            continue  # Another job's card.
        except pynvml.NVMLError as error:
            failure = error
    if failure is not None and not found:
        raise DeviceError(f"no GPU can be opened (NVML: {failure})")
    return found


def driver_version() -> str | None:
    return _or_none(pynvml.nvmlSystemGetDriverVersion)


def _card(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    bus_id = _or_none(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId)
    capability = _or_none(lambda: "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)))

    def describe(handle: Any, instances: tuple[Gpu, ...] | None = None) -> Gpu:
        model = _or_none(lambda: pynvml.nvmlDeviceGetName(handle))
        total_bytes = _or_none(lambda: int(pynvml.nvmlDeviceGetMemoryInfo(handle).total))
        own_uuid = pynvml.nvmlDeviceGetUUID(handle)
        mode = _or_none(lambda: pynvml.nvmlDeviceGetComputeMode(handle))
        is_exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        return Gpu(own_uuid, index, bus_id, model, capability, total_bytes, handle, uuid, instances, is_exclusive)

    if _or_none(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0]) != pynvml.NVML_DEVICE_MIG_ENABLE:
        return describe(handle)
    return describe(handle, tuple(map(describe, _instance_handles(handle))))


def _instance_handles(card: Any) -> Iterator[Any]:
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)


def _or_none(query: Callable[[], T]) -> T | None:
    try:
        return query()
    except Exception:  # where the driver is older than pynvml, some calls raise no `NVMLError`
        return None


class Sensors:
    """One GPU's counters. One that it lacks reads as None; one that fails warns once, too. Both are tried again.

    A GPU without a handle, which only CUDA knows of, lacks them all.
    """

    def __init__(self, gpu: Gpu, warn: Callable[[str], None]) -> None:
        self._gpu = gpu
        self._warn = warn
        self._has_warned = False
        self._has_worked: set[str] = set()
        self._unread: set[str] = set()
        if gpu.is_instance:
            # These belong to the whole card, which other people's instances share.
            self._unread |= {"power", "energy", "utilisation", "activity"}
        self._gpm_lock = threading.Lock()
        self._gpm_samples: list[Any] = []
        self._gpm_sampled_at_s: float | None = None

    def free_bytes(self) -> int | None:
        return self._read("memory", lambda handle: int(pynvml.nvmlDeviceGetMemoryInfo(handle).free))

    def power_w(self) -> float | None:
        return self._read("power", lambda handle: float(pynvml.nvmlDeviceGetPowerUsage(handle) / 1000))

    def energy_j(self) -> float | None:
        return self._read("energy", lambda handle: float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000))

    def utilisation(self) -> float | None:
        return self._read("utilisation", lambda handle: float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100))

    def processes(self) -> dict[int, int | None] | None:
        """Device bytes by process id. In a container the ids may be the host's, and the sizes unknown."""
        own = self._read("processes", pynvml.nvmlDeviceGetComputeRunningProcesses)
        if own is None:
            return None
        return {process.pid: process.usedGpuMemory or None for process in (*own, *self._mps_clients())}

    def has_mps_clients(self) -> bool | None:
        return None if self._gpu.handle is None else bool(self._mps_clients())

    def activity(self) -> dict[str, float]:
        """How busy each kind of unit has been since the last reading, where the card counts that."""
        with self._gpm_lock:
            return self._read("activity", self._read_gpm) or {}

    def close(self) -> None:
        with self._gpm_lock:
            self._unread.add("activity")
            while self._gpm_samples:
                _or_none(lambda: pynvml.nvmlGpmSampleFree(self._gpm_samples.pop()))

    def _mps_clients(self) -> list[Any]:
        return _or_none(lambda: pynvml.nvmlDeviceGetMPSComputeRunningProcesses(self._gpu.handle)) or []

    def _read(self, counter: str, query: Callable[[Any], T]) -> T | None:
        if counter in self._unread or self._gpu.handle is None:
            return None
        try:
            value = query(self._gpu.handle)
        except Exception as error:
            is_lacking = isinstance(error, _ABSENT) and counter not in self._has_worked
            if not (is_lacking or self._has_warned):
                self._has_warned = True
                self._warn(f"NVML cannot read the {counter} of {self._gpu.uuid} ({error}); it is recorded as unknown")
            return None
        self._has_worked.add(counter)
        return value

    def _read_gpm(self, handle: Any) -> dict[str, float]:
        now_s, previous_s = time.monotonic(), self._gpm_sampled_at_s
        if previous_s is not None and now_s - previous_s < _GPM_INTERVAL_S:
            return {}
        if not self._gpm_samples:
            if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            self._gpm_samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        pynvml.nvmlGpmSampleGet(handle, self._gpm_samples[0])
        self._gpm_samples.reverse()
        self._gpm_sampled_at_s = now_s
        if previous_s is None:
            return {}
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = len(_GPM_METRICS)
        request.sample1, request.sample2 = self._gpm_samples
        for metric, metric_id in zip(request.metrics, _GPM_METRICS, strict=False):
            metric.metricId = metric_id
        pynvml.nvmlGpmMetricsGet(request)
        return {
            name: metric.value / 100
            for metric, name in zip(request.metrics, _GPM_METRICS.values(), strict=False)
            if metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 100
        }
