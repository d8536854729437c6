"""The singular values of a tall matrix that lies on disk in blocks and is never in memory as a whole.

    gpuflow run workflows/svd.py

Dask's TSQR factorises each block as it is read, and keeps only a small triangle of it.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
import dask.array as da
import numpy as np
from scipy.fft import idct

from gpuflow import array_module

BLOCKS, COLUMNS = 16, 48
SINGULAR_VALUES = np.geomspace(1, 1e-6, COLUMNS)


def write_block(path: Path, rows: int, right_vectors: Any) -> None:
    """Cosine waves are orthonormal columns, so all the blocks together have exactly the chosen singular values."""
    idct(SINGULAR_VALUES[:, None] * right_vectors / BLOCKS**0.5, n=rows, axis=0, norm="ortho").tofile(path)


def read_block(path: Path) -> Any:
    """Raw numbers: `np.load` parses a header with `ast`, which early Python 3.11 cannot do in two threads at once."""
    return array_module().asarray(np.fromfile(path).reshape(-1, COLUMNS))


def to_list(values: Any) -> Any:
    return values.tolist()


def build(scale: float = 1.0, seed: int = 0, workdir: Path = Path()) -> list[Any]:
    random = np.random.default_rng(seed)
    right_vectors = np.linalg.qr(random.standard_normal((COLUMNS, COLUMNS))).Q
    blocks = []
    for index in range(BLOCKS):
        path, rows = workdir.absolute() / f"block{index}.f64", 256 * max(int(scale * random.uniform(30, 110)), 1)
        write_block(path, rows, right_vectors)
        blocks.append(da.from_delayed(dask.delayed(read_block)(path), (rows, COLUMNS), dtype=float))
    _, values, _ = da.linalg.tsqr(da.concatenate(blocks), compute_svd=True)
    # Dask's fusion of this graph varies from run to run, and fused tasks are kinds of their own, to be learned anew.
    return [dask.delayed(to_list)(values.to_delayed(optimize_graph=False).item())]


def check(results: Sequence[Any]) -> str:
    error = np.abs(results[0] / SINGULAR_VALUES - 1).max()
    assert error < 1e-7, f"a singular value is off by {error:.1e} of itself"
    return f"All {COLUMNS} singular values, from 1 down to 1e-6, are right to within {error:.1e} of themselves."


if __name__ == "__main__":
    # The current folder is more likely than /tmp to be one that other nodes can read.
    with TemporaryDirectory(dir=".") as folder:
        print(check(dask.compute(*build(workdir=Path(folder)))))
