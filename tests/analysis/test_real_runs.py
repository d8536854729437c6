"""The commands that read a store, on the records of real runs."""

from pathlib import Path

from tests.analysis import real_runs
from tests.analysis.stores import answer, words
from tests.clusters import host_client

STORE = "gpuflow-store"


def test_on_real_runs(tmp_path, monkeypatch):
    with host_client(threads=4) as client:
        recorded = real_runs.record(client, tmp_path, steps=1, mode="record")
        real_runs.record(client, tmp_path, steps=2)
    monkeypatch.chdir(tmp_path)

    assert recorded in words(STORE, "runs")
    assert "of hoard" in words(STORE, "explain") and "It peaked at" in words(STORE, "explain", "denoise")
    assert "denoise: parameter steps 1 2" in words(STORE, "diff")
    lineage = words(STORE, "lineage", "results/image.npy")
    assert all(
        fact in lineage for fact in ("0 save 1", "1 denoise 1", "steps=2", "2 read 1", "raw.npy 1 MB", "dask 20")
    )
    for name in ("run.json", "crate.zip", "attempts.csv"):
        words(STORE, "export", "-o", name)
        assert Path(name).stat().st_size

    assert "Only measured" in words(STORE, "show", "--run", recorded)
    assert answer(STORE, "explain", "stumble", "--run", recorded)["tasks"][0]["attempts"][0]["attempt"]["error"]
    words(STORE, "report", "--run", recorded)
    assert "No attempt has both a prediction" in Path("gpuflow-report.html").read_text()
