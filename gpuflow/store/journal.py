"""The journal: its bytes, whether its writer still runs, and reading and sealing it, whoever wrote it.

A writer's journal is a series of segments, `WRITER-NUMBER.journal`. A segment is a series of checksummed frames, each
of which can be read without the others. Four rules make each record appear exactly once:

1. A segment opens with every attempt then running, so the newest segment alone says which were lost.
2. A segment's parts are named after it. Once such a part exists, it stands for the segment in that table.
3. Segments are removed oldest first, each only after all its parts exist.
4. The lost attempts are a part of their own, written first. A writer that was wrongly taken for gone removes it.

So no record depends on a clock. Clocks decide only what a silent writer is shown as, and the file system's is used.
"""

import json
import os
import socket
import stat
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.records import SCHEMAS
from gpuflow.store.conversion import BATCH_SCHEMAS, to_table
from gpuflow.store.layout import Layout, names_in, past_stale_handles
from gpuflow.store.parts import LOST_SUFFIX, PRESUMED_KEY, write_part

SUFFIX = ".journal"
LOST_ERROR = "the run ended before this attempt did"
#: A writer leaves a heartbeat every second. After this long without one, it is shown as gone.
SILENCE_S = 60.0

#: A frame's topic is one of these, or the name of a table. A heartbeat may hold the id of its writer's run.
OWNER = "owner"
HEARTBEAT = "beat"
BEGUN = "begun"

#: Marks the start of a frame, so that reading can go on after a hole.
_MAGIC = b"\xffGF1"
_PREFIX = struct.Struct("<4sII")  # magic, and the size and CRC-32 of the body
_BODY_START = struct.Struct("<12sd")  # topic, seconds since the epoch by the file system's clock
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_SCHEMA_OF_TOPIC = {**BATCH_SCHEMAS, BEGUN: BATCH_SCHEMAS["attempts"]}


@dataclass(frozen=True)
class Owner:
    """The process that writes a journal. Whether it runs is decided without locks, which NFS may not offer.

    Its pid means something only within one boot of one host, and one pid namespace there.
    """

    host: str
    boot_id: str | None
    pid_namespace: str | None
    pid: int
    start_ticks: str | None

    @classmethod
    def this_process(cls) -> "Owner":
        try:
            boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            # In a container, /proc may be that of another pid namespace.
            if os.readlink("/proc/self") == str(os.getpid()):
                namespace = os.readlink("/proc/self/ns/pid")
                return cls(socket.gethostname(), boot_id, namespace, os.getpid(), _state_and_start(os.getpid())[1])
        except OSError:
            pass
        return cls(socket.gethostname(), None, None, os.getpid(), None)

    @classmethod
    def decode(cls, data: bytes) -> "Owner | None":
        try:
            owner = cls(**json.loads(data))
        except (TypeError, ValueError):
            return None
        return owner if isinstance(owner.pid, int) and 0 < owner.pid < 2**31 else None

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def is_running(self) -> bool | None:
        """None where this process cannot tell."""
        here = Owner.this_process()
        same_pids = (self.host, self.boot_id, self.pid_namespace) == (here.host, here.boot_id, here.pid_namespace)
        if not same_pids or here.boot_id is None:
            return None
        try:
            os.kill(self.pid, 0)  # Sends nothing. Unlike /proc, it sees other users' processes under `hidepid`.
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        try:
            state, start_ticks = _state_and_start(self.pid)
        except OSError:
            return None
        return start_ticks == self.start_ticks and state not in ("Z", "X")


def _state_and_start(pid: int) -> tuple[str, str]:
    # The command's name comes first, in brackets, and may hold anything.
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]


@dataclass
class SegmentContents:
    """What could be read of a segment."""

    owner: Owner | None = None
    written_at: float | None = None
    #: Those whose rows may all lie in earlier segments.
    run_ids: set[str] = field(default_factory=set)
    batches: defaultdict[str, list[pa.RecordBatch]] = field(default_factory=lambda: defaultdict(list))
    #: Bytes were skipped before a good frame, or no frame is good. A torn tail is no damage: a kill leaves one.
    is_damaged: bool = False


