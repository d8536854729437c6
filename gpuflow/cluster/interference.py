"""Learning which sharing pays, during a live run. The fitter fits; the scheduler's loop receives plain advice."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow.compute as pc

from gpuflow.cluster.fitting import Fitter, Urgency
from gpuflow.cluster.prediction import PREPARED_KINDS
from gpuflow.models.interference import SharingLearner, first_limit, is_measurable, kind_profile
from gpuflow.placement import Hardware, Placement
from gpuflow.placement.sharing import CpuUse, is_sizeable
from gpuflow.records import Features, Row, json_object
from gpuflow.store import History, read

#: A kind is fitted at once whenever its attempts have grown by this share, so ever more rarely.
_NEWS_GROWTH = 0.05
#: These bound the memory and the time of a fit in a long run.
_MOST_PENDING = 4096
#: A concurrency up to this is the overlap of one task's end with the next one's start.
_ALONE = 1.05
_CPU_USES_KEPT = 48
_KERNELS_PROFILED = 20_000
_COLUMNS = ("kind", "kind_version", "device_id", "status", "features", "duration_s", "concurrency")


@dataclass(eq=False)
class _Study:
    """All that is known of one model of device."""

    learner: SharingLearner = field(default_factory=SharingLearner)
    stale_kinds: dict[str, None] = field(default_factory=dict)


class Interference:
    def __init__(
        self,
        placement: Placement,
        store: str,
        history: History | None,
        fitter: Fitter,
        on_loop: Callable[..., None],
        warn: Callable[[str], None],
    ) -> None:
        """Both are called from the fitter's thread. `on_loop(function, *arguments)` runs that on the loop."""
        self._placement, self._sharing, self._store, self._history = placement, placement.sharing, store, history
        self._fitter, self._on_loop, self._warn = fitter, on_loop, warn
        self._pending: deque[tuple[Hardware, Row]] = deque(maxlen=_MOST_PENDING)
        #: Back ends and kinds that have had a first limit, or have a history to give them one.
        self._known = set(history.kinds()) if history else set()
        #: By kind: the attempts so far, and those at its last urgent fit.
        self._counts: Counter[str] = Counter()
        self._fitted_counts: Counter[str] = Counter()
        #: The others have never taken long enough to be held back, or to count as co-tenants.
        self._sizeable_kinds: set[str] = set()
        self._cpu_uses: dict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=_CPU_USES_KEPT))
        #: Whether what the history says has reached placement.
        self.is_prepared = False
        self._has_failed = False
        # Only the fitter changes these:
        self._unrecalled = set(self._known)
        self._studies: dict[Hardware, _Study] = defaultdict(_Study)
        self._device_models: dict[tuple[str, str], str | None] = {}
        self._profiles: dict[str, Features] = {}
        self._pair_fits = 0
        fitter.request(self, Urgency.NEWS)

    def observe(self, row: Row) -> None:
        """Take the row of an attempt that has ended."""
        if not is_measurable(row) or self._has_failed:
            return
        if (device := self._placement.ledger.devices.get(row["device_id"])) is None:
            return
        if is_sizeable(row["duration_s"]):
            self._sizeable_kinds.add(row["kind"])
        elif row["kind"] not in self._sizeable_kinds:
            return
        if (device.backend, row["kind"]) not in self._known:
            self._known.add((device.backend, row["kind"]))
            self._sharing.set_limit(device.hardware, row["kind"], first_limit(row))
        if device.backend == "host":
            self._note_cpu_use(row["kind"], [row])
        self._pending.append((device.hardware, row))
        # While tasks run alone and none waits, advice changes nothing, and fitting it would only delay the loop.
        kind = row["kind"]
        self._counts[kind] += 1
        if row["concurrency"] > _ALONE or self._placement.pending or (device.backend, kind) in self._unrecalled:
            if is_news := self._counts[kind] >= (1 + _NEWS_GROWTH) * self._fitted_counts[kind]:
                self._fitted_counts[kind] = self._counts[kind]
            self._fitter.request(self, Urgency.NEWS if is_news else Urgency.ROUTINE)

    def _note_cpu_use(self, kind: str, rows: list[Row]) -> None:
        uses = self._cpu_uses[kind]
        for row in rows:
            if (cpu_s := row["extra"].get("cpu_s")) is not None:
                wanted_s = min(cpu_s + row["extra"].get("cpu_wait_s", 0.0), row["duration_s"])
                uses.append((wanted_s / row["duration_s"], row["concurrency"] * wanted_s / row["duration_s"]))
        if uses:
            shares, busy_cores = zip(*uses, strict=True)
            self._sharing.set_cpu_use(
                kind, CpuUse(max(shares), statistics.median(shares), statistics.median(busy_cores))
            )

    def fit(self) -> None:
        try:
            if not self.is_prepared:
                self._prepare()
            if not self._has_failed:
                self._fit()
        except Exception as error:
            self._has_failed = True
            self._on_loop(self._sharing.forget_advice)
            self._warn(f"learning from overlaps failed, so tasks now share a device whenever they fit: {error!r}")
        self.is_prepared = True

    def _prepare(self) -> None:
        if self._history and self._unrecalled:
            devices = read(self._store, "devices", columns=["run_id", "device_id", "model"]).to_pylist()
            self._device_models = {(row["run_id"], row["device_id"]): row["model"] for row in devices}
            for backend, kind in self._history.kinds()[-PREPARED_KINDS:]:
                self._recall(backend, kind)

    def _recall(self, backend: str, kind: str) -> None:
        if self._history and (backend, kind) in self._unrecalled:
            self._unrecalled.remove((backend, kind))
            rows = [row for row in self._history.rows(backend, kind) if is_measurable(row)]
            if any(is_sizeable(row["duration_s"]) for row in rows):
                self._sizeable_kinds.add(kind)
            elif kind not in self._sizeable_kinds:
                return
            for row in rows:
                self._note((backend, self._device_models.get((row["run_id"], row["device_id"]))), {**row, "kind": kind})
            if backend == "host":
                self._on_loop(self._note_cpu_use, kind, rows)

    def _note(self, hardware: Hardware, row: Row) -> None:
        study = self._studies[hardware]
        extra = {name: row["extra"].get(name) for name in ("overlap_s", "cpu_s")}
        study.learner.observe({**{name: row[name] for name in _COLUMNS}, "extra": extra})
        study.stale_kinds[row["kind"]] = None

    def _fit(self) -> None:
        for _ in range(len(self._pending)):
            hardware, row = self._pending.popleft()
            self._recall(hardware[0], row["kind"])
            self._note(hardware, row)
        for hardware, study in self._studies.items():
            for kind in study.stale_kinds:
                if limit := study.learner.limit(kind):
                    self._on_loop(self._sharing.set_limit, hardware, kind, limit)
            study.stale_kinds.clear()
            if study.learner.has_news_of_pairs:
                profiles = self._current_profiles() if hardware[0] == "cuda" else None
                self._on_loop(self._sharing.set_slowdowns, hardware, study.learner.slowdowns(profiles))

    def _current_profiles(self) -> dict[str, Features]:
        self._pair_fits += 1
        if self._pair_fits.bit_count() == 1:  # ever more rarely, since a kind's kernels hardly change
            self._profiles = latest_profiles(self._store)
        return self._profiles


def latest_profiles(store: str) -> dict[str, Features]:
    """By kind, from the latest run that recorded its attempts' kernels."""
    launches = read(store, "kernels", columns=["run_id", "attempt_id"]).drop_null()
    if not len(launches):
        return {}
    run_id = pc.max(launches["run_id"]).as_py()
    kernels = read(store, "kernels", run=run_id).slice(0, _KERNELS_PROFILED)
    attempts = read(store, run=run_id, columns=["attempt_id", "kind"])
    kinds = attempts["kind"].take(pc.index_in(kernels["attempt_id"], value_set=attempts["attempt_id"].combine_chunks()))
    by_kind = defaultdict(list)
    for kind, kernel in zip(kinds.to_pylist(), kernels.to_pylist(), strict=True):
        if kind is not None:
            by_kind[kind].append({**kernel, "counters": json_object(kernel["counters"])})
    return {kind: kind_profile(rows) for kind, rows in by_kind.items()}
