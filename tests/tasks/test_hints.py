import asyncio
import functools
import inspect
import pickle

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest

import gpuflow
from gpuflow.errors import GpuflowWarning, InputError
from tests.tasks.graphs import of_call, of_function


@gpuflow.task(kind="blur", peak_bytes="200MB", features={"radius": 3}, exclusive=True, restartable=False)
def smooth(image):
    """Blur."""
    return image


def assert_has_the_hints(task):
    assert (task.kind.name, task.peak_bytes, task.exclusive, task.restartable) == ("blur", 200_000_000, True, False)
    assert task.features["radius"] == 3


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr("gpuflow.tasks.description._warned", set())


def test_a_hinted_function_is_still_itself():
    assert (smooth(4), smooth.__name__, smooth.__doc__) == (4, "smooth", "Blur.")
    assert list(inspect.signature(smooth).parameters) == ["image"]
    assert pickle.loads(pickle.dumps(smooth)) is smooth
    assert asyncio.run(gpuflow.task(asyncio.sleep)(0, "done")) == "done"


def test_hints_without_a_kind_keep_the_history():
    hinted = of_call(gpuflow.task(peak_bytes=1)(smooth.__wrapped__), 1)
    assert hinted.kind == of_call(smooth.__wrapped__, 1).kind


def _in_frame():
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    return (dd.from_pandas(pd.DataFrame({"a": range(8)}), npartitions=2) + 1).map_partitions(smooth).a.sum()


def _in_xarray():
    xr = pytest.importorskip("xarray")
    return xr.apply_ufunc(smooth, xr.DataArray(da.ones(4, chunks=2)) + 1, dask="parallelized").sum()


GRAPHS = {
    "delayed": lambda: dask.delayed(smooth)(1),
    "partial": lambda: dask.delayed(functools.partial(smooth, 1))(),
    "decorated": lambda: dask.delayed(functools.wraps(smooth)(lambda x: smooth(x)))(1),
    "map_blocks": lambda: (da.ones(8, chunks=4) + 1).map_blocks(smooth).sum(),
    "map_overlap": lambda: da.ones(8, chunks=4).map_overlap(smooth, depth=1, boundary="periodic") + 1,
    "gufunc": lambda: da.apply_gufunc(smooth, "(i)->(i)", da.ones((4, 3), chunks=(2, 3))),
    "bag": lambda: pytest.importorskip("dask.bag").from_sequence(range(4), npartitions=2).map(smooth).sum(),
    "dataframe": _in_frame,
    "xarray": _in_xarray,
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_hints_survive_fusion(graph):
    for task in of_function("smooth", graph()):
        assert_has_the_hints(task)


def test_hints_survive_pickling_by_value():
    local = gpuflow.task(peak_bytes=lambda n: 8 * n)(lambda n: n)
    assert of_call(pickle.loads(cloudpickle.dumps(local)), 5).peak_bytes == 40


def test_of_fused_functions_the_strictest_wins_and_sizes_add_up():
    first = gpuflow.task(peak_bytes=100, exclusive=True)(lambda x: x + 1)
    second = gpuflow.task(peak_bytes=30, restartable=False)(lambda x: x + 2)
    [task] = of_function("lambda", da.ones(4).map_blocks(first).map_blocks(second))
    assert (task.peak_bytes, task.least_peak_bytes, task.exclusive, task.restartable) == (130, 100, True, False)


def test_a_task_is_restartable_only_if_all_its_functions_are():
    marked = gpuflow.task(restartable=True)(lambda x: x + 1)
    [fused] = of_function("lambda", da.ones(4).map_blocks(marked).map_blocks(lambda x: x + 2))
    assert [task.restartable for task in (of_call(marked, 1), of_call(abs, 1), fused)] == [True, None, None]
    assert of_call(marked, lambda: 1).restartable and not of_call(map, marked).restartable


@pytest.mark.parametrize(
    "peak_bytes",
    [
        lambda image, copies: copies * image.nbytes,
        lambda copies, image: copies * image.size * image.dtype.itemsize,
        lambda image: 3 * len(image) * image.shape[1] * 4,
        lambda *args, **kwargs: 3 * args[0].nbytes,
        lambda copies: f"{copies * 80}B",
    ],
)
def test_a_hint_may_be_a_function_of_any_of_the_arguments(peak_bytes):
    @gpuflow.task(peak_bytes=peak_bytes, features=lambda image: {"rank": image.ndim})
    def stack(image, copies=3):
        return image

    [task] = of_function("stack", dask.delayed(stack)(dask.delayed(np.ones)((4, 5), "f4")))
    assert (task.peak_bytes, task.features["rank"]) == (240, 2)


@pytest.mark.parametrize("peak_bytes", [lambda n: 1 / 0, lambda n: -n, lambda n: "lots", lambda a, b: 1])
def test_a_failing_hint_warns_once_and_the_others_stand(peak_bytes):
    hinted = gpuflow.task(peak_bytes=peak_bytes, restartable=False)(lambda n: n)
    with pytest.warns(GpuflowWarning, match="peak_bytes hint of lambda is ignored") as warned:
        tasks = [of_call(hinted, n) for n in (1, 2)]
    assert len(warned) == 1
    assert [(task.peak_bytes, task.restartable) for task in tasks] == [(None, False)] * 2


def test_a_hint_cannot_see_an_array_made_within_the_fused_task():
    hinted = gpuflow.task(peak_bytes=lambda x: x.nbytes)(lambda x: x)
    with pytest.warns(GpuflowWarning, match="computed within the same fused task"):
        assert of_function("lambda", da.ones(4).map_blocks(hinted))[0].peak_bytes is None


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"peak_bytes": -1}, "peak_bytes must be a size"),
        ({"peak_bytes": "much"}, "peak_bytes must be a size"),
        ({"peak_bytes": True}, "peak_bytes must be a size"),
        ({"kind": " "}, "kind must be a name"),
        ({"kind": "a\nb"}, "kind must be a name"),
        ({"exclusive": "yes"}, "exclusive must be True or False"),
        ({"restartable": 0}, "restartable must be True or False"),
        ({"features": [1]}, "features must be a mapping"),
        ({"features": {"n": float("nan")}}, "'n' must be a finite number"),
        ({"features": {"n": 10**400}}, "'n' must be a finite number"),
        ({"features": {1: 2}}, "name must be a string"),
        ({"features": {f"f{index}": 1 for index in range(33)}}, "at most 32"),
        ({"memory": 1}, "no hint 'memory'; its hints are kind, peak_bytes"),
        ({"gpus": 2}, "gpuflow.command"),
    ],
)
def test_bad_hints_are_refused_at_once(hints, message):
    with pytest.raises(InputError, match=message):
        gpuflow.task(**hints)


def test_misplaced_decorators_are_refused():
    with pytest.raises(InputError, match=r"below @dask\.delayed"):
        gpuflow.task(exclusive=True)(dask.delayed(abs))
    with pytest.raises(InputError, match="takes its hints by name"):
        gpuflow.task("200MB")


def test_a_declared_feature_is_kept_whatever_its_name():
    assert of_call(gpuflow.task(features={"pass": 2, "block_id": 3, "cells/m²": 4})(abs)).features == {
        "pass": 2,
        "block_id": 3,
        "cells/m²": 4,
    }