def encode_frame(topic: str, payload: bytes = b"", clock_offset_s: float = 0.0) -> bytes:
    """`clock_offset_s` is how far the file system's clock is ahead of this node's."""
    body = _BODY_START.pack(topic.encode(), time.time() + clock_offset_s) + payload
    return _PREFIX.pack(_MAGIC, len(body), zlib.crc32(body)) + body


def encode_batch(topic: str, batch: pa.RecordBatch, clock_offset_s: float = 0.0) -> bytes:
    return encode_frame(topic, batch.serialize().to_pybytes(), clock_offset_s)


def decode_segment(data: bytes) -> SegmentContents:
    """Never raises, and gives only what was written."""
    contents = SegmentContents()
    start = end_of_last = 0
    while (start := data.find(_MAGIC, start)) >= 0:
        body = _checked_body(data, start)
        if body is None:
            start += 1
            continue
        padded_topic, contents.written_at = _BODY_START.unpack_from(body)
        topic = padded_topic.rstrip(b"\0").decode("latin-1")
        understood = _add_frame(contents, topic, bytes(body[_BODY_START.size :]))
        contents.is_damaged |= start != end_of_last or not understood
        start = end_of_last = start + _PREFIX.size + len(body)
    contents.is_damaged |= end_of_last == 0
    return contents


def _checked_body(data: bytes, start: int) -> memoryview | None:
    body_start = start + _PREFIX.size
    if body_start > len(data):
        return None
    _, size, checksum = _PREFIX.unpack_from(data, start)
    body = memoryview(data)[body_start : body_start + size]
    return body if _BODY_START.size <= size == len(body) and zlib.crc32(body) == checksum else None


def _add_frame(contents: SegmentContents, topic: str, payload: bytes) -> bool:
    if topic == OWNER:
        contents.owner = Owner.decode(payload)
        return contents.owner is not None
    if topic in _SCHEMA_OF_TOPIC:
        with suppress(pa.ArrowException, OSError, EOFError):
            batch = pa.ipc.read_record_batch(pa.py_buffer(payload), _SCHEMA_OF_TOPIC[topic])
            batch.validate(full=True)
            contents.batches[topic].append(batch)
            return True
    if topic == HEARTBEAT and payload:
        contents.run_ids.add(payload.decode(errors="replace"))
    return topic == HEARTBEAT


@dataclass(frozen=True)
class Segment:
    path: Path
    contents: SegmentContents
    #: It is the last of a writer that is gone, so what it leaves running is lost.
    is_final: bool
    #: Only silence says that its writer is gone.
    is_presumed: bool

    @classmethod
    def load(cls, path: Path, *, is_final: bool = False, is_presumed: bool = False) -> "Segment":
        return cls(path, decode_segment(past_stale_handles(path, path.read_bytes)), is_final, is_presumed)

    def parts(self, table: str) -> dict[str, pa.Table]:
        """The rows of each part that it becomes, by name, in the order in which they are written."""
        rows = to_table(table, self.contents.batches[table])
        lost = {self.path.stem + LOST_SUFFIX: self._lost(rows)} if table == "attempts" and self.is_final else {}
        return {**lost, self.path.stem: rows}

    def _lost(self, ended: pa.Table) -> pa.Table:
        begun = to_table("attempts", self.contents.batches[BEGUN])
        positions = {attempt_id: position for position, attempt_id in enumerate(begun["attempt_id"].to_pylist())}
        for attempt_id in ended["attempt_id"].to_pylist():
            positions.pop(attempt_id, None)
        lost = begun.take(pa.array(positions.values(), pa.int64()))
        for name, text in (("status", "lost"), ("error", LOST_ERROR)):
            lost = lost.set_column(lost.schema.get_field_index(name), name, pa.repeat(text, len(lost)))
        return lost

    def run_ids(self) -> set[str]:
        batches = (batch for batches in self.contents.batches.values() for batch in batches)
        return self.contents.run_ids.union(*(pc.unique(batch["run_id"]).drop_null().to_pylist() for batch in batches))

    def seal(self, layout: Layout, warn: Callable[[str], None]) -> None:
        """Safe to repeat, and to do in two processes at once: the parts' names and rows come out the same."""
        for table, schema in SCHEMAS.items():
            may_have_rows = self.contents.batches[table] or self.is_final
            if not may_have_rows or layout.part(table, self.path.stem).exists():
                continue
            for name, rows in self.parts(table).items():
                marks = {PRESUMED_KEY: b"1"} if self.is_presumed and name.endswith(LOST_SUFFIX) else {}
                if len(rows):
                    write_part(layout, layout.part(table, name), schema.with_metadata(marks), [rows])
        with suppress(FileNotFoundError):
            if self.contents.is_damaged:
                warn(
                    f"a journal was damaged; its readable records are kept, and it is now {layout.set_aside(self.path)}"
                )
            else:
                past_stale_handles(self.path, self.path.unlink)


