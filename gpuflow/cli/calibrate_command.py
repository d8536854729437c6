"""`gpuflow calibrate`."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click
import dask.config
from dask.utils import parse_bytes

from gpuflow.cli.options import backend_option, json_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.errors import InputError
from gpuflow.models.analytical import Catalogue, Hardware
from gpuflow.models.analytical.hardware import UNIT_OF
from gpuflow.records import Row
from gpuflow.settings import Settings
from gpuflow.store import write_sealed
from gpuflow.units import format_seconds, format_size

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_TIMEOUT_S = 15


@click.command("calibrate")
@store_option
@backend_option
@click.option("--scheduler", metavar="ADDRESS", help="Measure this cluster: an address or a scheduler file.")
@click.option("--device", metavar="NAME", help="Measure nothing, and save the rates below under this name.")
@click.option("--fp32", metavar="RATE", help="Single-precision operations a second, such as 67T.")
@click.option("--fp64", metavar="RATE", help="Double-precision operations a second.  [default: half of --fp32]")
@click.option("--memory-bandwidth", metavar="RATE", help="Of the device's memory, such as 3.35TB/s.")
@click.option("--host-bandwidth", metavar="RATE", help="Between RAM and the device, each way.")
@click.option("--network-bandwidth", metavar="RATE", help="Between workers.")
@json_option
def main(
    store: str, backend: str | None, scheduler: str | None, device: str | None, as_json: bool, **stated: str | None
) -> None:
    """Measure how fast this hardware is, so that predicted times suit it.

    \b
        gpuflow calibrate
        gpuflow calibrate --device next --memory-bandwidth 8TB/s --fp32 80T

    It times arithmetic, memory, copies to and from the GPU, and the network, so run it on idle devices. The second form
    describes a device that you do not have, for `predict --device` and `simulate --device`.
    """
    from gpuflow.tuning import calibration

    settings, rates = Settings.load(store=store, backend=backend), _rates(stated)
    if (device is not None or rates) and not (device and device.strip() and "memory" in rates and not scheduler):
        raise InputError("to describe a device, give --device NAME and at least --memory-bandwidth, and no --scheduler")
    if device:
        found = calibration.state("host" if backend == "host" else "cuda", device.strip(), rates)
    else:
        write_sealed(store, "calibration", {})  # a store that cannot be written fails now, not after the benchmarks
        with _client(scheduler, settings.backend) as client:
            found = calibration.measure(client, settings.backend)
    calibration.keep(store, found)

    devices = Catalogue({**event, "event": "calibration"} for event in found.events).devices()
    parts = [row for hardware in devices for row in _summaries(hardware)]
    if as_json:
        print_json(parts)
        return
    print_table(
        ["Device", "Backend", "Part", "From", "Latency", "Rate when large"],
        [(*(row[name] for name in ("model", "backend", "part", "method")), *_figures(row)) for row in parts],
    )
    if any(event["extra"].get("between_hosts") is False for event in found.events):
        print_line("The network was timed within one host. For the link between hosts, give --scheduler.")
    print_line(f"Saved in {store}.")


@contextmanager
def _client(scheduler: str | None, backend: str) -> Iterator["Client"]:
    from distributed import Client

    from gpuflow.devices.discovery import find_gpus
    from gpuflow.launch.connecting import connect
    from gpuflow.launch.local import local_cluster

    scheduler = scheduler or dask.config.get("scheduler-address", None)
    if scheduler is None:
        # The network needs two workers.
        gpus = [] if backend == "host" else find_gpus()
        is_enough = len(gpus) > 1 or any(gpu.is_exclusive_process for gpu in gpus)
        sizes: dict[str, Any] = {"workers_per_device": 1 if is_enough else 2} if gpus else {"n_workers": 2}
        with (
            local_cluster(**sizes, threads_per_worker=1, backend=backend, dashboard_address=None) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client
    else:
        with connect(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False) as client:
            yield client


def _rates(stated: dict[str, str | None]) -> dict[str, float]:
    parts_of = {
        "fp32": ["fp32"],
        "fp64": ["fp64"],
        "memory_bandwidth": ["memory"],
        "host_bandwidth": ["host_to_device", "device_to_host"],
        "network_bandwidth": ["network"],
    }
    rates = {part: _rate(text, name) for name, text in stated.items() if text is not None for part in parts_of[name]}
    if "fp32" in rates:
        rates.setdefault("fp64", rates["fp32"] / 2)
    return rates


def _rate(text: str, name: str) -> float:
    """Such as 67T, 67 TFLOPS, 6.7e13, 3.35TB/s, or in bits 100Gb/s."""
    amount = re.sub(r"(?i)\s*(flops?)?(/s|ps)?$", "", text.strip())
    is_in_bits = bool(re.search(r"([kKMGT]i?b|bit)$", amount))
    try:
        rate = parse_bytes(re.sub(r"bit$", "b", amount)) / (8 if is_in_bits else 1) if re.match(r"[\d.]", amount) else 0
    except (ValueError, OverflowError):
        rate = 0
    if not 0 < rate < math.inf:
        raise InputError(f"--{name.replace('_', '-')} must be a rate above 0 such as 900GB/s or 67T, not {text!r}")
    return rate


def _summaries(hardware: Hardware) -> Iterator[Row]:
    typical = Hardware.typical(hardware.backend).curves
    for part, curve in hardware.curves.items():
        method = "measured" if curve.way == "objective" else "typical" if curve is typical.get(part) else "stated"
        largest = curve.amounts[-1]
        yield {
            "model": hardware.model,
            "backend": hardware.backend,
            "part": part,
            "method": method,
            "latency_s": curve(0),
            "rate_per_s": largest / (curve(largest) - curve(0) or curve(0)),
            "unit": UNIT_OF[part],
        }


def _figures(row: Row) -> tuple[str, str]:
    rate = format_size(row["rate_per_s"]).removesuffix("B") + row["unit"]
    return format_seconds(row["latency_s"]), f"{rate}/s"
