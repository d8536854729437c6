import math
import os
import random

import numpy as np
import pytest

from gpuflow.models import MemoryModel
from gpuflow.models.memory.patterns import Shape

MB = 10**6


def brief_peak(size, duration_s=1.0, at=0.45):
    return [(0.0, size // 10), (at * duration_s, size), ((at + 0.1) * duration_s, size // 10)]


def level_at(steps, t_s):
    return [held for start_s, held in steps if start_s <= t_s][-1]


def cover(pattern, usage, duration_s):
    """Whether the pattern holds the usage, and its byte-seconds over those of the flat peak."""
    moments = np.linspace(0, duration_s, 500, endpoint=False)
    planned, used = (np.array([level_at(steps, t_s) for t_s in moments]) for steps in (pattern, usage))
    return bool((planned >= used).all()), planned.mean() / used.max()


@pytest.mark.parametrize(("count", "most"), [(3, 0.33), (30, 0.26)])
def test_a_brief_peak_gets_a_tight_pattern(count, most):
    model, draw = MemoryModel(), np.random.default_rng(0)
    for size in draw.integers(48 * MB, 72 * MB, count).tolist():
        duration_s = draw.uniform(1, 1.01)
        model.observe("k", {"size": size}, size, duration_s, brief_peak(size, duration_s))
    pattern = model.pattern("k", {"size": 60 * MB})
    holds, share = cover(pattern, brief_peak(60 * MB), 1.0)
    assert holds and 0.19 < share < most
    assert max(held for _, held in pattern) == model.upper_bound("k", {"size": 60 * MB})


def test_steps_stretch_with_the_run_time():
    model = MemoryModel()
    for n in (10, 40, 20, 80, 30, 60):
        model.observe("k", {"n": n}, n * MB, n / 10, brief_peak(n * MB, n / 10))
    holds, share = cover(model.pattern("k", {"n": 50}), brief_peak(50 * MB, 5), 5)
    assert holds and share < 0.3


def test_a_peak_at_a_fixed_moment_stays_there_however_long_the_task_runs():
    model, usage = MemoryModel(), [(0.0, 100 * MB), (1.0, 10 * MB)]
    for n in (10, 40, 20, 80, 30, 60):
        model.observe("k", {"n": n}, 100 * MB, float(n), usage)
    holds, share = cover(model.pattern("k", {"n": 50}), usage, 50)
    assert holds and share < 0.16


def test_a_few_late_tasks_do_not_spoil_the_pattern():
    model = MemoryModel()
    for i in range(48):
        duration_s = 1.6 if i in (7, 30) else 1.0
        model.observe("k", {}, 50 * MB, duration_s, brief_peak(50 * MB, duration_s))
    holds, share = cover(model.pattern("k", {}), brief_peak(50 * MB), 1.0)
    assert holds and share < 0.26


def test_usage_may_come_unsorted_long_and_without_a_duration():
    usage = [(step / 1000, 50 * MB if step == 2501 else MB) for step in range(5000)]
    model = MemoryModel()
    for _ in range(4):
        model.observe("k", {}, 50 * MB, usage=reversed(usage))
    pattern = model.pattern("k", {})
    assert level_at(pattern, 2.501) >= 50 * MB > 2 * MB > level_at(pattern, 1)


@pytest.mark.parametrize(
    "usage_of", [lambda i: None, lambda i: [(0, 50 * MB)], lambda i: brief_peak(50 * MB, at=i % 10 / 11)]
)
def test_no_pattern_where_steps_would_not_help(usage_of):
    model = MemoryModel()
    for i in range(30):
        model.observe("k", {}, 50 * MB, 1.0, usage_of(i))
    assert model.pattern("k", {}) is None


def replayed(task_of, count=120):
    """The share of tasks that outgrew their plan, and the byte-seconds planned over those of the flat bounds."""
    model, draw, outcomes = MemoryModel(), np.random.default_rng(0), []
    for index in range(count):
        duration_s, usage = task_of(draw)
        peak = max(held for _, held in usage)
        if index >= 10:
            bound = model.upper_bound("k", {})
            pattern = model.pattern("k", {}) or [(0.0, bound)]
            assert max(held for _, held in pattern) == bound
            holds, share = cover(pattern, usage, duration_s)
            outcomes.append((not holds, share * peak * duration_s, bound * duration_s))
        model.observe("k", {}, peak, duration_s, usage)
    overruns, planned, flat = np.mean(outcomes, axis=0)
    return overruns, planned / flat


def test_memory_that_grows_with_the_clock_needs_no_known_run_time():
    def task(draw):
        duration_s = 100 * draw.lognormal(0, 0.5)
        return duration_s, [(t_s, int((10 + t_s) * MB)) for t_s in np.linspace(0, duration_s, 50, endpoint=False)]

    overruns, share = replayed(task)
    assert overruns < 0.1 and share < 0.45


def test_a_rise_at_an_unsteady_moment_is_not_planned_for_the_earliest_ever_seen():
    def task(draw):
        duration_s = 100 * draw.lognormal(0, 0.2)
        return duration_s, [(0.0, 30 * MB), (0.9 * duration_s, 100 * MB)]

    overruns, share = replayed(task)
    assert overruns < 0.15 and share < 0.56


def test_no_plan_counts_on_being_outgrown():
    def task(draw):
        duration_s = 1 + draw.exponential(100)
        return duration_s, [(0.0, 10 * MB), (0.99 * duration_s, 100 * MB)]

    overruns, _ = replayed(task)
    assert overruns < 0.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUFLOW_TEST_STEPS", 3000)) // 100))
def test_any_history_gives_a_valid_pattern_or_none(seed):
    """Among them tasks that hold nothing, take no time, or differ a millionfold."""
    model, draw = MemoryModel(), random.Random(seed)
    sizes, times_s = draw.sample([0, 1, 1000, MB, 60 * MB, 10**12], 3), draw.sample([0, 0.01, 0.06, 1, 5, 1e5], 2)
    for _ in range(draw.choice([3, 8, 30])):
        size, duration_s = draw.choice(sizes[: 1 + seed % 3]), draw.choice(times_s[: 1 + seed % 2])
        model.observe("k", {"size": size}, size, duration_s, brief_peak(size, duration_s, draw.choice([0.0, 0.45])))
        for asked in (0, size, 10 * size):
            if pattern := model.pattern("k", {"size": asked}):
                starts_s, levels = zip(*pattern, strict=True)
                assert starts_s[0] == 0 and list(starts_s) == sorted(starts_s) and math.isfinite(starts_s[-1])
                assert min(levels) >= 0 and max(levels) == model.upper_bound("k", {"size": asked})


def test_a_task_that_is_bounded_by_nothing_has_no_pattern():
    assert Shape(((0.0, 0.1), (1.0, math.inf)), False, None).pattern(0, 2.0) is None
