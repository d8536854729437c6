"""Naming runs, and finding the one that a user means."""

import secrets
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

import pyarrow.compute as pc

from gpuflow.errors import InputError
from gpuflow.store.journal import find_journals
from gpuflow.store.layout import Layout, StorePath, as_store_error
from gpuflow.store.reading import read

_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"  # Crockford's base 32
#: A message stays one line.
_MAX_LISTED = 5


class _IdClock:
    """Milliseconds that never repeat in a process, so that its ids sort in the order in which they were made."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_ms = 0

    def next_ms(self) -> int:
        with self._lock:
            self._last_ms = max(self._last_ms + 1, time.time_ns() // 10**6)
            return self._last_ms


_CLOCK = _IdClock()


def new_run_id() -> str:
    """Such as `261225-121956-4kx7m`: the date and time in UTC, then two digits of milliseconds and three of chance."""
    seconds, milliseconds = divmod(_CLOCK.next_ms(), 1000)
    digits = [*divmod(milliseconds, len(_DIGITS)), *(secrets.randbelow(len(_DIGITS)) for _ in range(3))]
    return f"{datetime.fromtimestamp(seconds, UTC):%y%m%d-%H%M%S}-{''.join(_DIGITS[digit] for digit in digits)}"


def live_runs(store: StorePath) -> set[str]:
    """The runs that are being recorded now."""
    layout = Layout.existing(store)
    with as_store_error(f"cannot read the store {layout.root}"):
        run_ids: set[str] = set()
        for journal in find_journals(layout):
            with suppress(PermissionError, IsADirectoryError):
                run_ids.update(*(segment.run_ids() for segment in journal.segments() if not journal.is_gone()))
        return run_ids


def resolve_run(store: StorePath, run: str | None = None) -> str:
    """The full id for an id or its unique start. For None, the latest run in which there is work to see."""
    runs = read(store, "runs", columns=["run_id", "started_at", "source"]).to_pylist()
    runs.sort(key=lambda row: (row["started_at"] or datetime.min.replace(tzinfo=UTC), row["run_id"] or ""))
    described = [row["run_id"] for row in runs if row["run_id"]]
    if run in described:
        return str(run)
    with_work = set(pc.unique(read(store, columns=["run_id"])["run_id"]).drop_null().to_pylist()) | live_runs(store)
    oldest_first: list[str] = list(dict.fromkeys([*sorted(with_work.difference(described)), *described]))
    if not oldest_first:
        raise InputError(f"the store {store} holds no runs yet")
    if run is not None:
        return _match(run, oldest_first, store)
    calibrations = {row["run_id"] for row in runs if row["source"] == "calibration"}
    return max(reversed(oldest_first), key=lambda run_id: (run_id in with_work, run_id not in calibrations))


def _match(start: str, oldest_first: list[str], store: StorePath) -> str:
    matches = [start] if start in oldest_first else [run_id for run_id in oldest_first if run_id.startswith(start)]
    if not matches:
        raise InputError(f"the store {store} has no run {start!r}; its latest is {oldest_first[-1]}")
    if len(matches) > 1:
        listed = ", ".join(matches[-_MAX_LISTED:]) + (" and others" if len(matches) > _MAX_LISTED else "")
        raise InputError(f"{start!r} is the start of {len(matches)} runs: {listed}")
    return matches[0]
