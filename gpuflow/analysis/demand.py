"""What a run needed of its devices and nodes, without margins."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import Floats, Mask, Positions, floats
from gpuflow.analysis.leftovers import leftovers
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.scaling import Growth, stretched
from gpuflow.analysis.vocabulary import counted, state_words
from gpuflow.models.memory import ROOM_AFTER_LOWER_BOUND
from gpuflow.records import json_object

#: What `Demand` needs beside the usual columns of `attempts`.
COLUMNS = ("key", "input_bytes", "host_peak_bytes")
#: Fewer devices are advised if the run would take at most this many times as long.
_TOLERATED_SLOWDOWN = 1.1


class Demand:
    """Its back end is `cuda` if any part of the run was there. Every figure has the `growth` in it."""

    def __init__(self, run: RecordedRun, growth: Growth) -> None:
        self._run = run
        self._attempts = attempts = run.attempts
        backends = {*attempts.backend.counts(), *(device["backend"] for device in run.devices.values())}
        self.backend = "cuda" if "cuda" in backends else "host"
        self.is_timed: Mask = attempts.ended_at >= attempts.started_at
        # A task that was refused before it started has no back end.
        self._is_on_device = ~attempts.backend.is_in("host" if self.backend == "cuda" else "cuda")
        self._is_unfinished = ~attempts.status.is_in("ok") & ~attempts.has_recovered
        self._ran_out = self._is_unfinished & attempts.status.is_in("oom", "restarted")
        #: The most devices that one task leased at once. They must be on one node.
        self._widest = max((len(device_ids) for device_ids, _ in run.device_sets), default=1)
        counts = self._is_on_device & self.is_timed
        of_devices = [rows[counts[rows]] for rows in map(run.positions_on, run.devices)]
        #: The timed attempts on each device that had any. Those of an imported trace count as one device's.
        self.by_device = list(filter(len, of_devices)) or list(filter(len, [np.flatnonzero(counts)]))
        self._apart = np.flatnonzero(~self._is_on_device & self.is_timed)

        input_bytes = np.nan_to_num(floats(attempts.table["input_bytes"]))
        #: What each task allocates itself: with a program's contexts, and with room where it was cut short.
        self.own_bytes = self._own_bytes(input_bytes) * growth.peak + np.nan_to_num(attempts.unmetered_bytes)
        # A task is refused by a device that is smaller than it declares, however little it then uses.
        self._held_bytes = np.fmax(self.own_bytes, attempts.declared_bytes) + input_bytes * growth.inputs
        self._kept_bytes = self._kept_by_earlier_tasks() * growth.peak
        self._outgrown_bytes = self._outgrown_alone() * growth.peak
        #: Beside a GPU.
        self.ram_bytes = floats(attempts.table["host_peak_bytes"]) * growth.peak
        self.duration_s = attempts.duration_s * growth.time

        # The script's own work before and after its tasks needs the allocation too.
        self.elapsed_s = run.info.elapsed_s if self.is_timed.any() else None
        self._starts_s, self._ends_s = attempts.started_at, attempts.ended_at
        if self.elapsed_s is not None and (growth.time != 1).any():
            timed = (each[self.is_timed] for each in (attempts.started_at, attempts.ended_at, growth.time))
            times_s = np.concatenate([attempts.started_at, attempts.ended_at])
            self._starts_s, self._ends_s = np.split(stretched(times_s, *timed), 2)
            self.elapsed_s += float(self._ends_s[self.is_timed].max() - attempts.ended_at[self.is_timed].max())

    def largest_task(self) -> tuple[str | None, float | None]:
        """The function that needs most of a device, and its bytes with all that must stay there beside it."""
        needs = np.fmax(self._held_bytes + self._kept_bytes, self._outgrown_bytes)
        needs[~self._is_on_device] = math.nan
        if np.isnan(needs).all():
            return None, None
        row = int(np.nanargmax(needs))
        return self._attempts.function.at(row), float(needs[row])

    def most_in_tasks(self) -> float:
        """That the running tasks of one device held at once, with their inputs."""
        return max([0.0, *(self._most_at_once(rows, self._held_bytes[rows]) for rows in self.by_device)])

    def most_sampled(self) -> float:
        """As recorded. Samples also see the results that were stored between tasks."""
        run = self._run
        samples = run.read("samples", ["device_id", "used_bytes"])
        others = [device_id for device_id, device in run.devices.items() if device["backend"] != self.backend]
        is_other = pc.is_in(samples["device_id"], pa.array(others, pa.string()))
        return float(pc.max(samples["used_bytes"].filter(pc.invert(is_other))).as_py() or 0)

    def ram_beside_device(self) -> float | None:
        """For each device: the RAM of its own tasks beside a GPU, and that of the tasks which take no device."""
        beside = np.where(self._is_on_device, self.ram_bytes, math.nan)
        apart_bytes = self._most_at_once(self._apart, self._held_bytes[self._apart])
        if np.isnan(beside).all():
            return apart_bytes or None
        most = max([float(np.nanmax(beside)), *(self._most_at_once(rows, beside[rows]) for rows in self.by_device)])
        return most + apart_bytes

    def rss_bytes(self) -> tuple[int, int] | None:
        """As recorded: the least and the most resident memory that the workers of one device had."""
        texts = pc.unique(self._run.read("samples", ["extra"])["extra"]).to_pylist()
        sizes = (json_object(text).get("peak_rss_bytes") for text in texts)
        sizes_bytes = [size for size in sizes if isinstance(size, int) and 0 < size < 2**62]
        return (min(sizes_bytes), max(sizes_bytes)) if sizes_bytes else None

    def cores(self, nodes: int, devices_per_node: int) -> int:
        """For each node. A task counts for the threads that it declares, or else for one."""
        threads = np.fmax(self._attempts.threads, 1)
        of_device = max([0.0, *(self._most_at_once(rows, threads[rows]) for rows in self.by_device)])
        shared = devices_per_node * of_device + self._most_at_once(self._apart, threads[self._apart]) / nodes
        everything = np.flatnonzero(self.is_timed)
        # A program on several devices counts on each of them.
        return math.ceil(max(min(shared, self._most_at_once(everything, threads[everything])), threads.max()))

    def devices_worth_having(self) -> tuple[int, float | None]:
        """The fewest devices that nearly keep the pace, and the seconds on them. A moment with more busy stretches."""
        used, elapsed_s = len(self.by_device), self.elapsed_s
        if used <= self._widest or not elapsed_s:
            return max(self._widest, used), elapsed_s
        spells = []
        for rows in self.by_device:
            times_s, running = self._levels(rows, np.ones(len(rows)))
            is_busy = running[:-1] > 0
            spells.append((times_s[:-1][is_busy], times_s[1:][is_busy]))
        starts_s, ends_s = map(np.concatenate, zip(*spells, strict=True))
        times_s, busy = _running_sum(starts_s, ends_s, np.ones(len(starts_s)))
        seconds_with = np.bincount(np.maximum(busy[:-1], 0).astype(int), np.diff(times_s))
        for count in range(self._widest, used):
            expected_s = elapsed_s + float(seconds_with @ np.maximum(np.arange(len(seconds_with)) / count - 1, 0))
            if expected_s <= _TOLERATED_SLOWDOWN * elapsed_s:
                return count, expected_s
        return used, elapsed_s

    def spread_over_nodes(self, count: int) -> tuple[int, int]:
        """The nodes for so many devices, and the devices on each, if nodes are like those of the run."""
        hosts = [device["host"] for device in self._run.devices.values() if device["backend"] == self.backend]
        most_per_node = max(math.ceil(len(hosts) / len(set(hosts))) if hosts else 1, self._widest)
        nodes = math.ceil(count / most_per_node)
        return nodes, max(math.ceil(count / nodes), self._widest)

    def caveats(self) -> list[str]:
        notes, info = [], self._run.info
        if not info.is_whole:
            notes.append(f"The run is not complete ({state_words(info.state)}), so the whole work may take longer.")
        was_seen = ~np.isnan(self.own_bytes)
        if count := int((self._ran_out & was_seen).sum()):
            notes.append(
                f"{counted(count, 'attempt')} ran out of memory and never finished. Their need is unknown; "
                f"the sizes allow {ROOM_AFTER_LOWER_BOUND} times what they were seen to reach."
            )
        if count := int((self._is_unfinished & ~(self._ran_out & was_seen)).sum()):
            notes.append(f"{counted(count, 'attempt')} failed or did not finish, so the whole work may need more.")
        is_ok = self._attempts.status.is_in("ok")
        if count := int((self._is_on_device & is_ok & np.isnan(self._held_bytes)).sum()):
            notes.append(f"The peak memory of {counted(count, 'attempt')} is unknown and is left out.")
        if count := int(self._attempts.wait_reason.is_in("memory", "larger_task", "growth", "spill").sum()):
            notes.append(f"{counted(count, 'attempt')} waited for memory. `gpuflow simulate` tries a larger device.")
        return notes

    def _own_bytes(self, input_bytes: Floats) -> Floats:
        attempts = self._attempts
        reached_bytes = attempts.peak_bytes.copy()
        for device_id, device in self._run.devices.items():
            # Where nothing measured a task that the device refused, it needs more than the device.
            rows = self._run.positions_on(device_id)
            reached_bytes[rows[np.isnan(reached_bytes[rows])]] = device["capacity_bytes"] or math.nan
        with_room = ROOM_AFTER_LOWER_BOUND * reached_bytes
        # One whose inputs alone were too large never started. It is given as much again for its result.
        is_unstarted = np.isnan(with_room) & np.isnan(attempts.declared_bytes) & (input_bytes > 0)
        return np.where(self._ran_out, np.where(is_unstarted, input_bytes, with_room), attempts.peak_bytes)

    def _outgrown_alone(self) -> Floats:
        """For a task that overflowed with no co-tenant, its device and the overflow: whatever was in its way stays."""
        attempts, sizes_bytes = self._attempts, np.full(len(self._attempts), math.nan)
        for device_id, device in self._run.devices.items():
            rows = self._run.positions_on(device_id)
            rows = rows[attempts.concurrency[rows] == 1]
            sizes_bytes[rows] = attempts.overflow_bytes[rows] + (device["capacity_bytes"] or math.nan)
        return sizes_bytes

    def _kept_by_earlier_tasks(self) -> Floats:
        """For each attempt, the leftovers that were on its device before it ended."""
        kept_bytes, found = np.zeros(len(self._attempts)), leftovers(self._run)
        for device_id in {leftover.device_id for leftover in found}:
            own, rows = [each for each in found if each.device_id == device_id], self._run.positions_on(device_id)
            before = np.searchsorted([each.from_s for each in own], self._attempts.ended_at[rows])
            kept_bytes[rows] = np.cumsum([0, *(each.size_bytes for each in own)])[before]
        return kept_bytes

    def _levels(self, rows: Positions, amounts: Floats) -> tuple[Floats, Floats]:
        return _running_sum(self._starts_s[rows], self._ends_s[rows], np.nan_to_num(amounts))

    def _most_at_once(self, rows: Positions, amounts: Floats) -> float:
        return float(self._levels(rows, amounts)[1].max(initial=0))


def _running_sum(starts_s: Floats, ends_s: Floats, amounts: Floats) -> tuple[Floats, Floats]:
    """The times at which the sum of the running amounts changes, and the sum from each. An end precedes a start."""
    times_s, changes = np.concatenate([ends_s, starts_s]), np.concatenate([-amounts, amounts])
    order = np.argsort(times_s, kind="stable")
    return times_s[order], np.cumsum(changes[order])
