"""External programs as Dask tasks."""
