"""Any name that one command prints, the others accept."""

import pytest

from gpuflow.analysis.attempts import kind_named
from tests.analysis.stores import answer, attempt, write_run

LINE = "mean@climate.py:8"


@pytest.fixture
def store(tmp_path):
    attempts = [
        attempt("a", LINE, peak=5, kind="getter-13cc0d", key="('open-0123', 0)"),
        attempt("b", LINE, peak=9, kind="astype+where-ad4721", key="('truediv-4567', 0)"),
        attempt("c", "mean@climate.py:80", kind="sum-3c0478", key="('sum-89ab', 0)"),
    ]
    write_run(tmp_path, "run", attempts)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "count"),
    [(LINE, 2), ("climate.py:8", 2), ("mean", 3), (f"{LINE} (host memory)", 2), ("astype+where", 1), ("('tr…, 0)", 1)],
)
def test_a_line_a_call_a_kind_and_a_shortened_key_find_their_attempts(store, name, count):
    assert answer(store, "explain", name)["matching_attempts"] == count


def test_a_line_stands_for_its_largest_kind(store):
    assert kind_named(store, LINE) == "astype+where-ad4721"
    assert [kind_named(store, name) for name in ("getter", "nothing")] == ["getter", "nothing"]