@dataclass(frozen=True)
class Journal:
    layout: Layout
    writer: str
    owner: Owner | None
    #: None if the writer is on another machine, or in another container.
    is_running: bool | None
    silent_s: float = 0.0
    #: When it last wrote, as it said itself. Only whether this changes can be trusted on every file system.
    written_at: float | None = None

    def is_gone(self, patience_s: float = SILENCE_S) -> bool:
        return self.silent_s > patience_s if self.is_running is None else not self.is_running

    def segments(self) -> Iterator[Segment]:
        """Oldest first. They are listed afresh until the newest is read: the writer may move on at any moment."""
        seen: set[Path] = set()
        while paths := [path for path in _segment_paths(self.layout).get(self.writer, []) if path not in seen]:
            seen.update(paths)
            for path in paths:
                with suppress(FileNotFoundError):  # sealed meanwhile
                    is_final = path == paths[-1] and self.is_gone()
                    yield Segment.load(path, is_final=is_final, is_presumed=self.is_running is None)
                    if path == paths[-1]:
                        return

    def seal(self, warn: Callable[[str], None]) -> None:
        for segment in self.segments():
            segment.seal(self.layout, warn)


def segment_path(layout: Layout, writer: str, number: int) -> Path:
    return layout.journal / f"{writer}-{number:06d}{SUFFIX}"


def mark_abandoned(segment: Path) -> None:
    """Say that a process which lives on writes no more. A mode can be changed on a disk that is full."""
    segment.chmod(stat.S_IMODE(segment.stat().st_mode) & ~_WRITABLE)


def _segment_paths(layout: Layout) -> dict[str, list[Path]]:
    by_writer: dict[str, list[Path]] = {}
    for name in names_in(layout.journal, SUFFIX):
        by_writer.setdefault(name.rpartition("-")[0], []).append(layout.journal / name)
    return by_writer


def find_journals(layout: Layout, *, other_than: str | None = None) -> list[Journal]:
    while True:
        with suppress(FileNotFoundError):  # A writer moved on to its next segment: look again.
            writers = _segment_paths(layout).items()
            return [_inspect(layout, writer, paths[-1]) for writer, paths in writers if writer != other_than]


def _inspect(layout: Layout, writer: str, newest: Path) -> Journal:
    if os.path.islink(newest) and not os.path.exists(newest):
        return Journal(layout, writer, None, is_running=False)
    try:
        contents = Segment.load(newest).contents
    except (PermissionError, IsADirectoryError):  # such as another user's, under a strict umask
        contents = SegmentContents()
    status = past_stale_handles(newest, newest.stat)
    if not status.st_mode & _WRITABLE:
        return Journal(layout, writer, contents.owner, is_running=False)
    if contents.owner and (is_running := contents.owner.is_running()) is not None:
        return Journal(layout, writer, contents.owner, is_running)
    # The frames carry the time, since copying a store resets that of its files.
    written_at = status.st_mtime if contents.written_at is None else contents.written_at
    return Journal(layout, writer, contents.owner, None, layout.now() - written_at, written_at)
