"""What is known about a task before it runs, from its node in Dask's graph. This runs on the scheduler's loop."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, TypeVar

from dask.utils import methodcaller
from toolz import curry
from toolz.functoolz import Compose

from gpuflow.errors import GpuflowWarning
from gpuflow.records import Features, Row
from gpuflow.tasks.features import MAX_FEATURES, Collector, SharedArguments
from gpuflow.tasks.fingerprints import learn_secrets
from gpuflow.tasks.graph import WRAPPERS, Call, invocations
from gpuflow.tasks.hints import Hints, evaluate, hints_of, parse_features, parse_peak
from gpuflow.tasks.kinds import Identity, Kind, identify, is_collective, kind_of, named
from gpuflow.tasks.redaction import redact_row, redact_text
from gpuflow.tasks.secrets import is_secret_name, secrets_in
from gpuflow.tasks.summaries import INTERMEDIATE, StandIn, ValueSummary

T = TypeVar("T")

_UNKNOWN = Kind("unknown", None, "unknown", None)
#: A proxy would unwrap for ever.
_MAX_WRAPPERS = 32
#: Bounds the time that a long list of callbacks takes.
_MAX_PASSED_FUNCTIONS = 32
#: Bounds `_warned`, as a program may make new functions without end.
_MAX_WARNINGS = 1000

_warned: set[str] = set()


@dataclass(slots=True)
class Description:
    kind: Kind
    features: Features
    #: Arguments that may name files. Finding out is I/O, so it happens off the scheduler's loop.
    paths: tuple[str, ...] = ()
    #: The size that the user declared; for fused functions, the sum of their declarations.
    peak_bytes: int | None = None
    exclusive: bool = False
    #: True lets gpuflow stop it and run it again as it is. None lets it run again only as after the loss of its worker.
    restartable: bool | None = None
    #: gpuflow may stop it, and the workflow manager that owns it submits it again.
    is_retried_by_owner: bool = False
    #: None is a share of one device, 0 takes no lease, and more is that many whole devices of one node.
    devices: int | None = None
    #: An external program: its memory belongs to a process of its own.
    external: bool = False
    #: Where `peak_bytes` is a sum, its largest term. The task may need no more, so only this can rule a device out.
    least_peak_bytes: int | None = None
    #: What it declares of its node: cores, and RAM.
    threads: int | None = None
    ram_bytes: int | None = None
    #: A program that was not said to need a device. Its lease starts empty, and grows if it uses one.
    may_need_no_device: bool = False
    #: Values that must appear in no record, as `secrets_in` finds them.
    secrets: tuple[str, ...] = field(default=(), repr=False)


class _TaskCalls:
    """The calls of one task, and what their functions declare."""

    __slots__ = ("description", "found", "hinted")

    def __init__(self) -> None:
        self.found: list[Call] = []
        self.hinted: list[tuple[Hints, Call]] = []
        #: A callable's own account of the task, which replaces ours.
        self.description: Description | None = None

    def add(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], has_arguments: bool = True) -> None:
        """Find the function that does the work behind partials, decorators, compositions and Dask's wrappers."""
        for _ in range(_MAX_WRAPPERS):
            cls = type(function)
            if cls is Identity:
                identity = function
                break
            if cls is not FunctionType or function.__dict__:
                if isinstance(description := getattr(function, "gpuflow_description", None), Description):
                    self.description = description
                if isinstance(function, partial) or cls is curry:
                    args, kwargs = (*function.args, *args), {**(function.keywords or {}), **kwargs}
                    function = function.func
                    continue
                if cls is MethodType:
                    function, args = function.__func__, (function.__self__, *args)
                    continue
                if cls is methodcaller:
                    function = named("dask.methods", function.method)
                    continue
                if cls is Compose:
                    for step in (function.first, *function.funcs):
                        self.add(step, args, kwargs, has_arguments)
                        args, kwargs = (INTERMEDIATE,), {}
                    return
                if callable(inner := getattr(function, "__wrapped__", None)):
                    if hints := hints_of(function):
                        self.hinted.append((hints, Call(identify(function), inner, args, kwargs, has_arguments)))
                    function = inner
                    continue
            identity = identify(function)
            if not has_arguments or (unwrap := WRAPPERS.get(identity.path)) is None:
                break
            try:
                function, args, kwargs = unwrap(args, kwargs)
            except (AttributeError, KeyError, TypeError, ValueError):
                break
        else:
            identity = identify(function)
        self.found.append(Call(identity, function, args, kwargs, has_arguments))


