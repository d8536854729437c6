"""Overflow to pinned RAM on a GPU. test_contract.py has what every back end promises."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.devices.lab import MB, TIMEOUT_S, about, overflow
from tests.devices.test_driver_meter import BLOCK, WAYS, in_thread, program, start_program, take
from tests.devices.test_real_gpu import LONG_CYCLES, store_late
from tests.fake_gpu import CONTEXT_BYTES, driver

MEMORY_TYPE, HOST_POINTER, IS_MANAGED = 2, 4, 8
HOST, DEVICE = 1, 2


def pinned_bytes(lab):
    """A card does not tell."""
    return lab.machine.pinned_bytes() if lab.machine else pytest.approx(0, abs=2**62)


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_allocate_overflows_one_block_and_gives_it_back(cuda, way):
    backend, asked, (allocate, free) = cuda.open(), [], WAYS[way]

    def task():
        driver.use_device()
        first, second = allocate(), allocate()
        assert (meter.live_bytes, meter.overflow_bytes, pinned_bytes(cuda)) == (BLOCK, BLOCK, BLOCK)
        assert backend.read().held_bytes == BLOCK
        free(first)
        third = allocate()
        free(second)
        assert (meter.live_bytes, meter.overflow_bytes, pinned_bytes(cuda)) == (BLOCK, 0, 0)
        free(third)

    meter = backend.meter(BLOCK, lambda total_bytes: overflow(asked.append(total_bytes)), has_slot=True)
    meter.run(task)
    measured = meter.close()
    assert asked == [2 * BLOCK]
    assert (measured.peak_bytes, measured.overflow_bytes, measured.peak_is_lower_bound) == (2 * BLOCK, BLOCK, False)
    assert (measured.peak_method, backend.resident_bytes()) == ("driver_meter", 0)


@pytest.mark.parametrize("way", WAYS)
def test_without_pinned_ram_the_error_is_the_drivers_own(fake, way):
    fake.machine.set(pinnable_bytes=BLOCK - 1)
    fake.open()

    def task():
        driver.use_device()
        with pytest.raises(driver.DriverError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            WAYS[way][0]()

    measured = fake.measure(task, 0, overflow)[1]
    assert (measured.peak_bytes, measured.overflow_bytes, measured.peak_is_lower_bound) == (0, 0, True)


@pytest.mark.parametrize("call", [lambda call: call(), in_thread], ids=["own thread", "helper"])
def test_without_pinned_ram_the_error_is_cupys_own(fake, call):
    fake.machine.set(pinnable_bytes=MB)
    backend = fake.open()

    def task():
        with pytest.raises(backend.arrays.cuda.memory.OutOfMemoryError):
            call(lambda: fake.empty(2 * MB))
        return meter.overflow_bytes

    meter = backend.meter(0, overflow, has_slot=True)
    assert meter.run(task) == 0


def test_without_the_driver_meter_cupy_overflows_all_the_same(sampled):
    sampled.machine.set(pinnable_bytes=300 * MB)
    backend = sampled.open()

    def task():
        kept = sampled.empty(200 * MB)
        with pytest.raises(backend.arrays.cuda.memory.OutOfMemoryError):
            sampled.empty(200 * MB)
        assert (backend.read().held_bytes, pinned_bytes(sampled)) == (0, kept.nbytes)

    measured = sampled.measure(task, 0, overflow, has_slot=True)[1]
    assert (measured.peak_bytes, measured.peak_method) == (200 * MB, "cupy_allocator")
    assert measured.peak_is_lower_bound and pinned_bytes(sampled) == 0


def test_a_helper_threads_array_overflows_on_its_tasks_account(cuda):
    backend = cuda.open()
    meter = backend.meter(0, overflow, has_slot=True)
    kept = meter.run(lambda: in_thread(lambda: cuda.empty(BLOCK)))
    assert (meter.live_bytes, meter.overflow_bytes) == (0, BLOCK)
    measured = meter.close()
    assert (measured.peak_bytes, measured.overflow_bytes, backend.resident_bytes()) == (BLOCK, BLOCK, 0)
    kept[-1:].set(np.array([7], "u1"))
    assert kept[-1:].tolist() == [7]
    del kept
    assert pinned_bytes(cuda) == 0


def test_the_peak_is_of_both_meters_and_both_tiers_together(cuda):
    cuda.open()

    def task(first, second):
        return first(BLOCK), first(2 * BLOCK), second(4 * BLOCK)

    for order in ((cuda.empty, take), (take, cuda.empty)):
        measured = cuda.measure(lambda order=order: task(*order), BLOCK, overflow)[1]
        assert (measured.peak_bytes, measured.overflow_bytes) == (7 * BLOCK, 6 * BLOCK)


@pytest.mark.own_process
@pytest.mark.parametrize("resource", ["pool", "asynchronous"])
def test_rmms_own_blocks_overflow_past_its_resource(cuda, resource):
    rmm = pytest.importorskip("rmm")
    if resource == "pool":
        rmm.reinitialize(pool_allocator=True, initial_pool_size=BLOCK)
    else:
        pytest.importorskip("cuda.bindings")
        rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
    backend = cuda.open()

    def task():
        buffer, array = rmm.DeviceBuffer.to_device(b"x" * 2 * BLOCK), cuda.empty(BLOCK)
        assert (meter.live_bytes, meter.overflow_bytes, pinned_bytes(cuda)) == (0, 3 * BLOCK, 3 * BLOCK)
        assert buffer.tobytes()[-2:] == b"xx" and backend.read().held_bytes <= array.nbytes

    meter = backend.meter(0, overflow)
    meter.run(task)
    assert (meter.overflow_bytes, pinned_bytes(cuda), meter.close().peak_bytes) == (0, 0, 3 * BLOCK)


@pytest.mark.parametrize("way", ["plain", "stream-ordered", "cupy"])
def test_a_block_is_freed_only_after_the_kernels_that_use_it(fake, way):
    fake.open()
    seen = []

    def task():
        driver.use_device()
        stream = driver.create_stream(non_blocking=True)
        arrays = [fake.empty(MB)] if way == "cupy" else []
        address = arrays[0].data.ptr if arrays else take(MB) if way == "plain" else driver.allocate_async(MB, stream)
        driver.write(address, b"kept")
        fake.runtime.launch(lambda: seen.append(driver.read(address, 4)), stream)
        if arrays:
            arrays.clear()
        else:
            driver.free(address) if way == "plain" else driver.free_async(address, stream)
        assert (seen, pinned_bytes(fake)) == ([b"kept"], 0)

    fake.measure(task, 0, overflow)


def test_a_stream_ordered_block_needs_no_current_context(cuda):
    cuda.open()
    driver.use_device()
    stream = driver.create_stream()
    _, measured = cuda.measure(
        lambda: in_thread(lambda: driver.free_async(driver.allocate_async(BLOCK, stream), stream)), 0, overflow
    )
    assert (measured.overflow_bytes, pinned_bytes(cuda)) == (BLOCK, 0)


@pytest.mark.parametrize("way", ["plain", "stream-ordered", "virtual", "cupy"])
def test_a_block_that_overflowed_passes_for_device_memory(cuda, way):
    cupy, kept = cuda.open().arrays, []

    def allocate():
        driver.use_device()
        if way == "cupy":
            kept.append(cuda.empty(BLOCK))
            return kept[0].data.ptr
        return driver.map_physical(WAYS[way][0](), BLOCK) if way == "virtual" else WAYS[way][0]()

    inside = cuda.measure(allocate, 0, overflow)[0] + BLOCK - 1
    found = cupy.cuda.runtime.pointerGetAttributes(inside)
    assert (found.type, found.device, found.devicePointer, found.hostPointer) == (DEVICE, 0, inside, 0)
    assert driver.fetch("cuPointerGetAttribute", MEMORY_TYPE, inside) == DEVICE
    start = driver.fetch(driver.entry_point("cuMemGetAddressRange"), ctypes.byref(size := ctypes.c_size_t()), inside)
    assert (start, size.value) == (inside + 1 - BLOCK, BLOCK)
    with pytest.raises(driver.DriverError, match="INVALID_VALUE"):
        driver.fetch("cuPointerGetAttribute", HOST_POINTER, inside)
    assert driver.fetch("cuPointerGetAttribute", MEMORY_TYPE, driver.fetch("cuMemHostAlloc", MB, 0)) == HOST


def test_a_block_that_stands_for_managed_memory_takes_its_hints_and_the_cpus_reads(cuda):
    cuda.open()
    driver.use_device()
    address, measured = cuda.measure(WAYS["managed"][0], 0, overflow)
    driver.write(address, b"both")
    assert (ctypes.string_at(address, 4), measured.overflow_bytes) == (b"both", BLOCK)
    assert driver.fetch("cuPointerGetAttribute", IS_MANAGED, address) == 1
    on_the_device, read_mostly, to_all_streams = 1, 1, 1
    driver.call(driver.entry_point("cuMemAdvise"), address, BLOCK, read_mostly, on_the_device)
    for per_thread in (False, True):
        driver.call(
            driver.entry_point("cuMemPrefetchAsync", per_thread=per_thread), address, BLOCK, on_the_device, 0, 0
        )
        driver.call(driver.entry_point("cuStreamAttachMemAsync", per_thread=per_thread), 0, address, 0, to_all_streams)
    with pytest.raises(driver.DriverError, match="INVALID_VALUE"):
        driver.call(driver.entry_point("cuMemAdvise"), take(MB), MB, read_mostly, on_the_device)


def test_cupys_kernels_compute_in_pinned_ram_what_they_do_on_the_device(gpu):
    cupy, values = gpu.open().arrays, np.random.default_rng(0).integers(0, 7, 4 * MB)

    def task():
        array = cupy.asarray(values)
        square = array[: 512 * 512].reshape(512, 512).astype("f8")
        return [each.get() for each in (cupy.sort(array), cupy.bincount(array), square @ square, cupy.fft.fft2(square))]

    found, measured = gpu.measure(task, 0, overflow)
    assert measured.overflow_bytes >= 2 * values.nbytes and np.array_equal(found[0], np.sort(values))
    for part, expected in zip(found, gpu.measure(task)[0], strict=True):
        np.testing.assert_allclose(part, expected, atol=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_kernels_compute_in_the_driver_meters_overflow(gpu, way):
    cupy, (allocate, free) = gpu.open().arrays, WAYS[way]
    counts = cupy.arange(BLOCK // 8)

    def task():
        driver.use_device()
        block = allocate()
        address = driver.map_physical(block, BLOCK) if way == "virtual" else block
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, BLOCK, None), 0)
        array = cupy.ndarray(counts.shape, counts.dtype, memory)
        array.data.memset_async(0, BLOCK)
        array += counts
        array *= 3
        found = array.get()
        if way == "virtual":
            driver.call("cuMemUnmap", address, BLOCK)
        free(block)
        return found

    found, measured = gpu.measure(task, 0, overflow)
    assert measured.overflow_bytes == BLOCK and np.array_equal(found, 3 * np.arange(BLOCK // 8))


@pytest.mark.parametrize("way", ["plain", "stream-ordered", "cupy"])
def test_on_a_card_too_a_free_waits_for_the_kernels(gpu, way):
    cupy = gpu.open().arrays

    def task():
        driver.use_device()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            arrays = [gpu.empty(MB)] if way == "cupy" else []
            address = (
                arrays[0].data.ptr if arrays else take(MB) if way == "plain" else driver.allocate_async(MB, stream.ptr)
            )
            store_late(cupy, np.uint64(address), LONG_CYCLES // 5)
            event = stream.record()
            if arrays:
                arrays.clear()
            else:
                driver.free(address) if way == "plain" else driver.free_async(address, stream.ptr)
            return event.done

    assert gpu.measure(task, 0, overflow)[0]


def test_a_contexts_end_frees_what_overflowed(fake):
    meter = fake.open().meter(0, overflow)
    meter.run(lambda: (take(BLOCK), driver.allocate_async(BLOCK)))
    driver.call("cuDevicePrimaryCtxReset_v2", 0)
    assert (meter.overflow_bytes, pinned_bytes(fake), meter.close().overflow_bytes) == (0, 0, 2 * BLOCK)


def test_each_of_several_waiting_threads_gets_an_answer_of_its_own(fake):
    backend, asked = fake.open(), []

    def task():
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(take, [MB, MB, 2 * MB, 3 * MB] * 10, timeout=TIMEOUT_S))

    measured = fake.measure(task, 0, lambda total_bytes: overflow(asked.append(total_bytes)), has_slot=True)[1]
    assert measured.overflow_bytes == 70 * MB <= sum(asked)
    assert backend.resident_bytes() == 0


def test_an_fft_plan_that_overflowed_is_not_kept_for_later_tasks(fake):
    backend, plans = fake.open(), []
    sys.modules["cupy.cuda.cufft"] = SimpleNamespace()
    backend.arrays.fft.config.get_plan_cache = lambda: plans
    meter = backend.meter(0, overflow)
    meter.run(lambda: plans.append(fake.empty(BLOCK)))
    assert (meter.overflow_bytes, meter.close().overflow_bytes) == (0, BLOCK)


def test_a_program_overflows_and_what_it_never_freed_is_written_off(cuda):
    backend = cuda.open()
    argv = program(
        f"d.allocate({BLOCK})", f"at = d.allocate({2 * BLOCK})", "d.write(at, b'x')", "assert d.read(at, 1) == b'x'"
    )
    meter, future = start_program(backend, argv, backend.device.context_bytes + BLOCK, overflow)
    assert future.result(TIMEOUT_S).returncode == 0
    meter.sample([], None)
    assert (meter.overflow_bytes, meter.live_bytes, pinned_bytes(cuda)) == (0, 0, 0)
    measured = meter.close()
    assert (measured.peak_bytes, measured.overflow_bytes, measured.peak_is_lower_bound) == (3 * BLOCK, 2 * BLOCK, False)


def test_the_audit_of_a_program_leaves_its_overflow_out(fake):
    backend = fake.open()
    meter = backend.program_meter(0, overflow, [backend.device.device_id])
    past_the_meter = f"import ctypes; d.fetch(ctypes.CDLL('libgpuflow-driver.so').cuMemAlloc_v2, {50 * MB})"
    argv = program(f"d.allocate({200 * MB})", past_the_meter, "print(flush=True)", "input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, env=meter.environment(os.environ), **pipes) as child:
        child.stdout.readline()
        meter.sample([child.pid], None)
        # Its context had no other tier to go to.
        assert (meter.live_bytes, meter.overflow_bytes) == (CONTEXT_BYTES + 50 * MB, 200 * MB)
        assert backend.read().held_bytes == about(50 * MB)
        child.communicate(b"\n", TIMEOUT_S)
