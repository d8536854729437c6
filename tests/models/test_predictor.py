"""What the predictor makes of attempts before they are fitted, of unknown peaks, and of other back ends."""

import pytest

from gpuflow.models.predictor import Predictor

MB = 10**6


def attempt(peak_bytes, status="ok", version="1", **extra):
    return {"status": status, "peak_bytes": peak_bytes, "duration_s": 1.0, "kind_version": version, "extra": extra}


def test_a_host_figure_never_informs_a_gpu():
    predictor = Predictor(0.01)
    predictor.model("host", "kind").observe(attempt(MB))
    assert predictor.model("host", "kind").estimate("1", {}).upper_bytes >= MB
    assert predictor.model("cuda", "kind").estimate("1", {}) is None


def test_an_unmeasurable_kind_stops_sharing_once_it_runs_out_of_memory():
    model = Predictor(0.01).model("cuda", "kind")
    model.observe(attempt(None))
    assert model.estimate("1", {}) is not None
    model.observe(attempt(None, "oom"))
    model.observe(attempt(None))
    assert model.estimate("1", {}).is_unmeasurable


def test_a_history_and_the_same_attempts_observed_give_one_estimate():
    attempts = [{**attempt(size * MB, opaque=True), "features": {"n": float(size)}} for size in range(1, 12)]
    remembering = Predictor(0.01, [("cuda", "kind")], lambda backend, kind: attempts).model("cuda", "kind")
    observing = Predictor(0.01).model("cuda", "kind")
    for row in attempts:
        observing.observe(row)
    for model in (remembering, observing):
        assert not model.add_version("1")
        model.fit()
        assert model.add_version("1")
    estimate = remembering.estimate("1", {"n": 6.0})
    assert estimate == observing.estimate("1", {"n": 6.0})
    assert estimate.is_per_process and estimate.likely_bytes == pytest.approx(6 * MB, rel=0.02)


def test_a_fit_that_fails_holds_up_no_task():
    model = Predictor(0.01, [("host", "kind")], lambda backend, kind: 1 / 0).model("host", "kind")
    assert not model.add_version("1")
    with pytest.raises(ZeroDivisionError):
        model.fit()
    assert model.add_version("1") and model.estimate("1", {}) is None
