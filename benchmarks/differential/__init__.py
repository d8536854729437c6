"""Random graphs near capacity must give the same results and side effects under gpuflow as on stock Dask."""
