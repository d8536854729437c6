"""Memory that no meter sees."""

import os
import sys
from types import SimpleNamespace

import pytest

from tests.devices import fake_libraries
from tests.devices.lab import MB, about
from tests.fake_gpu import CONTEXT_BYTES


def watched(lab, call, limit_bytes=900 * MB):
    return lab.measure(call, limit_bytes, watch_opaque=True)[1]


def figures(measured):
    return measured.peak_bytes, measured.peak_method, measured.is_opaque, measured.peak_is_lower_bound


def test_pytorch_is_measured_by_its_counters_even_from_a_warm_cache(fake):
    backend = fake.open()
    for size_bytes in (300 * MB, 100 * MB):
        measured = watched(fake, lambda size_bytes=size_bytes: fake_libraries.torch().use(size_bytes))
        assert figures(measured) == (size_bytes, "torch_counters", True, False)
    reading = backend.read()
    assert (reading.held_bytes, reading.free_bytes) == (300 * MB, 700 * MB - CONTEXT_BYTES)
    assert backend.resident_bytes() == 0
    assert figures(watched(fake, lambda: fake.empty(MB))) == (about(MB), "cupy_allocator", False, False)


def test_opaque_memory_is_the_tasks_until_it_closes_and_then_resident(fake):
    backend, torch = fake.open(), fake_libraries.torch()
    meter, end = fake.hold(lambda: (torch.allocate(80 * MB), fake.empty(10 * MB))[1].nbytes, 50 * MB, watch_opaque=True)
    assert (meter.live_bytes, backend.resident_bytes()) == (80 * MB, 0)
    end()
    assert (meter.live_bytes, backend.resident_bytes()) == (80 * MB, 0)
    measured = meter.close()
    assert (measured.peak_bytes, measured.overdrawn_bytes) == (about(90 * MB), about(40 * MB))
    assert backend.resident_bytes() == 80 * MB
    torch.free(80 * MB)
    assert backend.resident_bytes() == 0


def test_a_metered_neighbour_is_not_charged_and_does_not_disturb(fake):
    fake.open()
    meter, end = fake.hold(lambda: fake_libraries.torch().use(100 * MB), 200 * MB, watch_opaque=True)
    _, neighbour = fake.measure(lambda: (fake_libraries.torch().use(0), fake.empty(30 * MB)), 40 * MB)
    end()
    assert figures(neighbour) == (about(30 * MB), "cupy_allocator", False, False)
    assert figures(meter.close()) == (100 * MB, "torch_counters", True, False)


def test_a_lone_task_that_turns_opaque_is_noticed_unwatched(fake):
    fake.open()
    _, measured = fake.measure(lambda: fake_libraries.torch().use(100 * MB), MB)
    assert figures(measured) == (100 * MB, "torch_counters", True, False)


def test_recorded_opaque_tasks_that_overlap_are_unknown(fake):
    fake.open()
    meter, end = fake.hold(lambda: fake_libraries.torch().use(100 * MB), watch_opaque=True)
    _, second = fake.measure(lambda: fake_libraries.torch().use(200 * MB))
    end()
    assert (meter.close().peak_bytes, second.peak_bytes) == (None, None)


def test_cupy_and_pytorch_each_get_the_room_that_the_other_has_cached(fake):
    fake.open()
    for _ in range(2):
        assert fake.measure(lambda: fake.empty(700 * MB).nbytes)[0] == 700 * MB
        assert watched(fake, lambda: fake_libraries.torch().use(700 * MB), 700 * MB).peak_bytes == 700 * MB


def test_after_running_out_of_memory_the_next_attempt_finds_the_caches_empty(fake):
    backend = fake.open()
    fake.measure(lambda: fake.empty(700 * MB).nbytes)
    meter, future = fake.start(lambda: fake_libraries.torch().use(700 * MB), MB, watch_opaque=True)
    assert backend.is_out_of_memory(future.exception(60))
    meter.close()
    assert watched(fake, lambda: fake_libraries.torch().use(700 * MB), MB).peak_bytes == 700 * MB


