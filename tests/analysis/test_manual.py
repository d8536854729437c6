"""The commands and queries of docs/analysis.md, on the records of real runs."""

import re
import shlex
from pathlib import Path

import duckdb
import pytest

from gpuflow.web.metrics import _FAMILIES
from tests.analysis import real_runs
from tests.analysis.stores import MB, answer, words, write_eventful_run
from tests.clusters import host_client

MANUAL = (Path(__file__).parents[2] / "docs" / "analysis.md").read_text()
QUESTIONS = dict(re.findall(r"^### (\d+)\.(.*?)(?=^##)", MANUAL, re.DOTALL | re.MULTILINE))
STORE = "gpuflow-store"


def blocks(language, text=MANUAL):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def ask(question):
    with duckdb.connect() as database:
        database.execute(blocks("sql")[0])
        return database.execute(*blocks("sql", QUESTIONS[str(question)])).fetchall()


def ask_pandas(question):
    exec(*blocks("python", QUESTIONS[str(question)]), names := {})
    return names["answer"]


def test_on_real_runs(tmp_path, monkeypatch):
    with host_client(threads=4) as client:
        recorded = real_runs.record(client, tmp_path, steps=1, mode="record")
        real_runs.record(client, tmp_path, steps=2)
    monkeypatch.chdir(tmp_path)

    lines = [line for block in blocks("sh") for line in block.splitlines() if line.startswith("gpuflow ")]
    said = {line: words(STORE, *shlex.split(line)[1:]) for line in lines}
    assert "of hoard" in said["gpuflow explain"] and "It peaked at" in said["gpuflow explain denoise"]
    assert "denoise: parameter steps 1 2" in said["gpuflow diff"]
    lineage = said["gpuflow lineage results/image.npy"]
    assert all(
        fact in lineage for fact in ("0 save 1", "1 denoise 1", "steps=2", "2 read 1", "raw.npy 1 MB", "dask 20")
    )

    assert len(QUESTIONS) == 10 and all("```" in text for text in QUESTIONS.values())
    for question, text in QUESTIONS.items():
        # A run this short may end before its first sample.
        assert not blocks("sql", text) or ask(question) or question == "4"
    assert ask_pandas(3).predicted["denoise"] > 0

    assert "Only measured" in words(STORE, "show", "--run", recorded)
    assert answer(STORE, "explain", "stumble", "--run", recorded)["tasks"][0]["attempts"][0]["attempt"]["error"]
    words(STORE, "report", "--run", recorded)
    assert "No attempt has both a prediction" in Path("gpuflow-report.html").read_text()


def test_the_queries_give_the_right_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_eventful_run(STORE)
    assert ask(1)[0][3:] == (2, 10 * MB, 30 * MB, 30 * MB)
    assert {row[1]: row[3] for row in ask(2)} == {"oom": None, "restarted": ["('blur-ab12', 'b')"]}
    assert ask_pandas(3).loc["sum"].tolist() == [2, 1, 20 * MB]
    assert [3600 * hours for hours in ask(4)[0][2:]] == pytest.approx([9, 0, 0.9])
    assert ask(9) == [("blur", "cuda", 120 * MB), ("sum", "cuda", 60 * MB)]


def test_every_metric_is_listed():
    assert [family.name for family in _FAMILIES if f"`{family.name}`" not in MANUAL] == []
