"""What the driver meter adds to an allocation and to a kernel launch, on the first visible GPU.

    python -m benchmarks.driver_meter_cost

It times the same calls in processes with and without the meter. The allocations are stream-ordered, the fastest kind.
"""

import json
import os
import subprocess
import sys
import timeit
from collections.abc import Mapping
from pathlib import Path

import click
import numpy as np

from benchmarks.harness import interleaved, output_option, write_results
from gpuflow.cli.output import print_table
from gpuflow.devices import LimitAction, visible_gpus
from gpuflow.devices.driver import installation
from gpuflow.devices.driver.accounts import DriverAccount, loaded_meter
from gpuflow.errors import DeviceError

_CALLS, _BATCHES, _PROCESSES = 2000, 15, 2
_TIMEOUT_S = 120


def time_calls() -> None:
    """In a child process: print the least time of each call."""
    import cupy
    from cupy.cuda import runtime

    if meter := loaded_meter():
        account = DriverAccount.open(2**30, lambda _: LimitAction.REFUSE)
        meter.bind_thread(account.address)
    kernel = cupy.RawKernel('extern "C" __global__ void nothing(int) {}', "nothing")
    calls = {
        "allocation_and_free_s": lambda: runtime.freeAsync(runtime.mallocAsync(4096, 0), 0),
        "launch_s": lambda: kernel((1,), (1,), (np.int32(0),)),
    }
    times_s = {
        name: min(timeit.repeat(call, runtime.deviceSynchronize, number=_CALLS, repeat=_BATCHES)) / _CALLS
        for name, call in calls.items()
    }
    print(json.dumps({"is_metered": meter is not None, **times_s}))


def _in_child(environment: Mapping[str, str], *, is_metered: bool) -> dict[str, float]:
    command = [sys.executable, "-c", f"from {__spec__.name} import time_calls; time_calls()"]
    times_s: dict[str, float] = json.loads(subprocess.check_output(command, env=environment, timeout=_TIMEOUT_S))
    if times_s.pop("is_metered") != is_metered:
        raise DeviceError("the meter did not load" if is_metered else "run this without the meter on LD_LIBRARY_PATH")
    return times_s


@click.command(help=__doc__)
@output_option
def main(output: Path | None) -> None:
    try:
        if not visible_gpus():
            raise DeviceError("this benchmark measures a GPU, and none is visible")
        metered = {**os.environ, **installation.install().variables(os.environ)}
        rivals = {
            "without": lambda _: _in_child(os.environ, is_metered=False),
            "with": lambda _: _in_child(metered, is_metered=True),
        }
        runs = interleaved(rivals, _PROCESSES)
    except DeviceError as error:
        raise click.ClickException(str(error)) from None
    figures = {}
    for call in runs["with"][0]:
        without_s, with_s = (min(run[call] for run in runs[rival]) for rival in rivals)
        figures[call] = {"without": without_s, "with": with_s, "added": with_s - without_s}
    rows = [[call[:-2].replace("_", " "), *(f"{1e6 * s:.2f}" for s in own.values())] for call, own in figures.items()]
    print_table(["Call", "Without, µs", "With, µs", "Added, µs"], rows)
    write_results(output, figures)


if __name__ == "__main__":
    main()
