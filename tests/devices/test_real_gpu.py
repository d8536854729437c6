"""What only a real card can show. The tests that take `lab` or `cuda` run there too."""

import time

import numpy as np
import pytest

from gpuflow.devices import EnergyAccount
from tests.devices.lab import MB, TIMEOUT_S, about

SOURCE = """
extern "C" __global__ void store_late(int *target, int value, long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
    *target = value;
}

extern "C" __global__ void store_nowhere(long long address) { *(int *)address = 1; }
"""
#: About a second.
LONG_CYCLES = 1_500_000_000


def store_late(cupy, target, cycles):
    cupy.RawKernel(SOURCE, "store_late")((1,), (32,), (target, np.int32(7), np.int64(cycles)))


def device_bytes(backend):
    reading = backend.read()
    return reading.free_bytes + reading.held_bytes


@pytest.mark.parametrize("on_legacy_stream", [False, True])
def test_a_tasks_kernels_have_ended_when_it_returns(gpu, on_legacy_stream):
    cupy = gpu.open().arrays

    def task():
        target = cupy.zeros(1, "i4")
        with cupy.cuda.Stream.null if on_legacy_stream else cupy.cuda.get_current_stream() as stream:
            store_late(cupy, target, LONG_CYCLES // 5)
            return target, stream.record()

    (target, event), _ = gpu.measure(task)
    assert event.done and target.item() == 7


def test_a_task_that_allocates_and_frees_does_not_wait_for_its_neighbours_kernel(gpu):
    cupy = gpu.open().arrays

    def short():
        return gpu.empty(64 * MB).fill(1)

    def long():
        target = cupy.zeros(1, "i4")
        store_late(cupy, target, 2 * LONG_CYCLES)
        return target, cupy.cuda.get_current_stream().record()

    gpu.measure(short)  # loading a kernel does wait
    events = []
    _, end = gpu.hold(lambda: events.append(long()))
    for _ in range(5):
        gpu.measure(short)
    assert not events[0][1].done
    end()


def test_work_areas_are_metered_and_a_refused_sort_raises(gpu):
    backend = gpu.open()
    values = backend.arrays.random.random(10 * MB)
    result, measured = gpu.measure(lambda: backend.arrays.sort(values))
    assert measured.peak_bytes > 1.5 * values.nbytes
    assert bool((result[1:] >= result[:-1]).all())
    error = gpu.start(lambda: backend.arrays.sort(values), int(1.1 * values.nbytes))[1].exception(TIMEOUT_S)
    assert backend.is_out_of_memory(error) and not backend.is_poisoned_by(error)


def test_the_device_is_measured_alike_however_much_is_held(gpu):
    backend = gpu.open()
    gpu.measure(lambda: gpu.empty(MB).fill(0))
    before_bytes = device_bytes(backend)
    kept, _ = gpu.measure(lambda: [gpu.empty(1000 * MB).nbytes, gpu.empty(300 * MB)])
    assert device_bytes(backend) == pytest.approx(before_bytes, abs=64 * MB)
    del kept
    backend.release_caches()
    assert backend.read().held_bytes < 64 * MB


def test_handles_shrink_the_device_and_plans_are_released(gpu):
    backend = gpu.open()
    cupy, before_bytes = backend.arrays, device_bytes(backend)

    def task():
        square = cupy.ones((1009, 1009))
        return float(cupy.fft.fft2(square @ square).real[0, 0])

    result, measured = gpu.measure(task, 2000 * MB, has_slot=True)
    assert result == pytest.approx(1009**3) and not measured.is_per_process
    assert device_bytes(backend) < before_bytes
    backend.release_caches()
    assert backend.resident_bytes() == 0


def test_seeded_tasks_draw_the_same_numbers_beside_each_other(gpu):
    cupy = gpu.open().arrays

    def draws(seed):
        cupy.random.seed(seed)
        return [float(cupy.random.random(1000).sum()) for _ in range(100)]

    alone = [gpu.measure(lambda seed=seed: draws(seed))[0] for seed in range(4)]
    futures = [gpu.start(lambda seed=seed: draws(seed))[1] for seed in range(4)]
    assert [future.result(TIMEOUT_S) for future in futures] == alone


def test_unseeded_tasks_draw_different_numbers_beside_each_other(gpu):
    cupy = gpu.open().arrays

    def draws():
        return [float(cupy.random.random(10 * MB)[0]) for _ in range(50)]

    futures = [gpu.start(draws)[1] for _ in range(4)]
    assert len({number for future in futures for number in future.result(TIMEOUT_S)}) == 200


def test_an_illegal_access_poisons_the_process(gpu):
    backend = gpu.open()
    kernel = backend.arrays.RawKernel(SOURCE, "store_nowhere")
    meter, future = gpu.start(lambda: kernel((1,), (1,), (np.int64(8),)))
    assert backend.is_poisoned_by(future.exception(TIMEOUT_S))
    meter.close()
    backend.read()
    backend.close()


def test_the_drivers_pool_under_rmm_counts_as_held(gpu):
    rmm = pytest.importorskip("rmm")
    rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
    backend = gpu.open()
    gpu.measure(lambda: gpu.empty(1000 * MB).nbytes)
    assert backend.device.extra["upstream"] == "rmm"
    assert backend.read().held_bytes >= 1000 * MB


def test_pytorch_is_measured_from_a_warm_cache_and_its_errors_are_known(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    backend = gpu.open()

    def task(size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")

    for size_bytes in (400 * MB, 200 * MB):
        result, measured = gpu.measure(lambda size_bytes=size_bytes: task(size_bytes), 500 * MB, has_slot=True)
        assert (measured.peak_bytes, measured.peak_method) == (about(size_bytes), "torch_counters")
        assert backend.adopt(result) == size_bytes and backend.resident_bytes() == about(size_bytes)
        del result
    error = gpu.start(lambda: task(2 * backend.device.total_bytes))[1].exception(TIMEOUT_S)
    assert backend.is_out_of_memory(error) and not backend.is_poisoned_by(error)


def test_jax_is_measured_and_takes_only_what_it_needs(gpu):
    backend = gpu.open()
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    _, measured = gpu.measure(lambda: jax.numpy.ones(100 * MB, "float32"), 900 * MB, has_slot=True)
    assert measured.peak_method == "jax_counters" and measured.peak_bytes >= 400 * MB
    assert backend.read().free_bytes > backend.device.total_bytes / 3


def test_a_tasks_energy_agrees_with_the_cards_power(gpu):
    backend = gpu.open()
    if not backend.device.has_energy_counter:
        pytest.skip("this GPU has no energy counter")
    cupy, account, powers_w = backend.arrays, EnergyAccount(), []
    account.sample(time.monotonic(), backend.read().energy_j)
    account.started("task", started_s := time.monotonic())
    _, future = gpu.start(lambda: store_late(cupy, cupy.zeros(1, "i4"), 2 * LONG_CYCLES))
    while not future.done():
        time.sleep(0.1)
        reading = backend.read()
        powers_w.append(reading.power_w)
        account.sample(time.monotonic(), reading.energy_j)
    account.ended("task", ended_s := time.monotonic())
    account.sample(time.monotonic(), backend.read().energy_j)
    ((_, energy_j, method),) = account.settled()
    assert method == "nvml_counter"
    assert energy_j == pytest.approx(np.mean(powers_w) * (ended_s - started_s), rel=0.5)


def test_kernels_are_captured_with_the_drivers_own_occupancy(gpu):
    pytest.importorskip("cupti")
    cupy = gpu.open(kernels=True).arrays
    target = cupy.zeros(1, "i4")
    _, measured = gpu.measure(lambda: [store_late(cupy, target, 1_000_000) for _ in range(3)])
    assert gpu.warnings == []
    (row,) = measured.kernels
    assert (row["name"], row["launches"], row["grid"], row["block"]) == ("store_late", 3, [1, 1, 1], [32, 1, 1])
    assert row["duration_s"] > 0
    kernel = cupy.RawKernel(SOURCE, "store_late")
    blocks = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(kernel.kernel.ptr, 32, 0)
    assert row["theoretical_occupancy"] == 32 * blocks / cupy.cuda.Device().attributes["MaxThreadsPerMultiProcessor"]
