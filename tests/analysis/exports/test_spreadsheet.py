import csv
import io
import json
import os

import pandas as pd
import pytest

from gpuflow.records import ATTEMPTS, SCHEMAS
from tests.analysis.stores import MB, attempt, invoke, refusal, words, write_eventful_run, write_run


def exported(store, *arguments):
    text = invoke(store, "export", "--format", "csv", *arguments).stdout_bytes.decode()
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_pandas_reads_it_with_numbers_times_and_unknowns(tmp_path):
    write_eventful_run(store := tmp_path / "store")
    write_run(store, "earlier", [attempt("x")], start=-5)
    words(store, "export", "-o", tmp_path / "new folder" / "a.csv")
    frame = pd.read_csv(tmp_path / "new folder" / "a.csv", parse_dates=["started_at"]).set_index(
        "attempt_id", drop=False
    )
    assert list(frame.columns) == ATTEMPTS.names and len(frame) == 5
    assert frame.peak_bytes["a"] == 10 * MB and frame.energy_j.isna().sum() == 3
    assert frame.started_at["c"] == pd.Timestamp("2027-01-15 08:00:02.5Z")
    assert json.loads(frame.dependencies["d"]) == ["a", "b"]
    assert json.loads(frame.input_files["a"])[0]["path"] == "/in/blur"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "'quoted"])
def test_text_that_a_spreadsheet_would_evaluate_is_marked_as_text(tmp_path, text):
    write_run(tmp_path, "r", [attempt("a", key=text, error='x;=1,"y"\nz é', energy_j=-1.5)])
    (row,) = exported(tmp_path)
    assert (row["key"], row["error"], row["energy_j"]) == (f"'{text}", 'x;=1,"y"\nz é', "-1.5")


def test_every_table(tmp_path):
    write_eventful_run(tmp_path)
    counts = {table: len(exported(tmp_path, "--table", table)) for table in SCHEMAS}
    assert counts == {"runs": 1, "events": 2, "devices": 2, "attempts": 5, "samples": 10, "kernels": 0}


def test_refusals_lose_nothing(tmp_path):
    write_eventful_run(store := tmp_path / "store")
    (kept := tmp_path / "kept.csv").write_text("mine")
    assert "has no run" in refusal(store, "export", "--run", "x", "-o", kept)
    assert "cannot write" in refusal(store, "export", "-o", kept / "a.csv")
    assert "cannot write" in refusal(store, "export", "--format", "csv", "-o", tmp_path)
    assert "the store's own tables" in refusal(store, "export", "-o", store / "v1" / "attempts" / "a.csv")
    assert "--format" in refusal(store, "export")
    assert "--table goes with" in refusal(store, "export", "--format", "prov", "--table", "runs")
    assert kept.read_text() == "mine" and sorted(os.listdir(tmp_path)) == ["kept.csv", "store"]


def test_a_link_is_written_through(tmp_path):
    write_eventful_run(store := tmp_path / "store")
    (link := tmp_path / "link.csv").symlink_to(tmp_path / "target")
    words(store, "export", "-o", link)
    assert link.is_symlink() and "attempt_id" in (tmp_path / "target").read_text()
