"""What a script's runs look like on the terminal, while they go on and when they end. All of it goes to stderr."""

import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from rich.console import Console
from rich.live import Live

from gpuflow.analysis.vocabulary import peak_words, status_label
from gpuflow.cli.aftermath import opening_sentences
from gpuflow.cli.output import plain, print_line, print_table
from gpuflow.units import format_energy, format_seconds, format_size

Snapshot: TypeAlias = dict[str, Any]

_REDRAW_S = 0.5
#: In a log, the pause between lines doubles from the first of these to the second.
_LOG_PAUSES_S = (5.0, 600.0)
_FUNCTIONS_SHOWN = 10
_DEVICES_SHOWN = 8


@contextmanager
def showing_progress(snapshots: Callable[[], list[Snapshot]]) -> Iterator[None]:
    console, done = Console(stderr=True), threading.Event()
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())

    def follow() -> None:
        pause_s = _REDRAW_S if console.is_terminal else _LOG_PAUSES_S[0]
        while not done.wait(pause_s):
            if not (latest := snapshots()) or done.is_set():
                continue
            if console.is_terminal:
                live.start()
                live.update(plain(_progress_line(latest[-1])), refresh=True)
            else:
                print_line(_progress_line(latest[-1]), stderr=True)
                pause_s = min(2 * pause_s, _LOG_PAUSES_S[1])

    thread = threading.Thread(target=follow, name="gpuflow-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_LOG_PAUSES_S[0])
        live.stop()


def print_summaries(snapshots: list[Snapshot], *, interrupted_by: str | None = None, hints: Sequence[str] = ()) -> None:
    worked = [snapshot for snapshot in snapshots if snapshot["attempts"]]
    for snapshot in worked:
        # Only the last run is judged, and none after a signal, so that the end is never slow.
        is_judged = snapshot is worked[-1] and not interrupted_by
        opening = opening_sentences(snapshot["store"], snapshot["run_id"]) if is_judged else []
        _print_summary(snapshot, opening, is_interrupted=bool(interrupted_by) and snapshot is snapshots[-1])
    if interrupted_by:
        print_line(f"The script was interrupted by {interrupted_by} before it had finished.", stderr=True)
    elif not worked:
        print_line("gpuflow saw no Dask tasks.", stderr=True)
    for hint in hints:
        print_line(hint, stderr=True)


def _progress_line(snapshot: Snapshot) -> str:
    devices = snapshot["devices"]
    used, capacity = (format_size(sum(each[name] for each in devices)) for name in ("used_bytes", "capacity_bytes"))
    return (
        f"gpuflow {format_seconds(snapshot['elapsed_s'])}: {snapshot['attempts'].get('ok', 0):,} done, "
        f"{snapshot['running']:,} running, {snapshot['waiting']:,} waiting; {used} of {capacity} in use"
    )


def _print_summary(snapshot: Snapshot, opening: Sequence[str], *, is_interrupted: bool) -> None:
    statuses = ", ".join(f"{count:,} {status_label(status)}" for status, count in snapshot["attempts"].items())
    title = f"gpuflow run {snapshot['run_id']}{' (interrupted)' if is_interrupted else ''}"
    print_line(f"\n{title}: {statuses} in {format_seconds(snapshot['elapsed_s'])}", stderr=True)
    for sentence in opening:
        print_line(sentence, stderr=True)
    functions = sorted(snapshot["functions"], key=lambda totals: -totals["seconds"])[:_FUNCTIONS_SHOWN]
    print_table(
        ["Function", "Attempts", "Task time", "Highest peak", "With a prediction"],
        [
            (
                totals["function"],
                f"{totals['attempts']:,}",
                format_seconds(totals["seconds"]),
                peak_words(totals["max_peak_bytes"], totals["max_peak_is_lower_bound"]),
                f"{totals['predicted']:,}",
            )
            for totals in functions
        ],
        stderr=True,
    )
    for device in snapshot["devices"][:_DEVICES_SHOWN]:
        energy = "" if device["energy_j"] is None else f", {format_energy(device['energy_j'])}"
        print_line(
            f"Device {device['device_id']} ({device['model'] or device['backend']}, "
            f"{format_size(device['capacity_bytes'])}): at most {device['most_running']} at once{energy}",
            stderr=True,
        )
    print_line(f"More: gpuflow show --store {shlex.quote(snapshot['store'])} --run {snapshot['run_id']}", stderr=True)
