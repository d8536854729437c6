"""Which line of the user's code made each step of a graph, so that a task can be named as its author would.

A step's name ends in a token, which Dask keeps in the keys of its tasks through fusion. Only a scheduler in the
script's own process sees these lines.
"""

import ast
import linecache
import os
import re
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

from dask.utils import key_split

from gpuflow.tasks.graph import step_rewritten_in, watching_new_steps
from gpuflow.tasks.kinds import Kind, is_users_module

#: The start of a token will do, and the end of a long fused name is cut off.
_TOKEN = re.compile(r"(?<![0-9a-f])[0-9a-f]{12}")
#: A loop may make steps without end. The oldest are then forgotten.
_MOST_STEPS = 200_000

_origins: dict[str, str] = {}
_lock = threading.Lock()
_watch, _watchers = ExitStack(), 0


@contextmanager
def noting_origins() -> Iterator[None]:
    """Several may overlap, in any order."""
    global _watchers
    with _lock:
        if not _watchers:
            _watch.enter_context(watching_new_steps(_note))
        _watchers += 1
    try:
        yield
    finally:
        with _lock:
            _watchers -= 1
            if not _watchers:
                _watch.close()
                _origins.clear()


def name_of(key: Hashable, kind: Kind) -> str:
    """The column `function`: the user's own function, or else a call and its line, such as `mean@climate.py:8`."""
    name = key[0] if isinstance(key, tuple) and key else key
    if kind.is_named or not isinstance(name, str):
        return kind.function
    return _origins.get(_token_of(name), kind.function)


@lru_cache(maxsize=4096)
def _token_of(name: str) -> str:
    return str((_TOKEN.findall(name) or [name])[-1])


def _note(name: str, stands_for: str | None) -> None:
    """The first to make a step keeps it: optimising makes it again, under the line that computes it."""
    if (token := _token_of(name)) in _origins:
        return
    origin = _origins.get(_token_of(stands_for)) if stands_for else _origin(name, sys._getframe(2))
    if origin:
        if len(_origins) >= _MOST_STEPS:
            for oldest in list(_origins)[: _MOST_STEPS // 2]:
                _origins.pop(oldest, None)
        _origins[token] = origin


def _origin(name: str, frame: FrameType | None) -> str | None:
    """The innermost line of the user's on the stack, and what it does there."""
    called = ""
    while frame and not is_users_module(module := frame.f_globals.get("__name__") or "builtins"):
        if (rewritten := step_rewritten_in(frame)) and (origin := _origins.get(_token_of(rewritten))):
            return origin
        called, frame = module, frame.f_back
    if frame is None or called == "dask.delayed":  # which names its function itself
        return None
    code = frame.f_code
    call = _written_at(code.co_filename, code, frame.f_lasti) or key_split(name)
    return f"{call}@{os.path.basename(code.co_filename)}:{frame.f_lineno}"


@lru_cache(maxsize=1024)
def _written_at(path: str, code: CodeType, offset: int) -> str | None:
    """The function or operator of an instruction, as the source has it. Libraries' own frames are mostly wrappers."""
    first, last, start, end = next(islice(code.co_positions(), offset // 2, None))
    lines = [line.encode() for line in linecache.getlines(path)[first - 1 : last]] if first else []
    if not lines:
        return None
    lines[-1] = lines[-1][:end]
    try:
        node = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return None
    match node.func if isinstance(node, ast.Call) else node:
        case ast.Name(word) | ast.Attribute(_, word):
            return word
        case ast.BinOp(op=operator) | ast.UnaryOp(op=operator) | ast.Compare(ops=[operator]):
            return type(operator).__name__.lower()
    return None
