"""What the scheduler knows of one worker that runs gpuflow."""

import math
from dataclasses import dataclass, field

from gpuflow.cluster.protocol import Order, Sample
from gpuflow.cluster.recorder import OpenRecord
from gpuflow.devices import DeviceInfo
from gpuflow.placement import Worker

#: Clocks drift and are set, so a delay is forgotten after one to two such spans.
_SPAN_S = 60.0


class WorkerClock:
    """The offset is the least that any recent report took to arrive, as read on the two clocks.

    That is never below the true offset, nor above the latest report's delay. So no task seems to start before it was
    sent, or to end after its report came. Dask's own offset is from one heartbeat, and jumps with every busy moment.
    """

    def __init__(self) -> None:
        #: To be added to the worker's times.
        self.offset_s = 0.0
        self._span_ends_at = -math.inf
        self._least_s = self._least_before_s = math.inf

    def note_report(self, sent_at: float, received_at: float) -> None:
        if received_at >= self._span_ends_at:
            self._span_ends_at, self._least_before_s, self._least_s = received_at + _SPAN_S, self._least_s, math.inf
        self._least_s = min(self._least_s, received_at - sent_at)
        self.offset_s = min(self._least_s, self._least_before_s)


@dataclass(eq=False)
class WorkerState:
    worker: Worker
    info: DeviceInfo
    sample: Sample
    #: The address of the process that restarts it, if it has one.
    nanny: str | None
    #: By the worker's own serial number.
    records: dict[int, OpenRecord] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    clock: WorkerClock = field(default_factory=WorkerClock)
    is_poisoned: bool = False
    #: Its last report has arrived.
    has_detached: bool = False
