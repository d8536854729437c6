"""A machine with fake GPUs, for any process that is started with `Machine.environment()`.

Three libraries in C (`c/`) take the place of NVIDIA's on LD_LIBRARY_PATH: the driver, a runtime that reaches the driver
only through `cuGetProcAddress`, and NVML. So every allocation of every library is a call of the driver, and a meter
that stands before the driver sees it. `Machine` sets the cards up and reads their counters. Inside one of its
processes, `runtime` launches kernels and counts calls, and `driver` calls the driver API.

What is faked
- Memory: plain, pitched, managed, stream-ordered and virtual. Each card or MIG instance has one budget for all
  processes, and a process's share returns however it ends. Memory that is not written to costs no RAM.
- Pinned RAM, plain and virtual, which has a budget of its own. Pointer queries say that it is the host's.
- Contexts, which cost CONTEXT_BYTES and are made when the real runtime would. Exclusive_Process mode.
- Copies, memsets, streams and events. A test's kernel is a Python function that runs only when something waits for it,
  and all other work runs as soon as its stream allows. A query is no wait. A pool hands a freed block out again with
  what it holds: at once to the same stream, and to any other once the freeing stream has come that far.
- An illegal access poisons its process, and a child that is forked after CUDA has started cannot use it.

What is not
- Compiled kernels load and launch, but compute nothing. cuBLAS, cuDNN, cuRAND, CUPTI and the like do not start.
  So PyTorch multiplies no matrices, and JAX compiles nothing: its arrays come from `device_put`.
- Sizes are exact, where a card rounds up to 2 MiB and a pool to more. Managed memory is charged like plain memory. A
  pool never gives way to an allocation outside it.
- Utilisation is a constant, which FAKE_GPU_IDLE=1 makes zero.
- Graphs, arrays, IPC, peer access and `cuGetExportTable` answer "not supported". FAKE_GPU_LOG=1 prints such calls.

How each library comes to allocate here (`site/sitecustomize.py` acts when the library is imported)
- PyTorch and JAX link the shared runtime, and the fake one is loaded first. JAX is also told that there is a GPU.
- CuPy links the runtime statically, and its copy's functions are overwritten with jumps to the fake's.
- Numba and cuda-python call the driver. Where numba-cuda is not installed, an empty stand-in lets `distributed` start.
- RMM's own runtime has no symbols to redirect, so `site/rmm` stands in for it.
- A program must link the shared runtime, as those of `build_program` do.
"""

from tests.fake_gpu import driver
from tests.fake_gpu.build import ROOT, build_program
from tests.fake_gpu.machine import CONTEXT_BYTES, MB, POWER_W, Machine, card, uuid_of
from tests.fake_gpu.process import runtime

__all__ = [
    "CONTEXT_BYTES",
    "MB",
    "POWER_W",
    "ROOT",
    "Machine",
    "build_program",
    "card",
    "driver",
    "runtime",
    "skip_without_gpu",
    "uuid_of",
]


def skip_without_gpu():
    """For the tests that need a real one."""
    # Imported here, since every process that uses a fake GPU imports this package.
    import pytest

    from gpuflow.devices import visible_gpus

    if not visible_gpus():
        pytest.skip("no GPU is visible")
