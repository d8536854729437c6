import pytest

from tests.analysis.stores import MB, answer, attempt, device, file, leased, words, write_eventful_run, write_run


def test_a_run_by_function(tmp_path):
    write_eventful_run(tmp_path)
    summary = answer(tmp_path, "show")
    blur, total = summary["functions"]
    assert (summary["attempts"], summary["failed"], summary["restarted"]) == (5, 1, 1)
    assert (blur["function"], blur["statuses"], blur["total_s"]) == ("blur", {"ok": 2, "oom": 1}, 5.5)
    assert [blur[f"{which}_peak_bytes"] for which in ("median", "p99", "max")] == [10 * MB, 30 * MB, 120 * MB]
    assert (blur["predicted"], blur["too_low"], blur["worst_shortfall_bytes"]) == (2, 1, 10 * MB)
    assert (blur["energy_j"], total["energy_j"]) == (200, None)
    assert [(wait["reason"], wait["total_s"]) for wait in summary["waits"]] == [("interference", 2.5), ("memory", 1)]
    text = words(tmp_path, "show")
    assert "blur 10 MB 30 MB ≥ 120 MB - exact" in text
    assert "GPU memory" in text and "from CuPy's allocator (5 attempts)" in text
    assert "During the run: blur could not be read" in text


def test_idle_time_and_unused_leases(tmp_path):
    write_eventful_run(tmp_path)
    busy, unused = answer(tmp_path, "show")["devices"]
    assert (busy["allocated_s"], busy["idle_s"], busy["most_running"]) == (10, 5, 3)
    assert busy["unused_byte_s"] / busy["leased_byte_s"] == 0.25
    assert (busy["energy_j"], busy["max_used_bytes"]) == (1000, 40 * MB)
    assert (unused["idle_s"], unused["attempts"], unused["energy_j"], unused["max_used_bytes"]) == (10, 0, None, None)


def test_a_device_counts_only_while_it_has_a_worker_and_a_lost_attempt_keeps_it_busy(tmp_path):
    moves = [(2, "worker_joined"), (6, "worker_left"), (9, "worker_joined")]
    events = [{"time": time, "event": event, "device_id": "d0", "worker": "w"} for time, event in moves]
    write_run(tmp_path, "r", [attempt("a", start=3, end=None, peak=None, status="lost")], events=events)
    (use,) = answer(tmp_path, "show")["devices"]
    assert (use["allocated_s"], use["idle_s"]) == (5, 2)


def test_a_program_on_several_devices_keeps_all_of_them_busy(tmp_path):
    both = attempt("a", end=8, extra={"devices": ["d0", "d1"]})
    write_run(tmp_path, "r", [both], devices=[device("d0"), device("d1")])
    assert [use["idle_s"] for use in answer(tmp_path, "show")["devices"]] == [2, 2]


def test_unknown_is_never_zero(tmp_path):
    write_run(tmp_path, "r", [attempt("a", "known"), attempt("b", "unknown", end=None, peak=None, status="lost")])
    unknown = answer(tmp_path, "show")["functions"][1]
    assert [unknown[name] for name in ("total_s", "median_s", "max_peak_bytes", "energy_j")] == [None] * 4
    text = words(tmp_path, "show")
    assert "unknown - - - not measured" in text and "0 B" not in text and "Energy" not in text


def test_host_and_gpu_figures_are_never_pooled(tmp_path):
    write_run(tmp_path, "r", [attempt("a", peak=10), attempt("b", peak=900, backend="host", device_id=None)])
    peaks = {each["backend"]: each["max_peak_bytes"] for each in answer(tmp_path, "show")["functions"]}
    assert peaks == {"cuda": 10 * MB, "host": 900 * MB}
    assert "blur (host memory) 900 MB" in words(tmp_path, "show")


def test_a_run_that_was_only_recorded_has_no_leases(tmp_path):
    samples = [{"device_id": "d0", "time": time, "used_bytes": MB, "leased_bytes": 0} for time in (1, 2)]
    write_run(tmp_path, "r", [attempt("a")], run={"settings": {"mode": "record"}}, samples=samples)
    assert answer(tmp_path, "show")["devices"][0]["leased_byte_s"] is None
    assert "Only measured" in words(tmp_path, "show")


@pytest.mark.parametrize(("changes", "state", "elapsed_s"), [({}, "ok", 10), ({"end": None}, "cut_short", 7)])
def test_runs_are_listed_oldest_first_with_how_they_ended(tmp_path, changes, state, elapsed_s):
    write_run(tmp_path, "z", start=-100, end=-90)
    write_run(tmp_path, "a", [attempt("a", status="error")], samples=[{"device_id": "d0", "time": 7}], **changes)
    first, last = answer(tmp_path, "runs")
    assert (first["run_id"], first["attempts"]) == ("z", 0)
    assert (last["state"], last["elapsed_s"], last["failed"], last["backends"]) == (state, elapsed_s, 1, ["cuda"])
    assert "a job 2027-01-15 08:00" in words(tmp_path, "runs")


def test_the_first_sample_after_an_idle_gap_does_not_stand_for_the_gap(tmp_path):
    leases = {0: 0, 8: MB, 9: 0}
    samples = [
        {"device_id": "d0", "time": time, "used_bytes": 0, "leased_bytes": size} for time, size in leases.items()
    ]
    write_run(tmp_path, "r", [attempt("a")], samples=samples)
    assert answer(tmp_path, "show")["devices"][0]["unused_byte_s"] == MB


def test_utilisation_is_a_mean_over_time_and_not_over_samples(tmp_path):
    shares = {0: 0.0, 8: 1.0, 9: 1.0, 10: 1.0}
    samples = [{"device_id": "d0", "time": time, "utilisation": share} for time, share in shares.items()]
    write_run(tmp_path, "r", [attempt("a")], samples=samples)
    assert answer(tmp_path, "show")["devices"][0]["mean_utilisation"] == pytest.approx(0.2)


def test_the_largest_task_is_named_with_its_arguments_and_files(tmp_path):
    features = {"image.bytes": 8e6, "image.shape.0": 1e3, "image.shape.1": 2e3, "image.itemsize": 4, "sigma": 1.5}
    files = {"input_files": [file("/in/big.tif")], "output_files": [file("/out/big.tif")]}
    attempts = [attempt("a"), attempt("b", peak=90, backend="host"), attempt("c", peak=60, features=features, **files)]
    write_run(tmp_path, "run", attempts)
    given = "Arguments: image=<1000 x 2000, 8 MB>, sigma=1.5 Read: /in/big.tif Wrote: /out/big.tif"
    assert f"largest task was blur, with 60 MB of GPU memory: ('blur-ab12', 'c') {given}" in words(tmp_path, "show")
    assert given in words(tmp_path, "explain", "c")


def test_low_predictions_and_unused_leases_are_told_only_if_they_cost_time(tmp_path):
    samples = [{"device_id": "d0", "time": at, "used_bytes": MB, "leased_bytes": 9 * MB} for at in range(10)]
    for run, cost in (("free", {}), ("costly", {"stalled_s": 2.0, "ready_at": 0, "wait_reason": "memory"})):
        write_run(tmp_path, run, [attempt("a", start=2, end=9, peak=30, **leased(9), **cost)], samples=samples)
        words(tmp_path, "report", "--run", run, "-o", tmp_path / "report.html")
        told = words(tmp_path, "show", "--run", run) + (tmp_path / "report.html").read_text()
        for phrase in ("Low predictions cost", "predictions cost 2 s of task time", "Leased, unused", "went unused"):
            assert (phrase in told) == bool(cost)
