"""Writing the file that a user named, whole or not at all."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from gpuflow.errors import InputError


def check_destination(path: Path, tables: Path) -> Path:
    """A stray file among a store's tables would break the tools that read those folders as they are."""
    path = Path(os.path.expanduser(path))
    if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(tables)):
        raise InputError(f"cannot write {path}: it is among the store's own tables")
    return path


@contextmanager
def as_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # one of gpuflow's own, which says more
            raise
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place beside `path`. What is written there replaces `path`, unless the block fails."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gpuflow-{secrets.token_hex(4)}{target.suffix}")
    with as_write_error(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with suppress(OSError):  # A file that its owner made private stays so.
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path | None) -> Iterator[TextIO]:
    """A text file, or for None standard output."""
    if path is None:
        yield sys.stdout
    elif os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout, which must not be replaced
        with as_write_error(path), path.open("w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with staged(path) as draft, draft.open("x", encoding="utf-8", newline="") as file:
            yield file
