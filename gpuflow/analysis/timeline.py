"""How many of a run's attempts were running, and how many waiting, at each moment."""

import numpy as np

from gpuflow.analysis.columns import Floats, Mask, Positions
from gpuflow.analysis.loader import RecordedRun


class Timeline:
    """The run is cut into steps wherever an attempt becomes ready, starts or ends."""

    def __init__(self, run: RecordedRun) -> None:
        attempts, start_s = run.attempts, np.nan_to_num(run.start_s)
        # One that lacks a time takes none.
        started_s = np.nan_to_num(attempts.started_at - start_s)
        ready_s = np.fmin(attempts.ready_at - start_s, started_s)
        ended_s = np.where(np.isnan(attempts.started_at), started_s, np.fmax(run.held_until_s - start_s, started_s))
        times_s = np.concatenate([ready_s, started_s, ended_s, [0.0, run.info.elapsed_s or 0.0]])
        self._start_s = start_s
        self._times_s, places = np.unique(times_s, return_inverse=True)
        self._ready, self._started, self._ended = places[:-2].reshape(3, -1)
        self._steps_s = np.diff(self._times_s)
        self._running = self._counts(self._started, self._ended)
        self._waiting = self._counts(self._ready, self._started)
        self._is_empty = self._running + self._waiting == 0

    def _counts(self, firsts: Positions, lasts: Positions) -> Positions:
        size = len(self._times_s)
        return np.cumsum(np.bincount(firsts, minlength=size) - np.bincount(lasts, minlength=size))[:-1]

    def _summed(self, values: Floats) -> Floats:
        return np.concatenate([[0.0], np.cumsum(values)])

    @property
    def running_s(self) -> float:
        """For how long any attempt ran."""
        return float(self._steps_s[self._running > 0].sum())

    def waiting_s(self, rows: Mask) -> float:
        """For how long any of these waited."""
        return float(self._steps_s[self._counts(self._ready[rows], self._started[rows]) > 0].sum())

    def empty_s(self, until_s: float = np.inf) -> float:
        """For how long none ran or waited, up to a time since the epoch."""
        return float(np.interp(until_s - self._start_s, self._times_s, self._summed(self._steps_s * self._is_empty)))

    def ready_in_running_s(self) -> Floats:
        """When each attempt became ready, on a clock that stands still while none runs."""
        return self._summed(self._steps_s * (self._running > 0))[self._ready]

    def stalled_share_of_others(self, stalled_s: Floats) -> Floats:
        """Of the others' time while each attempt ran. The records do not say when in its run each stalled."""
        spans_s = self._times_s[self._ended] - self._times_s[self._started]
        own_s, size = np.clip(np.nan_to_num(stalled_s), 0, spans_s), len(self._times_s)
        rates = np.divide(own_s, spans_s, out=np.zeros_like(own_s), where=spans_s > 0)
        stalled = np.cumsum(np.bincount(self._started, rates, size) - np.bincount(self._ended, rates, size))[:-1]
        _, all_stalled_s = self._shares(self._started, self._ended, self._steps_s * stalled)
        _, all_s = self._shares(self._started, self._ended, self._steps_s * self._running)
        shares: Floats = np.clip((all_stalled_s - own_s) / np.maximum(all_s - spans_s, 1e-6), 0, 1)
        return shares

    def shares_of_running(self) -> tuple[Floats, Floats]:
        """How long each attempt ran, and its share of the wall time if those that run divide each moment."""
        return self._shares(self._started, self._ended, self._steps_s / np.maximum(self._running, 1))

    def shares_of_waiting(self) -> tuple[Floats, Floats]:
        """How long each attempt waited, and its share of the moments in which none ran.

        Such a moment is that of the next to start, which the others wait behind. Until it is ready, they divide it.
        """
        idle_s, steps = self._steps_s * (self._running == 0), np.arange(len(self._steps_s))
        order = np.argsort(self._started, kind="stable")
        nexts = order.take(np.searchsorted(self._started[order], steps, side="right"), mode="clip")
        own_s = idle_s * ((self._ready[nexts] <= steps) & (steps < self._started[nexts]))
        spans_s, divided_s = self._shares(self._ready, self._started, (idle_s - own_s) / np.maximum(self._waiting, 1))
        return spans_s, divided_s + np.bincount(nexts, own_s, len(order))

    def _shares(self, firsts: Positions, lasts: Positions, each_s: Floats) -> tuple[Floats, Floats]:
        summed_s = self._summed(each_s)
        return self._times_s[lasts] - self._times_s[firsts], summed_s[lasts] - summed_s[firsts]
