"""Where things lie in a store, and how a file comes to be there whole or not at all."""

import errno
import os
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

from gpuflow.errors import InputError, StoreError
from gpuflow.records import FORMAT_VERSION

StorePath: TypeAlias = str | os.PathLike[str]
_T = TypeVar("_T")
#: A handle that is still stale after this many tries belongs to a broken mount.
_STALE_TRIES = 4


@dataclass(frozen=True)
class Layout:
    root: Path

    @classmethod
    def at(cls, store: StorePath) -> "Layout":
        """A store that may not exist yet. Its path is made absolute, as tasks and scripts change directory."""
        if not isinstance(store, str | os.PathLike) or not os.fspath(store) or re.search("://|\0", str(store)):
            raise InputError(f"a store must be a folder on this file system, not {store!r}")
        layout = cls(Path(os.path.abspath(os.path.expanduser(store))))
        with as_store_error(f"cannot open the store {layout.root}"):
            if layout.root.exists() and not layout.root.is_dir():
                raise StoreError(f"the store {layout.root} is a file, not a folder")
            versions = [int(name[1:]) for name in names_in(layout.root) if re.fullmatch(r"v[0-9]+", name)]
        if max(versions, default=0) > FORMAT_VERSION:
            raise StoreError(
                f"the store {layout.root} has format {max(versions)}, and this gpuflow knows only format "
                f"{FORMAT_VERSION}; upgrade gpuflow or use another store"
            )
        return layout

    @classmethod
    def existing(cls, store: StorePath) -> "Layout":
        layout = cls.at(store)
        if not os.path.isdir(layout.tables):
            raise StoreError(f"there is no store at {layout.root}; `gpuflow run` or `gpuflow import` makes one")
        return layout

    @property
    def tables(self) -> Path:
        return self.root / f"v{FORMAT_VERSION}"

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def staging(self) -> Path:
        return self.root / "staging"

    @property
    def replaced(self) -> Path:
        return self.root / "replaced"

    @property
    def damaged(self) -> Path:
        return self.root / "damaged"

    def part(self, table: str, name: str) -> Path:
        return self.tables / table / f"{name}.parquet"

    def now(self) -> float:
        """By the file system's clock, which nodes share whatever their own say. It leaves no trace."""
        try:
            with tempfile.TemporaryFile(dir=self.staging) as probe:
                return os.fstat(probe.fileno()).st_mtime
        except OSError:  # a store that this process may only read
            return time.time()

    @contextmanager
    def publishing(self, path: Path) -> Iterator[BinaryIO]:
        """A file that appears at `path` only once it is complete and on disk."""
        staged = self.staging / f"{secrets.token_hex(8)}.tmp"
        try:
            with staged.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            move(staged, path)
        except BaseException:
            with suppress(OSError):
                staged.unlink()
            raise

    def set_aside(self, path: Path) -> Path:
        self.damaged.mkdir(exist_ok=True)
        target = self.damaged / f"{path.parent.name}-{path.name}.{secrets.token_hex(3)}"
        move(path, target)
        return target


def names_in(folder: Path, suffix: str = "") -> list[str]:
    """Sorted. Hidden files, such as the `._x.parquet` that macOS adds to a copy, are not ours."""
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(suffix) and not name.startswith("."))
    except FileNotFoundError:
        return []


def is_stale(error: BaseException) -> bool:
    """NFS says this of an open or cached file that another node has removed or replaced."""
    return isinstance(error, OSError) and error.errno == errno.ESTALE


def past_stale_handles(path: Path, use: Callable[[], _T]) -> _T:
    """Use a file as on a local disk: the one that has the name now, and `FileNotFoundError` if none has."""
    for _ in range(_STALE_TRIES - 1):
        try:
            return use()
        except OSError as error:
            if not is_stale(error):
                raise
        if path.name not in names_in(path.parent):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return use()


def move(source: Path, target: Path) -> None:
    os.replace(source, target)
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def reason(error: BaseException) -> str:
    """One line."""
    text = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
    return text.strip().partition("\n")[0] or type(error).__name__


@contextmanager
def as_store_error(failure: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(f"{failure}: {reason(error)}") from None
