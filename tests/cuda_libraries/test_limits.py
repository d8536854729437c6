"""Each real library at the limit of its lease, on the fake GPU and on a real one."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuflow.devices import Effort
from tests.clusters import wait_until
from tests.cuda_libraries.libraries import BLOCK_BYTES, NEEDS, allocate
from tests.devices.lab import MB, TIMEOUT_S
from tests.devices.test_driver_meter import Gate

pytestmark = pytest.mark.own_process

LIBRARIES = [
    pytest.param("pytorch", "backend:native", marks=NEEDS["pytorch"]),
    pytest.param("pytorch", "expandable_segments:True", marks=NEEDS["pytorch"]),
    pytest.param("pytorch", "backend:cudaMallocAsync", marks=NEEDS["pytorch"]),
    pytest.param("jax", "", marks=NEEDS["jax"]),
    pytest.param("numba", "", marks=NEEDS["numba"]),
]
every_library = pytest.mark.parametrize(("library", "allocator"), LIBRARIES)


def open_with(lab, library, allocator):
    """With the library started, so that what it keeps for good is no task's."""
    if allocator:
        os.environ["PYTORCH_ALLOC_CONF"] = allocator
    backend = lab.open()
    lab.measure(lambda: allocate(library, 1000)[1], has_slot=True)
    return backend


def near(size_bytes):
    return pytest.approx(size_bytes, abs=BLOCK_BYTES)


@every_library
def test_it_waits_grows_and_gives_everything_back(cuda, library, allocator):
    backend, gate = open_with(cuda, library, allocator), Gate()
    held_before_bytes = backend.read().held_bytes
    meter, future = cuda.start(lambda: allocate(library, 300 * MB)[1], 100 * MB, gate, has_slot=True)
    wait_until(lambda: gate.asked)
    backend.release_caches()  # as the worker may at any time
    assert not future.done() and meter.live_bytes <= 100 * MB
    gate.answer(meter, 330 * MB)
    counted_bytes = future.result(TIMEOUT_S)
    measured = meter.close()
    assert (measured.peak_bytes, measured.peak_method) == (near(counted_bytes), "driver_meter")
    assert measured.is_per_process and not measured.peak_is_lower_bound
    wait_until(lambda: backend.release_caches(Effort.POOLS) or backend.read().held_bytes == near(held_before_bytes))


@every_library
def test_a_refusal_is_its_own_error_and_leaves_it_working(cuda, library, allocator):
    backend = open_with(cuda, library, allocator)
    meter, future = cuda.start(lambda: allocate(library, 300 * MB)[1], 100 * MB, has_slot=True)
    error = future.exception(TIMEOUT_S)
    assert backend.is_out_of_memory(error) and not backend.is_poisoned_by(error)
    meter.close()
    assert cuda.measure(lambda: allocate(library, 50 * MB)[1], 100 * MB, has_slot=True)[1].peak_bytes == near(50 * MB)


@every_library
def test_ever_larger_arrays_need_only_the_room_of_the_largest(cuda, library, allocator):
    open_with(cuda, library, allocator)

    def grant(total_bytes):
        return bool(meter.set_limit(total_bytes))

    meter = cuda.backend.meter(0, grant, has_slot=True)
    meter.run(lambda: [allocate(library, size * MB)[1] for size in range(40, 201, 40)])
    peak_bytes = meter.close().peak_bytes
    # JAX frees in a thread of its own, which may not have come to the array before.
    assert peak_bytes == near(200 * MB) or (library == "jax" and 200 * MB < peak_bytes < 400 * MB)


@every_library
def test_a_result_is_resident_until_it_is_dropped_and_the_cache_emptied(cuda, library, allocator):
    backend = open_with(cuda, library, allocator)
    before_bytes = backend.resident_bytes()
    array, _ = cuda.measure(lambda: allocate(library, 200 * MB)[0], has_slot=True)
    assert (backend.adopt(array), backend.resident_bytes() - before_bytes) == (200 * MB, near(200 * MB))
    del array
    wait_until(lambda: backend.release_caches(Effort.POOLS) or backend.resident_bytes() == near(before_bytes))


@NEEDS["jax"]
def test_jax_data_that_arrives_during_a_task_is_not_the_tasks(cuda):
    backend = open_with(cuda, "jax", "")
    sent = pickle.dumps(allocate("jax", 100 * MB)[0])
    wait_until(lambda: backend.resident_bytes() < 100 * MB)
    meter, end = cuda.hold(lambda: allocate("jax", 10 * MB)[1], 30 * MB, has_slot=True)
    with ThreadPoolExecutor(1, initializer=backend.exempt_thread) as worker:
        received = worker.submit(lambda: pickle.loads(sent).block_until_ready()).result(TIMEOUT_S)
    end()
    assert (meter.close().peak_bytes, backend.resident_bytes()) == (near(10 * MB), near(received.nbytes))


@NEEDS["pytorch"]
def test_pytorchs_backward_thread_is_charged_to_the_task(cuda):
    open_with(cuda, "pytorch", "")
    import torch

    def task():
        torch.cuda.reset_peak_memory_stats()
        before_bytes = torch.cuda.memory_reserved()
        weights = torch.ones(10 * MB, device="cuda", requires_grad=True)
        (weights * weights).sin().sum().backward()
        return torch.cuda.max_memory_reserved() - before_bytes

    counted_bytes, measured = cuda.measure(task, 900 * MB, has_slot=True)
    assert measured.peak_bytes == counted_bytes > 160 * MB


@NEEDS["pytorch"]
def test_without_the_meter_pytorch_is_sampled_with_its_cache_emptied_between_tasks(sampled):
    backend = open_with(sampled, "pytorch", "")
    for size_bytes in (300 * MB, 100 * MB):
        _, measured = sampled.measure(lambda size=size_bytes: allocate("pytorch", size)[1], 900 * MB, has_slot=True)
        assert (measured.peak_bytes, measured.peak_method) == (near(size_bytes), "nvml_process")
        assert not measured.peak_is_lower_bound
    array, _ = sampled.measure(lambda: allocate("pytorch", 200 * MB)[0], 900 * MB, has_slot=True)
    assert backend.adopt(array) == 200 * MB and backend.resident_bytes() == backend.read().held_bytes == near(200 * MB)
