"""What tasks left on a device for good beside their results, such as a loaded model. No spill can move it."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import floats, scan
from gpuflow.analysis.loader import RecordedRun

_COLUMNS = ("attempt_id", "device_id", "ended_at", "output_bytes", "usage")


class Leftover(NamedTuple):
    attempt_id: str
    device_id: str
    from_s: float
    size_bytes: int


def leftovers(run: RecordedRun) -> list[Leftover]:
    """In order of time. A task that ends holding more than its result may have returned a view, or filled a buffer
    that is soon sent. So no more is believed than was resident when the device's last task had ended.
    """
    left, found = pa.table(scan(run.store, "attempts", run.run_id, _COLUMNS, encoded=(), reduce=_excess)), []
    for device_id in pc.unique(left["device_id"]).drop_null().to_pylist():
        samples = run.samples_of(device_id)
        if not len(samples["time"]):
            continue
        done_s = np.nan_to_num(run.attempts.ended_at[run.positions_on(device_id)]).max(initial=0)
        resident_bytes = np.nan_to_num(samples["resident_bytes"])
        lasting_bytes = resident_bytes.take(np.searchsorted(samples["time"], done_s), mode="clip")
        own = left.filter(pc.equal(left["device_id"], device_id)).sort_by([("bytes", "descending")])
        sizes_bytes = np.diff(np.minimum(np.cumsum(floats(own["bytes"])), lasting_bytes), prepend=0)
        own = own.slice(0, np.count_nonzero(sizes_bytes))
        rows = zip(own["attempt_id"].to_pylist(), floats(own["ended_at"]).tolist(), sizes_bytes.tolist(), strict=False)
        found += [Leftover(attempt_id, device_id, from_s, int(size)) for attempt_id, from_s, size in rows]
    return sorted(found, key=lambda leftover: leftover.from_s)


def _excess(rows: pa.Table) -> pa.Table:
    """Of the attempts that ended holding more than their result, how much more."""
    usage = rows["usage"].combine_chunks()
    lengths = pc.list_value_length(usage).fill_null(0).to_numpy()
    held_bytes = np.append(floats(pc.struct_field(pc.list_flatten(usage), "bytes")), 0.0)[np.cumsum(lengths) - 1]
    excess_bytes = np.where(lengths > 0, held_bytes, 0.0) - floats(rows["output_bytes"])
    return rows.select(_COLUMNS[:3]).append_column("bytes", pa.array(excess_bytes)).filter(excess_bytes > 0)
