import collections
import dataclasses
import enum
import functools
import gc
import json
import weakref
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from dask._task_spec import Task, TaskRef
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow.errors import GpuflowWarning
from gpuflow.tasks import describe, summarize
from gpuflow.tasks.features import MAX_FEATURES, MAX_PATHS
from tests.tasks.graphs import described, of_call, of_function

GRID = 64


def work(x, steps=3):
    return x


def on_grid():
    return GRID


@dataclasses.dataclass
class Config:
    width: int
    method: str


class Model:
    def __init__(self):
        self.layers, self._cache = 4, 9

    def __call__(self, batch):
        return batch

    @property
    def costly(self):
        raise AssertionError("a property was evaluated")


def array_features(name, rows, columns, itemsize):
    shape = {f"{name}.shape.0": rows, f"{name}.shape.1": columns, f"{name}.shape.product": rows * columns}
    return {f"{name}.bytes": rows * columns * itemsize, **shape, f"{name}.itemsize": itemsize}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, {"x": 7}),
        (np.int32(7), {"x": 7}),
        (True, {"x": 1}),
        ("float32", {"x": "float32"}),
        ((3, 4), {"x.0": 3, "x.1": 4, "x.product": 12}),
        (list(range(100)), {"x.len": 100}),
        (range(0, 10, 3), {"x.len": 4}),
        (np.float32, {"x.itemsize": 4}),
        (enum.Enum("Mode", "FAST").FAST, {"x": "FAST"}),
        ({"n": 5, 3: 4}, {"x.n": 5}),
        (Config(8, "cg"), {"x.width": 8, "x.method": "cg"}),
        (collections.namedtuple("Size", "nx ny")(2, 3), {"x.nx": 2, "x.ny": 3}),
        (np.ones((2, 3), "f4"), {**array_features("x", 2, 3, 4), "input_bytes": 24}),
        ([np.ones(2), np.ones(3)], {"x.len": 2, "x.bytes": 40, "input_bytes": 40}),
        (None, {}),
        (float("nan"), {}),
        (10**400, {}),
        (slice("a", 5), {}),
    ],
)
def test_arguments_are_named_after_their_parameters(value, expected):
    assert of_call(work, value).features == of_call(work, x=value).features == {**expected, "steps": 3}


def test_what_a_function_gets_without_being_passed_it():
    width = 12
    assert of_call(functools.partial(work, steps=9), 1).features == {"x": 1, "steps": 9}
    assert of_call(lambda: width).features == {"width": 12}
    assert of_call(on_grid).features == {"GRID": 64}
    assert of_call(Model(), 32).features == {"layers": 4, "batch": 32}


def test_results_of_other_tasks_give_their_shapes_and_scalar_values():
    [task] = of_function("work", dask.delayed(work)(dask.delayed(np.ones)((3, 4)), steps=dask.delayed(len)("ab")))
    assert task.features.items() >= {**array_features("x", 3, 4, 8), "steps": 2}.items()


def test_a_result_that_has_only_a_size():
    assert describe(Task("k", work, TaskRef("a")), {"a": 800}).features == {
        "x.bytes": 800,
        "steps": 3,
        "input_bytes": 800,
    }


def test_a_fused_array_task_has_its_chunks_shape_and_no_path():
    tasks = of_function("work", (da.ones((10, 7), chunks=(10, 4), dtype="f4") * 2).map_blocks(work, steps=5).sum())
    assert sorted(task.features["ones.shape.product"] for task in tasks) == [30, 40]
    for task in tasks:
        assert task.features.items() >= {"steps": 5, "ones.dtype.itemsize": 4}.items()
        assert all(isinstance(value, float) for value in task.features.values())
        assert task.paths == ()


def test_a_random_chunk_is_described_by_its_shape_alone():
    task = of_function("normal", da.random.default_rng().normal(size=(10, 6), chunks=(5, 6)))[0]
    assert task.features == {"shape.0": 5, "shape.1": 6, "shape.product": 30}


def test_a_block_made_from_nothing_has_its_shape():
    def make(block_info):
        return np.zeros(block_info[None]["chunk-shape"])

    tasks = of_function("make", da.map_blocks(make, chunks=((3, 5), (2,)), meta=np.empty((0, 0))))
    assert sorted(task.features["chunk_shape.product"] for task in tasks) == [6, 10]


def test_slices_are_measured_against_the_array_that_they_index():
    task = describe(Task("k", work, TaskRef("a"), np.s_[:, -4:]), {"a": summarize(np.ones((30, 40)))})
    assert task.features["steps.product"] == 30 * 4


def test_dataframe_partitions():
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    frame = dd.from_pandas(pd.DataFrame({"a": range(40), "b": 1.0}), npartitions=2)
    for task in of_function("work", frame.assign(c=frame.b * 2).map_partitions(work, steps=4).groupby("a").c.sum()):
        assert task.features["steps"] == 4
        assert task.features["input_bytes"] >= 20 * 2 * 8
    # Partial sums are results, which the store must not hold.
    assert not any(190 in task.features.values() for task in described(frame.a.sum()))


def test_xarray():
    xr = pytest.importorskip("xarray")
    field = xr.DataArray(np.ones((20, 30)), dims=("t", "x")).chunk(t=10)
    applied = xr.apply_ufunc(work, field + 1, dask="parallelized", kwargs={"steps": 5}, output_dtypes=[float])
    for task in of_function("work", applied.mean("t")):
        assert (task.features["steps"], task.features["input_bytes"]) == (5, 10 * 30 * 8)
    assert all(task.features["input_bytes"] >= 10 * 30 * 8 for task in of_function("work", field.map_blocks(work)))


