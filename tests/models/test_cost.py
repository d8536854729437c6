import itertools
import math
import pickle

import numpy as np
import pytest

from gpuflow.errors import InputError
from gpuflow.models import CostModel, gaussian
from gpuflow.models.cost import METHODS

pytestmark = pytest.mark.filterwarnings("error")
every_method = pytest.mark.parametrize("method", METHODS)

SPACE = [
    {"x": x, "y": y, "layout": layout}
    for x, y, layout in itertools.product(range(4, 68, 4), [1, 2, 4, 8, 16, 32], ["rows", "columns"])
]


def smooth(row):
    return row["x"] ** 0.5 * row["y"] * (2 if row["layout"] == "rows" else 1)


def fitted(rows, cost, method="auto"):
    return CostModel(method).fit(rows, [cost(row) for row in rows])


def error_on_unseen_rows(cost, method="auto", seen=80):
    rows = list(np.random.default_rng(0).permutation(SPACE))
    return np.abs(fitted(rows[:seen], cost, method).predict(rows[seen:]) / list(map(cost, rows[seen:])) - 1).mean()


@pytest.mark.parametrize(
    ("method", "most"),
    [("auto", 0.005), ("linear", 1e-9), ("svm", 0.08), ("forest", 0.2), ("gp", 0.005), ("scaling", 0.005)],
)
def test_learns_a_smooth_cost(method, most):
    assert error_on_unseen_rows(smooth, method) < most


def test_learns_a_cliff_in_a_product_and_a_taste_for_powers_of_two():
    def cost(row):
        return (3 if row["x"] * row["y"] > 256 else 1) * (1 if row["x"].bit_count() == 1 else 2)

    assert error_on_unseen_rows(cost) < error_on_unseen_rows(cost, "linear") / 2.5


def test_rows_past_the_gaussian_limit_are_sampled_fairly(monkeypatch):
    monkeypatch.setattr(gaussian, "MAX_ROWS", 40)
    assert fitted(SPACE, smooth).predict(SPACE) == pytest.approx(list(map(smooth, SPACE)), rel=0.02)


def test_linear_is_exact_on_a_plane():
    rows = [{"a": a, "b": b} for a in (1, 2, 5) for b in (-1, 0, 3)]
    model = fitted(rows, lambda row: 10 + 2 * row["a"] + row["b"], "linear")
    assert model.predict([{"a": 20, "b": 7}]) == pytest.approx([57])


@pytest.mark.parametrize("method", ["auto", "scaling"])
@pytest.mark.parametrize(
    "growth",
    [
        lambda n: 1e-5 + 1e-9 * n,
        lambda n: 1e-3 + 1e-9 * n**2,
        lambda n: 1e-12 * n**3,
        lambda n: n * math.log(n),
        lambda n: 50 + n**1.3,
        lambda n: 1 + 1e4 / n,
    ],
)
def test_extrapolates_one_size(method, growth):
    model = fitted([{"n": 2**power, "dtype": "f4"} for power in range(5, 14)], lambda row: growth(row["n"]), method)
    assert model.predict([{"n": 3000}, {"n": 100_000}]) == pytest.approx([growth(3000), growth(100_000)], rel=0.01)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("combine", [max, math.hypot])
def test_a_latency_that_work_hides_is_not_added_to_larger_sizes(combine, power):
    def seconds(row):
        return combine(1.0, (row["n"] / 400) ** power)

    model, larger = fitted([{"n": n} for n in range(50, 1001, 50)], seconds), [{"n": 2000}, {"n": 8000}]
    assert model.predict(larger) == pytest.approx(list(map(seconds, larger)), rel=0.03)


def test_many_tiny_sizes_do_not_outvote_the_few_large_ones():
    sizes = np.array([*range(1, 41), 2000, 4000, 8000])
    model = CostModel().fit([{"n": n} for n in sizes], 10 + sizes * np.where(sizes > 1000, 1.0, 0.3))
    assert model.predict([{"n": 32_000}]) == pytest.approx([32_010], rel=0.03)


def test_two_sizes_are_taken_for_a_fixed_part_plus_the_rest():
    assert CostModel().fit([{"n": 1}, {"n": 2}], [5, 6]).predict([{"n": 20}]) == pytest.approx([24], rel=0.01)


def test_two_sizes_a_little_off_a_line_are_not_taken_for_a_parabola():
    assert CostModel().fit([{"n": 1}, {"n": 2}], [1, 2.1]).predict([{"n": 20}]) == pytest.approx([21], rel=0.05)


def test_a_slow_largest_run_does_not_carry_over_to_larger_sizes():
    sizes = np.arange(1, 31)
    model = CostModel().fit([{"n": n} for n in sizes], sizes * np.where(sizes == 30, 1.3, 1))
    assert model.predict([{"n": 60}]) == pytest.approx([60], rel=0.1)


