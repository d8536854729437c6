"""What to ask the batch system for when a recorded run is repeated."""

import json
import math
from dataclasses import dataclass

import numpy as np

from gpuflow.analysis import demand, scaling
from gpuflow.analysis.columns import highest, total
from gpuflow.analysis.demand import Demand
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.scaling import Growth
from gpuflow.analysis.vocabulary import counted
from gpuflow.errors import InputError
from gpuflow.settings import Settings
from gpuflow.store.layout import StorePath
from gpuflow.units import format_seconds, format_size

#: As cards and MIG slices are sold. Read as decimal GB, which no card has less than.
CARD_SIZES_GB = (5, 8, 10, 12, 16, 20, 24, 32, 40, 48, 80, 94, 141, 180)
#: The next run meets other inputs, and allocators round sizes up.
_MEMORY_MARGIN = 1.1
#: Dask pauses a worker at four fifths of its RAM.
_RAM_MARGIN = 1.25
#: A job that passes its walltime is killed, which costs far more than asking for too long.
_TIME_MARGIN, _START_UP_S = 1.5, 120
#: RAM for the interpreter and its libraries: in a worker whose own was not measured, in the scheduler and the script
#: together, and in the Snakemake that starts a job.
_PROCESS_BYTES = {"cuda": 2e9, "host": 0.5e9}
_OTHER_PROCESSES_BYTES, _LAUNCHER_BYTES = 1e9, 0.2e9
_LEAST_SCALE, _MOST_SCALE = 1e-6, 1e6
#: What `allocation_for` needs beside the usual columns of `attempts`.
COLUMNS = demand.COLUMNS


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
    #: What the run took or, at another `scale`, is expected to take.
    elapsed_s: float | None
    walltime_s: int | None
    slurm_options: list[str]
    notes: list[str]
    #: The inputs' bytes over those of the run, and the functions that keep their recorded figures all the same.
    scale: float
    unscaled_kinds: list[str]
    #: By Snakemake rule, its resources as Snakemake names them.
    rules: dict[str, dict[str, int]]

    def lines(self) -> list[tuple[str, str]]:
        """Labels and texts for a table."""
        lines = []
        if self.least_device_bytes is not None:
            least = _size_and_card(self.least_device_bytes, self.least_card_gb)
            lines.append(("Smallest device", f"{least}, for the largest task of {self.largest_kind}"))
            lines.append(("For as many tasks at once", _size_and_card(self.device_bytes, self.card_gb)))
        devices = counted(self.devices_per_node, "GPU" if self.backend == "cuda" else "worker")
        ram = f", {format_size(self.ram_bytes)} of RAM" if self.ram_bytes else ""
        lines.append((counted(self.nodes, "node"), f"{devices}, {counted(self.cpus, 'CPU')}{ram}"))
        if self.walltime_s is not None:
            verb = "this run took" if self.scale == 1 else "expect about"
            took = f"; {verb} {format_seconds(self.elapsed_s)}" if self.elapsed_s is not None else ""
            lines.append(("Walltime", format_seconds(self.walltime_s) + took))
        lines.append(("Slurm", " ".join(["sbatch", *self.slurm_options])))
        return lines + [("Note", note) for note in self.notes]

    def profile(self) -> list[str]:
        """The lines of a Snakemake workflow profile. A name is quoted, since YAML reads `on` or `null` as no name."""
        lines = ["set-resources:"] if self.rules else []
        for rule, resources in self.rules.items():
            lines += [f"  {json.dumps(rule)}:", *(f"    {name}: {amount}" for name, amount in resources.items())]
        return lines


def card_for(size_bytes: float | None) -> int | None:
    """The smallest usual card, in GB. None if the size is unknown or beyond them all."""
    return None if size_bytes is None else next((card for card in CARD_SIZES_GB if card * 1e9 >= size_bytes), None)


def recommend_allocation(store: StorePath, run: str | None = None, scale: float = 1.0) -> Allocation:
    """For doing the work of a run again, by default the latest, with inputs of `scale` times the bytes."""
    if not _LEAST_SCALE <= scale <= _MOST_SCALE:
        raise InputError(f"the scale must be a number from {_LEAST_SCALE:f} to {_MOST_SCALE:,.0f}, not {scale:g}")
    also = COLUMNS if scale == 1 else tuple(dict.fromkeys([*COLUMNS, *scaling.COLUMNS]))
    return allocation_for(RecordedRun.find(store, run, also=also), scale)


