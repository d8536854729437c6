import pytest

from gpuflow.analysis.breakdown import breakdown
from gpuflow.analysis.loader import RecordedRun
from tests.analysis.stores import attempt, device, words, write_run


def joined(time, worker="tcp://w0"):
    return {"time": time, "event": "worker_joined", "device_id": "d0", "worker": worker}


def parts_of(store):
    found = breakdown(RecordedRun.find(store))
    return {part.name: part.wall_s and pytest.approx(part.wall_s, abs=1e-4) for part in found.parts}, found


def test_the_parts_add_up_to_the_wall_time(tmp_path):
    attempts = [
        attempt("a", start=3, end=7, extra={"cpu_s": 1.0, "cpu_wait_s": 3.0}),
        attempt("b", start=3, end=7, stalled_s=2.0, duration_s=2.0),
        attempt("c", start=8, end=9, ready_at=3, wait_reason="spill"),
        attempt("d", start=12, end=13, ready_at=9, wait_reason="threads", extra={"fetch_s": 2.5}),
    ]
    launched = {"time": -5, "event": "launched", "extra": {"script_s": 2.0}}
    write_run(tmp_path, "run", attempts, end=15, events=[launched, joined(1)])
    wall_s, found = parts_of(tmp_path)
    assert wall_s == {
        "start_up": 3 + 1,
        "graph_building": 2 + 2 + 2,
        "computing": 1.5 + 1 + 1,
        "core": 1.5,
        "memory": 1,
        "transfers": 2.5,
        "spilling": 1,
        "scheduling": 0.5,
    }
    assert found.wall_s == pytest.approx(20)
    assert "For 5 s, tasks were ready but waited for memory." in found.sentences


def test_the_time_that_a_worker_takes_to_import_the_first_task_is_start_up(tmp_path):
    behind = [attempt(str(n), start=n, end=n + 1, ready_at=0, wait_reason="memory") for n in range(7, 10)]
    write_run(tmp_path, "run", [attempt("first", start=6, end=7, ready_at=0), *behind], events=[joined(0)])
    wall_s, _ = parts_of(tmp_path)
    assert (wall_s["start_up"], wall_s["computing"], wall_s["memory"], wall_s["scheduling"]) == (6, 4, 0, 0)


def test_show_tells_of_a_lack_of_cores(tmp_path):
    attempts = [attempt(str(n), end=10, extra={"cpu_s": 1.0, "cpu_wait_s": 9.0}) for n in range(8)]
    write_run(tmp_path, "run", attempts, devices=[device(extra={"node_cores": 1, "node_ram_bytes": 10**12})])
    shown = words(tmp_path, "show")
    assert "Of 10 s including start-up, 90% went to waiting for a core" in shown
    assert "Running tasks spent 72 s of their 80 s waiting for a core, on a node with 1 core." in shown


def test_what_was_not_recorded_is_unknown(tmp_path):
    refused = attempt("b", status="oom", started_at=None, ended_at=None, duration_s=None)
    write_run(tmp_path, "run", [attempt("a"), refused], events=[joined(0), joined(0, "tcp://w1")])
    wall_s, found = parts_of(tmp_path)
    assert wall_s["core"] is wall_s["transfers"] is None
    assert (wall_s["computing"], found.wall_s) == (1, 10)
