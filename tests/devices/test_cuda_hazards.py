"""Streams, generators, FFT plans and illegal accesses on the fake GPU. `test_real_gpu.py` has real kernels."""

import itertools
import os
import sys
from types import SimpleNamespace

import pytest

from tests.devices.lab import MB, about


def test_running_tasks_have_blocking_streams_of_their_own_which_are_reused(cuda):
    cupy = cuda.open().arrays
    ends = [cuda.hold(cupy.cuda.get_current_stream)[1] for _ in range(3)]
    streams = {end() for end in ends}
    assert len(streams) == 3 and cupy.cuda.Stream.null not in streams
    assert not any(stream.is_non_blocking for stream in streams)
    assert cuda.measure(cupy.cuda.get_current_stream)[0] in streams
    assert cupy.cuda.get_current_stream() == cupy.cuda.Stream.null


@pytest.mark.parametrize("fails", [False, True])
def test_a_task_ends_after_its_own_and_the_legacy_streams_work_but_not_its_neighbours(fake, fails):
    cupy, done = fake.open().arrays, []

    def task():
        fake.runtime.launch(lambda: done.append("own"))
        fake.runtime.launch(lambda: done.append("legacy"), stream=0)
        fake.hold(lambda: fake.runtime.launch(lambda: done.append("neighbour")))
        cupy.cuda.Stream(non_blocking=True).use()
        fake.runtime.launch(lambda: done.append("chosen"))
        return 1 / (not fails)

    assert (fake.start(task)[1].exception(60) is not None) == fails
    assert sorted(done) == ["chosen", "legacy", "own"]


def test_an_illegal_access_fails_its_task_and_poisons_the_process(fake):
    backend = fake.open()
    assert not backend.is_poisoned_by(RuntimeError("a child said: an illegal memory access was encountered"))
    meter, future = fake.start(fake.runtime.launch_illegal_access, MB, watch_opaque=True)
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
        def __init__(self, seed=None):
            self.seed(seed)

        def seed(self, seed=None):
            self.numbers = itertools.count(next(entropy) if seed is None else int(seed))

    _generator.RandomState = Counting
    random = fake.open().arrays.random
    return random, lambda: next(random.get_random_state().numbers)


def test_a_seed_belongs_to_the_task_that_sets_it(fake):
    random, draw = open_with_counting_generators(fake)

    def task():
        random.seed(10)
        first = draw()
        before, _, after = fake.start(lambda: (draw(), random.seed(20), draw()))[1].result(60)
        assert before >= 1000 and after == 20
        return first, draw()

    assert fake.measure(task)[0] == (10, 11)
    # As on a stock worker, later tasks and other threads go on from the seed.
    assert (fake.measure(draw)[0], draw()) == (12, 13)


def test_running_tasks_never_draw_the_same_numbers_and_generators_are_reused(fake):
    os.environ["CUPY_SEED"] = "5"
    random, draw = open_with_counting_generators(fake)

    def together(call):
        return [end() for end in [fake.hold(call)[1] for _ in range(3)]]

    assert together(draw) == [5, 1000, 2000]
    generators = together(random.get_random_state)
    assert len(set(generators)) == 3
    assert together(lambda: (random.seed(7), draw())[1]) == [7, 7, 7]
    assert together(draw) == [8, 3000, 4000]
    assert together(random.get_random_state) == generators


def test_a_generator_is_held_until_the_tasks_kernels_have_ended(fake):
    random, _ = open_with_counting_generators(fake)
    neighbours = []

    def task():
        fake.runtime.launch(lambda: neighbours.append(fake.start(random.get_random_state)[1].result(60)))
        return random.get_random_state()

    assert fake.measure(task)[0] is not neighbours[0]


def test_a_generator_that_a_task_sets_is_its_own_and_then_the_shared_one(fake):
    random, draw = open_with_counting_generators(fake)
    chosen = type(random.get_random_state())(50)
    _, end = fake.hold(lambda: (random.set_random_state(chosen), draw())[1])
    assert fake.measure(draw)[0] >= 1000
    assert (end(), fake.measure(draw)[0]) == (50, 51)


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