def allocation_for(run: RecordedRun, scale: float = 1.0) -> Allocation:
    if not len(run.attempts):
        raise InputError(f"run {run.run_id} has no attempts, so there is nothing to size an allocation by")
    recorded, growth = Demand(run, Growth.none(len(run.attempts))), scaling.scaled(run, scale)
    wanted = recorded if scale == 1 else Demand(run, growth)
    backend, notes = wanted.backend, [*growth.assumptions, *wanted.caveats()]

    largest_kind, least_bytes = wanted.largest_task()
    packed_bytes = _packed_bytes(wanted, recorded)
    headroom = Settings.load().headroom_bytes if backend == "cuda" else 0
    least, packed = (
        None if size is None else math.ceil(size * _MEMORY_MARGIN) + headroom for size in (least_bytes, packed_bytes)
    )
    least_card, card = (card_for(size) if backend == "cuda" else None for size in (least, packed))

    elapsed_s = wanted.elapsed_s
    count, expected_s = wanted.devices_worth_having()
    nodes, per_node = wanted.spread_over_nodes(count)
    if per_node * nodes < (used := len(wanted.by_device)):
        notes.append(f"The run used {used} devices, but {per_node * nodes} would do within a tenth of its time.")
    if elapsed_s is None and (total_s := total(wanted.duration_s)):
        expected_s = total_s
        notes.append("The attempts have no start times, so the walltime is for running them one after another.")
    walltime_s = None if expected_s is None else 60 * _minutes_for(expected_s)
    cpus = wanted.cores(nodes, per_node)

    ram_bytes = None
    if (each_bytes := _ram_of_device(wanted, recorded)) is not None:
        ram_bytes = 10**9 * math.ceil((per_node * each_bytes * _RAM_MARGIN + _OTHER_PROCESSES_BYTES) / 1e9)
    options = [f"--nodes={nodes}", *([f"--gpus-per-node={per_node}"] if backend == "cuda" else [])]
    options += ["--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    options += [] if ram_bytes is None else [f"--mem={math.ceil(ram_bytes / 2**30)}G"]
    options += [] if walltime_s is None else [f"--time={_slurm_time(walltime_s)}"]
    sizes = (largest_kind, least, packed, least_card, card, nodes, per_node, cpus, ram_bytes)
    return Allocation(
        run.run_id, backend, *sizes, elapsed_s, walltime_s, options, notes, scale, growth.unscaled, _rules(run, wanted)
    )


def _packed_bytes(wanted: Demand, recorded: Demand) -> float | None:
    """The most that one device holds at once. Its stored results grow as its tasks do."""
    least_bytes, before_bytes = wanted.largest_task()[1], recorded.largest_task()[1]
    if least_bytes is None or before_bytes is None:
        return None
    running_bytes = max(least_bytes, wanted.most_in_tasks())
    ratio = running_bytes / (max(before_bytes, recorded.most_in_tasks()) or 1) or 1.0
    return max(running_bytes, ratio * recorded.most_sampled())


def _ram_of_device(wanted: Demand, recorded: Demand) -> float | None:
    """The workers' resident memory has their libraries and spilled results, and only the attempts have programs."""

    def of_tasks(each: Demand) -> float | None:
        on_device = _packed_bytes(each, recorded) if each.backend == "host" else None
        sizes_bytes = [size for size in (on_device, each.ram_beside_device()) if size is not None]
        return sum(sizes_bytes) if sizes_bytes else None

    tasks_bytes = of_tasks(wanted)
    if (rss_bytes := recorded.rss_bytes()) is None:
        return None if tasks_bytes is None else tasks_bytes + _PROCESS_BYTES[wanted.backend]
    idle_bytes, most_bytes = rss_bytes
    more_bytes = 0.0 if wanted is recorded else max((tasks_bytes or 0) - (of_tasks(recorded) or 0), 0)
    return max(most_bytes + more_bytes, idle_bytes + (tasks_bytes or 0))


def _rules(run: RecordedRun, wanted: Demand) -> dict[str, dict[str, int]]:
    """What the most demanding job of each Snakemake rule needs. What was not measured is left out."""
    attempts, rules = run.attempts, {}
    is_job = ~np.isnan(attempts.snakemake_attempt) | (run.info.source == "snakemake")
    for rule, rows in attempts.function.groups() if is_job.any() else ():
        rows = rows[is_job[rows]]
        is_on_gpu, resources = attempts.backend[rows].is_in("cuda"), {}
        if (ram_bytes := highest(np.where(is_on_gpu, wanted.ram_bytes[rows], wanted.own_bytes[rows]))) is not None:
            resources["mem_mb"] = math.ceil((ram_bytes * _RAM_MARGIN + _LAUNCHER_BYTES) / 1e6)
        # It asks for a GPU, so a rule that used none must not have it.
        if gpu_bytes := highest(wanted.own_bytes[rows[is_on_gpu]]):
            resources["gpu_mem_mb"] = math.ceil(gpu_bytes * _MEMORY_MARGIN / 1e6)
        if (longest_s := highest(wanted.duration_s[rows[attempts.status[rows].is_in("ok")]])) is not None:
            resources["runtime"] = _minutes_for(longest_s)
        if resources:
            rules[str(rule)] = resources
    return dict(sorted(rules.items()))


def _minutes_for(expected_s: float) -> int:
    return math.ceil((expected_s * _TIME_MARGIN + _START_UP_S) / 60)


def _size_and_card(size_bytes: int | None, card_gb: int | None) -> str:
    return format_size(size_bytes) + (f" (card or slice of {card_gb} GB)" if card_gb else "")


def _slurm_time(seconds: int) -> str:
    hours, minutes = divmod(seconds // 60, 60)
    return f"{f'{hours // 24}-' if hours >= 24 else ''}{hours % 24:02}:{minutes:02}:00"
