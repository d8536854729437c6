"""Lower bounds, versions, long histories and odd input."""

import math
import pickle

import numpy as np
import pytest

from gpuflow.errors import InputError
from gpuflow.models import MemoryModel
from gpuflow.models.memory import KindLearner, Observation, observations_of
from gpuflow.models.memory.history import MAX_ATTEMPTS
from gpuflow.models.memory.selection import ModelSelection

MB = 10**6


def linear(version=None, per_n=MB):
    model = MemoryModel()
    for n in (10, 50, 20, 40, 30, 60, 15, 45):
        model.observe("k", {"n": n}, n * per_n, version=version)
    return model


def test_running_out_of_memory_raises_the_bound_until_the_task_has_finished():
    model = linear()
    small = model.upper_bound("k", {"n": 10})
    model.observe("k", {"n": 55}, 90 * MB, is_lower_bound=True)
    assert model.upper_bound("k", {"n": 55}) >= 180 * MB
    assert model.upper_bound("k", {"n": 10}) == small
    for _ in range(4):
        model.observe("k", {"n": 55}, 95 * MB)
    assert 95 * MB <= model.upper_bound("k", {"n": 55}) < 180 * MB


@pytest.mark.parametrize("features_of", [lambda i: {"seed": i}, lambda i: {"path": f"f{i}"}, lambda i: {}])
def test_one_oversized_task_does_not_raise_the_small_ones_that_look_like_it(features_of):
    model = MemoryModel()
    for _ in range(3):
        for i in range(6):
            model.observe("k", features_of(i), 10 * MB)
        model.observe("k", features_of(6), 5000 * MB, is_lower_bound=True)
        assert all(model.upper_bound("k", features_of(i)) < 30 * MB for i in (0, 5, 7))
    assert not features_of(6) or model.upper_bound("k", features_of(6)) == 10_000 * MB


def test_a_task_beyond_all_that_finished_warns_of_the_larger_ones():
    model = linear()
    model.observe("k", {"n": 100}, 900 * MB, is_lower_bound=True)
    assert model.upper_bound("k", {"n": 60}) < 70 * MB < 1800 * MB <= model.upper_bound("k", {"n": 110})


def test_a_lower_bound_never_lowers_the_bound():
    model = linear()
    before = model.upper_bound("k", {"n": 55})
    for _ in range(20):
        model.observe("k", {"n": 55}, MB, is_lower_bound=True)
    assert model.upper_bound("k", {"n": 55}) == before


def test_a_lower_bound_alone_is_a_basis():
    model = MemoryModel()
    model.observe("k", {}, 10 * MB, is_lower_bound=True)
    assert model.upper_bound("k", {}) == 20 * MB


def test_a_new_version_borrows_with_a_wider_bound():
    model = linear("old")
    old, new = (model.upper_bound("k", {"n": 35}, version=version) for version in ("old", "new"))
    assert old * 1.2 < new < old * 1.3


@pytest.mark.parametrize("factor", [0.25, 1, 3])
def test_one_attempt_rescales_what_was_borrowed(factor):
    model = linear("old")
    model.observe("k", {"n": 20}, int(20 * MB * factor), version="new")
    assert 1 < model.upper_bound("k", {"n": 50}, version="new") / (50 * MB * factor) < 1.15
    assert 1 < model.upper_bound("k", {"n": 50}, version="old") / (50 * MB) < 1.05


def test_a_version_with_another_formula_stops_borrowing():
    model = linear("old")
    for n in (10, 40, 25, 60):
        model.observe("k", {"n": n}, 1000 * n * n, version="new")
    assert 1 < model.upper_bound("k", {"n": 50}, version="new") / (1000 * 50 * 50) < 1.1


def test_a_long_history_takes_bounded_room_and_few_fits(monkeypatch):
    fitted = []
    fit = ModelSelection.fit
    monkeypatch.setattr(ModelSelection, "fit", lambda self, rows: fitted.append(len(rows)) or fit(self, rows))
    model, sizes = MemoryModel(), []
    for errors in np.random.default_rng(0).normal(0, 0.1, (2, 6000)):
        fitted.clear()
        for error in errors:
            model.observe("k", {}, int(1000 * MB * math.exp(error)))
        sizes.append(len(pickle.dumps(model)))
    assert sizes[1] < 1.05 * sizes[0]
    assert max(fitted) <= MAX_ATTEMPTS
    assert len(fitted) < 40