def test_extrapolates_sizes_that_change_together_beside_a_label():
    def row(n, device):
        return {"rows": n, "columns": n, "input_bytes": 8 * n * n, "device": device}

    def cost(row):
        return (1e-3 + 1e-10 * row["input_bytes"]) if row["device"] == "fast" else 1e-3 + 4e-10 * row["input_bytes"]

    model = fitted([row(n, device) for n in (256, 512, 1024, 2048) for device in ("fast", "slow")], cost)
    larger = [row(4096, "fast"), row(4096, "slow")]
    assert model.predict(larger) == pytest.approx(list(map(cost, larger)), rel=0.03)


def test_noise_between_close_values_implies_no_wild_slope():
    model = CostModel("linear").fit([{"n": 1000}, {"n": 1001}], [1.0, 1.1])
    assert model.predict([{"n": 2000}])[0] < 20


AWKWARD = {
    "one row": ([{"a": 1}], [2]),
    "two rows": ([{"a": 1, "b": "x"}, {"a": 2, "b": "y"}], [2, 3]),
    "no features": ([{}, {}], [2, 3]),
    "only labels": ([{"a": "x"}, {"a": "y"}, {"a": "z"}], [1, 2, 3]),
    "zero and negative": ([{"a": a, "b": 0} for a in (-5, 0, 0.5, 7)], [1, 2, 3, 4]),
    "missing": ([{"a": 1}, {"a": None, "b": 2}, {"a": math.nan}, {"a": 4, "b": 3}], [1, 2, 3, 4]),
    "numbers among labels": ([{"a": 1}, {"a": "auto"}, {"a": 3}], [1, 2, 3]),
    "flags and NumPy": ([{"a": True, "b": np.int64(2)}, {"a": np.False_, "b": np.float32(3)}], np.array([1, 2])),
    "zero costs": ([{"a": a} for a in (1, 2, 3)], [0, 0, 1]),
    "all zero": ([{"a": a} for a in (1, 2, 3)], [0, 0, 0]),
    "extreme": ([{"a": a} for a in (1e-90, 1, 1e90)], [1e-30, 1, 1e30]),
    "nearly equal": ([{"a": 1e15}, {"a": 1e15 + 1}], [1, 2]),
}


@every_method
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_rows_give_finite_costs(method, case):
    rows, values = AWKWARD[case]
    strangers = [{}, {"a": "new", "c": 1}, {"a": 0, "b": -3}, {"a": 1e99, "b": 1e-99}]
    predicted = CostModel(method).fit(rows, values).predict(rows + strangers)
    assert predicted.shape == (len(rows) + len(strangers),)
    assert np.all(np.isfinite(predicted) & (predicted >= 0))
    assert np.all(predicted[: len(rows)] <= 2 * max(values))


def test_an_unseen_label_lies_among_the_seen():
    rows = [{"x": 32, "y": 4, "layout": layout} for layout in ("columns", "tiles", "rows")]
    least, unseen, most = fitted(SPACE[::5], smooth).predict(rows)
    assert least < unseen < most


def test_repeats_count_by_their_median():
    model = CostModel().fit([{"n": n} for n in (1, 2, 2, 2, 4)], [1, 2, 50, 2, 4])
    assert model.predict([{"n": 2}, {"n": 8}]) == pytest.approx([2, 8], rel=0.01)


@every_method
def test_the_order_of_rows_and_features_changes_nothing(method):
    rows = SPACE[::5]
    reordered = [dict(reversed(row.items())) for row in reversed(rows)]
    copy = pickle.loads(pickle.dumps(fitted(reordered, smooth, method)))
    assert list(fitted(rows, smooth, method).predict(SPACE)) == list(copy.predict(SPACE))


def test_fitting_again_forgets_and_a_refused_fit_does_not():
    model = CostModel().fit([{"a": 1}, {"a": 2}], [1, 2]).fit([{"b": 1}], [7])
    with pytest.raises(InputError):
        model.fit([{"b": 1}], [-1])
    assert list(model.predict([{"a": 2}])) == [7]
    assert model.predict([]).shape == (0,)


@pytest.mark.parametrize(
    ("rows", "values", "message"),
    [
        ([], [], "at least one row"),
        ([{"a": 1}], [1, 2], "one value for each of the 1 rows"),
        ([{"a": 1}], [-1], "entry 0 is -1"),
        ([{"a": 1}], [None], "values must be finite"),
        ([{"a": 1}], [math.inf], "values must be finite"),
        ([{"a": 1}], ["slow"], "values must be numbers"),
        ([{"a": math.inf}], [1], "feature 'a' of row 0"),
        ([{"a": 10**400}], [1], "feature 'a' of row 0"),
        ([{"a": 1}, {"a": [1]}], [1, 1], "feature 'a' of row 1"),
        ([[1, 2]], [1], "row 0 must map names"),
        ({"a": 1}, [1], "expected a list of rows"),
    ],
)
def test_bad_input_is_named(rows, values, message):
    with pytest.raises(InputError, match=message):
        CostModel().fit(rows, values)


def test_an_unknown_method_lists_the_known():
    with pytest.raises(InputError, match="auto, linear, svm, forest, gp, scaling"):
        CostModel("neural")


def test_predict_needs_a_fit():
    with pytest.raises(InputError, match="call fit before predict"):
        CostModel().predict([{"a": 1}])
