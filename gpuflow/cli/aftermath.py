"""What `gpuflow run` adds to a run's records once it has ended, and what it then reads back for its summary."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpuflow.analysis.breakdown import breakdown
from gpuflow.analysis.loader import RecordedRun
from gpuflow.errors import GpuflowError
from gpuflow.simulation.verdict import verdict_on
from gpuflow.store import write_sealed


class LaunchClock:
    """Times what comes before a run begins. Make it just before the script starts."""

    def __init__(self) -> None:
        self._script_began_at = time.time()
        # Until now Python has been importing, so its processor time is close to the age of the process.
        self._launched_at = self._script_began_at - time.thread_time()
        self._script_s: float | None = None

    def note_cluster_wanted(self) -> None:
        self._script_s = time.time() - self._script_began_at

    def record(self, snapshots: Sequence[Mapping[str, Any]]) -> None:
        """With the script's first run. A store that takes no more has been warned of already."""
        if snapshots and os.path.isdir(store := snapshots[0]["store"]):  # the script's scheduler may be elsewhere
            run_id = snapshots[0]["run_id"]
            row = {"run_id": run_id, "time": self._launched_at, "event": "launched"}
            with suppress(GpuflowError):
                write_sealed(store, f"{run_id}-launched", {"events": [row | {"extra": {"script_s": self._script_s}}]})


def opening_sentences(store: str, run_id: str) -> list[str]:
    """The verdict and where the time went. Neither is worth the script's exit code."""
    try:
        run = RecordedRun(store, run_id)
        verdict, spent = verdict_on(run), breakdown(run)
    except GpuflowError:  # the store is on another machine
        return []
    except Exception as error:
        return [f"gpuflow could not estimate whether it helped: {error!r}"]
    return [*([verdict.headline, *verdict.caveats] if verdict else ()), *(spent.sentences if spent else ())]
