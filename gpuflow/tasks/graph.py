"""Everything that gpuflow knows of Dask's private graph API: its nodes, its fusion and its wrapper functions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from types import FrameType
from typing import Any, TypeAlias

from dask.highlevelgraph import HighLevelGraph

from gpuflow.tasks.kinds import Identity, named
from gpuflow.tasks.summaries import INTERMEDIATE, ValueSummary, stand_in_for

#: A callable, its arguments and its keyword arguments.
Invocation: TypeAlias = tuple[Any, Sequence[Any], Mapping[str, Any]]
#: What a key means: a fused task's own nodes, the nodes passed in to it, and the scope that those belong to.
_Scope: TypeAlias = "tuple[Mapping[Any, Any], Mapping[Any, Any], _Scope] | None"

_missing: list[str] = []


def _find(name: str, module: str = "dask._task_spec") -> Any:
    """A missing name must not fail the import, or `check_graph_api` could not report it."""
    try:
        found: Any = import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        _missing.append(f"{module}.{name}")
        return type("Missing", (), {})
    return found


_Task, _TaskRef, _Alias, _DataNode = _find("Task"), _find("TaskRef"), _find("Alias"), _find("DataNode")
_NODES = (_find("GraphNode"), _TaskRef)
_Expr = _find("Expr", "dask._expr")
_execute_subgraph = _find("_execute_subgraph")
_to_container, _identity_cast = _find("NestedContainer.to_container"), _find("_identity_cast")
#: By `id`, as a user's callable need not be hashable.
_STRUCTURAL = frozenset(map(id, (_execute_subgraph, _to_container, _identity_cast)))

_REWRITING_METHODS = frozenset(
    {"rewrite", "simplify_once", "lower_once", "_substitute", "_lower"}
    | {"_simplify_down", "_simplify_up", "_tune_down", "_tune_up"}
)

_ALIAS, _DATA = named("dask", "alias"), named("dask", "data")

#: Arguments that tell where a chunk lies or what an empty one looks like, not what it needs.
BOOKKEEPING = frozenset({"_meta", "_overlap_trim_info", "block_id", "block_info", "partition_info"})
#: Likewise, but only in a framework's own functions.
FRAMEWORK_BOOKKEEPING = BOOKKEEPING | {"axes", "axis", "keepdims", "meta", "name", "token"}


@dataclass(slots=True)
class Call:
    """An invocation of the function that does the work, without its wrappers."""

    identity: Identity
    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: False for a function that is handed to another, which calls it with arguments of its own.
    has_arguments: bool


def check_graph_api() -> list[str]:
    """What gpuflow relies on and this version of Dask lacks."""
    if _missing:
        return list(_missing)
    try:
        fused = _Task.fuse(
            _Task("a", abs, _TaskRef("input")), _Task("b", round, _Alias("a"), ndigits=_DataNode("c", 2))
        )
        found = invocations(fused, {"input": (8, None, None, None, -1.5)})
    except Exception:
        found = []
    if found != [(abs, [-1.5], {}), (round, [INTERMEDIATE], {"ndigits": 2})]:
        return ["the layout of fused tasks (dask._task_spec.Task.fuse)"]
    return []


@contextmanager
def watching_new_steps(note: Callable[[str, str | None], None]) -> Iterator[None]:
    """`note` gets the name of each layer or expression that is made, and of the last one that a fusion stands for."""
    if _missing:
        yield
        return
    graph_class: Any = HighLevelGraph
    from_collections, init, new = vars(graph_class)["from_collections"], graph_class.__init__, vars(_Expr)["__new__"]

    def note_layer(cls: type, name: object, *args: Any, **kwargs: Any) -> Any:
        if isinstance(name, str):
            with suppress(Exception):  # a name is not worth a user's graph
                note(name, None)
        return from_collections.__func__(cls, name, *args, **kwargs)

    def note_source(graph: Any, *args: Any, **kwargs: Any) -> None:
        init(graph, *args, **kwargs)
        if len(graph.layers) <= 2:  # `from_array` makes its graph whole
            with suppress(Exception):
                for name in graph.layers:
                    note(name, None)

    def note_expression(cls: type, *args: Any, **kwargs: Any) -> Any:
        made = new(cls, *args, **kwargs)
        with suppress(Exception):
            note(made._name, made.exprs[0]._name if cls.__name__ == "Fused" else None)
        return made

    graph_class.from_collections, graph_class.__init__ = classmethod(note_layer), note_source
    _Expr.__new__ = staticmethod(note_expression)
    try:
        yield
    finally:
        graph_class.from_collections, graph_class.__init__, _Expr.__new__ = from_collections, init, new


def step_rewritten_in(frame: FrameType) -> str | None:
    """The name of the dataframe expression whose method this is. The optimiser makes its successors there."""
    if frame.f_code.co_name not in _REWRITING_METHODS:
        return None
    # A step that is moved past another is rebuilt by that one, as its `parent`.
    own, parent = frame.f_locals.get("self"), frame.f_locals.get("parent")
    step = parent if frame.f_code.co_name == "_simplify_up" and type(parent).__name__ != "Projection" else own
    return step._name if isinstance(step, _Expr) else None


def invocations(node: Any, inputs: Mapping[Any, ValueSummary | int]) -> list[Invocation]:
    """The calls that running a node makes, producers first, with stand-ins for what is not yet computed."""
    walk = _Walk(inputs)
    if type(node) is _Task and id(node.func) not in _STRUCTURAL:
        only = (node.func, *walk.arguments(node, None))
        if not walk.tasks:  # most tasks are one call
            return [only]
        walk = _Walk(inputs)
    value = walk.resolve(node, None)
    found: list[Invocation] = []
    # A queue rather than recursion: a time-stepping loop fuses into a chain of thousands.
    for task, scope in walk.tasks:
        if task.func is _execute_subgraph:
            graph, output_key, input_keys, *passed = task.args
            walk.look_up(output_key, (graph, dict(zip(input_keys, passed, strict=True)), scope))
        else:
            found.append((task.func, *walk.arguments(task, scope)))
    found.reverse()
    return found or [(_ALIAS if node.dependencies else _DATA, (), {"value": value})]


class _Walk:
    """Follows references from a task's output. The order of a fused graph's dict differs between processes."""

    __slots__ = ("inputs", "seen", "tasks")

    def __init__(self, inputs: Mapping[Any, ValueSummary | int]) -> None:
        self.inputs = inputs
        self.tasks: list[tuple[Any, _Scope]] = []
        self.seen: set[tuple[int, int]] = set()

    def arguments(self, task: Any, scope: _Scope) -> tuple[list[Any], dict[str, Any]]:
        args = [self.resolve(arg, scope) if isinstance(arg, _NODES) else arg for arg in task.args]
        if not task.kwargs:
            return args, {}
        return args, {
            name: self.resolve(arg, scope) if isinstance(arg, _NODES) else arg for name, arg in task.kwargs.items()
        }

    def resolve(self, node: Any, scope: _Scope) -> Any:
        if isinstance(node, _TaskRef):
            return self.look_up(node.key, scope)
        if isinstance(node, _Task):
            if node.func is _to_container or node.func is _identity_cast:
                args, kwargs = self.arguments(node, scope)
                return node.func(*args, **kwargs)
            if (visit := (id(node), id(scope))) not in self.seen:
                self.seen.add(visit)
                self.tasks.append((node, scope))
            return INTERMEDIATE
        if isinstance(node, _Alias):
            return self.look_up(node.target, scope)
        return node.value if isinstance(node, _DataNode) else node

    def look_up(self, key: Any, scope: _Scope) -> Any:
        if scope is None:
            return stand_in_for(self.inputs.get(key))
        graph, passed, outer = scope
        return self.resolve(passed[key], outer) if key in passed else self.resolve(graph[key], scope)


def chunk_shape_in(kwargs: Mapping[str, Any]) -> Any:
    """The shape of the chunk that `map_blocks` asks for, which is all that a function without inputs has to go by."""
    info = kwargs.get("block_info")
    return output.get("chunk-shape") if type(info) is dict and type(output := info.get(None)) is dict else None


def _apply(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Invocation:
    function, inner_args, inner_kwargs = (*args, kwargs.get("kwargs"))[:3]
    if not (callable(function) and isinstance(inner_args, list | tuple) and isinstance(inner_kwargs, dict | None)):
        raise TypeError("the call is itself the result of a task")
    return function, inner_args, inner_kwargs or {}


def _apply_and_enforce(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Invocation:
    return kwargs["_func"], args, {k: v for k, v in kwargs.items() if k not in ("_func", "_meta", "expected_ndim")}


def _pass_extra_kwargs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Invocation:
    function, names, *rest = args
    return function, rest[len(names) :], {**kwargs, **dict(zip(names, rest, strict=False))}


def _apply_random(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Invocation:
    _generator, distribution, _state, shape, _parameters, options = args
    return named("numpy.random", distribution), (), {"shape": shape, "dtype": options.get("dtype")}


def _broadcast_trick(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Invocation:
    function, shape, *_ = args
    return named("numpy", function.__name__.removesuffix("_like")), (), {"shape": shape, "dtype": kwargs.get("dtype")}


#: Dask's functions that only call another, by `Identity.path`, and how to find that call in their arguments. One that
#: Dask renames, or whose arguments do not fit, is described as itself, which costs only the names of features.
WRAPPERS: Mapping[str, Callable[[Sequence[Any], Mapping[str, Any]], Invocation]] = {
    "dask.utils:apply": _apply,
    "dask.array.core:apply_and_enforce": _apply_and_enforce,
    "dask.dataframe.core:apply_and_enforce": _apply_and_enforce,
    "dask.array.core:_pass_extra_kwargs": _pass_extra_kwargs,
    "dask.array.random:_apply_random": _apply_random,
    "dask.array.random:_apply_random_func": _apply_random,
    "dask.array.wrap:_broadcast_trick_inner": _broadcast_trick,
}
