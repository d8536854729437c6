"""The results as Markdown."""

from collections.abc import Callable, Sequence

from benchmarks.harness import median_ratio
from benchmarks.side_by_side.contest import ALONE, DECLARED, PROCESSES, WARM, Result
from gpuflow.units import UNKNOWN, format_energy, format_size


def markdown(results: Sequence[Result]) -> str:
    policies = list(results[0].outcomes)
    ratios = ["Best fixed", "Warm / best other", "Warm / 1 thread"]
    sections = [
        "Median makespan. Runs that failed, or that passed a host device's capacity, are counted in brackets.",
        _table(results, ["Runs", *policies, *ratios], _makespans),
        "The highest peak of memory in any run.",
        _table(results, ["Capacity", *policies], _peaks),
    ]
    if any(result.median(policy, "energy_j") for result in results for policy in policies):
        sections += ["Median energy of the whole card.", _table(results, policies, _energies)]
    return "\n\n".join(sections)


def _table(results: Sequence[Result], headings: Sequence[str], cells_of: Callable[[Result], list[str]]) -> str:
    rows = [["Workflow", *headings], *([result.name, *cells_of(result)] for result in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _makespans(result: Result) -> list[str]:
    cells = [
        f"{result.median(policy):.2f} s" + (f" ({count} failed)" if (count := result.failures(policy)) else "")
        for policy in result.outcomes
    ]
    best_other = result.fastest_safe([*result.fixed_policies, DECLARED])
    best_fixed = result.fastest_safe(result.fixed_policies) or UNKNOWN
    return [str(len(result.outcomes[ALONE])), *cells, best_fixed, _ratio(result, best_other), _ratio(result, ALONE)]


def _ratio(result: Result, other: str | None) -> str:
    """gpuflow's time in threads, and then in processes where those were run."""
    if other is None:
        return UNKNOWN
    times_s = {policy: [run.makespan_s for run in runs] for policy, runs in result.outcomes.items()}
    return ", ".join(
        f"{median_ratio(times_s[ours], times_s[other]):.2f}" + (" (failed)" if result.failures(ours) else "")
        for ours in (WARM, PROCESSES)
        if ours in result.outcomes
    )


def _peaks(result: Result) -> list[str]:
    peaks = [[run.peak_bytes for run in runs if run.peak_bytes is not None] for runs in result.outcomes.values()]
    return [format_size(result.capacity_bytes), *(format_size(max(known, default=None)) for known in peaks)]


def _energies(result: Result) -> list[str]:
    return [format_energy(result.median(policy, "energy_j")) for policy in result.outcomes]
