"""A summary's tables as text, the same on the terminal and in the report."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gpuflow.analysis.columns import ratio
from gpuflow.analysis.summary import FunctionSummary, RunSummary
from gpuflow.analysis.vocabulary import memory_words, peak_quality, peak_words, percent, wait_words
from gpuflow.units import UNKNOWN, format_energy, format_seconds, format_size

TIME_COLUMNS = ("Attempts", "Failed", "Restarted", "Total time", "Median time", "Median wait", "At once", "Energy")
MEMORY_COLUMNS = ("Median peak", "99th percentile", "Highest peak", "Low predictions cost", "Peaks are")


@dataclass(frozen=True)
class Sheet:
    headings: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, records: Sequence[Mapping[str, str | None]]) -> "Sheet":
        """A column in which nothing is known is left out."""
        cells = [{heading: cell or UNKNOWN for heading, cell in record.items()} for record in records]
        headings = [heading for heading in cells[0] if any(row[heading] != UNKNOWN for row in cells)] if cells else []
        return cls(headings, [[row[heading] for heading in headings] for row in cells])

    def keeping(self, headings: Collection[str]) -> "Sheet":
        """The first column and those named."""
        kept = [index for index, heading in enumerate(self.headings) if index == 0 or heading in headings]
        return Sheet([self.headings[index] for index in kept], [[row[index] for index in kept] for row in self.rows])


def function_sheet(summary: RunSummary, most_rows: int) -> Sheet:
    is_mixed = len({function.backend for function in summary.functions} - {None}) > 1
    return Sheet.of([_function_cells(function, is_mixed) for function in summary.functions[:most_rows]])


def _function_cells(function: FunctionSummary, is_mixed: bool) -> dict[str, str | None]:
    name = function.function
    if function.backend is None and function.total_s is None and function.failed == function.attempts:
        name += " (never started)"
    elif is_mixed and function.backend:
        name += f" ({memory_words([function.backend])})"
    return {
        "Function": name,
        "Attempts": f"{function.attempts:,}",
        "Failed": f"{function.failed:,}",
        "Restarted": f"{function.restarted:,}",
        "Total time": format_seconds(function.total_s),
        "Median time": format_seconds(function.median_s),
        "Median wait": format_seconds(function.median_wait_s),
        "At once": None if function.mean_concurrency is None else f"{function.mean_concurrency:.1f}",
        "Median peak": format_size(function.median_peak_bytes),
        "99th percentile": format_size(function.p99_peak_bytes),
        "Highest peak": peak_words(function.max_peak_bytes, function.max_peak_is_lower_bound),
        "Low predictions cost": format_seconds(
            function.low_prediction_cost_s if function.has_costly_predictions else None
        ),
        "Peaks are": ", ".join(dict.fromkeys(map(peak_quality, function.peak_methods))),
        "Energy": format_energy(function.energy_j),
    }


def device_sheet(summary: RunSummary) -> Sheet:
    is_short = summary.was_short_of_memory
    return Sheet.of(
        [
            {
                "Device": device.device_id,
                "Type": device.model or device.backend,
                "Capacity": format_size(device.capacity_bytes),
                "Most used": format_size(device.max_used_bytes),
                "Attempts": f"{device.attempts:,}",
                "Most at once": None if device.most_running is None else f"{device.most_running:,}",
                "Idle": percent(ratio(device.idle_s, device.allocated_s)),
                "Leased, unused": percent(ratio(device.unused_byte_s, device.leased_byte_s)) if is_short else None,
                "Kernels running": percent(device.mean_utilisation),
                "Energy": format_energy(device.energy_j),
            }
            for device in summary.devices
        ]
    )


def wait_sheet(summary: RunSummary) -> Sheet:
    return Sheet.of(
        [
            {
                "Held back because": wait_words(wait.reason),
                "Attempts": f"{wait.attempts:,}",
                "Mean wait": format_seconds(ratio(wait.total_s, wait.attempts)),
                "Longest wait": format_seconds(wait.longest_s),
            }
            for wait in summary.waits
        ]
    )