def describe(
    run_spec: Any, inputs: Mapping[Any, ValueSummary | int], shared: SharedArguments | None = None
) -> Description:
    """Describe a task without calling its function. `inputs` has each dependency's summary, or else its size."""
    calls = _TaskCalls()
    try:
        for invocation in invocations(run_spec, inputs):
            calls.add(*invocation)
        if calls.description is not None:
            return _with_inputs(calls.description, calls.found[-1], inputs)
        return _describe(calls, inputs, shared)
    except Exception as error:
        _warn_once("a task could not be described, so it is learned as the kind 'unknown'", error)
        return Description(
            _UNKNOWN,
            {},
            exclusive=any(hints.exclusive for hints, _ in calls.hinted),
            restartable=False if any(hints.restartable is False for hints, _ in calls.hinted) else None,
        )


def redact_inputs(row: Row, run_spec: Any, values: Mapping[Any, Any]) -> Row:
    """For a worker, which has the values of a task's inputs. The scheduler never sees a scattered password."""
    calls = _TaskCalls()
    secrets: tuple[str, ...] = ()
    with suppress(Exception):
        # As a summary's scalar, a value stands for itself.
        for invocation in invocations(run_spec, {key: (0, None, None, None, value) for key, value in values.items()}):
            calls.add(*invocation)
        secrets = _collect(calls).secrets
    return redact_row(row, secrets)


def _describe(
    calls: _TaskCalls, inputs: Mapping[Any, ValueSummary | int], shared: SharedArguments | None
) -> Description:
    collector = _collect(calls, shared)
    features = collector.features
    if len(features) > MAX_FEATURES:
        features = dict(islice(features.items(), MAX_FEATURES))
    if inputs or collector.literal_bytes:
        features["input_bytes"] = _total_bytes(inputs) + sum(collector.literal_bytes.values())
    if len(calls.found) == 1:
        functions: tuple[Identity, ...] = (calls.found[0].identity,)
    else:
        functions = tuple({call.identity: None for call in calls.found})
        features["calls"] = float(len(calls.found))
    description = Description(kind_of(functions), features, tuple(collector.paths))
    if collector.secrets:
        description.secrets = tuple(dict.fromkeys(collector.secrets))
        learn_secrets(collector.secrets)
    if is_collective(functions):
        description.exclusive, description.restartable = True, False
    if calls.hinted:
        _apply_hints(description, calls.hinted, functions)
        if description.restartable is None:
            description.restartable = _is_restartable(calls)
    return description


def _collect(calls: _TaskCalls, shared: SharedArguments | None = None) -> Collector:
    """Read the arguments of every call. Functions found among them join the calls."""
    collector = Collector(shared)
    if len(calls.found) == 1:
        _add_call(collector, calls.found[0], "")
        if not collector.functions:
            return collector
        pending, taken = [], set(calls.found[0].identity.positional)
    else:
        # The user's come first, to have the plain names and to be within the bound on features.
        pending, taken = sorted(calls.found, key=lambda call: call.identity.is_framework), set()
    prefixes: dict[Identity, str] = {}
    passed: set[int] = set()
    while True:
        for call in pending:
            identity = call.identity
            if (prefix := prefixes.get(identity)) is None:
                is_plain = not identity.is_framework and taken.isdisjoint(identity.positional)
                prefix = prefixes[identity] = "" if is_plain else identity.name + "."
                taken.update(identity.positional if is_plain else ())
            _add_call(collector, call, prefix)
        if not collector.functions:
            return collector
        known = len(calls.found)
        for function in collector.functions:
            if id(function) not in passed and len(passed) < _MAX_PASSED_FUNCTIONS:
                passed.add(id(function))
                calls.add(function, (), {}, has_arguments=False)
        collector.functions.clear()
        pending = calls.found[known:]


