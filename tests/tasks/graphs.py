"""Describing the tasks of real graphs, as the scheduler would meet them."""

import pickle

import cloudpickle
from dask._task_spec import Task, convert_legacy_graph
from dask.base import collections_to_expr
from dask.core import toposort

from gpuflow.tasks import describe, summarize


def described(*collections):
    """Optimise, ship and run a graph, describing each task from the summaries of its inputs."""
    graph = convert_legacy_graph(dict(collections_to_expr(collections).optimize().__dask_graph__()))
    graph = pickle.loads(cloudpickle.dumps(graph))
    results, descriptions = {}, []
    for key in toposort(graph):
        node = graph[key]
        descriptions.append(describe(node, {key: summarize(results[key]) or 0 for key in node.dependencies}))
        results[key] = node(results)
    return descriptions


def of_function(name, *collections):
    """The descriptions of the tasks whose readable name includes this function's."""
    everything = described(*collections)
    found = [each for each in everything if name in (part.partition("@")[0] for part in each.kind.function.split("+"))]
    assert found, f"no task calls {name}, only {sorted({description.kind.function for description in everything})}"
    return found


def of_call(function, /, *args, **kwargs):
    """Describe one call without running it, as `Client.submit` builds it."""
    return describe(Task("key", function, *args, **kwargs), {})
