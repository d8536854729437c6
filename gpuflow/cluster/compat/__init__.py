"""All use of Dask's private names."""
