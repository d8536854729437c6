"""Rows for the store's tests, and real processes that write them."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from gpuflow.store import read

_PRELUDE = """
import os, signal, sys, time
from gpuflow.store import StoreWriter, compact, write_sealed, writer as writer_module
from tests.store.writing import attempt
store = sys.argv[1]

def say(*words):
    print(*words, flush=True)

def die_at_step(number):
    'SIGKILL, just before the rename or removal of that number.'
    steps = iter(range(1, 10**6))
    def guarded(step):
        def call(*arguments, **keywords):
            if next(steps) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return step(*arguments, **keywords)
        return call
    os.replace, os.unlink = guarded(os.replace), guarded(os.unlink)
"""


def attempt(number, run="run", **columns):
    usual = {"kind": "blur", "backend": "host", "status": "ok", "peak_bytes": number, "ended_at": 1.7e9 + number}
    return {"attempt_id": f"{run}-{number}", "run_id": run, **usual, **columns}


def statuses(store):
    """By attempt. No attempt may be there twice."""
    rows = read(store, columns=["attempt_id", "status"]).to_pylist()
    by_id = {row["attempt_id"]: row["status"] for row in rows}
    assert len(by_id) == len(rows)
    return by_id


def contents(store):
    return {path: path.is_file() and path.read_bytes() for path in Path(store).rglob("*")}


@contextmanager
def process(code, store, *arguments):
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), str(store), *map(str, arguments)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def finish(code, store, *arguments):
    """The exit code, and the lines that it printed."""
    with process(code, store, *arguments) as child:
        output, _ = child.communicate(timeout=120)
        return child.returncode, output.splitlines()


def killed_at_each_step(code, folder):
    """The stores that the code leaves if it dies at `step` 1, 2 and so on, up to the first that it does not reach.

    Each run is a fork of one interpreter, as a fresh one spends a second on its imports.
    """
    loop = f"""
import itertools, pandas
folder = store
for step in itertools.count(1):
    store = os.path.join(folder, str(step))
    if (pid := os.fork()) == 0:
{textwrap.indent(textwrap.dedent(code), " " * 8)}
        os._exit(0)
    say(exit_code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    if exit_code != -signal.SIGKILL:
        break
"""
    _, exit_codes = finish(loop, folder)
    assert exit_codes[-1] == "0"
    return [folder / str(step) for step in range(1, len(exit_codes) + 1)]
