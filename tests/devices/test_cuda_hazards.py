"""Streams, generators, FFT plans and illegal accesses on the fake GPU. `test_real_gpu.py` has real kernels."""

import ctypes
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from gpuflow.devices import LimitAction
from tests.devices.lab import MB, about


def filled(lab, value):
    """An array whose kernel is queued, and has not run."""
    array = lab.empty(MB)
    address = array.data.ptr
    lab.runtime.launch(lambda: ctypes.memset(address, value, MB))
    return array


def test_an_array_that_a_task_replaces_is_not_reused_while_its_kernel_is_queued(fake):
    fake.open()
    state, seen = {"w": fake.measure(lambda: filled(fake, 1))[0]}, []
    _, end_maker = fake.hold()

    def update():
        address = state["w"].data.ptr
        fake.runtime.launch(lambda: seen.append(ctypes.string_at(address, 1)[0]))
        state["w"] = None
        return address

    _, end_update = fake.hold(update)
    end_maker()
    other, _ = fake.measure(lambda: filled(fake, 9))
    assert other.data.ptr == end_update() and seen == [1]


def test_an_array_that_a_running_task_has_put_in_a_global_is_written_before_another_reads_it(fake):
    fake.open()
    cache = []
    _, end = fake.hold(lambda: cache.append(filled(fake, 7)))
    assert fake.measure(lambda: cache[0].get()[0])[0] == 7
    end()


@pytest.mark.parametrize("fails", [False, True])
def test_a_task_ends_after_its_kernels_and_leaves_its_thread_on_the_default_stream(fake, fails):
    backend, done = fake.open(), []
    cupy = backend.arrays

    def task():
        fake.runtime.launch(lambda: done.append("default"))
        cupy.cuda.Stream(non_blocking=True).use()
        fake.runtime.launch(lambda: done.append("chosen"))
        return 1 / (not fails)

    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        fake.measure(task)
    assert sorted(done) == ["chosen", "default"] and cupy.cuda.get_current_stream() == cupy.cuda.Stream.null


def test_an_illegal_access_fails_its_task_and_poisons_the_process(fake):
    backend = fake.open()
    assert not backend.is_poisoned_by(RuntimeError("a child said: an illegal memory access was encountered"))
    meter, future = fake.start(fake.runtime.launch_illegal_access, MB, has_slot=True)
    error = future.exception(60)
    assert "cudaErrorIllegalAddress" in str(error) and backend.is_poisoned_by(error)
    meter.close()
    backend.release_caches()
    assert backend.resident_bytes() == 0 and backend.read().power_w
    backend.close()


def open_with_counting_generators(fake):
    """cuRAND needs a GPU. These generators count up from their seed, and unseeded from a new thousand."""
    from cupy.random import _generator

    entropy = itertools.count(1000, 1000)

    class Counting:
        def __init__(self, seed=None, method=None):
            self.method = method
            self.seed(seed)

        def seed(self, seed=None):
            self.numbers = itertools.count(next(entropy) if seed is None else int(seed))

    _generator.RandomState = Counting
    random = fake.open().arrays.random
    return random, lambda: next(random.get_random_state().numbers)


def test_a_seed_belongs_to_the_task_that_sets_it_and_then_carries_on(fake):
    random, draw = open_with_counting_generators(fake)
    _, end_neighbour = fake.hold(draw)

    def task():
        random.seed(10)
        first = draw()
        before, _, after = fake.start(lambda: (draw(), random.seed(20), draw()))[1].result(60)
        assert before >= 1000 and after == 20
        return first, draw()

    assert fake.measure(task)[0] == (10, 11)
    assert (fake.measure(draw)[0], draw()) == (12, 13)
    end_neighbour()


@pytest.mark.parametrize("how", ["variable", "worker", "earlier task"])
def test_tasks_that_run_together_go_on_from_the_workers_seed(fake, how):
    if how == "variable":
        os.environ["CUPY_SEED"] = "5"
    random, draw = open_with_counting_generators(fake)
    if how != "variable":
        random.seed(5) if how == "worker" else fake.measure(lambda: random.seed(5))

    def together(call):
        return [end() for end in [fake.hold(call)[1] for _ in range(3)]]

    assert together(draw) == [5, 6, 7]
    assert together(lambda: (random.seed(70), draw())[1]) == [70, 70, 70]
    assert together(draw) == [71, 72, 73]


def test_detaching_gives_cupy_its_own_generators_back_with_the_last_seed(fake):
    from cupy.random import _generator

    original = _generator._random_states
    random, draw = open_with_counting_generators(fake)
    fake.measure(lambda: random.seed(10))
    late = fake.backend.meter(None, lambda _: LimitAction.REFUSE)
    fake.backend.close()
    assert (late.run(draw), draw()) == (10, 11) and _generator._random_states is original


def test_a_tasks_own_threads_draw_from_its_seed(fake):
    random, draw = open_with_counting_generators(fake)

    def task():
        random.seed(10)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(draw).result(60), draw()

    assert fake.measure(task)[0] == (10, 11)


def test_a_generator_that_a_task_sets_is_its_own_and_then_the_shared_one(fake):
    random, draw = open_with_counting_generators(fake)
    chosen = type(random.get_random_state())(50)
    _, end = fake.hold(lambda: (random.set_random_state(chosen), draw())[1])
    assert fake.measure(draw)[0] >= 1000
    assert (end(), fake.measure(draw)[0]) == (50, 51)
    fake.measure(lambda: random.set_random_state(random.get_random_state()))
    fake.backend.close()
    assert random.get_random_state() is chosen


def test_a_task_that_waits_for_room_lets_go_of_its_threads_stale_fft_plans(fake):
    backend, plans = fake.open(), []
    sys.modules["cupy.cuda.cufft"] = SimpleNamespace()
    backend.arrays.fft.config.get_plan_cache = lambda: plans
    fake.measure(lambda: plans.append(fake.empty(30 * MB)))

    def gate(total_bytes):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(backend.release_caches).result(60)
        assert backend.resident_bytes() == 0 and meter.set_limit(total_bytes)
        return LimitAction.RETRY

    meter = backend.meter(0, gate)
    assert meter.run(lambda: fake.empty(MB).nbytes) == MB


def test_fft_plans_are_resident_until_memory_is_short(fake):
    backend, plans = fake.open(), []
    sys.modules["cupy.cuda.cufft"] = SimpleNamespace()
    backend.arrays.fft.config.get_plan_cache = lambda: plans
    fake.measure(lambda: plans.append(fake.empty(30 * MB)))
    assert backend.resident_bytes() == about(30 * MB)
    fake.measure(backend.release_caches)
    assert plans, "they were taken from a running task"
    backend.release_caches()
    assert backend.resident_bytes() == 0
