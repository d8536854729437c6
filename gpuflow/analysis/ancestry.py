"""The attempts of some runs and of the earlier runs whose files they read, each linked to those it was made from."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from gpuflow.analysis.columns import Positions, floats
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.writes import FileSource, WriteIndex, uses_in
from gpuflow.store.layout import StorePath

#: What the graph itself needs.
LINKING_COLUMNS = ("run_id", "attempt_id", "started_at", "dependencies", "input_files", "extra")


class AttemptGraph:
    """Its nodes are the rows of `table`, and after them `sources`, which stand between readers and writers."""

    def __init__(self, store: StorePath, run_ids: Iterable[str], writes: WriteIndex, columns: Sequence[str]) -> None:
        self.sources: list[FileSource] = []
        tables, pending = [], list(dict.fromkeys(run_ids))
        for run_id in pending:  # grows as files lead to earlier runs
            tables.append(RecordedRun(store, run_id).read("attempts", [*dict.fromkeys([*columns, *LINKING_COLUMNS])]))
            self.sources += (found := list(writes.sources_of(uses_in(tables[-1], "input"))))
            pending += sorted({write.run_id for source in found for write in source.writes}.difference(pending))
        self.table = pa.concat_tables(tables)
        self._ids = self.table["attempt_id"].combine_chunks()

        size, dependencies = len(self.table), self.table["dependencies"]
        users = np.repeat(np.arange(size), np.nan_to_num(floats(pc.list_value_length(dependencies))).astype(int))
        used = floats(pc.index_in(pc.list_flatten(dependencies), value_set=self._ids))
        #: A row for each of its dependencies that has no record.
        self.missing: Positions = users[np.isnan(used)]
        nodes = size + np.arange(len(self.sources))
        readers = self._rows([read.attempt_id for source in self.sources for read in source.readers])
        writers = self._rows([write.attempt_id for source in self.sources for write in source.writes])
        starts = np.concatenate([users, readers, np.repeat(nodes, [len(each.writes) for each in self.sources] or 0)])
        ends = np.concatenate([used, np.repeat(nodes, [len(each.readers) for each in self.sources] or 0), writers])
        is_found = ~np.isnan(starts + ends)
        pairs = (starts[is_found].astype(np.int32), ends[is_found].astype(np.int32))
        self._links = csr_array((np.ones(is_found.sum()), pairs), shape=(size + len(nodes),) * 2)
        # The way through a file is one link, in two halves.
        self._links.data = np.where(self._links.indices >= size, 0.5, 1.0)
        self._links.data[self._links.indptr[size] :] = 0.5

    def _rows(self, attempt_ids: list[str]) -> npt.NDArray[np.float64]:
        return floats(pc.index_in(pa.chunked_array([attempt_ids], pa.string()), value_set=self._ids))

    def depths_from(self, rows: Positions) -> tuple[npt.NDArray[np.float64], list[FileSource]]:
        """The fewest links from one of `rows` to each attempt, infinite for no ancestor; and the files on the way."""
        size = len(self.table)
        if not len(rows):
            return np.full(size, np.inf), []
        depths = dijkstra(self._links, indices=rows, min_only=True)
        return depths[:size], [self.sources[each] for each in np.flatnonzero(np.isfinite(depths[size:]))]

    def made_from(self, row: int, most: int) -> list[str]:
        """The attempts whose results or files it read."""
        nodes, size = self._next(row), len(self.table)
        rows = np.concatenate([nodes[nodes < size], *(self._next(node)[:most] for node in nodes[nodes >= size])])
        ids: list[str] = self._ids.take(np.unique(rows)[:most]).to_pylist()
        return ids

    def _next(self, node: int) -> Positions:
        nodes: Positions = self._links.indices[self._links.indptr[node] : self._links.indptr[node + 1]]
        return nodes
