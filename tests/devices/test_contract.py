"""What every back end promises a worker."""

import gc
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuflow.devices import Aborted, LimitAction
from gpuflow.records import MAX_USAGE_POINTS
from tests.devices.lab import MB, TIMEOUT_S, about, overflow
from tests.fake_gpu import card


def test_the_peak_counts_temporaries_and_the_result_but_not_inputs(lab):
    backend = lab.open()
    given = lab.empty(50 * MB)

    def task():
        scratch = lab.empty(30 * MB)
        result = lab.empty(10 * MB)
        del scratch
        lab.empty(20 * MB)
        return result, given[:100]

    _, measured = lab.measure(task)
    assert measured.peak_bytes == about(40 * MB)
    assert measured.peak_method == backend.device.peak_method is not None
    assert (measured.peak_is_lower_bound, measured.overdrawn_bytes, measured.is_per_process) == (False, 0, False)
    assert len(lab.warnings) == (lab.kind == "sampled")


def test_overlapping_tasks_each_get_their_own_peak(lab):
    lab.open()
    sizes = [10 * MB, 70 * MB, 1 * MB, 25 * MB]
    tasks = [lab.hold(lambda size=size: lab.empty(size)) for size in sizes]
    assert [meter.live_bytes for meter, _ in tasks] == list(map(about, sizes))
    for _, end in tasks:
        end()
    assert [meter.close().peak_bytes for meter, _ in tasks] == list(map(about, sizes))


def test_a_result_is_resident_until_its_last_view_dies_in_any_thread(lab):
    backend = lab.open()
    held = [lab.measure(lambda: lab.empty(20 * MB)[:10])[0]]
    assert backend.adopt(held[0]) == 10
    assert backend.resident_bytes() == about(20 * MB)
    _, measured = lab.measure(lambda: (lab.empty(MB), ThreadPoolExecutor(1).submit(held.clear).result())[1])
    assert measured.peak_bytes == about(MB)
    assert backend.resident_bytes() == 0


def test_arrays_from_before_the_run_are_adopted_once_each(lab):
    array = lab.open().arrays.empty(8 * MB, "u1")
    lab.backend.close()
    backend = lab.open()
    value = {"twice": [array, array], "view": array[: 2 * MB], "text": "no array"}
    assert backend.adopt(value) == 10 * MB
    assert backend.adopt(array) == 8 * MB
    assert backend.resident_bytes() == about(8 * MB)
    del array, value
    assert backend.resident_bytes() == 0


def test_a_task_at_its_limit_waits_at_the_gate_and_then_goes_on(lab):
    lab.open()
    asked, is_waiting, is_granted = [], threading.Event(), threading.Event()

    def gate(total_bytes):
        asked.append(total_bytes)
        is_waiting.set()
        return LimitAction.RETRY if is_granted.wait(TIMEOUT_S) else LimitAction.REFUSE

    meter, future = lab.start(lambda: [lab.empty(8 * MB), lab.empty(82 * MB)], 10 * MB, gate)
    assert is_waiting.wait(TIMEOUT_S)
    assert meter.live_bytes == about(8 * MB)
    assert lab.measure(lambda: lab.empty(MB), 2 * MB)[1].peak_bytes == about(MB)
    meter.set_limit(100 * MB)
    is_granted.set()
    future.result(TIMEOUT_S)
    measured = meter.close()
    assert asked == [about(90 * MB)]
    assert (measured.peak_bytes, measured.overdrawn_bytes, measured.peak_is_lower_bound) == (about(90 * MB), 0, False)


def test_one_block_overflows_and_counts_in_the_peak_but_not_on_the_device(lab):
    backend, asked = lab.open(), []

    def task():
        first, large = lab.empty(4 * MB), lab.empty(80 * MB)
        second = lab.empty(5 * MB)
        during = meter.live_bytes, meter.overflow_bytes, meter.peak_bytes
        del large
        return during, (meter.live_bytes, meter.overflow_bytes), first, second

    meter = backend.meter(10 * MB, lambda total_bytes: overflow(asked.append(total_bytes)))
    during, after, *_ = meter.run(task)
    measured = meter.close()
    assert asked == [about(84 * MB)]
    assert (during, after) == ((about(9 * MB), about(80 * MB), about(89 * MB)), (about(9 * MB), 0))
    assert (measured.peak_bytes, measured.overflow_bytes) == (about(89 * MB), about(80 * MB))
    assert (measured.overdrawn_bytes, measured.peak_is_lower_bound, meter.limit_bytes) == (0, False, 10 * MB)
    assert max(size for _, size in measured.usage) == about(89 * MB)


def test_a_result_that_overflowed_keeps_its_values_and_is_not_resident(lab):
    backend, values = lab.open(), list(range(100_000))
    meter = backend.meter(0, overflow)
    result = meter.run(lambda: (backend.arrays.asarray(values), backend.arrays.zeros(1000)))
    assert meter.overflow_bytes == about(808_000)
    meter.close()
    assert backend.adopt(result) == 808_000 and backend.resident_bytes() == 0
    for each in (result, pickle.loads(pickle.dumps(result))):
        assert [part.tolist() for part in each] == [values, [0] * 1000]
    del result, each
    assert backend.resident_bytes() == 0


