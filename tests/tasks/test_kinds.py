import functools
import operator
import os
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import toolz
from dask._task_spec import Task, TaskRef

from gpuflow.tasks import check_graph_api, describe
from tests.tasks.graphs import described, of_call, of_function


def smooth(x, sigma=2):
    return x * sigma


def sharpen(x, sigma=2):
    return x + sigma


class Filter:
    def __init__(self, width):
        self.width = width

    def __call__(self, x):
        return x

    def apply(self, x):
        return x


class OtherFilter(Filter):
    pass


def logged(function):
    def call(*args):
        return function(*args)

    return call


def kind_of(function):
    return of_call(function, 1).kind


def kind_in_script(source, name="work", module="__main__"):
    namespace = {"__name__": module}
    exec(source, namespace)
    return kind_of(namespace[name])


def test_this_dask_has_the_graph_api():
    assert check_graph_api() == []


def test_different_functions_are_different_kinds():
    functions = [
        *(smooth, sharpen, Filter(1), OtherFilter(1), Filter(1).apply, Filter, logged(smooth), logged(sharpen)),
        *(np.sin, np.cos, np.sum, np.vectorize(smooth), np.vectorize(sharpen), abs, operator.neg),
        *(toolz.compose(smooth, sharpen), toolz.compose(sharpen, smooth), lambda x: x + 1, lambda x: x * x),
    ]
    names = [kind_of(function).name for function in functions]
    assert len(set(names)) == len(functions), names
    assert "unknown" not in names


@pytest.mark.parametrize(
    "wrapped",
    [
        functools.partial(smooth, sigma=9),
        functools.partial(functools.partial(smooth), sigma=3),
        toolz.curry(smooth, sigma=9),
        functools.lru_cache(smooth),
        functools.wraps(smooth)(logged(smooth)),
    ],
)
def test_wrappers_are_seen_through(wrapped):
    assert kind_of(wrapped) == kind_of(smooth)
    assert kind_of(wrapped).function == "smooth"


def test_state_and_closed_over_values_do_not_change_the_kind():
    def scaler(factor):
        return lambda x: x * factor

    assert kind_of(scaler(2)) == kind_of(scaler(3))
    assert kind_of(Filter(2)) == kind_of(Filter(3))


def test_a_delayed_call_is_the_same_kind_as_a_submitted_one():
    [call] = described(dask.delayed(smooth)(1, sigma=3, dask_key_name="job_17"))
    assert call.kind == kind_of(smooth)


def test_fusion_keeps_the_users_function_and_ignores_sizes_and_seeds():
    def kinds(function, size, seed):
        noise = da.random.default_rng(seed).random((size, size), chunks=size // 2)
        return {task.kind for task in of_function(function.__name__, (noise * size).map_blocks(function).sum())}

    assert len(kinds(smooth, 10, 0)) == 1
    assert kinds(smooth, 10, 0) == kinds(smooth, 36, 1)
    assert kinds(smooth, 10, 0) != kinds(sharpen, 10, 0)


def test_dasks_own_work_is_named_for_what_it_does():
    square = da.ones((8, 8), chunks=4)
    assert any("matmul" in task.kind.function for task in described(square @ square))


def test_a_chain_of_thousands_is_one_kind_whatever_its_length():
    def chain(length):
        steps = [Task(("step", i), smooth, TaskRef(("step", i - 1))) for i in range(length)]
        return describe(Task.fuse(*steps), {("step", -1): 8})

    assert chain(3000).kind == chain(3).kind
    assert chain(3000).features["calls"] == 3000


SCRIPT = """
SIZE = 10
KERNEL = "line one\\nline two"
def helper(x): return x + 1
def work(x): return helper(x) * SIZE, KERNEL
"""


@pytest.mark.parametrize(("old", "new"), [("x + 1", "x + 2"), ("* SIZE", "- SIZE"), ("line two", "line 2")])
def test_editing_a_function_its_helper_or_its_kernel_changes_only_the_version(old, new):
    before, after = kind_in_script(SCRIPT), kind_in_script(SCRIPT.replace(old, new))
    assert before.name == after.name
    assert before.version != after.version and before.code_hash != after.code_hash


def test_editing_a_raw_kernel_changes_the_version():
    pytest.importorskip("cupy")
    source = "import cupy\nkernel = cupy.RawKernel('void k() {}', 'k')\ndef work(x): kernel(x)"
    assert kind_in_script(source).version != kind_in_script(source.replace("{}", "{;}")).version


def test_comments_line_numbers_global_numbers_and_spawning_change_nothing():
    moved = "# A comment\n\n" + SCRIPT.replace("SIZE = 10", "SIZE = 20")
    assert kind_in_script(SCRIPT) == kind_in_script(moved) == kind_in_script(SCRIPT, module="__mp_main__")


def test_kinds_are_the_same_in_every_process_and_after_pickling(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import dask, dask.array as da
from tests.tasks.graphs import described, of_call
def work(x): return x if str(x) in {"a", "b", "c", "d"} else x + 1
class Model:
    def __call__(self, x): return work(x)
for function in (work, Model(), lambda x: work(x)):
    assert described(dask.delayed(function)(1))[0].kind == of_call(function, 1).kind
    x = da.random.random((4, 4), chunks=2)
    print(sorted({str(task.kind) for task in described((da.sin(x) + da.cos(x)).map_blocks(function).mean())}))
""")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    first, second = (
        subprocess.check_output([sys.executable, script], env={**environment, "PYTHONHASHSEED": seed}, timeout=120)
        for seed in "12"
    )
    assert first == second
    assert b"function='work'" in first and b"function='Model'" in first and b"function='lambda@script.py:7'" in first


@pytest.mark.parametrize(
    ("module", "is_rank"), [("xgboost.dask", True), ("raft_dask.common", True), ("xgboost", False)]
)
def test_the_ranks_of_a_collective_run_alone_and_are_never_restarted(module, is_rank):
    namespace = {"__name__": module}
    exec("def train(x): return x", namespace)
    for task in (of_call(namespace["train"], 1), of_call(smooth, namespace["train"])):
        assert (task.exclusive, task.restartable) == (is_rank, False if is_rank else None)
