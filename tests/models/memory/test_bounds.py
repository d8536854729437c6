"""What the upper bound is, for histories whose truth is known."""

import numpy as np
import pytest

from gpuflow.models import MemoryModel
from gpuflow.models.memory import KindLearner, Observation

MB = 10**6
GB = 10**9


def taught(history, **options):
    model = MemoryModel(**options)
    for features, peak_bytes in history:
        model.observe("k", features, peak_bytes)
    return model


def forecast(history, features, risk=0.01):
    learner = KindLearner(risk)
    learner.learn([Observation(*attempt) for attempt in history])
    return learner.forecaster().forecast(features)


def replay(history, **options):
    """Each bound over its peak, from the sixth task on."""
    model, ratios = MemoryModel(**options), []
    for features, peak_bytes in history:
        ratios.append((model.upper_bound("k", features) or 0) / peak_bytes)
        model.observe("k", features, peak_bytes)
    return np.array(ratios[5:])


def noisy(count, noise, seed=0, level=GB):
    return [({}, int(level * np.exp(error))) for error in np.random.default_rng(seed).normal(0, noise, count)]


def test_an_unknown_kind_has_no_bound():
    model = taught([({}, MB)])
    assert model.upper_bound("other", {}) is None
    assert model.pattern("other", {}) is None


@pytest.mark.parametrize(
    ("formula", "count"),
    [
        (lambda n, m: n * MB, 2),
        (lambda n, m: n * MB + 96, 2),
        (lambda n, m: 40 * MB + n * 2**20, 3),
        (lambda n, m: 8000 * n * n, 3),
        (lambda n, m: 8000 * n * m, 3),
        (lambda n, m: 5 * MB + 800 * n * n * m, 4),
        (lambda n, m: 4096 + 8000 * n * n + 4000 * n * m, 6),
    ],
)
def test_an_exact_formula_is_found_at_once(formula, count):
    shapes = [(9, 70), (131, 23), (33, 41), (58, 97), (17, 11), (101, 59)][:count]
    found = forecast([({"n": n, "m": m}, formula(n, m)) for n, m in shapes], {"n": 77, "m": 50})
    assert found.likely_bytes == pytest.approx(formula(77, 50), rel=0.002)
    assert 1 < found.upper_bytes / formula(77, 50) < 1.12
    assert found.basis.startswith("law in")


@pytest.mark.parametrize("unit", [1, MB])
@pytest.mark.parametrize("seed", range(3))
def test_mixed_sizes_get_tight_bounds_from_a_cold_start(unit, seed):
    draw = np.random.default_rng(seed)
    sizes = draw.choice([8, 8, 8, 16, 16, 30, 60, 130], 64) * draw.uniform(0.8, 1.2, 64) * MB
    history = [({"size": size / unit, "i": i, "path": f"in/{i}.npy"}, int(size)) for i, size in enumerate(sizes)]
    ratios = replay(history)
    assert ratios.min() >= 1
    assert np.median(ratios) < 1.015


def test_one_attempt_scales_with_what_is_plainly_its_size():
    assert taught([({"n": 1000, "seed": 3}, 8 * MB)]).upper_bound("k", {"n": 4000, "seed": 4}) >= 128 * MB
    assert taught([({"file_bytes": GB}, 2_345_000_000)]).upper_bound("k", {"file_bytes": 3 * GB}) >= 7 * GB


def test_a_tiny_input_is_not_taken_for_the_size():
    assert taught([({"input_bytes": 5003}, 807 * MB)]).upper_bound("k", {"input_bytes": 90 * MB}) < 10 * GB


def test_labels_select_formulas():
    widths = {"float32": 4, "float64": 8}
    history = [({"n": n, "type": name}, n * width) for n in range(MB, 9 * MB, MB) for name, width in widths.items()]
    model = taught(history)
    for name, width in widths.items():
        assert 1 < model.upper_bound("k", {"n": 4.5 * MB, "type": name}) / (4.5 * MB * width) < 1.1
    assert forecast(history, {"n": MB, "type": "complex128"}).basis.endswith("extrapolating")


def test_a_relation_that_is_no_formula_is_learned_from_similar_tasks():
    def peak(x):
        return int(GB * (3 + np.sin(x)))

    found = forecast([({"x": x}, peak(x)) for x in np.random.default_rng(0).uniform(1, 12, 80)], {"x": 4.7})
    assert "similar tasks" in found.basis
    assert 1 < found.upper_bytes / peak(4.7) < 1.1


