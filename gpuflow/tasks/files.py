"""The sizes and digests of the files that a task names. This is I/O: keep it off the scheduler's loop."""

import hashlib
import io
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress

from gpuflow.records import Features, Row
from gpuflow.tasks.redaction import redact_text

#: A folder with more entries has an unknown size, since a task waits while its folders are walked.
MAX_FOLDER_ENTRIES = 2000
#: A digest reads so many blocks, spread over the file. That is all of a file of up to 1 MiB.
_DIGEST_BLOCKS, _BLOCK_BYTES = 16, 2**16


def stat_files(paths: Iterable[str | os.PathLike[str]], known: dict[str, Row | None] | None = None) -> list[Row]:
    """`path`, `size` and `mtime` of each regular file or folder that exists, once each.

    `known` has earlier answers. Those paths are not looked up again, and new ones join them.
    """
    known = {} if known is None else known
    found: dict[str, Row | None] = {}
    for given in paths:
        with suppress(OSError, ValueError, TypeError):
            path = os.path.abspath(os.path.expanduser(given))
            if path not in known:
                known[path] = _stat(path)
            found[path] = known[path]
    return [row for row in found.values() if row]


def _stat(path: str) -> Row | None:
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return _row(path, status.st_size, status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            return _row(path, *_sum_folder(path, status.st_mtime))
    return None


def stored_path(path: str) -> str:
    """Without its secrets. Parquet holds only valid UTF-8, and a file's name need not be."""
    return redact_text(os.fsencode(path).decode(errors="replace"))


def _row(path: str, size: int | None, mtime: float) -> Row:
    return {"path": stored_path(path), "size": size, "mtime": mtime}


def _sum_folder(folder: str, mtime: float) -> tuple[int | None, float]:
    """The total size and the latest change. Links to folders are not followed, as they may form a loop."""
    size, entries_seen, pending = 0, 0, [folder]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                entries_seen += 1
                if entries_seen > MAX_FOLDER_ENTRIES:
                    return None, mtime
                with suppress(FileNotFoundError):
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif entry.is_file():
                        status = entry.stat()
                        size, mtime = size + status.st_size, max(mtime, status.st_mtime)
    return size, mtime


def digest_of(path: str) -> str | None:
    """Files with different digests differ. None for a folder, and for what cannot be read."""
    with suppress(OSError, ValueError), io.FileIO(path) as file:
        last = max(os.fstat(file.fileno()).st_size - _BLOCK_BYTES, 0)
        count = min(_DIGEST_BLOCKS - 1, -(-last // _BLOCK_BYTES))
        digest = hashlib.blake2b(digest_size=8)
        for block in range(count + 1):
            digest.update(os.pread(file.fileno(), _BLOCK_BYTES, last * block // max(count, 1)))
        return digest.hexdigest()
    return None


def with_file_features(features: Features, files: Sequence[Row]) -> Features:
    """Add the files' sizes. They count towards `input_bytes`, as they do in imported history."""
    sizes = [float(file["size"]) for file in files if file["size"] is not None]
    if not sizes:
        return features
    other_bytes = features.get("input_bytes", 0.0)
    return {
        **features,
        "input_bytes": sum(sizes) + (0.0 if isinstance(other_bytes, str) else other_bytes),
        "file_bytes": sum(sizes),
        "largest_file_bytes": max(sizes),
        "file_count": float(len(sizes)),
    }
