import pytest

from gpuflow.models.interference import SharingLearner, concurrency_exponent, first_limit


def attempt(level, duration_s, **columns):
    extra = {"overlap_s": {"a": (level - 1) * duration_s}}
    return {
        "kind": "a",
        "status": "ok",
        "duration_s": duration_s,
        "concurrency": level,
        "extra": extra,
        **columns,
    }


def limit_after(*attempts):
    learner = SharingLearner()
    for each in attempts:
        learner.observe(each)
    return learner.limit("a")


def at_levels(seconds_by_size, count=30):
    return [attempt(size, duration_s) for size, duration_s in seconds_by_size.items() for _ in range(count)]


def test_the_first_step_is_to_four_or_for_a_task_that_mostly_waits_to_any_number():
    assert first_limit(attempt(1, 1.0)) == first_limit(attempt(1, 1.0, extra={"cpu_s": 0.9})) == 4
    assert first_limit(attempt(1, 1.0, extra={"cpu_s": 0.01})) > 1000


@pytest.mark.parametrize(
    ("seconds_by_size", "limit"),
    [
        ({1: 1, 4: 1}, 16),
        ({1: 1, 2: 1, 3: 1.5, 4: 2, 8: 4}, 2),
        ({1: 1, 2: 4, 4: 16}, 1),
        ({1: 1, 4: 16}, 2),
        ({1: 1, 4: 2, 6: 3}, 3),
    ],
    ids=["rises", "levels off", "falls", "untried above", "untried below"],
)
def test_the_limit_rises_only_while_throughput_does(seconds_by_size, limit):
    assert limit_after(*at_levels(seconds_by_size)) == limit


def test_larger_tasks_are_not_taken_for_interference():
    larger = [attempt(4, size, features={"size": size}) for size in (8, 12, 20, 30)]
    assert limit_after(attempt(1, 1, features={"size": 1}), *larger) >= 8


def test_a_level_that_once_did_not_pay_is_tried_again_in_the_end():
    measured = at_levels({2: 2.6, 1: 1})
    assert limit_after(*measured) == 1
    assert limit_after(*measured, *at_levels({1: 1}, 600)) == 2


def test_failed_and_very_short_attempts_teach_nothing():
    assert limit_after(attempt(1, 1.0, status="error"), attempt(1, 0.001), attempt(1, 1.0, concurrency=None)) is None


def test_the_concurrency_exponent_comes_with_its_error():
    exponent, error = concurrency_exponent(at_levels({1: 1, 4: 2}))
    assert exponent == pytest.approx(0.5, abs=0.01) and error < 0.05
    assert concurrency_exponent(at_levels({4: 2}))[1] > 1
