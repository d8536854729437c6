"""A script that makes no client gives under `gpuflow run` what it gives under `python`, or stops and says why."""

import dataclasses
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

from gpuflow.cluster.aliasing import is_held_elsewhere
from tests.clusters import MB, TIMEOUT_S, gpuflow_command, rows

HERE = Path(__file__).parent
RUN = ("run", "--backend", "host")


def test_it_prints_what_it_prints_on_threads(tmp_path, store):
    script = HERE / "threads_script.py"
    plain = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=TIMEOUT_S, check=True)
    done = gpuflow_command(*RUN, "--store", store, "--capacity", "80MB", "--quiet", script, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
    assert "Traceback" not in done.stderr and "Compute Failed" not in done.stderr
    assert "False" not in plain.stdout and len(plain.stdout.splitlines()) == 14
    assert rows(store, "events", event="spill")
    assert rows(store, function="fit")[0]["peak_bytes"] == pytest.approx(5 * MB, rel=0.1)


def test_on_the_host_what_it_keeps_takes_no_room(tmp_path, store):
    (tmp_path / "script.py").write_text(
        "import dask, distributed, numpy\n"
        "kept = [dask.delayed(numpy.ones)(30_000_000, 'u1').compute() for _ in range(4)]\n"
        "kept += [distributed.get_client().submit(numpy.full, 30_000_000, n, 'u1').result() for n in range(4)]\n"
    )
    done = gpuflow_command(*RUN, "--store", store, "--capacity", "100MB", "script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [row["extra"].get("overflow_bytes") for row in rows(store)] == [None] * 8


def test_in_other_processes_a_write_into_its_memory_is_an_error(tmp_path):
    done = gpuflow_command(*RUN, "--devices", "all", "--quiet", HERE / "processes_script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    printed = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    named = {
        "store": "`target`",
        "memory_map": "the memory map of map.bin",
        "view": "`OUT`",
        "input": "`OUT`",
        "global": "`SEEN`",
        "through_a_method": "`SEEN`",
        "counter": "a variable that tally shares with it",
        "attribute": "`accumulator`",
        "generator": "`rng`",
        "xarray": "`target`",
    }
    for check, name in named.items():
        assert f"writes into the script's own memory ({name})" in printed.pop(f"writes_{check}")
    assert "cannot leave the script's process (cannot pickle 'sqlite3.Connection'" in printed.pop("holds_connection")
    assert printed == {
        "reads_globals": "2.0",
        "reads_a_frame": "4.0",
        "reads_random_arrays": "28",
        "reads_through_what_compiles_itself": "[2, 4]",
        "sorts_a_temporary": "[1, 2]",
        "submits": "None",
    }
    assert rows(tmp_path / "gpuflow-store", function="fill", status="error")


CACHING = """
import functools, uuid, dask

@functools.cache
def load(name):
    return uuid.uuid4().hex, FACTOR

@functools.lru_cache(maxsize=8)
def factorial(n):
    return n * factorial(n - 1) if n else 1

def use(name, _):
    return load(name)

FACTOR = 2
first, again = (dask.delayed(use)("a", n).compute() for n in range(2))
FACTOR = 3
print(first == again == dask.delayed(load)("a").compute(), first[1], dask.delayed(use)("b", 0).compute()[1])
print(dask.delayed(factorial)(5).compute())
"""


def test_in_other_processes_a_cached_function_keeps_its_cache_from_task_to_task(tmp_path):
    (tmp_path / "script.py").write_text(CACHING)
    done = gpuflow_command(*RUN, "--devices", "1", "--quiet", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True 2 3\n120\n"), done.stderr
    assert {row["function"] for row in rows(tmp_path / "gpuflow-store")} == {"use", "load", "factorial"}


def test_a_task_that_no_other_process_can_unpickle_ends_the_run(tmp_path):
    (tmp_path / "script.py").write_text(
        "import dask, typing\nMetres = typing.NewType('Metres', float)\ndask.delayed(lambda: Metres(1))().compute()\n"
    )
    impatient = "from gpuflow.cli import main, running; running._LONGEST_WITHOUT_WORKERS = '1s'; main()"
    command = [sys.executable, "-c", impatient, *RUN, "--devices", "1", "--quiet", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 1 and "'Metres'" in done.stderr and "NoWorkerError" in done.stderr


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


Pair = namedtuple("Pair", "value shape")
WRAPPERS = {
    "itself": lambda array: array,
    "view": lambda array: array[1:][::2],
    "buffer": lambda array: np.frombuffer(memoryview(array)),
    "nested": lambda array: {"a": [Pair(array, (4,))], "dtype": array.dtype, "path": HERE},
    "frozen": Frozen,
    "frame": lambda array: pd.DataFrame({"a": array, "b": pd.Categorical(list("abab"))}, copy=False),
    "labelled": lambda array: xr.DataArray(array, coords={"x": range(4)}),
    "sparse": lambda array: scipy.sparse.csr_array((array, range(4), [0, 4])),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_result_may_be_spilled_only_if_nothing_else_holds_a_part(wrap):
    array = np.ones(4)
    fresh, shared = [wrap(np.ones(4))], [wrap(array)]
    assert not is_held_elsewhere(fresh, [])
    assert is_held_elsewhere(shared, [])
    assert not is_held_elsewhere(shared, [array])


def test_a_spill_leaves_its_classes_and_sentinels_as_they_are(tmp_path, store):
    lines = [
        "import dask, numpy",
        "MISSING, SCALE, LOG = object(), 1, []",
        "class Block:",
        "    def __init__(self, n): self.values, self.mask = numpy.full(10**7, n, 'u1'), MISSING",
        "    def scale(self): return LOG.append(1) or SCALE",
        "blocks = [dask.delayed(Block)(n) for n in range(8)]",
        "total = dask.delayed(sum)([dask.delayed(lambda block: int(block.values[0]))(each) for each in blocks])",
        "use = dask.delayed(lambda block, _: block.scale() and block.mask is MISSING and type(block) is Block)",
        "print(all(dask.compute(*[use(each, total) for each in blocks])), len(LOG))",
        "SCALE = 5",
        "print(Block(0).scale())",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    done = gpuflow_command(*RUN, "--store", store, "--capacity", "40MB", "--quiet", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True 8\n5\n"), done.stderr
    assert rows(store, "events", event="spill")
