"""A cluster's micro-benchmarks, or a device's stated rates, kept in a store as `calibration` events."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from distributed import Client

from gpuflow.cluster.provenance import run_row
from gpuflow.errors import ClusterError, DeviceError, GpuflowError
from gpuflow.models.analytical import Curve, calibration_extra
from gpuflow.records import Row
from gpuflow.store import new_run_id, write_sealed
from gpuflow.tuning import microbenchmarks

T = TypeVar("T")

#: A device's benchmarks take seconds, so a worker that is silent for this long has hung.
_LONGEST_STEP_S = 300


class Calibration(NamedTuple):
    """Rows on their way into a store, without their run's id."""

    events: list[Row]
    devices: list[Row]


def measure(client: Client, backend: str) -> Calibration:
    """Time one device of each model, one after another, and its link to the farthest other worker."""
    addresses = sorted(client.nthreads())
    devices = {address: _on_worker(client, address, microbenchmarks.describe_device, backend) for address in addresses}
    if not devices:
        raise ClusterError("the cluster has no workers to calibrate")
    examples = {(info.backend, str(info.model)): address for address, info in reversed(devices.items())}
    calibration = Calibration([], [])
    for (its_backend, model), address in examples.items():
        info = devices[address]
        timings = _on_worker(client, address, microbenchmarks.time_device, its_backend)
        peer = max(sorted(devices.keys() - {address}), key=lambda other: devices[other].host != info.host, default=None)
        if peer and (echoes := client.run(microbenchmarks.time_network, peer, workers=[address])[address]):
            timings["network"] = echoes
        for part, pairs in timings.items():
            extra = calibration_extra(its_backend, model, part, timings=pairs)
            if part == "network":
                extra["between_hosts"] = devices[str(peer)].host != info.host
            calibration.events.append({"message": part, "worker": address, "device_id": info.device_id, "extra": extra})
        columns = ("device_id", "backend", "uuid", "model", "total_bytes", "host")
        calibration.devices.append({name: getattr(info, name) for name in columns})
    return calibration


def state(backend: str, model: str, rates_per_s: Mapping[str, float]) -> Calibration:
    """Describe a device that is not at hand, by the rates of some of its parts."""
    for part, rate in rates_per_s.items():
        Curve.stated(part, rate)
    extras = (calibration_extra(backend, model, part, rate_per_s=rate) for part, rate in rates_per_s.items())
    return Calibration([{"message": extra["part"], "extra": extra} for extra in extras], [])


def keep(store: str, calibration: Calibration) -> None:
    run_id, now = new_run_id(), time.time()
    ended = {"event": "run_ended", "message": "ok", "extra": {"outcome": "ok"}}
    tables: Mapping[str, Sequence[Row]] = {
        "runs": [{**run_row("calibration"), "source": "calibration", "started_at": now}],
        "events": [{"event": "calibration", "time": now, **event} for event in (*calibration.events, ended)],
        "devices": calibration.devices,
    }
    write_sealed(store, run_id, {name: [{**row, "run_id": run_id} for row in rows] for name, rows in tables.items()})


def _on_worker(client: Client, address: str, function: Callable[..., T], *arguments: object) -> T:
    try:
        future = client.submit(function, *arguments, workers=[address], pure=False)
        return future.result(timeout=_LONGEST_STEP_S)
    except GpuflowError:
        raise
    except Exception as error:
        raise DeviceError(f"calibration failed on worker {address}: {error!r:.300}") from error
