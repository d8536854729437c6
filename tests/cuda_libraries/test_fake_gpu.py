"""The fake GPU itself: its driver's promises, and the real libraries on it. Each check runs in a process of its own."""

import ctypes
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.cuda_libraries.libraries import NEEDS
from tests.fake_gpu import CONTEXT_BYTES, MB, Machine, build_program, card, driver, runtime

TIMEOUT_S = 170
USABLE_BYTES = 1000 * MB - CONTEXT_BYTES
JAX_WITHOUT_POOL = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#ifdef __CUDACC__
__global__ void nothing(void *block) {}
#endif

/* Holds the bytes until its input ends. */
int main(int count, char **arguments) {
    void *block;
    int sent = 7, received = 0;
    cudaError_t status = cudaMalloc(&block, atol(arguments[1]));
    if (!status) {
        cudaMemcpy(block, &sent, sizeof sent, cudaMemcpyHostToDevice);
#ifdef __CUDACC__
        nothing<<<1, 1>>>(block);
#endif
        cudaMemcpy(&received, block, sizeof sent, cudaMemcpyDeviceToHost);
    }
    printf("%s %d\n", cudaGetErrorName(cudaGetLastError()), received);
    fflush(stdout);
    getchar();
    return status ? status : cudaFree(block);
}
"""


@pytest.fixture
def machine(tmp_path):
    return Machine.create(tmp_path)


def run(machine, *checks, **variables):
    script = f"import {__name__} as checks" + "".join(f"; checks.{check.__name__}()" for check in checks)
    # On a busy machine PyTorch's autograd thread may ask for the GIL while Python shuts down, which aborts.
    script += "; import os; os._exit(0)"
    subprocess.run([sys.executable, "-c", script], env=machine.environment(**variables), check=True, timeout=TIMEOUT_S)


def start_program(machine, size_bytes):
    command = [build_program(PROGRAM), str(size_bytes)]
    return subprocess.Popen(
        command, env=machine.environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def answer_of_program(machine, size_bytes):
    return start_program(machine, size_bytes).communicate(timeout=TIMEOUT_S)[0].strip()


def test_processes_share_a_card_and_a_killed_one_gives_its_memory_back(machine):
    with start_program(machine, 600 * MB) as holder:
        assert holder.stdout.readline() == "cudaSuccess 7\n"
        assert machine.usage() == {holder.pid: 600 * MB + CONTEXT_BYTES}
        assert answer_of_program(machine, 600 * MB) == "cudaErrorMemoryAllocation 0"
        holder.kill()
    assert answer_of_program(machine, 700 * MB) == "cudaSuccess 7"
    assert (machine.high_water_bytes(), machine.refusals()) == (700 * MB + CONTEXT_BYTES, 1)
    machine.reset_counters()
    assert (machine.high_water_bytes(), machine.refusals()) == (0, 0)


def test_an_exclusive_card_takes_a_second_process_only_under_mps(machine):
    machine.reset(card(exclusive_process=True))
    with start_program(machine, MB) as holder:
        assert holder.stdout.readline() == "cudaSuccess 7\n"
        assert answer_of_program(machine, MB) == "cudaErrorDevicesUnavailable 0"
        machine.set(mps=True)
        assert answer_of_program(machine, MB) == "cudaSuccess 7"


def contexts_are_made_late_and_take_their_blocks_along():
    import cupy

    cuda = cupy.cuda.runtime
    cuda.getDevice(), cuda.getDeviceCount(), cuda.deviceGetPCIBusId(0), cuda.getDeviceProperties(0)
    assert cuda.deviceGetAttribute(cuda.cudaDevAttrMemoryPoolsSupported, 0) and not driver.has_context()
    cuda.malloc(100 * MB)
    context = driver.fetch("cuCtxCreate_v4", None, 0, 0)
    driver.allocate(200 * MB)
    assert driver.free_bytes() == USABLE_BYTES - CONTEXT_BYTES - 300 * MB
    driver.call("cuCtxDestroy_v2", context)
    assert driver.free_bytes() == USABLE_BYTES - 100 * MB
    driver.call("cuDevicePrimaryCtxReset_v2", 0)
    assert not driver.has_context() and cuda.memGetInfo()[0] == USABLE_BYTES


def a_pool_keeps_up_to_its_threshold():
    driver.use_device()
    pool = driver.create_pool()
    driver.set_release_threshold(pool, 30 * MB)
    driver.free_async(driver.allocate_async(100 * MB, pool=pool))
    assert [driver.pool_attribute(pool, which) for which in (driver.USED_BYTES, driver.RESERVED_BYTES)] == [0, 100 * MB]
    driver.synchronize()
    assert driver.free_bytes() == USABLE_BYTES - 30 * MB
    driver.call("cuMemPoolDestroy", pool)
    assert driver.free_bytes() == USABLE_BYTES


def virtual_memory_lives_until_unmapped_and_released():
    driver.use_device()
    size_bytes = 10 * driver.GRANULE_BYTES
    driver.create_physical(size_bytes, on_host=True)
    address = driver.map_physical(handle := driver.create_physical(size_bytes), size_bytes)
    driver.call("cuMemRelease", handle)
    driver.write(address, b"kept")
    handle = driver.fetch("cuMemRetainAllocationHandle", address)
    driver.call("cuMemUnmap", address, size_bytes)
    address = driver.map_physical(handle, size_bytes)
    assert driver.read(address, 4) == b"kept"
    driver.call("cuMemRelease", handle)
    assert driver.free_bytes() == USABLE_BYTES - size_bytes
    driver.call("cuMemUnmap", address, size_bytes)
    assert driver.free_bytes() == USABLE_BYTES


def kernels_run_late_and_in_order():
    driver.use_device()
    done = []
    blocking, apart, waiting = (driver.create_stream(non_blocking=each) for each in (False, True, True))
    streams = {"apart": apart, "blocking": blocking, "legacy": 0, "per thread": driver.PER_THREAD_STREAM}
    for name, stream in streams.items():
        runtime.launch(lambda name=name: done.append(name), stream)
    driver.call("cuEventRecord", event := driver.fetch("cuEventCreate", 0), apart)
    driver.call("cuStreamWaitEvent", waiting, event, 0)
    assert done == []
    driver.call(driver.entry_point("cuStreamSynchronize", per_thread=True), 0)
    assert done == ["blocking", "legacy", "per thread"]
    driver.synchronize(waiting)
    assert done[3:] == ["apart"]


def a_block_is_reused_once_its_own_stream_has_reached_the_free():
    driver.use_device()
    owner, reader, neighbour = (driver.create_stream() for _ in range(3))
    driver.write(block := driver.allocate_async(MB, owner), b"mine")
    seen = []
    runtime.launch(lambda: None, owner)
    runtime.launch(lambda: seen.append(ctypes.string_at(block, 4)), reader)
    driver.free_async(block, owner)
    assert driver.allocate_async(MB, neighbour) != block
    driver.synchronize(owner)
    assert driver.allocate_async(MB, neighbour) == block
    driver.call("cuMemsetD8Async", block, ord("x"), 2, neighbour)
    driver.synchronize(reader)
    assert seen == [b"xxne"]


@pytest.mark.parametrize(
    "check",
    [
        contexts_are_made_late_and_take_their_blocks_along,
        a_pool_keeps_up_to_its_threshold,
        virtual_memory_lives_until_unmapped_and_released,
        kernels_run_late_and_in_order,
        a_block_is_reused_once_its_own_stream_has_reached_the_free,
    ],
)
def test_the_driver(machine, check):
    run(machine, check)


def takes_and_gives_back(allocate, empty_cache, error, message):
    before_bytes = driver.free_bytes()
    held = allocate(300 * MB)
    assert before_bytes - driver.free_bytes() == pytest.approx(300 * MB, abs=21 * MB)
    with pytest.raises(error, match=message):
        allocate(800 * MB)
    del held
    empty_cache()
    assert driver.free_bytes() >= before_bytes


def use_pytorch():
    import torch

    assert torch.arange(4).cuda().cpu().tolist() == [0, 1, 2, 3]
    weights = torch.ones(1000, device="cuda", requires_grad=True)
    (weights * weights).sum().backward()
    assert weights.grad.is_cuda and torch.cuda.memory_reserved() > 0
    takes_and_gives_back(
        lambda size: torch.empty(size, dtype=torch.uint8, device="cuda"),
        torch.cuda.empty_cache,
        torch.OutOfMemoryError,
        "out of memory",
    )


def use_jax():
    import jax

    held = jax.device_put(np.zeros(100 * MB, "u1")).block_until_ready()
    assert held.device.platform == "gpu" and held.device.memory_stats()["bytes_in_use"] >= 100 * MB
    assert pickle.loads(pickle.dumps(jax.device_put(np.arange(4)))).tolist() == [0, 1, 2, 3]
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.device_put(np.zeros(950 * MB, "u1")).block_until_ready()
    del held
    assert jax.devices()[0].memory_stats()["bytes_in_use"] < MB


def use_numba():
    from numba import cuda

    assert cuda.to_device(np.arange(4)).copy_to_host().tolist() == [0, 1, 2, 3]
    takes_and_gives_back(
        lambda size: cuda.device_array(size, "u1"),
        cuda.current_context().memory_manager.deallocations.clear,
        cuda.cudadrv.driver.CudaAPIError,
        "OUT_OF_MEMORY",
    )


def use_cupy():
    import cupy

    assert cupy.asarray([0, 1, 2, 3]).tolist() == [0, 1, 2, 3]
    takes_and_gives_back(
        lambda size: cupy.empty(size, "u1"),
        cupy.get_default_memory_pool().free_all_blocks,
        cupy.cuda.memory.OutOfMemoryError,
        "Out of memory",
    )


def use_rmm():
    import rmm

    plain = rmm.mr.CudaMemoryResource()
    rmm.mr.set_current_device_resource(rmm.mr.CallbackMemoryResource(plain.allocate, plain.deallocate))
    assert rmm.DeviceBuffer.to_device(b"0123").tobytes() == b"0123"
    takes_and_gives_back(lambda size: rmm.DeviceBuffer(size=size), lambda: None, MemoryError, "out_of_memory")


@NEEDS["pytorch"]
@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_pytorch(machine, allocator):
    run(machine, use_pytorch, PYTORCH_ALLOC_CONF=allocator)
    assert machine.refusals()


@NEEDS["jax"]
def test_jax_with_its_own_pool(machine):
    run(machine, use_jax)
    assert machine.high_water_bytes() > 700 * MB


@NEEDS["pytorch"]
@NEEDS["jax"]
@NEEDS["numba"]
def test_every_library_in_one_process(machine):
    run(machine, use_cupy, use_rmm, use_numba, use_pytorch, use_jax, **JAX_WITHOUT_POOL)
    assert machine.refusals() >= 5
