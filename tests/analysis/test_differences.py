from tests.analysis.stores import answer, attempt, device, file, refusal, words, write_eventful_run, write_run


def test_what_changed(tmp_path):
    old = [attempt("a", features={"n": 1}, input_files=[file("/in")]), attempt("b", "gone")]
    new = [attempt("c", end=1.5, peak=30, features={"n": 2}, code_hash="new", input_files=[file("/in", 200)])]
    write_run(tmp_path, "old", old, run={"versions": {"cupy": "13", "dask": "1"}}, devices=[device(model="V100")])
    write_run(tmp_path, "other", [attempt("x")], start=1, run={"name": "another job"})
    write_run(tmp_path, "new", new, start=2, run={"versions": {"cupy": "14", "dask": "1"}}, devices=[device()])

    found = answer(tmp_path, "diff")
    assert (found["before"]["run_id"], found["after"]["run_id"]) == ("old", "new")
    assert [tuple(change.values()) for change in found["changes"]] == [
        ("version of cupy", "13", "14"),
        ("devices", "1 x V100 of 100 MB", "1 x A100 of 100 MB"),
    ]
    blur, gone = found["functions"]
    assert (blur["time_ratio"], blur["peak_ratio"], gone["after"]) == (1.5, 3, None)
    text = words(tmp_path, "diff", "old", "--run", "new")
    for fact in ("1 s → 1.5 s (+50%)", "10 MB → 30 MB (3.0 times)", "gone (gone)", "blur: code c0de new"):
        assert fact in text
    assert "blur: parameter n 1 2" in text and "/in 100 bytes, modified" in text


def test_a_run_against_itself(tmp_path):
    write_eventful_run(tmp_path)
    text = words(tmp_path, "diff", "event", "eventful")
    assert text.endswith("10 s. Nothing that was recorded has changed by more than noise.")
    assert "nothing to compare it with" in refusal(tmp_path, "diff")


def test_a_host_run_is_not_measured_against_a_gpu_run(tmp_path):
    write_run(tmp_path, "old", [attempt("a", backend="host")])
    write_run(tmp_path, "new", [attempt("b")], start=1)
    functions = answer(tmp_path, "diff")["functions"]
    assert [(each["backend"], each["peak_ratio"]) for each in functions] == [("cuda", None), ("host", None)]


def test_noise_a_new_job_and_moved_lines_are_no_change(tmp_path):
    for run, (factor, lines) in enumerate([(1.0, (8, 9)), (1.04, (9, 10))]):
        attempts = [
            attempt("a", end=5 * factor, peak=50 * factor),
            attempt("b", "brief", end=0.001 + 0.005 * run, peak=0.1 + 0.1 * run),
            attempt("c", f"mean@job.py:{lines[0]}", end=2, features={"sum.x.bytes": run}),
            attempt("d", f"mean@job.py:{lines[1]}", end=4 + 4 * run),
        ]
        devices = [device(total_bytes=10**9, capacity_bytes=int(factor * 9e8))]
        write_run(
            tmp_path, f"run{run}", attempts, start=run, devices=devices, run={"environment": {"SLURM_JOB_ID": run}}
        )
    text = words(tmp_path, "diff")
    assert text.endswith("─ mean@job.py:10 1 0 4 s → 8 s (2.0 times) 10 MB")
    assert len(answer(tmp_path, "diff")["functions"]) == 4
