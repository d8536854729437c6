import itertools

import pytest

from gpuflow.analysis.kernel_classes import MAX_GROUPS
from gpuflow.analysis.kernels import MAX_KERNELS, characterise, run_with_kernels
from tests.analysis.kernels.stores import CRUNCHING, STREAMING, attempt, device, imported, overlapping, write_run


def characterised(store, run=None):
    return characterise(run_with_kernels(store, run))


def test_the_default_run_is_the_latest_with_kernels(tmp_path):
    write_run(tmp_path, "z-old", 1.0, kernels=[imported("a", 1)])
    write_run(tmp_path, "newer", 2.0, kernels=[imported("b", 1)])
    write_run(tmp_path, "latest", 3.0, attempts=[attempt("a", 1)])
    assert characterised(tmp_path).run_id == "newer"
    assert characterised(tmp_path, "z").kernels[0].name == "a"
    assert characterised(tmp_path, "latest").kernels == []


def test_like_kernels_are_grouped_and_the_longest_comes_first(tmp_path):
    kernels = [imported("add", 1, STREAMING), imported("gemm", 5, CRUNCHING), imported("copy", 4, STREAMING)]
    write_run(tmp_path, "r", kernels=[*kernels, imported("bare", None)])
    found = characterised(tmp_path)
    assert [(kernel.name, kernel.time_share, kernel.group) for kernel in found.kernels] == [
        ("gemm", 0.5, 1),
        ("copy", 0.4, 2),
        ("add", 0.1, 2),
        ("bare", None, None),
    ]
    streaming = found.groups[1]
    assert (streaming.description, streaming.time_share) == ("DRAM memory, high efficiency", 0.5)
    assert streaming.leading_kernels == [2, 3]


def test_the_rule_pairs_kernels_that_need_different_resources(tmp_path):
    elsewhere = imported("far", 1, CRUNCHING, extra={"device_name": "T4"})
    write_run(tmp_path, "r", kernels=[imported("gemm", 5, CRUNCHING), imported("copy", 4, STREAMING), elsewhere])
    found = characterised(tmp_path)
    assert [(pair.first, pair.second) for pair in found.pairs if pair.gains] == [("#1 gemm", "#2 copy")]
    assert len(found.pairs) == 4
    assert {(pair.basis, pair.throughput) for pair in found.pairs} == {("rule", None)}
    assert "not a measurement" in found.pairs_basis


def test_kernels_without_counters_make_no_pairs(tmp_path):
    write_run(tmp_path, "r", kernels=[imported("a", 1), imported("b", 1)])
    found = characterised(tmp_path)
    assert (found.pairs, found.groups) == ([], [])


def test_live_kernels_are_summed_over_attempts(tmp_path):
    launch = {"name": "k", "device_id": "d0", "grid": [4, 1, 1], "block": [64, 1, 1], "launches": 2, "duration_s": 0.5}
    attempts = overlapping()
    kernels = [launch | {"attempt_id": row["attempt_id"]} for row in attempts]
    write_run(
        tmp_path, "r", attempts=attempts, devices=[device()], kernels=[*kernels, kernels[0] | {"grid": [8, 1, 1]}]
    )
    first, second = characterised(tmp_path).kernels
    assert (first.launches, first.duration_s, first.kinds, first.device) == (10, 2.5, ["copy", "crunch"], "A100")
    assert (second.grid, second.kinds) == ([8, 1, 1], ["crunch"])


def test_measured_overlaps_decide_where_there_are_any(tmp_path):
    write_run(tmp_path, "r", attempts=overlapping(), devices=[device()], kernels=[imported("k", 1, CRUNCHING)])
    found = characterised(tmp_path)
    pairs = {(pair.first, pair.second): pair for pair in found.pairs}
    assert pairs["crunch", "copy"].slowdowns == pytest.approx((1.1, 1.25), rel=0.02)
    assert pairs["crunch", "copy"].throughput == pytest.approx(1 / 1.1 + 1 / 1.25, rel=0.02)
    assert [(pairs["crunch", other].gains, pairs["crunch", other].basis) for other in ("copy", "crunch")] == [
        (True, "measured"),
        (False, "measured"),
    ]
    assert pairs["copy", "copy"].basis == "predicted"
    assert "3 overlaps" in found.pairs_basis and "A100" in found.pairs_basis


@pytest.mark.parametrize(
    ("model", "backend", "carries_over"), [("A100", "cuda", 1), ("T4", "cuda", 0), (None, "host", 0)]
)
def test_overlaps_of_other_runs_count_only_on_the_same_hardware(tmp_path, model, backend, carries_over):
    write_run(tmp_path, "before", attempts=overlapping(backend), devices=[device(model, backend)])
    write_run(tmp_path, "now", attempts=[attempt("crunch", 2)], devices=[device()])
    assert len(characterised(tmp_path, "now").pairs) == carries_over


def test_thousands_of_kernels_give_a_bounded_answer(tmp_path):
    levels = itertools.cycle(itertools.product((0.1, 0.55, 0.9), repeat=3))
    names = ("achieved_occupancy", "sm_activity", "l2_hit_rate")
    kernels = [imported(f"k{i}", i, STREAMING | dict(zip(names, next(levels), strict=True))) for i in range(1500)]
    write_run(tmp_path, "r", kernels=kernels)
    found = characterised(tmp_path)
    assert (found.kernel_count, len(found.kernels), len(found.groups)) == (1500, MAX_KERNELS, MAX_GROUPS)
    assert sum(group.kernel_count for group in found.groups) == 1500
    assert 0 < len(found.pairs) < 100
