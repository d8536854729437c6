"""The `gpuflow.*` Dask config keys, validated. `docs/reference/settings.md` is generated from them."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from numbers import Real
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from gpuflow.errors import InputError

DEFAULT_STORE = "gpuflow-store"
BACKENDS = ("auto", "cuda", "host")
MODES = ("place", "record")
#: About 30 years. Timers overflow not far beyond.
_LONGEST_S = 1e9
#: Workers would do nothing but sample.
_SHORTEST_INTERVAL_S = 0.001
#: One less the risk has to differ from one.
_LEAST_RISK = 1e-12


def parse_size(value: object, name: str) -> int:
    """Bytes, from a number or a text such as "200MB"."""
    try:
        if isinstance(value, bool) or (isinstance(value, str) and not any(c.isdigit() for c in value)):
            raise ValueError
        size: int = int(parse_bytes(value) if isinstance(value, str) else value)  # type: ignore[call-overload]
        if not 0 <= size < 2**62:
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a size such as 200MB or a number of bytes, not {value!r}") from None
    return size


def parse_seconds(value: Any, name: str) -> float:
    """A positive time, from seconds or a text such as "5min"."""
    try:
        seconds = float(parse_timedelta(re.sub(r"mins?$", "m", value) if isinstance(value, str) else value))
        if isinstance(value, bool) or not 0 < seconds <= _LONGEST_S:
            raise ValueError
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a positive time such as 30s, and under 30 years, not {value!r}") from None
    return seconds


def _interval(value: object, name: str) -> float:
    if (seconds := parse_seconds(value, name)) < _SHORTEST_INTERVAL_S:
        raise InputError(f"{name} must be at least 1ms, not {value!r}")
    return seconds


def _one_of(*choices: str) -> Callable[[object, str], str]:
    def parse(value: object, name: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return str(value)

    return parse


def _path(value: Any, name: str) -> str:
    try:
        if not isinstance(value, str | os.PathLike) or not re.fullmatch(rb"((?!://)[^\0])+", os.fsencode(value)):
            raise ValueError
    except ValueError:
        raise InputError(f"{name} must be a folder on the scheduler's file system, not {value!r}") from None
    return os.fsdecode(value)


def _positive_size(value: object, name: str) -> int:
    if not (size := parse_size(value, name)):
        raise InputError(f"{name} must be more than 0 bytes, not {value!r}")
    return size


def _capacity(value: object, name: str) -> int | dict[str, int]:
    if isinstance(value, Mapping):
        return {str(device): _positive_size(size, f"{name} of {device!r}") for device, size in value.items()}
    return _positive_size(value, name)


def _flag(value: object, name: str) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return str(value).lower() in ("true", "1")


def _risk(value: object, name: str) -> float:
    if not isinstance(value, float) or not _LEAST_RISK <= value <= 0.5:
        raise InputError(f"{name} must be a number of at least {_LEAST_RISK} and at most 0.5, not {value!r}")
    return value


def _run_ids(value: object, name: str) -> tuple[str, ...]:
    ids = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(ids, list | tuple | set) or not all(isinstance(run_id, str) for run_id in ids):
        raise InputError(f"{name} must be a list of run ids, not {value!r}")
    return tuple(ids)


def _watts(value: Any, name: str) -> dict[str, tuple[float, float]]:
    try:
        pairs = {str(k): (v, 0) if isinstance(v, Real | str) else v for k, v in value.items()}
        watts = {device: (float(busy), float(idle)) for device, (busy, idle) in pairs.items()}
        if not all(0 <= idle <= busy < math.inf for busy, idle in watts.values()):
            raise ValueError
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must map each device to its watts or to [busy, idle] watts, not {value!r}") from None
    return watts


def _key(default: object, parse: Callable[[Any, str], Any], meaning: str) -> Any:
    """`default` is as a user would write it."""
    parsed = None if default is None else parse(default, "the default")
    return field(default=parsed, metadata={"parse": parse, "default": default, "meaning": meaning})


@dataclass(frozen=True)
class Settings:
    """A field's config key is its name with hyphens and without its unit."""

    store: str = _key(DEFAULT_STORE, _path, "The folder of records, on the scheduler's file system.")
    backend: str = _key(
        "auto", _one_of(*BACKENDS), "`cuda` uses GPUs, and `host` CPUs and RAM. `auto` chooses for each worker."
    )
    capacity: int | Mapping[str, int] | None = _key(
        None,
        _capacity,
        "The most memory to use on each device, or a mapping from device ids to sizes. By default a GPU offers its "
        "free memory. A CPU worker, whose id is its name, offers 60% of its memory limit, or more to a task alone.",
    )
    mode: str = _key("place", _one_of(*MODES), "`record` only measures, and leaves the scheduling to Dask.")
    headroom_bytes: int = _key(
        "512MiB", parse_size, "GPU memory to leave free, beyond what CUDA contexts and libraries are measured to hold."
    )
    risk: float = _key(
        0.01, _risk, "The share of tasks that may need more memory than predicted. It is an aim, not a guarantee."
    )
    history: bool = _key("true", _flag, "Whether to learn from earlier runs in the store.")
    ignore_runs: tuple[str, ...] = _key("", _run_ids, "Full ids of runs not to learn from.")
    sharing: str = _key(
        "learned",
        _one_of("learned", "memory"),
        "`learned` adds tasks to a device only while that gets more work done. `memory` runs every task that fits.",
    )
    objective: str = _key(
        "time",
        _one_of("time", "energy", "balanced"),
        "What to minimise in choosing among unequal devices: `time`, `energy`, or their product, `balanced`.",
    )
    watts: Mapping[str, tuple[float, float]] | None = _key(
        None,
        _watts,
        "The power of devices that have no energy counter, as in `{host: [45, 10]}` for busy and idle watts. Name a "
        "device id, a worker, a GPU model or a backend.",
    )
    driver_meter: bool = _key(
        "true", _flag, "Whether to measure and limit the GPU memory of programs, and of libraries other than CuPy."
    )
    kernels: bool = _key("false", _flag, "Record each task's GPU kernels. It needs the extra `cu13`.")
    wait_for_capacity: bool = _key(
        "false", _flag, "Let a task that fits no device wait for a larger one, instead of raising `DoesNotFit`."
    )
    probe_patience_s: float = _key(
        "1s",
        parse_seconds,
        "How long the first task of a new kind, or an idle task, may hold others back. After ten times this, a task "
        "that waits for an idle one's memory goes on with slower memory.",
    )
    stall_timeout_s: float = _key(
        "300s",
        parse_seconds,
        "How long a task waits for memory whose holders use a CPU, but make no progress on the device.",
    )
    sample_interval_s: float = _key(
        "250ms",
        _interval,
        "The time between readings of a device, at least 1ms. It lengthens with Dask's heartbeat on large clusters.",
    )

    @classmethod
    def by_key(cls) -> dict[str, Field[Any]]:
        return {each.name.removesuffix("_bytes").removesuffix("_s").replace("_", "-"): each for each in fields(cls)}

    @classmethod
    def load(cls, **given: object) -> "Settings":
        """Dask's config, overridden by those of the given keys that are not None."""
        section = dask.config.get("gpuflow", None) or {}
        if not isinstance(section, Mapping):
            raise InputError(f"the Dask config key gpuflow must hold settings, not {section!r}")
        known, values = cls.by_key(), {}
        for prefix, source in (("gpuflow.", section), ("", given)):
            for spelling, value in source.items():
                key = str(spelling).replace("_", "-")
                if key not in known:
                    near = difflib.get_close_matches(key, known, n=1)
                    advice = f"did you mean {prefix}{near[0]}?" if near else f"the settings are {', '.join(known)}"
                    raise InputError(f"unknown setting {prefix}{key}; {advice}")
                if value is not None:
                    values[known[key].name] = known[key].metadata["parse"](value, prefix + key)
        return cls(**values)

    def with_absolute_store(self) -> "Settings":
        return replace(self, store=os.path.abspath(os.path.expanduser(self.store)))

    def capacity_of(self, device_id: str) -> int | None:
        return self.capacity.get(device_id) if isinstance(self.capacity, Mapping) else self.capacity
