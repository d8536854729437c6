"""Recording from an event loop: callers only enqueue, and a thread keeps this process's journal."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from gpuflow.records import SCHEMAS, Row
from gpuflow.store.conversion import to_batch
from gpuflow.store.journal import (
    BEGUN,
    HEARTBEAT,
    LOST_ERROR,
    OWNER,
    Owner,
    Segment,
    encode_batch,
    encode_frame,
    find_journals,
    mark_abandoned,
    segment_path,
)
from gpuflow.store.layout import Layout, StorePath, as_store_error, reason
from gpuflow.store.parts import LOST_SUFFIX, prepare, warn_user
from gpuflow.store.runs import new_run_id

#: A kill may lose the last second of records, and a write takes some of that.
TICK_S = 0.4
#: Converting a slice holds the GIL for a few milliseconds.
SLICE_ROWS = 512
#: Bounds what a long queue puts in memory between two writes.
SLICES_PER_WRITE = 8
#: Reached only if the file system hangs.
MAX_QUEUED_ROWS = 250_000
#: A file system that hangs must not keep the interpreter from exiting.
EXIT_PATIENCE_S = 10.0
#: Far below the silence after which readers take a writer for gone.
HEARTBEAT_S = 1.0
#: Readers and the seal load a segment whole, and a seal takes several times its size of the scheduler's memory.
SEAL_BYTES = 4 * 2**20
#: Seals come at doubling intervals between these: plain readers see a short run soon, and a long one makes few files.
FIRST_SEAL_S, LONGEST_SEAL_S = 10.0, 300.0
#: What is held in memory while the disk refuses it.
MAX_PENDING_BYTES = 64 * 2**20


class JournalWriter:
    """The journal of this process. One thread uses it; a step that fails with `OSError` can be tried again."""

    def __init__(self, layout: Layout, warn: Callable[[str], None]) -> None:
        self.writer = new_run_id() + os.urandom(3).hex()
        self._layout = layout
        self._warn = warn
        self._created_at = time.monotonic()
        self._run_ids: set[str] = set()
        self._running: dict[str, Row] = {}
        #: The running attempts that are in no batch yet. Most end before they get into one.
        self._just_begun: dict[str, Row] = {}
        #: The records for which there was no room in memory either.
        self.dropped = 0
        #: How far the file system's clock is ahead of this node's.
        self._clock_offset_s = layout.now() - time.time()
        self._pending: list[tuple[str, pa.RecordBatch, bytes]] = []
        self._pending_bytes = 0
        self._unsealed: deque[Path] = deque()
        self._number = 0
        self._start_segment()

    @property
    def _path(self) -> Path:
        return segment_path(self._layout, self.writer, self._number)

    def add(self, records: Iterable[tuple[str, Row]]) -> None:
        """Convert records, each a topic and a row. Touches no file."""
        rows_of: dict[str, list[Row]] = {}
        for topic, row in records:
            if topic == BEGUN:
                self._running[row["attempt_id"]] = self._just_begun[row["attempt_id"]] = row
                continue
            if topic == "attempts" and isinstance(attempt_id := row.get("attempt_id"), str):
                self._running.pop(attempt_id, None)
                self._just_begun.pop(attempt_id, None)
            elif topic == "runs" and isinstance(run_id := row.get("run_id"), str):
                self._run_ids.add(run_id)
            rows_of.setdefault(topic, []).append(row)
        for table, rows in rows_of.items():
            self._hold(table, to_batch(table, rows, self._warn))

    def lose_running(self) -> None:
        self.add([("attempts", {**row, "status": "lost", "error": LOST_ERROR}) for row in self._running.values()])

    def write(self) -> None:
        """Put everything that was added on disk."""
        if self._just_begun:
            self._hold(BEGUN, to_batch("attempts", list(self._just_begun.values()), self._warn))
            self._just_begun.clear()
        if not self._pending and time.monotonic() - self._written_at < HEARTBEAT_S:
            return
        try:
            self._write_pending()
        except FileNotFoundError:
            self._replace_missing_segment()
            self._write_pending()

    def is_due(self) -> bool:
        patience_s = min(max(self._started_at - self._created_at, FIRST_SEAL_S), LONGEST_SEAL_S)
        return bool(self._unsealed) or self._size >= SEAL_BYTES or time.monotonic() - self._started_at >= patience_s

    def seal(self) -> None:
        """Turn what was written into Parquet, and go on in a new segment."""
        self._seal_finished_segments()  # first, so that a lasting failure does not pile up segments
        if self._has_rows:
            finished = self._path
            self._start_segment()
            self._unsealed.append(finished)
            self._seal_finished_segments()

    def finish(self) -> None:
        self._unsealed.append(self._path)
        self._seal_finished_segments()

    def abandon(self) -> None:
        """Give up what could not be written, and leave the rest for others to seal."""
        self.dropped += sum(len(batch) for topic, batch, _ in self._pending if topic != BEGUN)
        self._pending, self._pending_bytes = [], 0
        for path in {*self._unsealed, self._path}:
            with suppress(OSError):
                mark_abandoned(path)

    def _hold(self, topic: str, batch: pa.RecordBatch) -> None:
        if self._pending_bytes >= MAX_PENDING_BYTES:
            self._warn(f"records are being dropped: {self._layout.root} has been unwritable for too long")
            self.dropped += 0 if topic == BEGUN else len(batch)
            return
        frame = encode_batch(topic, batch, self._clock_offset_s)
        self._pending.append((topic, batch, frame))
        self._pending_bytes += 2 * len(frame)  # the batch is as large as its frame

    def _write_pending(self) -> None:
        data = b"".join(frame for _, _, frame in self._pending) or encode_frame(HEARTBEAT, b"", self._clock_offset_s)
        # Opened each time: that notices a removed folder, and NFS shows other hosts a file's data once it is closed.
        try:
            with self._path.open("r+b") as file:
                file.seek(self._size)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                self._clock_offset_s = os.fstat(file.fileno()).st_mtime - time.time()
        except OSError:
            with suppress(OSError):  # Whoever seals this segment must not find what a retry may put in the next.
                os.truncate(self._path, self._size)
            raise
        self._size += len(data)
        self._written_at = time.monotonic()
        self._has_rows |= any(topic != BEGUN for topic, _, _ in self._pending)
        self._pending, self._pending_bytes = [], 0

    def _start_segment(self) -> None:
        data = encode_frame(OWNER, Owner.this_process().encode(), self._clock_offset_s)
        for run_id in self._run_ids:
            data += encode_frame(HEARTBEAT, run_id.encode(errors="replace"), self._clock_offset_s)
        if running := list(self._running.values()):
            data += encode_batch(BEGUN, to_batch("attempts", running, self._warn), self._clock_offset_s)
        with self._layout.publishing(segment_path(self._layout, self.writer, self._number + 1)) as file:
            file.write(data)
        self._number += 1
        self._size = len(data)
        self._has_rows = False
        self._started_at = self._written_at = time.monotonic()

    def _replace_missing_segment(self) -> None:
        self._warn(f"the journal in {self._layout.root} was removed during the run; recording goes on in a new one")
        prepare(self._layout)
        # `gpuflow compact` may have taken this process for gone, as while it was suspended. Its attempts were not lost.
        self._layout.part("attempts", self._path.stem + LOST_SUFFIX).unlink(missing_ok=True)
        self._start_segment()

    def _seal_finished_segments(self) -> None:
        while self._unsealed:
            if self._unsealed[0].exists():
                Segment.load(self._unsealed[0]).seal(self._layout, self._warn)
                pa.default_memory_pool().release_unused()
            self._unsealed.popleft()


@dataclass
class _FlushRequest:
    seal: bool
    done: threading.Event = field(default_factory=threading.Event)


class StoreWriter:
    """Appends rows to a store. Only the constructor raises: later faults go to `warn`, once for each cause.

    `warn` is called from the writer's thread. Every method may be called from any thread.
    """

    def __init__(self, store: StorePath, warn: Callable[[str], None] | None = None) -> None:
        self._layout = Layout.at(store)
        self._warn = warn or warn_user
        self._warned: set[str] = set()
        self._queued_warnings: set[str] = set()
        self._records: deque[tuple[str, Row]] = deque()
        self._flushes: deque[_FlushRequest] = deque()
        self._wake = threading.Event()
        self._closing = False
        self._refused = 0
        with as_store_error(f"cannot write to the store {self._layout.root}"):
            prepare(self._layout)
            self._journal = JournalWriter(self._layout, self._warn_once)
        # Arrow imports pandas on its first conversion, which fails if that comes only as the interpreter exits.
        to_batch("runs", [{}], self._warn_once)
        # Daemons, so that a hung file system cannot keep the interpreter alive.
        self._recovery = threading.Thread(target=self._recover, name="gpuflow-store-recovery", daemon=True)
        self._thread = threading.Thread(target=self._run, name="gpuflow-store", daemon=True)
        self._recovery.start()
        self._thread.start()
        atexit.register(self._close_at_exit)

    @property
    def lost_records(self) -> int:
        return self._journal.dropped + self._refused

    def append(self, table: str, row: Row) -> None:
        """Record a row, which the caller must not change afterwards. It ends a begun attempt of the same id."""
        if isinstance(table, str) and table in SCHEMAS and isinstance(row, dict):
            self._enqueue(table, row)
        else:
            self._queued_warnings.add("a record was dropped: it is not a row of any table")

    def begin(self, row: Row) -> None:
        """Note that an attempt has started. Unless it is appended later, it becomes a row of status `lost`."""
        if isinstance(row, dict) and isinstance(row.get("attempt_id"), str):
            self._enqueue(BEGUN, row)
        else:
            self._queued_warnings.add("the start of an attempt was dropped: it has no attempt_id")

    def flush(self, *, seal: bool = False) -> None:
        """Wait until every row so far is in the journal, or with `seal` in Parquet, or until that has failed."""
        if threading.current_thread() in (self._thread, self._recovery):
            return
        if seal:
            self._recovery.join()
        request = _FlushRequest(seal)
        self._flushes.append(request)
        self._wake.set()
        while self._thread.is_alive() and not request.done.wait(0.05):
            pass

    def close(self) -> None:
        """Seal everything. Attempts that have not ended are recorded as lost, and later rows are ignored."""
        self._close(timeout_s=None)
        atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        self._close(EXIT_PATIENCE_S)

    def _close(self, timeout_s: float | None) -> None:
        self._closing = True
        self._wake.set()
        if threading.current_thread() not in (self._thread, self._recovery):
            self._thread.join(timeout_s)

    def _enqueue(self, topic: str, row: Row) -> None:
        if len(self._records) >= MAX_QUEUED_ROWS:
            self._queued_warnings.add(f"records are being dropped: {self._layout.root} does not keep up")
            self._refused += topic != BEGUN
        elif not self._closing:
            self._records.append((topic, row))

    def _run(self) -> None:
        while not self._closing:
            self._wake.wait(TICK_S)
            self._wake.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            if self._drain() and any(request.seal for request in flushes):
                self._try(self._journal.seal)
            for request in flushes:
                request.done.set()
        self._drain()
        self._journal.lose_running()
        self._try(self._journal.write)
        self._recovery.join()  # Our journal keeps `gpuflow compact` away until the recovery is over.
        if not (self._try(self._journal.write) and self._try(self._journal.finish)):
            self._journal.abandon()
        self._report_loss()

    def _report_loss(self) -> None:
        if count := self.lost_records:
            root = self._layout.root
            self._warn_once(f"{count:,} of this run's records are lost: they could not be written to {root}")

    def _drain(self) -> bool:
        """Journal what is queued now. Says whether all of it reached the disk."""
        while self._queued_warnings:
            self._warn_once(self._queued_warnings.pop())
        remaining = len(self._records)
        while True:
            for _ in range(SLICES_PER_WRITE):
                count = min(remaining, SLICE_ROWS)
                remaining -= count
                self._try(self._journal.add, [self._records.popleft() for _ in range(count)])
            written = self._try(self._journal.write)
            if written and self._journal.is_due():
                self._try(self._journal.seal)
            if not remaining:
                if written:
                    self._report_loss()
                return written

    def _recover(self) -> None:
        try:
            for journal in find_journals(self._layout, other_than=self._journal.writer):
                if journal.is_running is False:
                    journal.seal(self._warn_once)
        except Exception as error:
            self._warn_once(f"cannot convert an earlier run's journal in {self._layout.root}: {reason(error)}")

    def _try(self, step: Callable[..., None], *arguments: object) -> bool:
        try:
            step(*arguments)
        except Exception as error:  # Whatever goes wrong here, the computation and this thread go on.
            self._warn_once(f"cannot write to the store {self._layout.root}: {reason(error)}; the run goes on")
            if isinstance(error, FileNotFoundError):
                with suppress(OSError):
                    prepare(self._layout)
            return False
        return True

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            with suppress(Exception):  # as under `-W error`
                self._warn(message)
