"""The files that a task reads and writes while it runs.

Hooks in each library see them, from the moment that something imports it. Imports, caches, Dask's scratch space and
files that a task writes and deletes again are left out. A Zarr store or a Parquet folder is one dataset. gpuflow makes
no request of its own to a remote file, so the size and time of one are unknown.
"""

from gpuflow.access.log import AccessLog
from gpuflow.access.report import FileReport, digests_of, report_of
from gpuflow.access.watching import watching

__all__ = ["AccessLog", "FileReport", "digests_of", "report_of", "watching"]
