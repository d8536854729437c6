"""A recorded run as it would go with larger inputs: the same tasks, each with more data.

A kind's size is the first that it has of: the files and results that it reads, the result that it makes, a number that
its peaks follow, and its own peak. Where its tasks do not clearly show a power of that size, they grow in proportion.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.columns import Floats, Positions, floats
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.vocabulary import listed
from gpuflow.models.scaling import MEMORY_ERROR, TIME_ERROR, fit_scaling, is_amount, is_data, size_among
from gpuflow.records import Features, known_members

#: What `scaled` needs beside the usual columns of `attempts`.
COLUMNS = ("attempt_id", "features", "dependencies", "input_files", "input_bytes", "output_bytes")
#: A kind's attempts are thinned to about this many for its fits.
_FITTED_ROWS = 500
_NAMES_LISTED = 5


@dataclass
class Growth:
    """For each attempt, the factors by which its figures change."""

    inputs: Floats
    peak: Floats
    time: Floats
    #: For a user.
    assumptions: list[str] = field(default_factory=list)
    #: The functions that keep their recorded figures, the most time first.
    unscaled: list[str] = field(default_factory=list)

    @classmethod
    def none(cls, count: int) -> "Growth":
        return cls(np.ones(count), np.ones(count), np.ones(count))


def scaled(run: RecordedRun, scale: float) -> Growth:
    return Growth.none(len(run.attempts)) if scale == 1 else _Scaler(run, scale).growth()


def stretched(times_s: Floats, starts_s: Floats, ends_s: Floats, factors: Floats) -> Floats:
    """Where the times fall, if each moment takes as much longer as the attempts that ran in it do on average."""
    edges_s = np.concatenate([starts_s, ends_s])
    if not len(edges_s):
        return times_s
    order = np.argsort(edges_s, kind="stable")
    signs = np.repeat([1.0, -1.0], len(starts_s))[order]
    running, excess = np.cumsum(signs), np.cumsum(signs * np.tile(factors - 1, 2)[order])
    added_s = np.diff(edges_s[order]) * np.where(running > 0, excess / np.maximum(running, 1), 0)[:-1]
    moved_s: Floats = times_s + np.interp(times_s, edges_s[order], np.concatenate([[0.0], np.cumsum(added_s)]))
    return moved_s


class _Scaler:
    """Goes through the kinds in the order in which they began, since a task's inputs grow as others' results do."""

    def __init__(self, run: RecordedRun, scale: float) -> None:
        self._attempts, self._scale = (attempts := run.attempts), scale
        self._growth = Growth.none(len(attempts))
        self._output_bytes = np.nan_to_num(floats(attempts.table["output_bytes"]))
        self._output_factors = np.full(len(attempts), scale, float)
        self._passed_bytes = np.nan_to_num(floats(attempts.table["input_bytes"]))
        files, owners = _items(attempts.table["input_files"])
        sizes_bytes = np.nan_to_num(floats(pc.struct_field(files, "size")))
        self._file_bytes = np.bincount(owners, sizes_bytes, minlength=len(attempts))
        needed, users = _items(attempts.table["dependencies"])
        sources = floats(pc.index_in(needed, attempts.table["attempt_id"].combine_chunks()))
        self._sources, self._users = sources[sources >= 0].astype(np.intp), users[sources >= 0]
        #: Functions, by what was assumed of them.
        self._proportional: dict[str, None] = {}
        self._by_number: dict[str, None] = {}

    def growth(self) -> Growth:
        attempts, growth = self._attempts, self._growth
        began_s = np.nan_to_num(attempts.started_at, nan=np.inf)
        kinds = [rows for _, rows in attempts.kind.groups()]
        is_scaled = np.zeros(len(attempts), bool)
        for rows in sorted(kinds, key=lambda rows: began_s[rows].min()):
            is_scaled[rows] = self._scale_kind(str(attempts.function.at(rows[0])), rows)
            if not is_scaled[rows[0]]:
                self._output_factors[rows] = 1.0
        unscaled_s = {
            str(function): float(np.nansum(attempts.duration_s[left]))
            for function, rows in attempts.function.groups()
            # One line of a script makes many kinds, some of which only pass constants along.
            if len(left := rows[~is_scaled[rows]]) == len(rows) or is_data(attempts.peak_bytes[left], np.zeros(1))
        }
        growth.unscaled = sorted(unscaled_s, key=lambda function: -unscaled_s[function])
        times = f"{self._scale:g} times"
        growth.assumptions.append(
            f"Assumed: the same tasks, each file and chunk of {times} the bytes, and the script's own time as before. "
            "If there are more of the old size instead, the old device will do, and the time grows in proportion."
        )
        if self._by_number:
            numbers = listed(list(self._by_number), _NAMES_LISTED)
            growth.assumptions.append(
                f"These tasks read no data, so an argument was taken to be {times} as large: {numbers}."
            )
        if self._proportional:
            functions = listed(list(self._proportional), _NAMES_LISTED)
            growth.assumptions.append(f"Run at one size only, so taken to grow in proportion: {functions}.")
        if growth.unscaled:
            functions = listed(growth.unscaled, _NAMES_LISTED)
            growth.assumptions.append(f"Not scaled, as nothing recorded shows a size that grows: {functions}.")
        return growth

    def _scale_kind(self, function: str, rows: Positions) -> bool:
        """Returns whether it has a size that grows."""
        growth, peaks_bytes = self._growth, self._attempts.peak_bytes[rows]
        is_ok = self._attempts.status[rows].is_in("ok")
        some = np.flatnonzero(is_ok if is_ok.any() else ~is_ok)
        some = some[:: 1 + len(some) // _FITTED_ROWS]
        growth.inputs[rows] = self._input_factors(rows)
        if (found := self._sizes(function, rows, some)) is None:
            return False
        sizes, ratios = found
        memory = fit_scaling(sizes[some], peaks_bytes[some], MEMORY_ERROR)
        if not memory.is_measured:
            self._proportional[function] = None
        sizes = np.where(sizes > 0, sizes, 1.0)
        growth.peak[rows] = 1 + self._growing_shares(rows, sizes) * (memory.factors(sizes, ratios) - 1)
        outputs = self._output_bytes[rows]
        of_output = fit_scaling(sizes[some], outputs[some], MEMORY_ERROR)
        is_passed_on = is_data(outputs, np.zeros(1))
        self._output_factors[rows] = of_output.factors(sizes, ratios) if is_passed_on else 1.0
        growth.time[rows] = self._time_factors(rows, some, sizes, ratios)
        return True

    def _growing_shares(self, rows: Positions, sizes: Floats) -> Floats:
        """Of each peak. In resident memory, a kind's first task also pays for starting its libraries."""
        attempts, shares = self._attempts, np.ones(len(rows))
        first = int(np.argmin(np.nan_to_num(attempts.started_at[rows], nan=np.inf)))
        rates = np.nan_to_num(attempts.peak_bytes[rows] / sizes)
        usual = np.delete(rates, first).max(initial=0)
        if attempts.peak_method.at(rows[first]) == "process_rss" and 0 < usual < rates[first]:
            shares[first] = usual / rates[first]
        return shares

    def _input_factors(self, rows: Positions) -> Floats:
        """An input that no recorded task made was scattered, and grows like a file."""
        is_ours = np.zeros(len(self._attempts), bool)
        is_ours[rows] = True
        sources, users = self._sources[is_ours[self._users]], self._users[is_ours[self._users]]
        places = np.searchsorted(rows, users)
        made = np.bincount(places, self._output_bytes[sources], minlength=len(rows))
        grown = np.bincount(places, (self._output_bytes * self._output_factors)[sources], minlength=len(rows))
        other = np.maximum(self._passed_bytes[rows] - made, 0)
        return np.where(made > 0, (grown + other * self._scale) / np.maximum(made + other, 1), self._scale)

    def _sizes(self, function: str, rows: Positions, some: Positions) -> tuple[Floats, Floats] | None:
        """Each attempt's size, and its growth: that of what it reads, or else makes, or else of a number."""
        peaks_bytes, whole = self._attempts.peak_bytes[rows], np.full(len(rows), self._scale, float)
        passed, files = self._passed_bytes[rows], self._file_bytes[rows]
        if is_data(passed + files, peaks_bytes):
            grown = passed * self._growth.inputs[rows] + files * self._scale
            ratios = np.where(grown > 0, grown / np.maximum(passed + files, 1), 1.0)
            return passed + files, ratios
        if is_data(self._output_bytes[rows], peaks_bytes):
            return self._output_bytes[rows], whole
        texts = self._attempts.table["features"].take(rows)
        if (found := size_among(_parsed(texts.take(some)), peaks_bytes[some])) is None:
            # Given only tokens by earlier tasks, it gets its data from them another way, as from a P2P shuffle.
            is_fed = np.isin(rows, self._users).any() and is_data(peaks_bytes, peaks_bytes)
            return (np.ones(len(rows)), whole) if is_fed else None
        name, is_followed = found
        if not is_followed:
            return np.ones(len(rows)), whole
        if not is_amount(name):
            self._by_number[f"{name} of {function}"] = None
        values = [features.get(name) for features in _parsed(texts)]
        return np.array([value if isinstance(value, int | float) else 0 for value in values], float), whole

    def _time_factors(self, rows: Positions, some: Positions, sizes: Floats, ratios: Floats) -> Floats:
        """Waiting for a core stretches with the work, so it is left out of the shares."""
        work_s = self._attempts.duration_s[rows] - np.nan_to_num(self._attempts.cpu_wait_s[rows])
        if not (is_timed := work_s > 0).any():
            return ratios
        scaling = fit_scaling(sizes[some], work_s[some], TIME_ERROR)
        shares = np.ones(len(rows))
        shares[is_timed] = scaling.typical(sizes[is_timed], work_s[is_timed]) / work_s[is_timed]
        # Where the times show nothing, a task still has to fill its memory.
        factors = scaling.factors(sizes, ratios) if scaling.curve else np.maximum(ratios, self._growth.peak[rows])
        return 1 + shares * (factors - 1)


def _items(lists: pa.ChunkedArray) -> tuple[pa.Array, Positions]:
    """The items of a column of lists, and the row of each."""
    whole = lists.combine_chunks()
    lengths = pc.list_value_length(whole).fill_null(0).to_numpy()
    return pc.list_flatten(whole), np.repeat(np.arange(len(whole)), lengths)


def _parsed(texts: pa.ChunkedArray) -> list[Features]:
    return [known_members(text) for text in texts.to_pylist()]
