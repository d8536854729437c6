"""What `gpuflow calibrate` left in the store, for placing a live run."""

import dataclasses
import os
import statistics
from collections.abc import Callable

import pyarrow.compute as pc

from gpuflow.models.analytical import Catalogue, Hardware, corrected_network
from gpuflow.placement import Device, Estimate, Task
from gpuflow.store import read

#: About one round trip between workers, until a calibration says better.
_NETWORK_LATENCY_S = 0.002


class Calibrations:
    """Reads the store, so make it off the loop. `bandwidth` is Dask's running figure, in bytes a second."""

    def __init__(self, store: str | None, bandwidth: Callable[[], float], warn: Callable[[str], None]) -> None:
        self._bandwidth = bandwidth
        self._catalogue = catalogue = _load(store, warn)
        self._links = {backend: corrected_network(catalogue.hardware(backend)) for backend in ("host", "cuda")}
        self._link = self._links["host"]
        #: The calibrated models of GPU that the run has.
        self._gpus: dict[str | None, Hardware] = {}

    def note_device(self, device: Device) -> None:
        if device.backend == "cuda":
            self._link = self._links["cuda"]
            if device.model and (hardware := self._catalogue.hardware("cuda", device.model)).model:
                self._gpus[device.model] = hardware

    def transfer_s(self, size_bytes: int) -> float:
        if self._link.way == "objective":
            return self._link(size_bytes)
        return _NETWORK_LATENCY_S + size_bytes / self._bandwidth()

    def adjusted(self, estimate: Estimate | None, task: Task, device: Device) -> Estimate | None:
        """A kind's duration is learned over all GPUs together. This gives each model its own, by the roofline."""
        if len(self._gpus) < 2 or device.model not in self._gpus or estimate is None or estimate.duration_s is None:
            return estimate
        traffic_bytes = task.input_bytes + estimate.likely_bytes
        seconds = {model: hardware.compute_s(traffic_bytes) for model, hardware in self._gpus.items()}
        share = seconds[device.model] / statistics.fmean(seconds.values())
        return dataclasses.replace(estimate, duration_s=estimate.duration_s * share)


def _load(store: str | None, warn: Callable[[str], None]) -> Catalogue:
    if store is None or not os.path.isdir(store):
        return Catalogue()
    try:
        events = read(store, "events", columns=["event", "time", "extra"])
        return Catalogue(events.filter(pc.equal(events["event"], "calibration")).to_pylist())
    except Exception as error:
        warn(f"the store's calibrations could not be read, so this run goes without them: {error}")
        return Catalogue()
