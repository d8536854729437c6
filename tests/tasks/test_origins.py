"""A task is named after the user's own function, or else after the line that made it."""

import inspect

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr
from dask._expr import Expr
from dask._task_spec import Task, convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph

from gpuflow.tasks import describe, name_of, noting_origins


def here(call):
    return f"{call}@test_origins.py:{inspect.currentframe().f_back.f_lineno}"


def names(collection):
    graph = convert_legacy_graph(dict(collection.__dask_graph__()))
    return {name_of(key, describe(node, dict.fromkeys(node.dependencies, 8)).kind) for key, node in graph.items()}


def smooth(block):
    return block


def test_xarrays_steps_have_the_call_and_the_line_that_the_user_wrote():
    with noting_origins():
        data, read = xr.DataArray(da.from_array(np.ones((40, 4)), 10), dims=("time", "x")), here("from_array")
        anomaly, subtracted = data - 1, here("sub")
        rolled, averaged = anomaly.rolling(time=3).mean(), here("mean")
        assert names(rolled) == {read, subtracted, averaged}
        assert averaged in (fused := names(dask.optimize(rolled)[0])) and all("@" in name for name in fused)


def test_a_dataframes_steps_keep_their_lines_through_the_optimiser():
    with noting_origins():
        frame = dd.from_pandas(pd.DataFrame({"a": range(9), "k": range(9)}), npartitions=3)
        joined, merged = frame.merge(frame, on="k", shuffle_method="tasks"), here("merge")
        total, summed = joined.a_x.sum(), here("sum")
        found = names(total.optimize())
    assert {merged, summed} <= found and all("@" in name for name in found)


def test_the_users_own_function_comes_before_a_line():
    with noting_origins():
        assert "smooth" in names(np.sqrt(da.ones(4, chunks=2)).map_blocks(smooth))
        assert names(dask.delayed(np.ones)(3)) == {"ones"}


def test_a_lambda_that_moves_keeps_its_kind():
    first, first_name = describe(Task("a", lambda: 1), {}).kind, here("lambda")
    second, second_name = describe(Task("a", lambda: 1), {}).kind, here("lambda")
    assert (first.function, second.function) == (first_name, second_name)
    assert (first.name, first.version) == (second.name, second.version) and first.name.startswith("lambda-")


def test_dask_is_left_as_it_was():
    before = dict(vars(HighLevelGraph)), vars(Expr)["__new__"]
    with noting_origins():
        with noting_origins():
            pass
        ones = da.ones(4) + 1
        assert any("@" in name for name in names(ones))
    assert (dict(vars(HighLevelGraph)), vars(Expr)["__new__"]) == before
    assert not any("@" in name for name in names(ones))
