import json

import dask
import pytest
from click.testing import CliRunner

from gpuflow.cli import main
from gpuflow.models.analytical import calibration_extra
from gpuflow.store import write_sealed

SIZES = (1000, 3000, 2000, 4000, 1500, 2500)


def write_run(store, run_id, attempts, started_at=1e9, **tables):
    timed = [
        {"status": "ok", "key": f"k{i}", "started_at": started_at + i, "ended_at": started_at + i + 1, **attempt}
        for i, attempt in enumerate(attempts)
    ]
    tables = {"runs": [{"started_at": started_at}], "attempts": timed, **tables}
    write_sealed(store, run_id, {name: [{"run_id": run_id, **row} for row in rows] for name, rows in tables.items()})


def solve(n, backend="cuda", copies=3, **columns):
    size = 8 * n * n
    features = {"a.shape.0": n, "a.bytes": size, "input_bytes": size, "method": "lu", "seed": n % 7}
    measured = {"peak_bytes": copies * size, "duration_s": size * 1e-8}
    return {"kind": "solve-a1b2c3", "backend": backend, "device_id": "g", "features": features, **measured, **columns}


@pytest.fixture
def store(tmp_path):
    other = {"kind": "sort-0f0f0f", "backend": "host", "peak_bytes": 500}
    write_run(tmp_path, "first", [*map(solve, SIZES), other], devices=[{"device_id": "g", "model": "Slow"}])
    return tmp_path


def run(store, *arguments):
    return CliRunner().invoke(main, ["predict", "--store", str(store), *arguments])


def answer(store, *arguments):
    result = run(store, *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_one_given_feature_carries_those_that_follow_it(store):
    found = answer(store, "solve", "a.shape.0=8000")
    assert found["features"]["input_bytes"] == pytest.approx(8 * 8000**2)
    assert found["assumed"]["method"] == found["assumed"]["seed"] == "as in the nearest attempt"
    assert found["likely_bytes"] == pytest.approx(24 * 8000**2, rel=0.001)
    assert found["likely_bytes"] < found["upper_bytes"] < 1.3 * found["likely_bytes"]
    assert found["device_bytes"] == pytest.approx(found["upper_bytes"] + 8 * 8000**2 + 512 * 2**20)
    assert found["duration_s"] == pytest.approx(8 * 8000**2 * 1e-8, rel=0.1)
    assert (found["time_way"], found["card_gb"]) == ("hybrid", 5)
    assert "extrapolating" in found["memory_basis"]


def test_a_history_of_one_size_scales_with_the_array(tmp_path):
    write_run(tmp_path, "r", [solve(1000)] * 5)
    assert answer(tmp_path, "solve", "a.shape.0=4000")["likely_bytes"] == pytest.approx(4 * 24e6, rel=0.01)


def test_memory_over_time_is_given_only_among_recorded_sizes(tmp_path):
    def brief(n):
        usage = [{"t_s": 0.0, "bytes": 24 * n * n}, {"t_s": 1.0, "bytes": n * n}]
        return solve(n, duration_s=10.0, usage=usage)

    write_run(tmp_path, "r", map(brief, SIZES * 2))
    assert answer(tmp_path, "solve", "a.shape.0=3500")["pattern"]
    assert answer(tmp_path, "solve", "a.shape.0=16000")["pattern"] is None


def test_without_features_it_answers_for_the_largest_task(store):
    assert answer(store, "solve")["likely_bytes"] == pytest.approx(24 * 4000**2, rel=0.001)


def test_the_table_names_the_memory_and_the_basis(store):
    text = run(store, "SOLVE", "input_bytes=60MB").output
    for expected in ("solve-a1b2c3: GPU memory, from 6 attempts", "180 MB", "formula in", "rates", "follows the given"):
        assert expected in text


def test_back_ends_never_mix(store):
    write_run(store, "second", [solve(n, "host", copies=10) for n in SIZES], started_at=2e9)
    on_gpu, on_host = answer(store, "solve"), answer(store, "solve", "--backend", "host")
    assert (on_gpu["backend"], on_host["backend"], on_host["card_gb"]) == ("cuda", "host", None)
    assert on_host["likely_bytes"] / on_gpu["likely_bytes"] == pytest.approx(10 / 3, rel=0.001)


def test_a_bad_run_can_be_ignored(store):
    before = answer(store, "solve")
    write_run(store, "second", [solve(n, copies=50) for n in SIZES], started_at=2e9)
    assert answer(store, "solve")["upper_bytes"] > 10 * before["upper_bytes"]
    with dask.config.set({"gpuflow.ignore-runs": ["second"]}):
        assert answer(store, "solve") == before
    with dask.config.set({"gpuflow.ignore-runs": ["first", "second"]}):
        assert "no attempts to predict from" in run(store, "solve").output


def test_the_time_on_another_device(store):
    rates = {"Slow": 1e9, "Fast": 4e9}
    extras = [calibration_extra("cuda", model, "memory", rate_per_s=rate) for model, rate in rates.items()]
    write_run(store, "calibration", [], events=[{"event": "calibration", "extra": extra} for extra in extras])
    here, there = answer(store, "solve"), answer(store, "solve", "--device", "fast")
    assert here["duration_s"] / there["duration_s"] == pytest.approx(4, rel=0.02)
    assert "Fast" in there["time_basis"]


def test_what_was_not_measured_is_null(store):
    assert answer(store, "sort")["duration_s"] is None
    write_run(store, "second", [{"kind": "opaque", "backend": "cuda", "duration_s": 2.0}], started_at=2e9)
    found = answer(store, "opaque")
    assert (found["upper_bytes"], found["card_gb"], found["duration_s"]) == (None, None, pytest.approx(2))
    assert "no peak was measured" in run(store, "opaque").output


def test_without_a_kind_it_sizes_the_next_run(store):
    assert answer(store)["card_gb"] == 5
    assert "sbatch --nodes=1 --gpus-per-node=1" in run(store, "--run", "fir").output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["slove"], "no kind 'slove'; its kinds are solve-a1b2c3 and sort-0f0f0f"),
        (["so"], "could be any of solve-a1b2c3 and sort-0f0f0f"),
        (["solve", "a.byts=1"], "no feature 'a.byts'; its features are a.bytes, "),
        (["sort", "n=1"], "it has none"),
        (["solve", "a.bytes=big"], "a.bytes must be a number"),
        (["solve", "a.bytes=nan"], "a.bytes must be a number"),
        (["solve", "a.bytes=-5"], "a.bytes must not be negative"),
        (["solve", "4096"], "NAME=VALUE"),
        (["solve", "seed=1", "seed=2"], "given twice"),
        (["sort", "--backend", "cuda"], "no cuda history"),
        (["solve", "--device", "h100"], "gpuflow calibrate"),
        (["solve", "--run", "first"], "leave out --run"),
        (["--device", "h100"], "need a KIND"),
        (["solve", "--scale", "4"], "for a whole run"),
        *((["--scale", bad], "the scale must be") for bad in ("0", "-4", "nan", "inf")),
        (["--profile"], "no measured Snakemake jobs"),
    ],
)
def test_mistakes_get_one_clear_line(store, arguments, message):
    result = run(store, *arguments)
    assert result.exit_code == 1
    assert message in result.output
    assert len(result.output.splitlines()) == 1


