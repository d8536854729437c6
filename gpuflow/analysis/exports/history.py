"""What an export describes: a run's attempts, those of earlier runs that they rest on, and the files between them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuflow.analysis.ancestry import AttemptGraph
from gpuflow.analysis.exports import DESCRIBED_COLUMNS
from gpuflow.analysis.loader import RecordedRun
from gpuflow.analysis.provenance import FileVersion
from gpuflow.analysis.writes import FileUse, WriteIndex, joined, uses_in
from gpuflow.store import read


class RunHistory:
    def __init__(self, run: RecordedRun) -> None:
        writes = WriteIndex(read(run.store, columns=WriteIndex.COLUMNS))
        graph = AttemptGraph(run.store, [run.run_id], writes, DESCRIBED_COLUMNS)
        is_own = pc.equal(graph.table["run_id"], run.run_id).to_numpy()
        depths, sources = graph.depths_from(np.flatnonzero(is_own))
        self.own_count = int(is_own.sum())
        #: The run's own come first.
        self.attempts: pa.Table = graph.table if is_own.all() else graph.table.filter(np.isfinite(depths))
        self.earlier_runs = [
            RecordedRun(run.store, each)
            for each in pc.unique(self.attempts["run_id"]).to_pylist()
            if each != run.run_id
        ]

        # All that one run wrote of a dataset is one version of it.
        outputs, parts = list(uses_in(graph.table, "output")), dict[tuple[str, str], list[FileUse]]()
        for write in outputs:
            if write.is_part:
                parts.setdefault((write.run_id, write.file.path), []).append(write)
        wholes = {key: joined(each) for key, each in parts.items()}

        def version_of(write: FileUse) -> FileVersion:
            return wholes[write.run_id, write.file.path] if write.is_part else write.file

        #: By attempt.
        self.inputs: dict[str, list[FileVersion]] = {}
        self.outputs: dict[str, list[FileVersion]] = {}
        #: For what was read as a part of something written, or as several such together.
        self.origins: dict[FileVersion, list[FileVersion]] = {}
        for write in outputs:
            self.outputs.setdefault(write.attempt_id, []).append(version_of(write))
        for source in sources:
            file, written = source.file, list(dict.fromkeys(map(version_of, source.writes)))
            if not source.is_input and [each.path for each in written] == [file.path]:
                file = written[0]
            elif others := [each for each in written if each != file]:
                self.origins[file] = others
            for reader in source.readers:
                self.inputs.setdefault(reader.attempt_id, []).append(file)
