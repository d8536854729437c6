"""Memory that no meter sees: without the driver meter, or past it."""

import ctypes
import os
import threading

from tests.devices.lab import MB, about
from tests.fake_gpu import CONTEXT_BYTES, driver


def audited(lab, call, limit_bytes=900 * MB):
    return lab.measure(call, limit_bytes, has_slot=True)[1]


def figures(measured):
    return measured.peak_bytes, measured.peak_method, measured.is_per_process, measured.peak_is_lower_bound


def test_a_library_that_keeps_its_memory_is_sampled_and_its_warm_cache_is_unknown(sampled):
    backend = sampled.open()
    assert not backend.device.meters_tasks and "enable_driver_meter" in sampled.warnings[0]
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert figures(audited(sampled, lambda: sampled.runtime.malloc(200 * MB))) == (
        200 * MB,
        "nvml_process",
        True,
        False,
    )
    assert audited(sampled, lambda: None).peak_bytes is None
    assert figures(audited(sampled, lambda: sampled.runtime.malloc(100 * MB))) == (100 * MB, "nvml_process", True, True)
    assert backend.read().held_bytes == 0
    assert figures(audited(sampled, lambda: sampled.empty(MB))) == (about(MB), "cupy_allocator", False, False)


def test_a_sample_catches_memory_that_is_freed_before_the_end(sampled):
    backend = sampled.open()

    def task():
        address = sampled.runtime.malloc(200 * MB)
        assert backend.read().held_bytes == 200 * MB
        sampled.runtime.free(address)

    measured = audited(sampled, task, 150 * MB)
    assert figures(measured) == (200 * MB, "nvml_process", True, False) and measured.overdrawn_bytes == 50 * MB


def test_a_task_that_no_sample_caught_is_unknown_unless_its_process_has_no_context(sampled):
    sampled.open()
    assert sampled.measure(lambda: None, MB)[1].peak_bytes == 0
    for has_slot in (True, False):
        _, measured = sampled.measure(
            lambda: sampled.runtime.free(sampled.runtime.malloc(700 * MB)), 900 * MB, has_slot=has_slot
        )
        assert (measured.peak_bytes, measured.peak_method) == (None, None)


def test_memory_that_passes_the_driver_meter_by_is_never_an_exact_zero(fake):
    fake.open()

    def task():
        driver.use_device()
        driver.fetch(ctypes.CDLL("libgpuflow-driver.so").cuMemAlloc_v2, 200 * MB)

    assert figures(audited(fake, task)) == (200 * MB, "nvml_process", True, False)


def test_other_processes_and_loaded_code_shrink_the_device_and_are_no_tasks(sampled):
    backend = sampled.open()

    def task():
        sampled.runtime.malloc(40 * MB)
        sampled.machine.set(foreign={backend.device.uuid: {11: 300 * MB}})
        return sampled.empty(10 * MB)

    _, measured = sampled.measure(task, 20 * MB, has_slot=True)
    assert (measured.peak_bytes, measured.is_per_process) == (about(10 * MB), False)
    reading = backend.read()
    assert reading.free_bytes + reading.held_bytes == about(660 * MB - CONTEXT_BYTES)


def test_recorded_tasks_that_overlap_are_unknown(sampled):
    sampled.open()
    meter, end = sampled.hold(lambda: sampled.runtime.malloc(100 * MB), has_slot=True)
    _, second = sampled.measure(lambda: sampled.runtime.malloc(200 * MB))
    end()
    assert (meter.close().peak_bytes, second.peak_bytes) == (None, None)


def test_in_a_container_what_only_nvml_could_show_is_unknown_and_never_zero(sampled):
    sampled.machine.set(in_container=True)
    sampled.open()
    assert audited(sampled, lambda: sampled.runtime.malloc(200 * MB)).peak_bytes is None
    assert sampled.measure(lambda: sampled.runtime.malloc(200 * MB), 0)[1].peak_bytes is None
    assert audited(sampled, lambda: sampled.empty(MB)).peak_bytes == about(MB)


def test_in_a_container_the_driver_meter_is_as_exact_as_anywhere(fake):
    fake.machine.set(in_container=True)
    fake.open()
    assert figures(audited(fake, lambda: fake.runtime.malloc(200 * MB))) == (200 * MB, "driver_meter", True, False)


def test_what_a_tasks_own_threads_allocate_is_resident_and_its_peak_unknown(sampled):
    backend, kept = sampled.open(), []

    def task():
        thread = threading.Thread(target=lambda: kept.append(sampled.empty(30 * MB)))
        thread.start()
        thread.join()

    assert sampled.measure(task, MB)[1].peak_bytes is None
    assert backend.resident_bytes() == about(30 * MB)


def test_a_task_that_replaces_cupys_allocator_has_only_a_lower_bound(sampled):
    cupy = sampled.open().arrays

    def task():
        sampled.empty(MB)
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)

    assert sampled.measure(task)[1].peak_is_lower_bound