@pytest.mark.parametrize(("risk", "least", "most"), [(0.01, 0.0, 0.02), (0.05, 0.025, 0.075), (0.2, 0.13, 0.26)])
def test_the_share_of_low_bounds_follows_the_risk(risk, least, most):
    ratios = replay(noisy(1500, 0.2), risk=risk)
    assert least <= np.mean(ratios < 1) <= most
    assert np.median(ratios) < 1.9


def test_the_bound_narrows_as_history_grows():
    bounds = [taught([({}, GB)] * count).upper_bound("k", {}) for count in (1, 3, 10, 100)]
    assert bounds == sorted(set(bounds), reverse=True)
    assert GB < bounds[-1] < 1.01 * GB


def test_the_bound_widens_beyond_what_was_seen():
    draw = np.random.default_rng(0)
    history = [({"n": n}, int(n * MB * draw.normal(1, 0.03))) for n in draw.uniform(10, 100, 30)]
    inside, outside = (forecast(history, {"n": n}) for n in (50, 1000))
    assert outside.upper_bytes / (1000 * MB) > inside.upper_bytes / (50 * MB) > 1
    assert "extrapolating" in outside.basis and "extrapolating" not in inside.basis


def test_a_peak_that_has_levelled_off_is_not_widened():
    history = [({"n": n}, min(n, 40) * MB) for n in np.random.default_rng(0).permutation(range(1, 100)).tolist()]
    assert 40 * MB < taught(history).upper_bound("k", {"n": 300}) < 46 * MB


def test_a_slope_from_a_narrow_range_is_not_followed_far():
    history = [({"n": 1000 + i}, int(10 * MB * (1 + 0.02 * np.tanh(i / 4 - 1)))) for i in range(9)]
    assert 10 * MB < taught(history).upper_bound("k", {"n": 10_000}) < 1000 * MB


def test_a_sweep_from_small_to_large_is_covered():
    draw = np.random.default_rng(0)
    history = [({"n": n}, int((GB + MB * n**1.5) * draw.normal(1, 0.02))) for n in np.geomspace(10, 3000, 80)]
    ratios = replay(history)
    assert np.mean(ratios < 1) < 0.05
    assert np.median(ratios) < 1.2


@pytest.mark.parametrize("before", [100, 6000])
@pytest.mark.parametrize(("factor", "after"), [(3, 6), (1 / 3, 45)])
def test_drift_is_followed(before, factor, after):
    model = taught(noisy(before, 0.02) + noisy(after, 0.02, seed=1, level=factor * GB))
    assert 1.02 < model.upper_bound("k", {}) / (factor * GB) < 1.25


def test_attempts_from_before_a_feature_was_recorded_do_not_widen_the_bound():
    shapes = np.random.default_rng(0).uniform(1, 4, (60, 2)).tolist()
    history = [({"n": n, "m": m} if i >= 40 else {"n": n}, int(n * m * GB)) for i, (n, m) in enumerate(shapes)]
    assert 1 < taught(history).upper_bound("k", {"n": 2, "m": 3}) / (6 * GB) < 1.05


def test_one_outlier_does_not_spoil_a_formula():
    history = [({"n": n}, n * MB) for n in range(10, 110)]
    history[20] = ({"n": 30}, 3000 * MB)
    assert forecast(history, {"n": 50}).likely_bytes == pytest.approx(50 * MB, rel=0.02)


def test_a_task_that_lacks_a_needed_feature_gets_the_bound_of_the_largest():
    model = taught([({"n": n}, n * MB) for n in (5, 50, 20, 10, 40)])
    for features in ({}, {"n": float("nan")}, {"n": "many"}):
        assert 50 * MB < model.upper_bound("k", features) < 125 * MB


def test_a_kind_that_never_allocates_needs_nothing():
    assert taught([({"i": i}, 0) for i in range(5)]).upper_bound("k", {"i": 9}) == 0


def test_asking_changes_nothing_and_equal_histories_agree():
    draw = np.random.default_rng(0)
    history = [
        ({"x": x, "c": "ab"[x > 5]}, int(GB * x * draw.lognormal(0, 0.2))) for x in draw.uniform(1, 9, 40).tolist()
    ]
    asked = MemoryModel()
    for features, peak_bytes in history:
        asked.upper_bound("k", features)
        asked.observe("k", dict(reversed(features.items())), peak_bytes)
    assert asked.upper_bound("k", {"x": 3, "c": "a"}) == taught(history).upper_bound("k", {"x": 3, "c": "a"})
