"""Records on disk: a journal for each writer, sealed into immutable Parquet. See `docs/reference/store.md`."""

from gpuflow.store.compaction import compact
from gpuflow.store.history import History, recent_attempts
from gpuflow.store.parts import write_sealed
from gpuflow.store.reading import read
from gpuflow.store.runs import live_runs, new_run_id, resolve_run
from gpuflow.store.writer import StoreWriter

__all__ = [
    "History",
    "StoreWriter",
    "compact",
    "live_runs",
    "new_run_id",
    "read",
    "recent_attempts",
    "resolve_run",
    "write_sealed",
]
