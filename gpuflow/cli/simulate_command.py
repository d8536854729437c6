"""`gpuflow simulate`: a recorded run on other hardware, and under other policies."""

from collections import Counter
from typing import Any

import click

from gpuflow.cli.options import COUNT, json_option, run_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.errors import InputError
from gpuflow.settings import parse_size
from gpuflow.simulation import Result
from gpuflow.simulation.scenarios import POLICIES, Changes, Replay
from gpuflow.units import format_seconds, format_size

#: Thousands of tasks may fail, mostly with the same error.
_ERRORS_LISTED = 5


@click.command("simulate")
@store_option
@run_option
@click.option("--devices", type=COUNT, metavar="N", help="The number of devices.  [default: as recorded]")
@click.option("--capacity", metavar="SIZE", help="Each device's memory, such as 16GB.  [default: as recorded]")
@click.option("--threads", type=COUNT, metavar="N", help="Threads on each device or slice.  [default: as recorded]")
@click.option("--slices", type=COUNT, default=1, metavar="N", help="Cut each device into N equal MIG slices.")
@click.option("--device", metavar="NAME", help="Take the speed of this device, known from `calibrate`.")
@click.option(
    "--policy",
    "policies",
    type=click.Choice(list(POLICIES)),
    multiple=True,
    help="Simulate only this policy; may be repeated.  [default: all]",
)
@json_option
def main(
    store: str,
    run: str | None,
    devices: int | None,
    capacity: str | None,
    threads: int | None,
    slices: int,
    device: str | None,
    policies: tuple[str, ...],
    as_json: bool,
) -> None:
    """Estimate how a recorded run would go on other hardware, or under stock Dask.

    \b
        gpuflow simulate --devices 4 --capacity 16GB

    No task runs. The policy `gpuflow` knows what gpuflow knew when the run began, and `warm` has learned from the run
    too. The others are stock Dask: `one-per-device` with one thread, `threads` with a task on every thread, and `exact`
    with each task's true peak in `resources=`.
    """
    capacity_bytes = None if capacity is None else parse_size(capacity, "--capacity")
    if capacity_bytes is not None and capacity_bytes < slices:
        raise InputError(f"--capacity must leave each device more than 0 bytes, not {capacity!r}")
    replay = Replay(store, run, Changes(devices, capacity_bytes, threads, slices, device))
    recording = replay.recording
    alike = Counter((machine.capacity_bytes, machine.threads, device or machine.model) for machine in replay.machines)
    answer = {
        "simulated": True,
        "run_id": recording.run_id,
        "backend": recording.backend,
        "tasks": len(recording.rows),
        "recorded_makespan_s": recording.makespan_s,
        "devices": [
            {"count": count, "capacity_bytes": size_bytes, "threads": thread_count, "model": model}
            for (size_bytes, thread_count, model), count in alike.items()
        ],
        "policies": [_summary(name, replay.simulate(name)) for name in dict.fromkeys(policies or POLICIES)],
        "caveats": recording.caveats,
    }
    if as_json:
        print_json(answer)
    else:
        _print_tables(answer)


def _summary(policy: str, result: Result) -> dict[str, Any]:
    return {
        "policy": policy,
        **vars(result),
        "failed": len(result.errors),
        "errors": list(result.errors.values())[:_ERRORS_LISTED],
    }


def _print_tables(answer: dict[str, Any]) -> None:
    recorded_s = answer["recorded_makespan_s"]
    took = "" if recorded_s is None else f", which took {format_seconds(recorded_s)}"
    print_line(
        f"Simulated, not measured: the {answer['tasks']:,} tasks of {answer['backend']} run {answer['run_id']}{took}."
    )
    print_table(
        ["Devices", "Capacity", "Threads", "Model"],
        [[f"{d['count']:,}", format_size(d["capacity_bytes"]), d["threads"], d["model"]] for d in answer["devices"]],
    )
    print_table(
        ["Policy", "Simulated time", "Failed", "Over capacity", "Peak", "At once", "In slower memory", "Spilled"],
        [
            [
                each["policy"],
                format_seconds(each["makespan_s"]),
                each["failed"] + each["skipped"],
                each["overflows"],
                format_size(each["peak_bytes"]),
                each["most_running"],
                each["slowed"],
                format_size(each["spilled_bytes"]),
            ]
            for each in answer["policies"]
        ],
    )
    for each in answer["policies"]:
        print_line(f"{each['policy']}: {POLICIES[each['policy']]}.")
    notes = list(answer["caveats"])
    if any(each["overflows"] for each in answer["policies"]):
        notes.append("A task that went over its device's capacity would have failed on a GPU.")
    if any(each["slowed"] for each in answer["policies"]):
        notes.append("A task that went on in slower memory is timed as if that cost nothing.")
    for each in answer["policies"]:
        for reason, lacking in (("cores", "cores"), ("host_memory", "RAM")):
            if count := each["wait_reasons"].get(reason):
                notes.append(f"Under {each['policy']}, tasks that waited for their node's {lacking}: {count:,}.")
    if error := next((error for each in answer["policies"] for error in each["errors"]), None):
        notes.append(f"A time leaves out the tasks that failed and those that need them. The first: {error}")
    if notes:
        print_line()
    for note in notes:
        print_line(note)
