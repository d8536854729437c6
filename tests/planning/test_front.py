import itertools
import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpuflow.errors import InputError
from gpuflow.planning.front import Plan, choose_plan, time_energy_front


def outcome(counts, devices, busy):
    ends = [start + count * seconds for count, (seconds, _, _), start in zip(counts, devices, busy, strict=True)]
    energies = [
        count * joules + watts * (max(ends) - end)
        for count, (_, joules, watts), end in zip(counts, devices, ends, strict=True)
    ]
    return max(ends), sum(energies)


def brute_force(chunks, devices, busy):
    splits = (split for split in itertools.product(range(chunks + 1), repeat=len(devices)) if sum(split) == chunks)
    front = []
    for time_s, energy_j in sorted(outcome(split, devices, busy) for split in splits):
        if not front or energy_j < front[-1][1]:
            front.append((time_s, energy_j))
    return front


def fractions(least):
    """Tenths and thirds tie often, and floats round those ties apart."""
    coarse = st.builds(Fraction, st.integers(least, 9), st.sampled_from([1, 3, 10]))
    return coarse | st.builds(Fraction, st.integers(least, 5000), st.just(100))


DEVICES = st.lists(st.tuples(fractions(1), fractions(0), fractions(0)), min_size=1, max_size=4)
NOT_BUSY = [0] * 4


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 6), DEVICES, st.just(NOT_BUSY) | st.lists(fractions(0), min_size=4, max_size=4))
@example(3, [(Fraction("0.1"), 2, 0), (Fraction("0.3"), 3, 0), (Fraction("0.15"), 1, 0)], NOT_BUSY)
@example(0, [(1, 2, 3), (2, 1, 1)], [0, 5, 0, 0])
@example(5, [(1, 4, 1), (3, 1, 9)], NOT_BUSY)  # a chunk costs the second device less than idling
@example(5, [(1, 4, 1)] * 4, NOT_BUSY)
def test_the_front_equals_brute_force_in_exact_arithmetic(chunks, devices, busy):
    busy = busy[: len(devices)]
    front = time_energy_front(chunks, np.array(devices, float), busy_until_s=np.array(busy, float))

    expected = brute_force(chunks, devices, busy)
    assert [outcome(plan.counts, devices, busy) for plan in front] == expected
    assert np.array([plan[1:] for plan in front]) == pytest.approx(np.array(expected, float), rel=1e-11, abs=1e-11)
    assert all(sum(plan.counts) == chunks and min(plan.counts) >= 0 for plan in front)


def test_a_small_real_difference_is_no_tie():
    front = time_energy_front(1, [(1.0, 2.0, 0.0), (1.000000001, 1.999999999, 0.0)])
    assert [plan.counts for plan in front] == [(1, 0), (0, 1)]


def test_a_large_front_is_ordered_and_adds_up():
    devices = np.random.default_rng(0).uniform([0.5, 50, 0], [5, 500, 10], (64, 3)).tolist()
    front = time_energy_front(10_000, devices)
    assert len(front) > 1000
    assert all(a.time_s < b.time_s and a.energy_j > b.energy_j for a, b in itertools.pairwise(front))
    assert sum(math.floor(front[0].time_s * (1 - 1e-9) / seconds) for seconds, _, _ in devices) < 10_000
    for plan in front[::100]:
        assert sum(plan.counts) == 10_000
        assert plan[1:] == pytest.approx(outcome(plan.counts, devices, [0] * 64), rel=1e-12)


def test_a_busy_device_gets_less():
    assert time_energy_front(6, [(1, 1, 1)] * 2, busy_until_s=[4, 0]) == [Plan((1, 5), 5.0, 6.0)]


@pytest.mark.parametrize(
    ("chunks", "devices", "busy", "message"),
    [
        (-1, [(1, 1, 1)], None, "chunks must be a whole number"),
        (2.5, [(1, 1, 1)], None, "chunks must be a whole number"),
        (10**12, [(1, 1, 1)], None, "at most 20,000,000 larger chunks"),
        (1, [], None, "no devices"),
        (1, [(1, 1)], None, "device 0 must be"),
        (1, [1, 1, 1], None, "device 0 must be"),
        (1, [(0, 1, 1)], None, "seconds per chunk must be above 0"),
        (1, [(1, 1, 1), (1, None, 1)], None, "device 1's joules per chunk"),
        (1, [(1, 1, math.nan)], None, "idle watts"),
        (1, [(math.inf, 1, 1)], None, "seconds per chunk"),
        (9, [(1e308, 1, 1)], None, "overflows"),
        (1, [(1, 1, 1)], [1, 2], "2 entries for 1 devices"),
        (1, [(1, 1, 1)], [-1], "busy_until_s"),
    ],
)
def test_bad_input_is_named(chunks, devices, busy, message):
    with pytest.raises(InputError, match=message):
        time_energy_front(chunks, devices, busy_until_s=busy)


FRONT = [Plan((2, 0), 10, 100), Plan((1, 1), 12, 50), Plan((0, 2), 30, 40)]


@pytest.mark.parametrize(
    ("objective", "deadline_s", "chosen"),
    [
        ("time", None, 0),
        ("balanced", None, 1),
        ("energy", None, 2),
        ("energy", math.inf, 2),
        ("energy", 12, 1),
        ("energy", 11.9, 0),
        (1, None, 0),
        (0.9, None, 0),
        (0.1, None, 2),
        (0, 20, 1),
    ],
)
def test_choosing_a_plan(objective, deadline_s, chosen):
    assert choose_plan(FRONT, objective, deadline_s) == FRONT[chosen]


def test_rounding_does_not_miss_a_deadline():
    assert choose_plan(time_energy_front(3, [(0.1, 1, 0)]), "energy", 0.3).counts == (3,)


@pytest.mark.parametrize(
    ("objective", "deadline_s", "message"),
    [
        ("energy", 9.5, "deadline of 9.5 s: the least possible time is 10 s"),
        ("energy", math.nan, "deadline_s must be"),
        ("speed", None, "objective must be"),
        (1.5, None, "objective must be"),
        (True, None, "objective must be"),
    ],
)
def test_a_bad_choice_is_named(objective, deadline_s, message):
    with pytest.raises(InputError, match=message):
        choose_plan(FRONT, objective, deadline_s)


def test_planning_a_front_loads_no_numerical_library():
    script = (
        "import sys, gpuflow.planning as planning; planning.time_energy_front(2, [(1, 1, 1)]);"
        "print({'numpy', 'pyarrow', 'scipy', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).strip() == "set()"
