"""The memory and time of a task that has not run, from a store's history of its kind."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow.compute as pc

from gpuflow.analysis.allocation import card_for
from gpuflow.analysis.attempts import kind_named
from gpuflow.analysis.completion import complete
from gpuflow.analysis.reach import Factors, Step, edge_of, steps_beyond, trust_in
from gpuflow.analysis.vocabulary import listed
from gpuflow.errors import InputError
from gpuflow.models.analytical import Catalogue, Duration, DurationModel
from gpuflow.models.predictor import Predictor
from gpuflow.records import Estimate, Features, Row
from gpuflow.settings import Settings, parse_size
from gpuflow.store import History, read, recent_attempts
from gpuflow.store.layout import Layout, StorePath

_MOST_LISTED = 20
_HASH_OF_KIND = re.compile(r"-[0-9a-f]{6}$")
_LARGEST = 1e18
#: The range of a time is that of the model's errors on about so many attempts.
_TIMES_CHECKED = 12


@dataclass(frozen=True)
class Prediction:
    """What is unknown is None."""

    kind: str
    backend: str
    attempts: int
    features: Features
    #: For each feature that was not given, where its value came from.
    assumed: dict[str, str]
    likely_bytes: int | None
    upper_bytes: int | None
    risk: float
    memory_basis: str | None
    pattern: list[tuple[float, int]] | None
    #: The upper bound, the inputs and, on `cuda`, the headroom.
    device_bytes: int | None
    card_gb: int | None
    duration_s: float | None
    time_way: str | None
    time_basis: str | None
    #: The least and the most that would be no surprise.
    peak_range_bytes: tuple[int, int] | None
    duration_range_s: tuple[float, float] | None
    #: How far to believe all this, in a sentence.
    trust: str


def predict(
    store: StorePath,
    kind: str,
    given: Mapping[str, str],
    *,
    backend: str | None = None,
    device: str | None = None,
) -> Prediction:
    """`given` holds features as a user types them. `device` names a calibrated model, for the time on it."""
    Layout.existing(store)
    settings = Settings.load()
    history = recent_attempts(store, ignore_runs=settings.ignore_runs)
    events = read(store, "events", columns=["event", "time", "extra"])
    catalogue = Catalogue(events.filter(pc.equal(events["event"], "calibration")).to_pylist())
    target = None if device is None else catalogue.named(device)
    if target and backend not in (None, target.backend):
        raise InputError(f"{target.model} is a {target.backend} device, so it does not go with --backend {backend}")
    backend, kind = _find_kind(history, kind_named(store, kind), target.backend if target else backend)
    rows = history.rows(backend, kind)
    latest = _of_latest_version(rows)
    smallest_first = sorted(latest, key=lambda row: row["peak_bytes"] or 0)
    numbers, past = _parse(given, kind, rows), [row["features"] for row in smallest_first]
    features, assumed = complete(numbers, past)
    finished = [row for row in latest if row["status"] == "ok"]
    steps = steps_beyond(features, assumed, finished or latest)
    # The models are asked about the nearest task within the history, and the steps lead on from there.
    edge = complete(edge_of(numbers, finished or latest), past)[0]

    kind_model = Predictor(settings.risk, [(backend, kind)], lambda *_: rows).model(backend, kind)
    version = latest[-1]["kind_version"]
    if not kind_model.add_version(version):
        kind_model.fit()
    estimate, at_edge = (kind_model.estimate(version, each) for each in (features, edge))
    estimate, peak_range_bytes = _memory(estimate, at_edge, steps)
    # Times on different models of device do not mix. Those on the wanted one are best, and else the latest's.
    timed = _by_device_model(store, finished)
    model = target.model if target and target.model in timed else next(reversed(timed), None)
    durations = DurationModel(catalogue.hardware(backend, model)).fit(timed.get(model, []))
    misses = _misses(durations, timed.get(model, []))
    duration, duration_range_s = _time(
        durations.predict(features, target), durations.predict(edge, target), steps, misses
    )

    device_bytes = None
    if estimate:
        # Files count towards `input_bytes`, but take no room until the task reads them into its own allocations.
        inputs = max(0.0, _number(features, "input_bytes") - _number(features, "file_bytes"))
        device_bytes = estimate.upper_bytes + math.ceil(inputs) + (settings.headroom_bytes if backend == "cuda" else 0)
    return Prediction(
        kind=kind,
        backend=backend,
        attempts=len(rows),
        features=features,
        assumed=assumed,
        likely_bytes=estimate.likely_bytes if estimate else None,
        upper_bytes=estimate.upper_bytes if estimate else None,
        risk=settings.risk,
        memory_basis=estimate.basis if estimate else None,
        # A pattern keeps the times of recorded tasks, so it would end long before a larger one does.
        pattern=list(estimate.pattern) if estimate and estimate.pattern and not steps else None,
        device_bytes=device_bytes,
        card_gb=card_for(device_bytes) if backend == "cuda" else None,
        duration_s=duration.seconds if duration else None,
        time_way=duration.way if duration else None,
        time_basis=duration.basis if duration else None,
        peak_range_bytes=peak_range_bytes,
        duration_range_s=duration_range_s,
        trust=trust_in(steps, len(finished)),
    )


def _memory(
    estimate: Estimate | None, at_edge: Estimate | None, steps: list[Step]
) -> tuple[Estimate | None, tuple[int, int] | None]:
    """A live run's model holds back beyond its history, where a lease can still grow. An allocation cannot."""
    if estimate is None or at_edge is None or estimate.is_unmeasurable:
        return None, None
    factors = reduce(Factors.times, (step.memory for step in steps), Factors())
    # A formula knows how the features combine, which one step at a time cannot.
    has_formula = (estimate.basis or "").startswith("law in") and all(step.has_varied for step in steps)
    if steps and not (has_formula and estimate.likely_bytes > at_edge.likely_bytes):
        likely, upper = (math.ceil(size * factors.likely) for size in (at_edge.likely_bytes, at_edge.upper_bytes))
        basis = f"{at_edge.basis}, extrapolating by {listed([step.name for step in steps])}"
        estimate = replace(estimate, likely_bytes=likely, upper_bytes=upper, basis=basis)
    likely, upper = estimate.likely_bytes, estimate.upper_bytes
    low = likely * min(likely / (upper or 1), factors.low / factors.likely)
    return estimate, (round(low), max(upper, round(likely * factors.high / factors.likely)))


