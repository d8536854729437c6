"""The hybrid model of communication: the time between workers, corrected by the waits that attempts recorded.

No record times a transfer. But an attempt that nothing held back, and that was the first on its worker to need another
worker's result, waited from `ready_at` to `started_at` for just that.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime

import numpy as np

from gpuflow.models.analytical.hardware import Curve, Hardware
from gpuflow.records import Row

#: Fewer waits of one size may all have been disturbed.
_LEAST_PER_SIZE = 3
#: Some waits include a turn in the worker's queue, so the quicker ones of each size are believed.
_QUANTILE = 0.25
#: The hardware's bandwidth counts as much as one size that was observed with this relative error at stake.
_TRUST_IN_HARDWARE = 0.05


def corrected_network(hardware: Hardware, attempts: Iterable[Row] = ()) -> Curve:
    """Seconds to bring so many bytes from another worker's device: a fixed wait, plus a multiple of the hardware's."""
    parts = [hardware.curves[part] for part in ("network", "host_to_device") if part in hardware.curves]
    amounts = tuple(sorted({amount for curve in parts for amount in curve.amounts}))
    base_s = [hardware.transfer_s(amount) for amount in amounts]

    by_size: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
    for size_bytes, waited_s in _transfers(list(attempts)):
        by_size[round(math.log2(size_bytes))].append((hardware.transfer_s(size_bytes), waited_s))
    points = [np.quantile(pairs, _QUANTILE, axis=0) for pairs in by_size.values() if len(pairs) >= _LEAST_PER_SIZE]
    if not points:
        return Curve(amounts, tuple(base_s), hardware.curves["network"].way)

    from scipy.optimize import nnls

    expected_s, observed_s = np.array(points).T
    # Small transfers say nothing of bandwidth: the last equation then keeps the hardware's.
    terms = np.vstack([np.column_stack([1 / observed_s, expected_s / observed_s]), [0, _TRUST_IN_HARDWARE]])
    fixed_s, factor = nnls(terms, np.append(np.ones(len(points)), _TRUST_IN_HARDWARE))[0].tolist()
    return Curve(amounts, tuple(fixed_s + factor * seconds for seconds in base_s), "hybrid")


def _transfers(attempts: list[Row]) -> Iterator[tuple[int, float]]:
    """The bytes fetched, and the seconds waited."""
    by_id = {row["attempt_id"]: row for row in attempts}
    fetched: set[tuple[str, str]] = set()
    timed = (row for row in attempts if row.get("ready_at") and row.get("started_at") and row.get("worker"))
    for row in sorted(timed, key=lambda row: _seconds(row["ready_at"])):
        size_bytes = 0
        for attempt_id in row.get("dependencies") or ():
            source, copy = by_id.get(attempt_id), (attempt_id, row["worker"])
            if source and source.get("worker") != row["worker"] and copy not in fetched:
                fetched.add(copy)
                size_bytes += source.get("output_bytes") or 0
        waited_s = _seconds(row["started_at"]) - _seconds(row["ready_at"])
        if size_bytes > 0 and waited_s > 0 and row.get("wait_reason") is None:
            yield size_bytes, waited_s


def _seconds(moment: datetime | float) -> float:
    return moment.timestamp() if isinstance(moment, datetime) else moment
