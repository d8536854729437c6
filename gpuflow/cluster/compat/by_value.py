"""A client for a script that was written for Dask's threads, and whose tasks now run in other processes."""

import sys
from collections.abc import Iterator
from typing import Any

from dask import _task_spec
from distributed import Client

from gpuflow.cluster.compat.by_reference import MaterializedGraph, tasks_of
from gpuflow.cluster.compat.cached import send_cached_functions_by_value
from gpuflow.cluster.mutation import Fingerprint, ScriptObjects
from gpuflow.errors import ClusterError

_REMEDY = (
    "use `gpuflow run` without --devices, --workers-per-device and --mps, which keeps the tasks in the script's process"
)
#: An argument is sent with each task, which costs more than reading it. An input is sent once, for many tasks.
_MOST_INPUT_BYTES = 16 * 2**20


class CheckingClient(Client):
    """A task that changes one of the script's objects fails, since the script would never see the change."""

    def _graph_to_futures(self, expr: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        send_cached_functions_by_value()
        if sys._getframe(1).f_code.co_name not in ("submit", "map"):  # whoever calls those expects copies
            expr = _checked(expr, list(keys), ScriptObjects(sys._getframe()))
        try:
            return super()._graph_to_futures(expr, keys, *args, **kwargs)  # type: ignore[no-untyped-call]
        except TypeError as error:
            if not (error.__cause__ and str(error.args[0]).startswith("Could not serialize")):
                raise
            cause = error.__cause__.__cause__ or error.__cause__
            raise ClusterError(
                f"the graph holds an object that cannot leave the script's process ({cause}); have the tasks open "
                f"files by name, or {_REMEDY}"
            ) from None


class CheckedTask(_task_spec.Task):
    """The objects that it watches are pickled with it, and so stay the very ones that its function gets."""

    __slots__ = ("watched", "watched_inputs")

    watched: list[tuple[str, object]]
    watched_inputs: list[tuple[str, Any]]

    def __call__(self, values: Any = ()) -> Any:
        before = [(name, Fingerprint(value)) for name, value in self.watched]
        before += [(name, Fingerprint(values[key], _MOST_INPUT_BYTES)) for name, key in self.watched_inputs]
        result = super().__call__(values)  # type: ignore[no-untyped-call]
        for name, fingerprint in before:
            if fingerprint.has_changed():
                raise ClusterError(
                    f"task {self.key} writes into the script's own memory ({name}), but it runs in another process, "
                    f"on a copy; return the values or write them to a file, or {_REMEDY}"
                )
        return result


def _checked(expr: Any, keys: list[Any], objects: ScriptObjects) -> Any:
    tasks = tasks_of(expr, keys)
    found = {
        key: list(
            {id(value): (name, value) for each in _literals(task) for name, value in objects.within(each)}.values()
        )
        for key, task in tasks.items()
    }
    if not any(found.values()):
        return expr
    passed = {
        key: found[key][0][0] for key, task in tasks.items() if found[key] and not isinstance(task, _task_spec.Task)
    }
    for key, task in tasks.items():
        inputs = [(passed[each], each) for each in task.dependencies if each in passed]
        if type(task) is _task_spec.Task and (found[key] or inputs) and not task.is_coro:
            checked = CheckedTask(task.key, task.func, *task.args, _data_producer=task.data_producer, **task.kwargs)
            checked.watched, checked.watched_inputs = found[key], inputs
            tasks[key] = checked
    return MaterializedGraph(tasks, expr.__dask_annotations__())


def _literals(task: Any) -> Iterator[object]:
    """Its functions and its arguments, and those of the tasks that are nested or fused in it."""
    pending = [task]
    while pending:
        node = pending.pop()
        if isinstance(node, _task_spec.Task) and node.has_subgraph():
            pending += [*node.args[0].values(), *node.args[3:]]
        elif isinstance(node, _task_spec.Task):
            pending += [node.func, *node.args, *node.kwargs.values()]
        elif isinstance(node, _task_spec.DataNode):
            yield node.value
        elif not isinstance(node, _task_spec.GraphNode | _task_spec.TaskRef):
            yield node
