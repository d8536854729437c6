"""Every command that looks back, on the stores that users really have."""

import shutil

import pytest

from gpuflow.store import StoreWriter, write_sealed
from tests.analysis.stores import EPOCH_S, answer, attempt, invoke, refusal, words, write_eventful_run, write_run
from tests.web.snapshots import MARKUP


def ask_everything(store, scratch, run_id):
    """What each command printed or wrote. Each must succeed."""
    said = {}
    for command in (["runs"], ["show"], ["explain"], ["lineage"], ["diff", run_id, run_id], ["kernels"]):
        assert answer(store, *command)
        said[command[0]] = words(store, *command)
    for command, name in [("report", "r.html"), *(("export", name) for name in ("r.json", "r.csv", "r.zip"))]:
        said[f"{command} {name}"] = words(store, command, "-o", scratch / name)
    said["page"] = (scratch / "r.html").read_text().partition("</main>")[0]
    return said


@pytest.mark.parametrize("command", ["show", "explain", "lineage", "diff", "report", "export --format csv"])
def test_no_store_an_empty_store_and_no_such_run(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert "there is no store at" in refusal("store", *command.split())
    StoreWriter("store").close()
    assert "holds no runs yet" in refusal("store", *command.split())
    assert "holds no runs yet" in words("store", "runs") and answer("store", "runs") == []
    write_run("store", "r")
    assert "has no run 'x'" in refusal("store", *command.split(), "--run", "x")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_run_without_attempts(tmp_path):
    write_run(store := tmp_path / "store", "r")
    assert "0 attempts" in words(store, "show") and "It has no attempts" in words(store, "explain")
    assert "has no attempts" in refusal(store, "lineage")
    for command, name in [("report", "r.html"), ("export", "r.json"), ("export", "r.zip")]:
        words(store, command, "-o", tmp_path / name)
    assert "No attempt has been recorded" in (tmp_path / "r.html").read_text()


@pytest.mark.filterwarnings("always::gpuflow.errors.GpuflowWarning")
@pytest.mark.parametrize("table", ["attempts", "runs"])
def test_a_damaged_part_is_named_and_the_rest_is_used(tmp_path, table):
    write_eventful_run(store := tmp_path / "store")
    write_sealed(store, "more", {"attempts": [{"run_id": "eventful", "attempt_id": "z", "status": "ok"}]})
    part = store / "v1" / table / "eventful.parquet"
    part.write_bytes(part.read_bytes()[:200])
    said = ask_everything(store, tmp_path, "eventful")
    assert ("1 attempt," if table == "attempts" else "6 attempts,") in said["show"]
    for text in said.values():
        assert f"{part} is damaged" in text


def test_a_store_that_is_being_written_and_a_copy_of_it(tmp_path):
    writer = StoreWriter(store := tmp_path / "store")
    try:
        writer.append("runs", {"run_id": "r", "source": "live", "started_at": EPOCH_S})
        writer.append("attempts", attempt("a", start=EPOCH_S, end=EPOCH_S + 1, run_id="r"))
        writer.begin(attempt("b", start=EPOCH_S, end=None, run_id="r"))
        writer.flush()
        said = ask_everything(store, tmp_path, "r")
        assert "still running" in said["runs"] and "1 attempt," in said["show"] and "still going" in said["page"]
        assert answer(store, "show")["devices"][0]["idle_s"] is None
        shutil.copytree(store, tmp_path / "copy")
        assert answer(tmp_path / "copy", "show")["attempts"] == 1
    finally:
        writer.close()


def test_an_import_that_has_no_times_or_devices(tmp_path):
    trace = tmp_path / "trace.txt"
    trace.write_text("task_id\tname\tstatus\texit\trealtime\tpeak_rss\n1\tALIGN (a)\tCOMPLETED\t0\t2m\t2 GB\n")
    words(store := tmp_path / "store", "import", trace)
    said = ask_everything(store, tmp_path, "import")
    assert "imported from nextflow" in said["runs"]
    assert "ALIGN" in said["show"] and "Host memory" in said["show"] and "Idle" not in said["show"]
    assert "as another tool reported it" in said["explain"] and "shared its device" not in said["explain"]
    assert "No attempt has a recorded start and end" in said["page"]


def test_figures_whose_method_was_not_recorded(tmp_path):
    write_run(store := tmp_path / "store", "r", [attempt("a", energy_j=5.0, peak_method=None)])
    assert "Attempts account for <b>5 J" in ask_everything(store, tmp_path, "r")["page"]


def test_users_text_is_never_markup_or_a_control_code(tmp_path):
    write_eventful_run(store := tmp_path / "store", text=f"{MARKUP}[/x]\x1b[2J")
    said = ask_everything(store, tmp_path, "eventful")
    for command in ("runs", "show", "explain", "lineage", "diff"):
        assert "[bold]$$x$$" in said[command] and "\\x1b[2J" in said[command] and "\x1b" not in said[command]
    assert "<img" not in said["page"]
    assert invoke(store, "explain", MARKUP).exit_code == 0
