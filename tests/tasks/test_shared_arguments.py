"""An argument that many tasks share is read once for all that are described together."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from dask._task_spec import Task
from dask.sizeof import sizeof

from gpuflow.tasks import SharedArguments, describe, summarize


def work(number, shared=None, other=None):
    pass


class Counted(dict):
    """Counts how often it is read through."""

    readings = 0

    def items(self):
        self.readings += 1
        return super().items()


class Model:
    def __init__(self, options):
        self.options = options

    def __call__(self, number):
        pass


@pytest.mark.parametrize(
    "make_call",
    [
        lambda options: (work, options),
        lambda options: (work, [options, "x"]),
        lambda options: (work, Model(options)),
        lambda options: (partial(work, shared=options),),
        lambda options: (Model(options),),
    ],
    ids=["an argument", "in a list", "in an object", "in a partial", "in the callable"],
)
def test_fifty_tasks_read_it_as_often_as_one(make_call):
    def readings(task_count):
        options, shared = Counted(width=3), SharedArguments()
        function, *arguments = make_call(options)
        for number in range(task_count):
            describe(Task(number, function, number, *arguments), {}, shared)
        return options.readings

    assert readings(50) == readings(1) > 0


@pytest.mark.parametrize(
    "value",
    [
        {"width": 3, "source": "/data/a.nc", "token": "hunter2hunter2", "step": work},
        [np.zeros(5), np.zeros(7)],
        [f"/data/{number}.nc" for number in range(600)],
        pd.DataFrame({"a": range(9)}),
        Model({"depth": 4}),
        ["tool", "--password", "correct-horse-9"],
    ],
    ids=["options", "arrays", "paths", "a frame", "a model", "a command"],
)
def test_sharing_a_reading_changes_no_description(value):
    shared = SharedArguments()
    tasks = [Task(0, work, 0, value), Task(1, work, 1, value), Task(2, work, value, [[8, "x"]] * 400, value)]
    assert [describe(task, {}, shared) for task in tasks] == [describe(task, {}) for task in tasks]


def test_arguments_that_are_freed_in_turn_are_not_taken_for_each_other():
    shared = SharedArguments()
    for width in range(600):
        assert describe(Task(width, work, 0, {"width": width}), {}, shared).features["shared.width"] == width


def test_a_table_of_numbers_is_sized_without_a_look_at_its_columns(monkeypatch):
    table = pd.DataFrame(np.zeros((10, 300), "f4")).assign(count=np.arange(10, dtype="i8"))
    monkeypatch.delattr(pd.Series, "memory_usage")
    assert summarize(table)[:2] == (10 * (300 * 4 + 8) + sizeof(table.index), (10, 301))


def test_a_tables_text_counts_by_its_length():
    table = pd.DataFrame({"a": range(100), "text": pd.Series(["x" * 10_000] * 100, dtype="string[pyarrow]")})
    assert summarize(table)[0] == pytest.approx(100 * 10_000, rel=0.01)


def test_a_store_that_is_given_as_a_mapping_is_not_read(tmp_path, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    store, reads = fsspec.get_mapper(str(tmp_path)), []
    store["0.0"] = b"a chunk"
    monkeypatch.setattr(fsspec.FSMap, "__getitem__", lambda _, key: reads.append(key))
    assert describe(Task(0, work, 0, store), {}).kind.function == "work"
    assert not reads
