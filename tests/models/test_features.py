import math

import numpy as np
import pytest

from gpuflow.models.features import DerivedColumns, Encoding, FeatureTable, clean, standardised

ROWS = [
    {"n": 8.0, "shift": -2.0, "type": "f4", "path": "a"},
    {"n": 48.0, "shift": 0.0, "type": "f4", "path": "b"},
    {"n": 512.0, "shift": 3.0, "type": "f8", "path": "c"},
    {"shift": 3.0, "type": "f8", "path": "d"},
]


def test_a_row_is_encoded_as_its_table_was():
    encoding = Encoding(FeatureTable.of(ROWS))
    np.testing.assert_array_equal([encoding.encode(row) for row in ROWS], encoding.matrix)


@pytest.mark.parametrize("features", [*ROWS, {}, {"n": 0, "shift": -1e9}, {"n": "many", "shift": math.inf, "type": 1}])
def test_one_point_is_that_of_a_matrix(features):
    encoding = Encoding(FeatureTable.of(ROWS))
    row = encoding.encode(clean(features))
    assert encoding.point(row) == pytest.approx(encoding.points(np.array([row]))[0])


def test_a_target_puts_the_closest_number_first_and_drops_identifiers():
    encoding = Encoding(FeatureTable.of(ROWS), np.array([-2.0, 0, 3, 3]))
    assert encoding.columns[:2] == ("shift", "n")
    assert ("path", "a") not in encoding.columns and ("path", "a") in Encoding(FeatureTable.of(ROWS)).columns


def test_standardised_columns_are_the_numbers_and_the_shared_labels():
    columns = standardised(ROWS)
    assert columns.mean(axis=0) == pytest.approx([0] * 4) and columns.std(axis=0) == pytest.approx([1] * 4)


def test_a_product_is_derived():
    rows = [{"x": x, "y": y} for x in (1.5, 3.0, 7.0) for y in (2.5, 11.0)]
    encoding = Encoding(FeatureTable.of(rows))
    product = np.log([row["x"] * row["y"] for row in rows])
    derived = DerivedColumns(encoding).points(encoding.matrix)[:, 2]
    assert derived == pytest.approx((product - product.mean()) / product.std())
