import pytest

from tests.analysis.stores import answer, attempt, file, refusal, words, write_eventful_run, write_run


def steps(found):
    return [(step["depth"], step["function"], step["attempts"]) for step in found["steps"]]


@pytest.mark.parametrize("name", [["/out/blur"], ["out/blur"], ["./out/blur"], ["again"], ["sum"], []])
def test_from_a_file_or_a_result_to_code_inputs_parameters_and_versions(tmp_path, name):
    write_eventful_run(tmp_path)
    found = answer(tmp_path, "lineage", *name)
    assert (found["result"]["attempt_id"], sorted(found["result"]["made_from"])) == ("d", ["a", "b"])
    assert steps(found) == [(0, "sum", 1), (1, "blur", 2)]
    assert [each["path"] for each in found["inputs"]] == ["/in/blur"]
    text = words(tmp_path, "lineage", *name)
    for fact in ("1 blur 2 c0de blur=blur", "/in/blur 100 B", "python blur", "SHA-256 5c71", "commit ab5", "cupy 14.1"):
        assert fact in text


BY_SNAKEMAKE = {"snakemake_jobid": "1", "output_details": [{"digest": "aa"}]}


def write_two_runs(store, read_back, writer=None, reader=None):
    made = attempt("make", "make", 0, 1, input_files=[file("/raw")], output_files=[file("/mid", mtime=1)], extra=writer)
    write_run(store, "first", [made])
    used = attempt(
        "use", "use", 500, 501, input_files=[read_back], output_files=[file("/end", mtime=501)], extra=reader
    )
    write_run(store, "second", [used], start=500, end=510)


@pytest.mark.parametrize(
    "how",
    [
        [file("/mid", mtime=1)],
        [file("/mid", mtime=3), BY_SNAKEMAKE],
        [file("/mid", mtime=3), BY_SNAKEMAKE, {"input_details": [{"digest": "aa"}]}],
        [file("/mid/inside/a.txt", size=1, mtime=0.5)],
    ],
    ids=["as written", "touched by Snakemake", "touched, and with the same contents", "in a folder that was written"],
)
def test_files_lead_into_earlier_runs(tmp_path, how):
    write_two_runs(tmp_path, *how)
    found = answer(tmp_path, "lineage", "end")
    assert steps(found) == [(0, "use", 1), (1, "make", 1)]
    assert [run["run_id"] for run in found["runs"]] == ["second", "first"]
    assert [each["path"] for each in found["inputs"]] == ["/raw"]


@pytest.mark.parametrize(
    "how",
    [
        [file("/mid", mtime=3)],
        [file("/mid", size=7, mtime=1)],
        [file("/mid", mtime=400), BY_SNAKEMAKE],
        [file("/mid", mtime=3), BY_SNAKEMAKE, {"input_details": [{"digest": "bb"}]}],
        [file("/mid/added.txt", mtime=3)],
    ],
)
def test_a_file_that_was_changed_since_is_an_input_of_its_own(tmp_path, how):
    write_two_runs(tmp_path, *how)
    found = answer(tmp_path, "lineage", "end")
    assert (steps(found), found["inputs"][0]["path"]) == ([(0, "use", 1)], how[0]["path"])


def test_a_file_servers_clock_may_differ_from_the_workers(tmp_path):
    write_run(tmp_path, "first", [attempt("make", "make", output_files=[file("/mid", mtime=300)], extra=BY_SNAKEMAKE)])
    write_run(tmp_path, "second", [attempt("use", "use", 5, 6, input_files=[file("/mid", mtime=302)])], start=5)
    assert steps(answer(tmp_path, "lineage", "use")) == [(0, "use", 1), (1, "make", 1)]


def test_the_latest_write_stands_unless_a_run_is_named(tmp_path):
    for start, run_id in enumerate(("old", "new")):
        written = attempt(run_id, start=start, end=start + 1, output_files=[file("/out")])
        write_run(
            tmp_path, run_id, [written, attempt(f"{run_id}!", end=9, status="error") | {"output_files": [file("/out")]}]
        )
    assert answer(tmp_path, "lineage", "/out")["result"]["attempt_id"] == "new"
    assert answer(tmp_path, "lineage", "/out", "--run", "old")["result"]["attempt_id"] == "old"


def test_names_that_lead_nowhere_or_to_several_files(tmp_path):
    outputs = [file("/a/out.npy"), file("/b/out.npy")]
    write_run(tmp_path, "r", [attempt("x", input_files=[file("/data/in.npy")], output_files=outputs)])
    assert "may be 2 files" in refusal(tmp_path, "lineage", "out.npy")
    assert "was read, but no attempt" in refusal(tmp_path, "lineage", "in.npy")
    assert "has no output file, attempt, key or function" in refusal(tmp_path, "lineage", "t.npy")


def test_a_long_chain_with_a_missing_record_and_a_range_of_parameters(tmp_path):
    chain = [attempt(f"n{i}", end=i + 1, dependencies=[f"n{i - 1}"], features={"step": i}) for i in range(3000)]
    write_run(tmp_path, "r", chain)
    found = answer(tmp_path, "lineage")
    assert (found["attempt_count"], len(found["attempts"]), found["missing_attempts"]) == (3000, 1000, 1)
    text = words(tmp_path, "lineage")
    assert "step=0 to 2999" in text and "the store lacks 1 record" in text