def test_cudf_is_measured_by_rmms_counters_inside_a_pool(cuda):
    rmm = pytest.importorskip("rmm")
    rmm.reinitialize(pool_allocator=True, initial_pool_size=512 * 2**20)
    sys.modules.setdefault("pylibcudf", SimpleNamespace())
    backend = cuda.open()
    for size_bytes in (200 * MB, 50 * MB):
        measured = watched(cuda, lambda size_bytes=size_bytes: rmm.DeviceBuffer(size=size_bytes).size)
        assert figures(measured) == (about(size_bytes), "rmm_counters", True, False)
    assert figures(watched(cuda, lambda: cuda.empty(MB).nbytes)) == (about(MB), "cupy_allocator", False, False)
    frame, _ = cuda.measure(lambda: rmm.DeviceBuffer(size=20 * MB))
    assert backend.adopt(frame) == 20 * MB
    assert (backend.resident_bytes(), backend.read().held_bytes) == (about(20 * MB), about(512 * 2**20))


def test_jax_below_its_old_peak_is_unknown_and_its_cache_is_lost_to_others(fake):
    backend, jax = fake.open(), fake_libraries.jax()
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert figures(watched(fake, lambda: jax.use(300 * MB))) == (300 * MB, "jax_counters", True, False)
    assert figures(watched(fake, lambda: jax.use(100 * MB))) == (None, None, True, False)
    assert figures(watched(fake, lambda: jax.allocate(50 * MB))) == (50 * MB, "jax_counters", True, True)
    assert backend.read().held_bytes == 50 * MB


def test_a_library_without_counters_is_sampled_and_its_warm_cache_is_unknown(fake):
    backend, library = fake.open(), fake_libraries.CachingAllocator()
    assert watched(fake, lambda: None).peak_bytes == 0
    assert figures(watched(fake, lambda: library.use(200 * MB))) == (200 * MB, "nvml_process", True, False)
    assert watched(fake, lambda: library.use(150 * MB)).peak_bytes is None
    assert figures(watched(fake, lambda: library.use(300 * MB))) == (100 * MB, "nvml_process", True, True)
    assert backend.read().held_bytes == 0


def test_a_sample_catches_memory_that_is_freed_before_the_end(cuda):
    backend = cuda.open()
    runtime = backend.arrays.cuda.runtime
    if not backend.device.extra["process_memory"]:
        pytest.skip("NVML does not list this process")

    def task():
        address = runtime.malloc(200 * 2**20)
        assert backend.read().held_bytes == about(200 * 2**20)
        runtime.free(address)

    assert figures(watched(cuda, task)) == (about(200 * 2**20), "nvml_process", True, False)


def test_in_a_container_what_only_nvml_could_show_is_unknown_and_never_zero(fake):
    fake.machine.set(in_container=True)
    assert not fake.open().device.extra["process_memory"]
    library = fake_libraries.CachingAllocator()
    assert watched(fake, lambda: library.use(200 * MB)).peak_bytes is None
    assert fake.measure(lambda: library.use(200 * MB), 0)[1].peak_bytes is None
    assert watched(fake, lambda: fake.empty(MB)).peak_bytes == about(MB)
    assert watched(fake, lambda: fake_libraries.torch().use(100 * MB)).peak_bytes == 100 * MB


def test_a_sample_taken_while_a_block_changes_hands_does_not_make_its_task_opaque(fake):
    backend = fake.open()
    memory = backend.arrays.cuda.memory
    allocate = memory.malloc_async

    class Sampled:
        def __init__(self, size_bytes):
            self._pointer = allocate(size_bytes)
            self.ptr = self._pointer.ptr
            backend.read()

        def __del__(self):
            backend.read()

    memory.malloc_async = Sampled
    assert figures(watched(fake, lambda: fake.empty(300 * MB).nbytes)) == (
        about(300 * MB),
        "cupy_allocator",
        False,
        False,
    )


def test_counters_that_cannot_be_read_leave_the_task_to_nvml(fake):
    fake.open()
    torch = fake_libraries.torch()
    sys.modules["torch.cuda"].memory_stats_as_nested_dict = lambda: "a later version"
    sys.modules["jax._src.xla_bridge"] = SimpleNamespace(_backends={"cuda": object()})
    assert figures(watched(fake, lambda: torch.use(200 * MB))) == (200 * MB, "nvml_process", True, False)
