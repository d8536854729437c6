"""How each library takes device memory, and what it says itself that it took."""

from importlib.metadata import PackageNotFoundError, version

import numpy as np
import pytest

#: The most by which a library's allocator rounds up: a segment of PyTorch's.
BLOCK_BYTES = 20 * 2**20

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Holds so many bytes for so many seconds, in two blocks, and prints their sum. */
int main(int count, char **arguments) {
    void *blocks[2];
    long size = atol(arguments[1]);
    for (int index = 0; index < 2; index++) {
        cudaError_t status = cudaMalloc(&blocks[index], index ? size - size / 4 : size / 4);
        if (status) return fprintf(stderr, "%s\n", cudaGetErrorString(status)), 1;
    }
    usleep(1e6 * atof(arguments[2]));
    printf("%ld\n", size);
    return 0;
}
"""


def needs(*packages):
    def is_absent(name):
        try:
            return not version(name)
        except PackageNotFoundError:
            return True

    absent = list(filter(is_absent, packages))
    return pytest.mark.skipif(bool(absent), reason=f"needs {', '.join(absent)}")


NEEDS = {
    "pytorch": needs("torch", "nvidia-cudnn-cu13"),
    "jax": needs("jax-cuda13-plugin"),
    "numba": needs("numba-cuda"),
    "cupy": needs("cupy-cuda13x"),
}


def pytorch(size_bytes):
    """Each returns an array, and the library's own count of what that took."""
    import torch

    before_bytes = torch.cuda.memory_reserved()
    array = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
    return array, torch.cuda.memory_reserved() - before_bytes


def jax(size_bytes):
    import jax

    (device,) = jax.local_devices()[:1]
    before_bytes = device.memory_stats()["bytes_in_use"]
    array = jax.device_put(np.zeros(size_bytes, "u1")).block_until_ready()
    return array, device.memory_stats()["bytes_in_use"] - before_bytes


def numba(size_bytes):
    from numba import cuda

    array = cuda.device_array(size_bytes, "u1")
    return array, array.alloc_size


def cupy(size_bytes):
    import cupy

    array = cupy.empty(size_bytes, "u1")
    return array, array.data.mem.size


def allocate(library, size_bytes):
    return globals()[library](size_bytes)
