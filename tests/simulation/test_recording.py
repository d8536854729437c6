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


def test_a_trace_that_does_not_say_what_ran_together_keeps_its_times(tmp_path):
    write_run(tmp_path, "r", [untimed(str(number)) for number in range(8)])
    assert makespan_s(tmp_path) == pytest.approx(10, rel=0.01)
    assert "slow each other down" in Replay(tmp_path, changes=Changes(capacity_bytes=MB)).recording.caveats[0]


def test_a_task_without_a_device_keeps_its_wait_for_a_core(tmp_path):
    program = attempt("a", end=10, device_id=None, extra={"cpu_s": 4.0, "cpu_wait_s": 6.0})
    write_run(tmp_path, "r", [program], devices=[device()])
    assert makespan_s(tmp_path) == pytest.approx(10, rel=0.01)


def test_a_cycle_in_a_trace_is_cut(tmp_path):
    write_run(tmp_path, "r", [untimed("a", "b"), untimed("b", "a")])
    assert makespan_s(tmp_path) == pytest.approx(20, rel=0.01)


def test_a_dependency_is_kept_when_a_slow_clock_has_it_start_second(tmp_path):
    early = attempt("b", start=-1, end=9, ready_at=10, dependencies=["a"])
    write_run(tmp_path, "r", [attempt("a", end=10), early], devices=[device(), device(None)])
    assert makespan_s(tmp_path) == pytest.approx(20, rel=0.02)


def outcome_on(store, capacity_mb):
    result = Replay(store, changes=Changes(capacity_bytes=capacity_mb * MB)).simulate("warm")
    return len(result.errors), result.slowed


def test_an_input_that_is_a_view_still_takes_room(tmp_path):
    view = attempt("b", "slice", 1, 2, 0, output_bytes=30 * MB, dependencies=["a"])
    user = attempt("c", "sum", 2, 3, 40, dependencies=["b"])
    write_run(tmp_path, "r", [attempt("a", peak=30, output_bytes=30 * MB), view, user], devices=[device()])
    assert (outcome_on(tmp_path, 75), outcome_on(tmp_path, 65)) == ((0, 0), (1, 0))


def test_what_a_task_left_for_good_takes_room_from_later_ones(tmp_path):
    loads = attempt("a", "load", peak=30, output_bytes=0, usage=[{"t_s": 0.0, "bytes": 30 * MB}])
    samples = [{"device_id": "d0", "time": 4, "resident_bytes": 30 * MB}]
    write_run(tmp_path, "r", [loads, attempt("b", "sum", 2, 3, 40)], devices=[device()], samples=samples)
    assert (outcome_on(tmp_path, 75), outcome_on(tmp_path, 65)) == ((0, 0), (0, 1))