def test_versions_without_end_take_bounded_room():
    learner, sizes = KindLearner(0.01), []
    for half in range(2):
        for batch in range(3):
            learner.learn([Observation({}, MB, version=f"{half}.{batch}.{i // 20}") for i in range(500)])
        sizes.append(len(pickle.dumps(learner)))
    assert sizes[1] < 1.05 * sizes[0]


def test_rows_become_observations():
    row = {"features": {"n": 1}, "peak_bytes": 5, "duration_s": 2.0, "usage": [(0.0, 5)], "kind_version": "v"}
    changes = [{"status": status} for status in ("ok", "oom", "restarted", "error", "cancelled", "lost")]
    changes += [{"status": "ok", "peak_is_lower_bound": True}, {"status": "ok", "peak_bytes": None}]
    whole, cut_short = Observation({"n": 1}, 5, 2.0, [(0.0, 5)], "v"), Observation({"n": 1}, 5, None, None, "v", True)
    assert observations_of(row | change for change in changes) == [whole, cut_short, cut_short, cut_short]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1, "1", None, True, 10**30])
def test_a_bad_peak_is_refused_and_loses_nothing(bad):
    model = linear()
    before = model.upper_bound("k", {"n": 30})
    with pytest.raises(InputError, match="peak_bytes"):
        model.observe("k", {"n": 30}, bad)
    assert model.upper_bound("k", {"n": 30}) == before


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: MemoryModel(risk=0), "risk"),
        (lambda: MemoryModel(risk=math.nan), "risk"),
        (lambda: MemoryModel(risk="1%"), "risk"),
        (lambda: MemoryModel().observe(3, {}, 1), "kind"),
        (lambda: MemoryModel().upper_bound("k", [1]), "features"),
        (lambda: MemoryModel().observe("k", {}, 1, -2.0), "duration_s"),
        (lambda: MemoryModel().observe("k", {}, 1, 1.0, [1, 2]), "usage"),
        (lambda: MemoryModel().observe("k", {}, 1, 1.0, [(0, math.nan)]), "usage"),
    ],
)
def test_other_bad_arguments_are_named(call, named):
    with pytest.raises(InputError, match=named):
        call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_any_features_and_peaks_give_a_whole_bound_and_a_sound_pattern(seed):
    draw = np.random.default_rng(seed)
    values = [0, 1, -3, 7.5, 1e-300, 1e300, -1e300, 10**400, math.nan, math.inf, "a", "", None, [1], True, np.int8(3)]

    def some(options, count):
        return [options[i] for i in draw.integers(len(options), size=count)]

    values, peaks = some(values, 6), some([0, 1, 1000, MB, 7 * MB, 2**40, 2**60], 3)
    model = MemoryModel()
    for peak_bytes in some(peaks, 24):
        features = dict(zip(some("abcd", 3), some(values, 3), strict=True))
        usage = some([None, [], [(0, 0), (0.5, peak_bytes), (0.6, 0)], [(9, 2 * peak_bytes), (9, 0)]], 1)[0]
        duration_s, version, is_lower_bound = *some([None, 0, 1, 1e9], 1), *some("vvvw", 1), draw.random() < 0.1
        model.observe("k", features, peak_bytes, duration_s, usage, version=version, is_lower_bound=is_lower_bound)
        asked = dict(zip(some("abcde", 3), some([*values, 1e17, 1e-11, -5], 3), strict=True))
        bound = model.upper_bound("k", asked)
        assert isinstance(bound, int) and 0 <= bound < 2**63
        if pattern := model.pattern("k", asked):
            times, levels = zip(*pattern, strict=True)
            assert times[0] == 0 and list(times) == sorted(set(times)) and max(levels) <= bound