def _time(
    duration: Duration | None, at_edge: Duration | None, steps: list[Step], misses: tuple[float, float]
) -> tuple[Duration | None, tuple[float, float] | None]:
    """The model's own answer knows the device's caches, and stands if the steps make it plausible."""
    if duration is None or at_edge is None:
        return duration, None
    factors, edge_s = reduce(Factors.times, (step.time for step in steps), Factors()), at_edge.seconds
    low_s, high_s = (edge_s * factors.low, edge_s * factors.high) if steps else (duration.seconds,) * 2
    if steps and not low_s < duration.seconds <= high_s:
        duration = duration._replace(seconds=edge_s * factors.likely)
    return duration, (low_s * misses[0], high_s * misses[1])


def _misses(durations: DurationModel, rows: list[Row]) -> tuple[float, float]:
    """The least and the most that the longer attempts took, over what the model says of them."""
    timed = sorted((row for row in rows if row["duration_s"]), key=lambda row: row["duration_s"])
    longer = timed[len(timed) // 4 :]
    pairs = (
        (row["duration_s"], durations.predict(row["features"])) for row in longer[:: 1 + len(longer) // _TIMES_CHECKED]
    )
    ratios = [1.0, *(seconds / expected.seconds for seconds, expected in pairs if expected)]
    return min(ratios), max(ratios)


def _number(features: Features, name: str) -> float:
    value = features.get(name, 0.0)
    return 0.0 if isinstance(value, str) else value


def _find_kind(history: History, wanted: str, backend: str | None) -> tuple[str, str]:
    """By its full name, or that name without its hash, or a part of it. GPU history is preferred to the host's."""
    known = history.kinds()
    if not known:
        raise InputError("the store has no attempts to predict from; record a run or `gpuflow import` a trace")
    names = sorted({name for _, name in known})
    # An imported `MAIN:ALIGN` is known as `ALIGN` too, and must not make a part of that ambiguous.
    plain = sorted(set(names) - {name for name in names if ":" in name and name.rpartition(":")[2] in names})
    folded = wanted.casefold()
    matches = (
        [name for name in names if name == wanted]
        or [name for name in names if folded in (name.casefold(), _HASH_OF_KIND.sub("", name).casefold())]
        or [name for name in plain if folded and folded in name.casefold()]
    )
    if not matches:
        raise InputError(f"the store has no kind {wanted!r}; its kinds are {_nearest_first(wanted, plain)}")
    usable = [(its, name) for its, name in sorted(known) if name in matches and backend in (None, its)]
    if not usable:
        raise InputError(f"{matches[0]} has no {backend} history, and figures from CPUs and from GPUs are never mixed")
    if len(candidates := list(dict.fromkeys(name for _, name in usable))) > 1:
        raise InputError(f"{wanted!r} could be any of {listed(candidates, _MOST_LISTED)}")
    return min(usable, key=lambda pair: pair[0] != "cuda")


def _nearest_first(wanted: str, names: list[str]) -> str:
    near = difflib.get_close_matches(wanted, names, n=3, cutoff=0.4)
    return listed(list(dict.fromkeys([*near, *names])), _MOST_LISTED)


def _of_latest_version(rows: list[Row]) -> list[Row]:
    finished = [row for row in rows if row["status"] == "ok"] or rows
    return [row for row in rows if row["kind_version"] == finished[-1]["kind_version"]]


def _parse(given: Mapping[str, str], kind: str, rows: list[Row]) -> dict[str, float | str]:
    """A value is a number or a label as that feature's past values were."""
    features: dict[str, float | str] = {}
    for name, text in given.items():
        past = [value for row in rows if isinstance(value := row["features"].get(name), str | int | float)]
        if not past:
            names = sorted({name for row in rows for name in row["features"]})
            known = f"its features are {_nearest_first(name, names)}" if names else "it has none"
            raise InputError(f"{kind} has no feature {name!r}; {known}")
        sorts = Counter(isinstance(value, str) for value in past)
        number = None if text in past or not sorts[False] else _as_number(text)
        if number is None and not sorts[True]:
            raise InputError(f"{name} must be a number below 1e18 or a size such as 200MB, not {text!r}")
        if number is not None and number < 0 <= min(value for value in past if isinstance(value, int | float)):
            raise InputError(f"{name} must not be negative, as it never was in the recorded tasks")
        features[name] = text if number is None else number
    return features


def _as_number(text: str) -> float | None:
    try:
        number = float({"true": "1", "false": "0"}.get(text.casefold(), text))
    except ValueError:
        try:
            number = float(parse_size(text, "a feature"))
        except InputError:
            return None
    return number if abs(number) < _LARGEST else None


def _by_device_model(store: StorePath, rows: list[Row]) -> dict[str | None, list[Row]]:
    """The model that ran last comes last."""
    devices = read(store, "devices", columns=["run_id", "device_id", "model"]).to_pylist()
    model_of = {(device["run_id"], device["device_id"]): device["model"] for device in devices}
    grouped: dict[str | None, list[Row]] = {}
    for row in rows:
        model = model_of.get((row["run_id"], row["device_id"]))
        grouped[model] = grouped.pop(model, [])
        grouped[model].append(row)
    return grouped