def _add_call(collector: Collector, call: Call, prefix: str) -> None:
    collector.add_call(call, prefix)
    if collector.error is not None:
        _warn_once(f"some arguments of {call.identity.name} give no features", collector.error)
        collector.error = None


def _total_bytes(inputs: Mapping[Any, ValueSummary | int]) -> float:
    return float(sum([summary if isinstance(summary, int) else summary[0] for summary in inputs.values()]))


def _with_inputs(given: Description, call: Call, inputs: Mapping[Any, ValueSummary | int]) -> Description:
    collector = Collector()
    results = [arg for arg in (*call.args, *call.kwargs.values()) if type(arg) is StandIn]
    for index, result in enumerate(results):
        collector.add(f"input{index}", result)
    features = dict(islice(collector.features.items(), MAX_FEATURES)) | dict(given.features)
    if inputs:
        own_bytes = features.get("input_bytes", 0.0)
        features["input_bytes"] = _total_bytes(inputs) + (0.0 if isinstance(own_bytes, str) else own_bytes)
    # A program's command line and environment are among the callable's attributes.
    secrets = tuple(dict.fromkeys(given.secrets + secrets_in([("", call.function)])))
    learn_secrets(secrets)
    return replace(given, features=features, secrets=secrets)


def _apply_hints(description: Description, hinted: list[tuple[Hints, Call]], functions: tuple[Identity, ...]) -> None:
    """Of several functions in one task, the strictest wins. Their sizes add up, as results may outlive their calls."""
    peaks = []
    declared = Collector()
    for hints, call in hinted:
        description.exclusive |= hints.exclusive
        if (peak := _value_of(hints.peak_bytes, "peak_bytes", parse_peak, call)) is not None:
            peaks.append(peak)
        if features := _value_of(hints.features, "features", parse_features, call):
            for name, value in features.items():
                if not (isinstance(value, str) and is_secret_name(name)):
                    declared.add(name, value)
    description.features = {**description.features, **dict(islice(declared.features.items(), MAX_FEATURES))}
    if peaks:
        description.peak_bytes = sum(peaks)
        description.least_peak_bytes = max(peaks) if len(peaks) > 1 else None
    if names := dict.fromkeys(hints.kind for hints, _ in hinted if hints.kind):
        description.kind = kind_of(functions, "+".join(names))


def _is_restartable(calls: _TaskCalls) -> bool | None:
    """A function that says nothing may change its arguments, so every one of a fused task must agree.

    One that is passed as an argument is the concern of the function that calls it.
    """
    if any(hints.restartable is False for hints, _ in calls.hinted):
        return False
    marked_count = sum(bool(hints.restartable) for hints, call in calls.hinted if call.has_arguments)
    return True if marked_count >= sum(call.has_arguments for call in calls.found) > 0 else None


def _value_of(hint: T | Callable[..., Any] | None, name: str, parse: Callable[[object], T], call: Call) -> T | None:
    if not callable(hint):
        return hint
    try:
        if not call.has_arguments:
            raise TypeError("its arguments are known only once the task runs")
        return parse(evaluate(hint, call.function, call.args, call.kwargs))
    except (Exception, SystemExit) as error:
        _warn_once(f"the {name} hint of {call.identity.name} is ignored", error)
        return None


def _warn_once(what: str, error: BaseException) -> None:
    if what not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(what)
        with suppress(Exception):  # warnings may be set to raise
            warnings.warn(redact_text(f"{what}: {type(error).__name__}: {error}"), GpuflowWarning, stacklevel=1)
