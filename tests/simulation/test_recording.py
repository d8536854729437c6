import pytest

from gpuflow.simulation.scenarios import Changes, Replay
from tests.analysis.stores import MB, attempt, device, write_run


def makespan_s(store):
    return Replay(store, changes=Changes(capacity_bytes=100 * MB)).simulate("exact").makespan_s


def untimed(attempt_id, *dependencies):
    times = dict.fromkeys(["ready_at", "started_at", "ended_at"])
    return attempt(attempt_id, end=10, dependencies=dependencies, device_id=None, **times)


def test_a_trace_may_list_a_task_before_those_that_it_depends_on(tmp_path):
    write_run(tmp_path, "r", [untimed("c", "b"), untimed("b", "a"), untimed("a")])
    assert makespan_s(tmp_path) == pytest.approx(30, rel=0.01)


def test_a_cycle_in_a_trace_is_cut(tmp_path):
    write_run(tmp_path, "r", [untimed("a", "b"), untimed("b", "a")])
    assert makespan_s(tmp_path) == pytest.approx(20, rel=0.01)


def test_a_dependency_is_kept_when_a_slow_clock_has_it_start_second(tmp_path):
    early = attempt("b", start=-1, end=9, ready_at=10, dependencies=["a"])
    write_run(tmp_path, "r", [attempt("a", end=10), early], devices=[device(), device(None)])
    assert makespan_s(tmp_path) == pytest.approx(20, rel=0.02)