def test_many_small_blocks_overflow_and_the_device_is_used_again_once_there_is_room(lab):
    backend = lab.open()

    def task():
        small = [backend.arrays.asarray([number] * 128) for number in range(300)]
        meter.set_limit(MB)
        kept = lab.empty(MB // 2)
        return meter.live_bytes, meter.overflow_bytes, [each.tolist()[-1] for each in small], kept.nbytes

    meter = backend.meter(0, overflow)
    assert meter.run(task) == (about(MB // 2), about(300 * 1024), list(range(300)), MB // 2)
    assert meter.overflow_bytes == 0 and meter.close().overflow_bytes == about(300 * 1024)


def test_a_refusal_fails_only_the_task_that_overran(lab):
    backend = lab.open()
    _, end_neighbour = lab.hold(lambda: lab.empty(9 * MB), 10 * MB)
    meter, future = lab.start(lambda: [lab.empty(6 * MB), lab.empty(6 * MB)], 10 * MB)
    error = future.exception(TIMEOUT_S)
    assert isinstance(pickle.loads(pickle.dumps(error)), MemoryError)
    assert backend.is_out_of_memory(error) and not backend.is_poisoned_by(error)
    measured = meter.close()
    assert (measured.peak_bytes, measured.peak_is_lower_bound) == (about(6 * MB), True)
    assert end_neighbour().nbytes == 9 * MB


def test_garbage_is_collected_before_a_refusal(lab):
    lab.open()

    def task():
        cycle = [lab.empty(8 * MB)]
        cycle.append(cycle)
        del cycle
        return lab.empty(8 * MB)

    gc.disable()
    try:
        assert lab.measure(task, 10 * MB)[1].peak_bytes == about(8 * MB)
    finally:
        gc.enable()


def test_a_task_may_fall_back_however_often_it_is_refused(lab):
    lab.open()

    def by_halves(size_bytes):
        try:
            return lab.empty(size_bytes).nbytes
        except MemoryError:
            return by_halves(size_bytes // 2)

    assert lab.measure(lambda: [by_halves(20 * MB) for _ in range(5)], 11 * MB)[0] == [10 * MB] * 5


def test_a_limit_never_falls_below_what_is_live(lab):
    lab.open()
    meter, end = lab.hold(lambda: lab.empty(5 * MB), 50 * MB)
    assert meter.set_limit(20 * MB) == meter.limit_bytes == 20 * MB
    assert meter.set_limit(0) == meter.limit_bytes == about(5 * MB)
    end()


def test_an_import_overdraws_rather_than_wait(lab, tmp_path):
    backend = lab.open()
    (tmp_path / "hungry_module.py").write_text(
        f"import {backend.arrays.__name__} as xp\nTABLE = xp.empty(5000000, 'u1')"
    )
    sys.path.insert(0, str(tmp_path))
    try:
        _, measured = lab.measure(lambda: __import__("hungry_module"), MB, lambda _: pytest.fail("it waited"))
    finally:
        sys.path.remove(str(tmp_path))
        sys.modules.pop("hungry_module", None)
    assert measured.overdrawn_bytes == about(4 * MB)


def test_an_abort_stops_a_busy_task_and_loses_no_bytes(lab):
    if lab.kind == "fake":
        lab.machine.reset(card(has_mempools=False))  # the fake's own frees are Python, which an abort would hit
    backend = lab.open()

    def churn(is_busy):
        while True:
            lab.empty(1000)
            is_busy.set()

    for _ in range(20):
        is_busy = threading.Event()
        meter, future = lab.start(lambda is_busy=is_busy: churn(is_busy))
        assert is_busy.wait(TIMEOUT_S)
        meter.abort()
        assert isinstance(future.exception(TIMEOUT_S), Aborted)
        assert meter.close().peak_is_lower_bound
    del meter, future
    backend.release_caches()
    assert backend.resident_bytes() == 0


def test_an_abort_that_comes_late_does_not_hit_the_next_task(lab):
    backend = lab.open()
    meter = backend.meter(None, lambda _: LimitAction.REFUSE)
    meter.run(lambda: None)
    meter.abort()
    assert lab.measure(lambda: sum(range(10_000)))[0] == 49_995_000


def test_an_error_keeps_its_type_while_temporaries_are_freed(lab):
    lab.open()
    with pytest.raises(ZeroDivisionError):
        lab.measure(lambda: [lab.empty(MB), 1 / 0])


def test_usage_is_bounded_and_keeps_a_short_spike(lab):
    lab.open()

    def task():
        for step in range(600):
            lab.empty(40 * MB if step == 300 else 1000 * (1 + step % 7))
        time.sleep(0.01)

    usage = lab.measure(task)[1].usage
    assert 2 < len(usage) <= MAX_USAGE_POINTS
    assert [at_s for at_s, _ in usage] == sorted(at_s for at_s, _ in usage)
    assert max(size for _, size in usage) == about(40 * MB)
    assert usage[-1][1] == 0


def test_a_meter_that_never_ran_can_be_closed(lab):
    backend = lab.open()
    assert not backend.meter(MB, lambda _: LimitAction.REFUSE).close().peak_bytes
    assert backend.resident_bytes() == 0


def test_values_survive_the_meter(lab):
    arrays = lab.open().arrays
    result, _ = lab.measure(lambda: (arrays.asarray([3, 1, 2]), arrays.zeros(3), arrays.empty(0)))
    assert [part.tolist() for part in result] == [[3, 1, 2], [0, 0, 0], []]
