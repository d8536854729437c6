"""Outputs that are marked `update()`, whose earlier version must outlast a failed job."""

from pathlib import Path
from typing import Any


class UpdatedOutputs:
    """A job's Snakemake backs them up, and on failure restores them and drops the backup.

    Ours then finds no backup, and would delete them as the failed job's leavings.
    """

    def __init__(self, job: Any, persistence: Any) -> None:
        outputs = [output for member in (job.jobs if job.is_group() else [job]) for output in member.output]
        self._paths = [Path(output) for output in outputs if "update" in output.flags and Path(output).exists()]
        self._persistence = persistence

    def restore(self) -> None:
        """A job that was killed has not done so itself."""
        for path in self._paths:
            if self._persistence._get_backup_path(path).exists():
                self._persistence.restore_output(path)

    def keep_through_failure(self) -> None:
        self.restore()
        for path in filter(Path.exists, self._paths):
            self._persistence.backup_output(path)
