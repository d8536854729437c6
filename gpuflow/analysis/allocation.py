"""What to ask the batch system for when a recorded run is repeated."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import Floats, Mask, Positions, floats, total
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.vocabulary import counted, state_words
from gpuflow.errors import InputError
from gpuflow.models.memory import ROOM_AFTER_LOWER_BOUND
from gpuflow.records import json_object
from gpuflow.settings import Settings
from gpuflow.store.layout import StorePath
from gpuflow.units import format_seconds, format_size

#: As cards and MIG slices are sold. Read as decimal GB, which no card has less than.
CARD_SIZES_GB = (5, 8, 10, 12, 16, 20, 24, 32, 40, 48, 80, 94, 141, 180)
#: The next run meets other inputs, and allocators round sizes up.
_MEMORY_MARGIN = 1.1
#: A job that passes its walltime is killed, which costs far more than asking for too long.
_TIME_MARGIN, _START_UP_S = 1.5, 120
#: Fewer devices are advised if the run would take at most this many times as long.
_TOLERATED_SLOWDOWN = 1.1
#: RAM for the interpreter and its libraries: in each worker, and in the scheduler and the script together.
_PROCESS_BYTES = {"cuda": 2e9, "host": 0.5e9}
_OTHER_PROCESSES_BYTES = 1e9
#: What `allocation_for` needs beside the usual columns of `attempts`.
COLUMNS = ("key", "input_bytes", "host_peak_bytes")


@dataclass(frozen=True)
class Allocation:
    """Sizes include their margins. `cpus` and `ram_bytes` are for each node. What is unknown is None."""

    run_id: str
    backend: str
    #: The function of the task that needs the largest device, and that device's size.
    largest_kind: str | None
    least_device_bytes: int | None
    #: The size that also holds what the run kept on one device at once.
    device_bytes: int | None
    #: The smallest usual cards of those two sizes. None on `host`, where no GPU was measured.
    least_card_gb: int | None
    card_gb: int | None
    nodes: int
    devices_per_node: int
    cpus: int
    ram_bytes: int | None
    elapsed_s: float | None
    walltime_s: int | None
    slurm_options: list[str]
    notes: list[str]

    def lines(self) -> list[tuple[str, str]]:
        """Labels and texts for a table."""
        lines = []
        if self.least_device_bytes is not None:
            least = _size_and_card(self.least_device_bytes, self.least_card_gb)
            lines.append(("Smallest device", f"{least}, for the largest task of {self.largest_kind}"))
            lines.append(("To pack as this run did", _size_and_card(self.device_bytes, self.card_gb)))
        devices = counted(self.devices_per_node, "GPU" if self.backend == "cuda" else "worker")
        ram = f", {format_size(self.ram_bytes)} of RAM" if self.ram_bytes else ""
        lines.append((counted(self.nodes, "node"), f"{devices}, {counted(self.cpus, 'CPU')}{ram}"))
        if self.walltime_s is not None:
            took = f"; this run took {format_seconds(self.elapsed_s)}" if self.elapsed_s is not None else ""
            lines.append(("Walltime", format_seconds(self.walltime_s) + took))
        lines.append(("Slurm", " ".join(["sbatch", *self.slurm_options])))
        return lines + [("Note", note) for note in self.notes]


def card_for(size_bytes: float | None) -> int | None:
    """The smallest usual card, in GB. None if the size is unknown or beyond them all."""
    return None if size_bytes is None else next((card for card in CARD_SIZES_GB if card * 1e9 >= size_bytes), None)


def recommend_allocation(store: StorePath, run: str | None = None) -> Allocation:
    """For doing the work of a run again, by default the latest."""
    return allocation_for(RecordedRun.find(store, run, also=COLUMNS))


def allocation_for(run: RecordedRun) -> Allocation:
    if not len(run.attempts):
        raise InputError(f"run {run.run_id} has no attempts, so there is nothing to size an allocation by")
    demand = _Demand(run)
    backend, notes = demand.backend, demand.caveats()

    largest_kind, least_bytes, packed_bytes = demand.device_sizes()
    headroom = Settings.load().headroom_bytes if backend == "cuda" else 0
    least, packed = (
        None if size is None else math.ceil(size * _MEMORY_MARGIN) + headroom for size in (least_bytes, packed_bytes)
    )
    least_card, card = (card_for(size) if backend == "cuda" else None for size in (least, packed))

    # The script's own work before and after its tasks needs the allocation too.
    elapsed_s = run.info.elapsed_s if demand.is_timed.any() else None
    count, expected_s = demand.devices_worth_having(elapsed_s)
    nodes, per_node = demand.spread_over_nodes(count)
    if per_node * nodes < (used := len(demand.by_device)):
        notes.append(f"The run used {used} devices, but {per_node * nodes} would do within a tenth of its time.")
    if elapsed_s is None and (total_s := total(run.attempts.duration_s)):
        expected_s = total_s
        notes.append("The attempts have no start times, so the walltime is for running them one after another.")
    walltime_s = None if expected_s is None else 60 * math.ceil((expected_s * _TIME_MARGIN + _START_UP_S) / 60)
    cpus = per_node * demand.most_running()

    ram_bytes = None
    held_bytes, measured_bytes = packed_bytes if backend == "host" else demand.ram_beside_gpu(), demand.most_rss_bytes()
    if held_bytes is not None or measured_bytes:
        # The workers' own memory has their libraries and spilled results, and only the attempts have programs.
        each_bytes = max((held_bytes or 0) * _MEMORY_MARGIN + _PROCESS_BYTES[backend], measured_bytes * _MEMORY_MARGIN)
        ram_bytes = 10**9 * math.ceil((per_node * each_bytes + _OTHER_PROCESSES_BYTES) / 1e9)
    options = [f"--nodes={nodes}", *([f"--gpus-per-node={per_node}"] if backend == "cuda" else [])]
    options += ["--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    options += [] if ram_bytes is None else [f"--mem={math.ceil(ram_bytes / 2**30)}G"]
    options += [] if walltime_s is None else [f"--time={_slurm_time(walltime_s)}"]
    sizes = (largest_kind, least, packed, least_card, card)
    return Allocation(
        run.run_id, backend, *sizes, nodes, per_node, cpus, ram_bytes, elapsed_s, walltime_s, options, notes
    )


class _Demand:
    """What a run needed, without margins. Its back end is `cuda` if any part of it ran there."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._attempts = attempts = run.attempts
        backends = {*attempts.backend.counts(), *(device["backend"] for device in run.devices.values())}
        self.backend = "cuda" if "cuda" in backends else "host"
        self.is_timed: Mask = attempts.ended_at >= attempts.started_at
        # A task that was refused before it started has no back end.
        self._is_on_device = ~attempts.backend.is_in("host" if self.backend == "cuda" else "cuda")
        self._is_unfinished = ~attempts.status.is_in("ok") & ~attempts.has_recovered
        self._ran_out = self._is_unfinished & attempts.status.is_in("oom", "restarted")
        self._input_bytes = np.nan_to_num(floats(attempts.table["input_bytes"]))
        # A task is refused by a device that is smaller than it declares, however little it then uses.
        self._held_bytes = np.fmax(attempts.peak_bytes, attempts.declared_bytes) + self._input_bytes
        #: The most devices that one task leased at once. They must be on one node.
        self._widest = max((len(device_ids) for device_ids, _ in run.device_sets), default=1)
        counts = self._is_on_device & self.is_timed
        of_devices = [rows[counts[rows]] for rows in map(run.positions_on, run.devices)]
        #: The timed attempts on each device that had any. Those of an imported trace count as one device's.
        self.by_device = list(filter(len, of_devices)) or list(filter(len, [np.flatnonzero(counts)]))

    def device_sizes(self) -> tuple[str | None, float | None, float | None]:
        """The function that needs most, its bytes with its inputs, and the most that one device held at once."""
        with_room = ROOM_AFTER_LOWER_BOUND * self._attempts.peak_bytes + self._input_bytes
        needs = np.where(self._ran_out, np.fmax(with_room, self._held_bytes), self._held_bytes)
        needs[~self._is_on_device] = math.nan
        if np.isnan(needs).all():
            return None, None, None
        row = int(np.nanargmax(needs))
        together = (self._most_at_once(rows, self._held_bytes[rows]) for rows in self.by_device)
        largest = float(needs[row])
        return self._attempts.function.at(row), largest, max(largest, self._most_sampled(), *together)

    def ram_beside_gpu(self) -> float | None:
        """For each GPU: its own tasks' RAM, and that of the tasks which take no device."""
        beside = np.where(self._is_on_device, floats(self._attempts.table["host_peak_bytes"]), math.nan)
        if np.isnan(beside).all():
            return None
        most = max([float(np.nanmax(beside)), *(self._most_at_once(rows, beside[rows]) for rows in self.by_device)])
        apart = np.flatnonzero(~self._is_on_device & self.is_timed)
        return most + self._most_at_once(apart, self._held_bytes[apart])

    def most_rss_bytes(self) -> float:
        """The most resident memory that the workers of one device were measured to have. 0 if none was."""
        texts = pc.unique(self._run.read("samples", ["extra"])["extra"]).to_pylist()
        sizes_bytes = (json_object(text).get("peak_rss_bytes") for text in texts)
        return max((size for size in sizes_bytes if isinstance(size, int) and size < 2**62), default=0)

    def most_running(self) -> int:
        return max([1, *(round(self._most_at_once(rows, np.ones(len(rows)))) for rows in self.by_device)])

    def devices_worth_having(self, elapsed_s: float | None) -> tuple[int, float | None]:
        """The fewest devices that nearly keep the pace, and the seconds on them. A moment with more busy stretches."""
        used = len(self.by_device)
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
        was_seen = ~np.isnan(self._attempts.peak_bytes)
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

    def _most_sampled(self) -> float:
        """Samples also see the results that were stored between tasks."""
        run = self._run
        samples = run.read("samples", ["device_id", "used_bytes"])
        others = [device_id for device_id, device in run.devices.items() if device["backend"] != self.backend]
        is_other = pc.is_in(samples["device_id"], pa.array(others, pa.string()))
        return float(pc.max(samples["used_bytes"].filter(pc.invert(is_other))).as_py() or 0)

    def _levels(self, rows: Positions, amounts: Floats) -> tuple[Floats, Floats]:
        return _running_sum(self._attempts.started_at[rows], self._attempts.ended_at[rows], np.nan_to_num(amounts))

    def _most_at_once(self, rows: Positions, amounts: Floats) -> float:
        return float(self._levels(rows, amounts)[1].max(initial=0))


def _size_and_card(size_bytes: int | None, card_gb: int | None) -> str:
    return format_size(size_bytes) + (f" (card or slice of {card_gb} GB)" if card_gb else "")


def _slurm_time(seconds: int) -> str:
    hours, minutes = divmod(seconds // 60, 60)
    return f"{f'{hours // 24}-' if hours >= 24 else ''}{hours % 24:02}:{minutes:02}:00"


def _running_sum(starts_s: Floats, ends_s: Floats, amounts: Floats) -> tuple[Floats, Floats]:
    """The times at which the sum of the running amounts changes, and the sum from each. An end precedes a start."""
    times_s, changes = np.concatenate([ends_s, starts_s]), np.concatenate([-amounts, amounts])
    order = np.argsort(times_s, kind="stable")
    return times_s[order], np.cumsum(changes[order])
