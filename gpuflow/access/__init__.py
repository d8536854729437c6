"""The files that a task reads and writes while it runs."""

from gpuflow.access.log import AccessLog
from gpuflow.access.report import FileReport, digests_of, report_of
from gpuflow.access.watching import watching

__all__ = ["AccessLog", "FileReport", "digests_of", "report_of", "watching"]
