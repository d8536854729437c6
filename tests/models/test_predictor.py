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


def remembering(backend, rows):
    model = Predictor(0.01, [(backend, "kind")], lambda backend, kind: rows).model(backend, "kind")
    model.add_version("1")
    model.fit()
    return model


def unaudited(peak_bytes):
    return {**attempt(peak_bytes), "peak_method": "numpy_allocator"}


def sampled(peak_bytes):
    return {**attempt(peak_bytes, audited_bytes=peak_bytes), "peak_method": "process_rss"}


def test_a_history_from_before_the_audit_is_believed_once_one_task_bears_it_out():
    model = remembering("host", [unaudited(30 * MB)] * 20)
    before = model.estimate("1", {})
    model.observe({**unaudited(30 * MB), "extra": {"audited_bytes": 0}})
    after = model.estimate("1", {})
    assert (before.needs_probe, after.needs_probe, after.is_sampled) == (True, False, False)
    assert before.upper_bytes == after.upper_bytes == pytest.approx(30 * MB, rel=0.05)


def test_false_zeros_are_dropped_as_soon_as_the_audit_finds_what_they_missed():
    zeros, found = [unaudited(8)] * 400, sampled(120 * MB)
    model = remembering("host", zeros)
    model.observe(found)
    assert model.estimate("1", {}).upper_bytes >= 120 * MB and model.estimate("1", {}).needs_probe
    model.fit()
    for estimate in (model.estimate("1", {}), remembering("host", [*zeros, found]).estimate("1", {})):
        assert estimate.likely_bytes == pytest.approx(120 * MB, rel=0.01)
        assert estimate.is_sampled and not estimate.needs_probe


def test_a_kind_that_took_unmetered_ram_only_once_stops_counting_as_sampled():
    exact = attempt(MB, audited_bytes=0)
    assert remembering("host", [sampled(9 * MB), *[exact] * 10]).estimate("1", {}).is_sampled
    assert not remembering("host", [sampled(9 * MB), *[exact] * 100]).estimate("1", {}).is_sampled


def test_ram_beside_a_gpu_is_bounded_by_the_tasks_own_size():
    def row(n, ram_bytes, **extra):
        return {**attempt(MB, **extra), "features": {"n": float(n)}, "host_peak_bytes": ram_bytes}

    model = remembering("cuda", [row(n, 0) for n in range(1, 30)])
    assert model.estimate("1", {"n": 5.0}).needs_probe
    for n in (4, 1, 8, 2, 6, 3, 10, 5):
        model.observe(row(n, n * 50 * MB, audited_bytes=n * 50 * MB))
    assert model.estimate("1", {"n": 10.0}).host_bytes >= 500 * MB
    model.fit()
    for n in (2, 7, 20):
        estimate = model.estimate("1", {"n": float(n)})
        assert n * 50 * MB <= estimate.host_bytes <= n * 100 * MB
        assert estimate.upper_bytes < 2 * MB and not (estimate.is_sampled or estimate.needs_probe)
