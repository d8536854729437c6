import json
import os
import subprocess
import sys

import pytest
from rocrate.rocrate import ROCrate

from gpuflow.analysis.exports import crate as crate_module
from tests.analysis.stores import attempt, file, refusal, words, write_eventful_run, write_run
from tests.web.snapshots import MARKUP

TEXT = MARKUP + " ../é#?%"


def actions(path):
    return {action.get("identifier"): action for action in ROCrate(path).get_by_type("CreateAction")}


def test_the_validator_passes_it_offline(tmp_path):
    write_eventful_run(store := tmp_path / "store", text=TEXT)
    words(store, "export", "--format", "crate", "-o", tmp_path / "crate")
    command = [sys.executable, "-c", "from rocrate_validator.cli import cli; cli()", "-y", "validate", "--offline"]
    command += ["-p", "process-run-crate", "-f", "json", "-o", "verdict.json", "crate"]
    cold_cache = {**os.environ, "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=cold_cache, capture_output=True, text=True, timeout=170)
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert (done.returncode, verdict["passed"], verdict["issues"]) == (0, True, [])
    assert verdict["statistics"]["total_passed_checks"] == verdict["statistics"]["total_checks"] > 0


def test_rocrate_reads_a_zip_back(tmp_path):
    write_eventful_run(store := tmp_path / "store", text=TEXT)
    words(store, "export", "-o", tmp_path / "run.zip")
    found = actions(tmp_path / "run.zip")
    assert found.keys() == {None, *"abcde"}
    assert [each["name"] for each in found["a"]["object"]] == [f"/in/{TEXT}", TEXT]
    assert found["d"]["object"] == [found["a"]["result"][0], found["b"]["result"][0]]
    assert (found["a"]["instrument"]["name"], found["a"]["instrument"]["version"]) == (TEXT, "c0de")
    assert "Failed" in found["e"]["actionStatus"] and "DoesNotFit" in found["e"]["error"]
    figures = {each["name"]: each["value"] for each in found["e"]["additionalProperty"]}
    assert (figures["peak_bytes"], figures["peak_method"]) == ("120000000", "cupy_allocator")
    assert "energy_j" not in figures


@pytest.mark.parametrize(("outcome", "status"), [("scheduler_closed", "Completed"), ("interrupted", "Failed")])
def test_the_run_s_action_has_its_whole_command_and_how_it_ended(tmp_path, outcome, status):
    end = {"time": 1, "event": "run_ended", "extra": {"outcome": outcome}}
    write_run(tmp_path, "r", [attempt("a")], end=None, events=[end], run={"command": ["job", "--tag", "", "a b"]})
    words(tmp_path, "export", "-o", tmp_path / "run.zip")
    action = actions(tmp_path / "run.zip")[None]
    assert status in action["actionStatus"] and action["description"] == "job --tag '' 'a b'"


@pytest.mark.parametrize(("mtime", "is_the_same"), [(1, True), (3, True), (500, False)])
def test_a_file_is_what_an_attempt_wrote_if_it_was_only_touched_as_that_ended(tmp_path, mtime, is_the_same):
    writer = attempt("a", output_files=[file("/f", mtime=1)], extra={"snakemake_jobid": "1"})
    write_run(tmp_path, "r", [writer, attempt("b", start=600, end=601, input_files=[file("/f", mtime=mtime)])])
    words(tmp_path, "export", "-o", tmp_path / "run.zip")
    found = actions(tmp_path / "run.zip")
    assert (found["b"]["object"][0] in found["a"]["result"]) == is_the_same


def test_a_large_run_describes_files_and_failures_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(crate_module, "MAX_ACTIONS", 3)
    write_eventful_run(store := tmp_path / "store")
    words(store, "export", "--format", "crate", "-o", path := tmp_path / "crate")
    assert actions(path).keys() == {None, *"cde"}
    assert "3 are described as actions" in ROCrate(path).description
    assert len((path / "attempts.csv").read_text().splitlines()) == 1 + 5


def test_only_a_crate_of_its_own_is_written_over(tmp_path):
    write_eventful_run(store := tmp_path / "store")
    for _ in range(2):
        words(store, "export", "--format", "crate", "-o", path := tmp_path / "crate")
    (path / "notes.txt").write_text("mine")
    assert "holds other files" in refusal(store, "export", "--format", "crate", "-o", path)
    assert "cannot write" in refusal(store, "export", "--format", "crate", "-o", path / "notes.txt")
    assert "needs -o" in refusal(store, "export", "--format", "crate")