def test_bags():
    for task in of_function("work", db.from_sequence(range(20), npartitions=2).map_partitions(work, steps=4).count()):
        assert (task.features["x.len"], task.features["steps"]) == (10, 4)


def test_secrets_reach_no_feature():
    def fetch(url, api_key, options, note, sig):
        pass

    options = {"password": "hunter2", "pass": np.array(4321), "retries": 2}
    task = of_call(fetch, "s3://me:hunter2@bucket/a.nc?sig=hunter2", "hunter2", options, "hunter2 " * 9, np.ones(5))
    assert "hunter2" not in repr(task) and "4321" not in repr(task)
    assert task.features.items() >= {"url": "s3://bucket/a.nc", "options.retries": 2, "sig.bytes": 40}.items()


class Hostile:
    def __getattr__(self, name):
        raise RuntimeError(name)

    __len__ = __hash__ = __eq__ = __repr__ = __bool__ = __iter__ = lambda *_: 1 / 0


def tangle():
    items = []
    items += [items] * 1000
    record = {}
    record.update({f"field{index}": record for index in range(20)})
    return items, record


ODD = {
    "a million strings": lambda: [f"/data/{index}.nc" for index in range(10**6)],
    "a huge dict": lambda: dict.fromkeys(range(10**6)),
    "a huge string": lambda: "a/" * 10**7,
    "an endless range": lambda: range(10**30),
    "a huge shape": lambda: (10**300, 10**300, 1e300),
    "cycles": tangle,
    "a lone surrogate": lambda: ["\udc80.png", Path("\udc80.png"), "a\0b"],
    "a mock": mock.MagicMock,
    "unknown chunk sizes": lambda: (x := da.ones(4))[x > 0],
    "a delayed": lambda: dask.delayed(1),
    "a structured array": lambda: np.zeros(3, "i4,f8"),
    "an object that raises": Hostile,
}


@pytest.mark.filterwarnings("ignore::gpuflow.errors.GpuflowWarning")
@pytest.mark.parametrize("make", ODD.values(), ids=ODD)
def test_odd_arguments_give_few_storable_features_and_spoil_no_others(make):
    task = of_call(work, make(), steps=8)
    assert task.kind.function.startswith("work")
    assert task.features["steps"] == 8
    assert len(task.features) <= MAX_FEATURES + 2 and len(task.paths) <= MAX_PATHS
    assert len(json.dumps(task.features, allow_nan=False, ensure_ascii=False).encode()) < 5000


def test_an_iterator_is_not_consumed():
    items = iter([1, 2])
    of_call(work, items)
    assert list(items) == [1, 2]


def test_what_is_no_task_is_unknown(monkeypatch):
    monkeypatch.setattr("gpuflow.tasks.description._warned", set())
    with pytest.warns(GpuflowWarning, match="could not be described"):
        assert describe(object(), {}).kind.name == "unknown"


TEXTS = st.text() | st.sampled_from(["caf\udce9.dat", "\ud800", "https://example.org/\udce9"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | TEXTS | st.binary() | st.slices(9) | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(TEXTS, inner),
    max_leaves=20,
)


@pytest.mark.filterwarnings("error")
@settings(deadline=None, derandomize=True, database=None, max_examples=80)
@given(VALUES)
def test_any_plain_value_gives_finite_numbers_and_text(value):
    features = of_call(work, value).features
    assert all(type(feature) in (float, str) for feature in features.values())
    assert json.loads(json.dumps(features, allow_nan=False, ensure_ascii=False).encode()) == features


def test_describing_keeps_no_data_alive():
    def closing_over(data):
        return lambda: data

    data = np.ones(10)
    reference = weakref.ref(data)
    of_call(closing_over(data))
    of_call(work, data)
    del data
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.ones((2, 3), "f4"), (24, (2, 3), "float32", 4, None)),
        (np.broadcast_to(1.0, (100, 10)), (8000, (100, 10), "float64", 8, None)),
        (np.float32(1.5), (4, (), "float32", 4, 1.5)),
        (None, None),
        (object(), None),
    ],
)
def test_summaries(value, expected):
    assert summarize(value) == expected


def test_a_lazy_chunk_has_the_size_of_its_data_and_a_sparse_matrix_does_not(tmp_path):
    import scipy.sparse
    import xarray as xr
    from xarray.core.indexing import ImplicitToExplicitIndexingAdapter

    xr.Dataset({"t": (("y", "x"), np.ones((6, 1000)))}).to_netcdf(tmp_path / "a.nc", engine="scipy")
    with xr.open_dataset(tmp_path / "a.nc", engine="scipy") as opened:
        whole = ImplicitToExplicitIndexingAdapter(opened.t.variable._data)
        assert summarize(whole[:2], 48)[0] == 16_000
        for source, inputs in [(whole, {}), (TaskRef("whole"), {"whole": summarize(whole, 48)})]:
            features = describe(Task("t", da.core.getter, source, (slice(0, 2), slice(None))), inputs).features
            assert features["input_bytes"] == 16_000
    assert summarize(scipy.sparse.eye_array(10_000, format="csr"))[0] < 10**6
