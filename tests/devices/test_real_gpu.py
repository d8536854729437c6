"""What only a real card can show. The tests that take `lab` or `cuda` run there too."""

import time

import numpy as np
import pytest

from gpuflow.devices import EnergyAccount
from tests.devices.lab import MB, TIMEOUT_S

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


def test_a_tasks_kernels_have_ended_when_it_returns(gpu):
    cupy = gpu.open().arrays

    def task():
        target = cupy.zeros(1, "i4")
        store_late(cupy, target, LONG_CYCLES // 5)
        return target, cupy.cuda.get_current_stream().record()

    (target, event), _ = gpu.measure(task)
    assert event.done and target.item() == 7


def test_an_array_in_a_global_is_written_before_a_neighbour_reads_it(gpu):
    cupy, cache = gpu.open().arrays, []
    _, end = gpu.hold(lambda: (cache.append(cupy.zeros(1, "i4")), store_late(cupy, cache[0], LONG_CYCLES // 5)))
    assert gpu.measure(lambda: cache[0].item())[0] == 7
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


@pytest.mark.own_process
def test_handles_are_metered_without_needing_the_slot_and_plans_are_released(gpu):
    backend = gpu.open()
    cupy = backend.arrays

    def task():
        square = cupy.ones((1009, 1009))
        return float(cupy.fft.fft2(square @ square).real[0, 0])

    result, measured = gpu.measure(task, 2000 * MB, has_slot=True)
    assert result == pytest.approx(1009**3) and not measured.is_per_process
    before_bytes = backend.resident_bytes()
    backend.release_caches()
    assert backend.resident_bytes() < before_bytes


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


@pytest.mark.own_process
def test_an_illegal_access_poisons_the_process(gpu):
    backend = gpu.open()
    kernel = backend.arrays.RawKernel(SOURCE, "store_nowhere")
    meter, future = gpu.start(lambda: kernel((1,), (1,), (np.int64(8),)))
    assert backend.is_poisoned_by(future.exception(TIMEOUT_S))
    meter.close()
    backend.read()
    backend.close()


@pytest.mark.own_process
def test_the_drivers_pool_under_rmm_counts_as_held(gpu):
    rmm = pytest.importorskip("rmm")
    rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
    backend = gpu.open()
    gpu.measure(lambda: gpu.empty(1000 * MB).nbytes)
    assert backend.device.extra["upstream"] == "rmm"
    assert backend.read().held_bytes >= 1000 * MB


@pytest.mark.own_process
def test_pytorch_trains_and_replays_a_graph_while_its_lease_grows(gpu):
    torch = pytest.importorskip("torch")
    backend = gpu.open()

    def task():
        model, images = torch.nn.Conv2d(3, 64, 3).cuda(), torch.ones(32, 3, 224, 224, device="cuda")
        model(images).sum().backward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            doubled = torch.cat([images] * 100).mul(2)
        graph.replay()
        return doubled.max().item(), torch.cuda.max_memory_reserved()

    meter = backend.meter(0, lambda total_bytes: bool(meter.set_limit(total_bytes)), has_slot=True)
    largest, reserved_bytes = meter.run(task)
    measured = meter.close()
    assert (largest, measured.peak_method) == (2, "driver_meter")
    assert measured.peak_bytes == pytest.approx(reserved_bytes, rel=0.02, abs=64 * MB)


@pytest.mark.own_process
def test_jax_computes_under_the_meter_and_takes_only_what_it_needs(gpu):
    backend = gpu.open()
    jax = pytest.importorskip("jax")
    total, measured = gpu.measure(lambda: int(jax.numpy.ones(100 * MB, "int32").sum()), 2000 * MB, has_slot=True)
    assert (total, measured.peak_method) == (100 * MB, "driver_meter") and measured.peak_bytes >= 400 * MB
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


@pytest.mark.own_process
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