@pytest.mark.parametrize("arguments", [[], ["solve"]])
def test_a_missing_store_is_named(tmp_path, arguments):
    result = run(tmp_path / "nowhere", *arguments)
    assert result.exit_code == 1
    assert "nowhere" in result.output


def load(peak_bytes, duration_s=0.2, **features):
    return {"kind": "load", "backend": "host", "features": features, "peak_bytes": peak_bytes, "duration_s": duration_s}


def test_the_bytes_of_a_lazy_chunks_handle_are_not_taken_for_its_size(tmp_path):
    write_run(tmp_path, "r", [load(21e6, input_bytes=48) | {"output_bytes": 10e6}] * 6)
    found = answer(tmp_path, "load", "input_bytes=40MB")
    assert found["likely_bytes"] == pytest.approx(84e6, rel=0.01)
    assert found["duration_s"] == pytest.approx(0.8, rel=0.3)
    assert found["trust"].startswith("A guess")


def test_a_number_that_never_varied_gives_a_wide_range_and_says_so(tmp_path):
    write_run(tmp_path, "r", [load(12_345_678, width=100, seed=i + 1) for i in range(6)])
    found = answer(tmp_path, "load", "width=400")
    assert found["likely_bytes"] == pytest.approx(4 * 12_345_678, rel=0.01)
    assert found["peak_range_bytes"] == pytest.approx([12_345_678, 16 * 12_345_678], rel=0.01)
    assert found["duration_range_s"] == pytest.approx([0.2, 3.2])
    assert "width is 4.0 times the largest recorded, and has hardly varied" in run(tmp_path, "load", "width=400").output
    same = answer(tmp_path, "load", "seed=1000")
    assert (same["likely_bytes"], same["duration_s"]) == pytest.approx((12_345_678, 0.2), rel=0.01)


@pytest.mark.parametrize(("times", "trust"), [(1, "Good"), (4, "Fair"), (1000, "Low")])
def test_a_noisy_trend_is_continued_and_a_flat_time_stays_near_flat(tmp_path, times, trust):
    noise = (1.06, 0.95, 1.0, 0.93, 1.04, 0.98, 1.07, 1.0)
    write_run(
        tmp_path, "r", [load(int((2 + i) * 3e6 * by), 0.2 * by, rows=(2 + i) * 1e5) for i, by in enumerate(noise)]
    )
    found = answer(tmp_path, "load", f"rows={9e5 * times}")
    low, high = found["peak_range_bytes"]
    assert low <= 27e6 * times <= high
    assert found["likely_bytes"] == pytest.approx(27e6 * times, rel=0.15)
    assert found["duration_range_s"][0] <= 0.21 and found["duration_s"] < 2
    assert found["trust"].startswith(trust)
