"""From attempts on one model of device to the plain advice that placement takes."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuflow.models.interference.concurrency import best_limit, level_of, own_concurrency
from gpuflow.models.interference.model import TAKING_TURNS, InterferenceModel
from gpuflow.models.interference.slowdowns import Slowdowns, observed_slowdowns
from gpuflow.records import Features, Row, has_overflowed

#: Shorter attempts say more about Python's thread switching than about the device.
LEAST_MEASURABLE_S = 0.005
#: Attempts are kept for each level of concurrency, so that a rare one is not pushed out by the usual one.
_KEPT_AMONG_OWN_KIND, _KEPT_AMONG_OTHERS = 32, 256
#: Of each level. A limit is worked out after every few attempts, so it reads few.
_USED_FOR_LIMITS = 32
#: These bound the memory, and the table of pairs, which grows with the square.
_KINDS_KEPT, _KINDS_PAIRED = 256, 32
#: In log slowdown, what an unmeasured pair is forgiven, so that it is tried. Each measurement shrinks it.
_OPTIMISM = 0.1
#: Pairs are fitted again after this many new attempts and this share more, so fits get rarer as a run goes on.
_LEAST_NEWS, _NEWS_SHARE = 8, 0.2


@dataclass(slots=True)
class _KindAttempts:
    count: int = 0
    #: (serial, attempt), by the level of its own concurrency and whether other kinds were there.
    by_level: dict[tuple[int, bool], deque[tuple[int, Row]]] = field(default_factory=dict)
    observed: Slowdowns | None = None


def is_measurable(row: Row) -> bool:
    is_timed = (row.get("duration_s") or 0) >= LEAST_MEASURABLE_S and not has_overflowed(row)
    return is_timed and row["status"] == "ok" and bool(row.get("concurrency"))


class SharingLearner:
    """Its memory is bounded. Call it from one thread at a time."""

    def __init__(self) -> None:
        #: The kind that was seen last comes last.
        self._kinds: dict[str, _KindAttempts] = {}
        #: Attempts that ran beside other kinds: in all, and when `slowdowns` was last called.
        self._mixed_count = self._fitted_count = 0

    @property
    def has_news_of_pairs(self) -> bool:
        """Whether `slowdowns` is worth calling again."""
        return self._mixed_count - self._fitted_count >= _LEAST_NEWS + _NEWS_SHARE * self._fitted_count

    def observe(self, row: Row) -> None:
        """Take an attempt as `observed_slowdowns` does, oldest first."""
        if not is_measurable(row):
            return
        kind = self._kinds[row["kind"]] = (
            self._kinds.pop(row["kind"]) if row["kind"] in self._kinds else _KindAttempts()
        )
        if len(self._kinds) > _KINDS_KEPT:
            del self._kinds[next(iter(self._kinds))]
        own = own_concurrency(row)
        among_others = row["concurrency"] - own > 0.05
        place = (level_of(own), among_others)
        if place not in kind.by_level:
            kind.by_level[place] = deque(maxlen=_KEPT_AMONG_OTHERS if among_others else _KEPT_AMONG_OWN_KIND)
        self._mixed_count += among_others
        kind.count, kind.observed = kind.count + 1, None
        kind.by_level[place].append((kind.count, row))

    def limit(self, name: str) -> int | None:
        """The most tasks of the kind that it pays to run on one device; None before any attempt."""
        if (kind := self._kinds.get(name)) is None:
            return None
        kept = [entry for attempts in kind.by_level.values() for entry in list(attempts)[-_USED_FOR_LIMITS:]]
        return best_limit([row for _, row in kept], [kind.count - serial for serial, _ in kept])

    def slowdowns(self, profiles: Mapping[str, Features] | None = None) -> dict[tuple[str, str], float]:
        """By (kind, neighbour's kind), for the latest kinds. A guess ranks neighbours, but never keeps them apart."""
        self._fitted_count = self._mixed_count
        names = list(self._kinds)[-_KINDS_PAIRED:]
        pairs, slowdowns, weights = [], [], []
        for name in names if len(names) > 1 else ():
            kind = self._kinds[name]
            if kind.observed is None:
                rows = (row for attempts in kind.by_level.values() for _, row in attempts)
                kind.observed = observed_slowdowns(rows, lower_bounds=True)
            pairs += kind.observed.pairs
            slowdowns += kind.observed.slowdowns
            weights += kind.observed.weights
        if not pairs:
            return {}
        evidence: dict[tuple[str, str], float] = defaultdict(float)
        for pair, weight in zip(pairs, weights, strict=True):
            evidence[pair] += weight
        known = {name: profiles[name] for name in names if name in profiles} if profiles else None
        wanted = [(name, other) for name in names for other in names]
        predicted = InterferenceModel().fit(pairs, slowdowns, known, weights=weights).predict(wanted)
        table = {}
        for pair, slowdown in zip(wanted, predicted.tolist(), strict=True):
            hopeful = max(1.0, slowdown * math.exp(-_OPTIMISM / (1 + evidence[pair])))
            table[pair] = hopeful if evidence[pair] >= 0.25 else min(hopeful, TAKING_TURNS)
        return table
