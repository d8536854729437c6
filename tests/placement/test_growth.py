"""Leases that turn out too small, and waits that the ledger cannot see."""

import pytest

from gpuflow.errors import DoesNotFit, Stalled
from gpuflow.placement import Activity, Estimate, Overflow, Refuse, Restart, Trim, Warn
from tests.placement.world import MB, Script, script


def outcomes(world):
    return {key: each.outcome for key, each in world.scripts.items()}


def restarts(world):
    return [decision.lease.task.key for decision in world.decisions if isinstance(decision, Restart)]


def overflows(world):
    return {key: each.most_overflow_bytes / MB for key, each in world.scripts.items() if each.most_overflow_bytes}


def restartable():
    return {"restartable": True}


@pytest.mark.parametrize("steps_mb", [(90,), (10, 30, 50, 70, 90)])
def test_a_prediction_nine_times_too_low_costs_no_overflow(world, steps_mb):
    for number in range(8):
        world.submit(script(f"t{number}", *steps_mb, expected_mb=10))
    world.finish()
    assert set(outcomes(world).values()) == {"ok"} and not overflows(world)


def test_a_deadlock_overflows_only_the_task_that_can_finish_soonest(world):
    world.submit(script("slow", 80, 140, expected_mb=80, duration_s=8))
    world.submit(script("quick", 80, 150, expected_mb=80, duration_s=2))
    world.finish()
    assert outcomes(world) == {"slow": "ok", "quick": "ok"} and not restarts(world)
    assert overflows(world) == {"quick": 70}


def test_later_blocks_come_from_the_device_once_it_has_room(world):
    waiter = world.submit(script("waiter", 100, awaits="task"))
    task = world.submit(script("task", 80, 140, 190, expected_mb=80))
    world.step()
    world.step()
    waiter.awaits = None
    world.step("waiter")
    world.step("task")
    assert task.lease.size_bytes >= 130 * MB and overflows(world) == {"task": 60}


def test_room_goes_unasked_to_a_task_that_has_overflowed_before_it_goes_to_a_new_one(world):
    waiter = world.submit(script("waiter", 100, awaits="task"))
    task = world.submit(script("task", 80, 140, 140, expected_mb=80))
    world.step()
    world.step()
    waiter.awaits = None
    world.submit(script("new", 110))
    world.step("waiter")
    assert task.lease.size_bytes == 140 * MB and world.running_keys() == {"task"}


def test_a_long_task_starts_at_its_upper_bound(world):
    short, long = (world.submit(Script(f"{s}", (MB,), Estimate(90 * MB, 10 * MB, s))) for s in (1.0, 60.0))
    world.settle()
    assert short.lease.size_bytes < 20 * MB and long.lease.size_bytes == 90 * MB


def test_a_long_overflow_warns_once_and_names_the_remedy(world):
    world.submit(script("waiter", 120, awaits="setter"))
    setter = world.submit(script("setter", 100, 100, expected_mb=10))
    for _ in range(2):
        world.step("waiter")
    world.step("setter")
    for seconds, count in ((5, 0), (10, 1), (100, 1)):
        world.now_s += seconds
        world.placement.overflowed(setter.lease, 100 * MB, world.now_s)
        world.settle()
        warnings = [each.message for each in world.decisions if isinstance(each, Warn)]
        assert len(warnings) == count
    assert "task setter" in warnings[0] and "peak_bytes" in warnings[0]


def test_of_restartable_tasks_in_a_deadlock_the_one_with_least_work_to_lose_restarts(world):
    world.submit(script("old", 80, 140, expected_mb=80, terms=restartable()))
    world.wait(5)
    world.submit(script("young", 80, 140, expected_mb=80, terms=restartable()))
    world.finish()
    assert outcomes(world) == {"old": "ok", "young": "ok"} and restarts(world) == ["young"]
    assert world.scripts["young"].task.floor_bytes == 140 * MB


def test_only_a_restartable_task_is_restarted(world):
    world.submit(script("old", 80, 140, expected_mb=80, terms=restartable()))
    world.wait(5)
    world.submit(script("young", 80, 140, expected_mb=80))
    world.finish()
    assert outcomes(world) == {"old": "ok", "young": "ok"} and restarts(world) == ["old"] and not overflows(world)


def blocked_behind(world, activity, duration_s):
    holder = world.submit(script("holder", 120, duration_s=duration_s))
    world.submit(script("growing", 50, 100, expected_mb=50))
    world.step()
    world.step("growing")
    world.placement.observed(holder.lease, activity, None, world.now_s)
    return holder.lease.worker.device


@pytest.mark.parametrize("duration_s", [None, 3600])
def test_a_wait_behind_an_idle_holder_ends_within_seconds(world, duration_s):
    blocked_behind(world, Activity.IDLE, duration_s)
    world.wait(9)
    assert not overflows(world)
    world.wait(2)
    assert overflows(world) == {"growing": 50}


def test_other_tasks_that_come_and_go_do_not_prolong_that_wait(world):
    blocked_behind(world, Activity.IDLE, None)
    world.submit(script("small", 5, duration_s=5))
    world.wait(12)
    assert "small" in world.running_keys() and overflows(world) == {"growing": 50}


def test_a_holder_at_work_is_waited_for_however_long(world):
    device = blocked_behind(world, Activity.BUSY, None)
    for _ in range(20):
        device.computed_s = world.now_s
        world.wait(10)
    assert not overflows(world)


@pytest.mark.parametrize(("duration_s", "ends_s"), [(None, 20), (50, 100)])
def test_a_wait_behind_a_holder_that_only_spins_ends_once_that_is_overdue(world, duration_s, ends_s):
    blocked_behind(world, Activity.BUSY, duration_s)
    world.wait(ends_s - 1)
    assert not overflows(world)
    world.wait(2)
    assert overflows(world) == {"growing": 50}


def test_a_small_growth_does_not_wait_behind_a_large_one(world):
    world.submit(script("large", 120, 130, expected_mb=2))
    small = world.submit(script("small", 10, expected_mb=2))
    world.step("large")
    world.step("small")
    assert small.lease.size_bytes >= 10 * MB


def test_the_unused_lease_of_a_task_that_waits_on_an_event_is_trimmed(world):
    world.submit(script("waiter", 1, expected_mb=150, awaits="setter"))
    world.submit(script("setter", 100))
    world.finish()
    assert outcomes(world) == {"waiter": "ok", "setter": "ok"}
    assert any(isinstance(decision, Trim) for decision in world.decisions)


@pytest.mark.parametrize("has_pattern", [False, True])
@pytest.mark.parametrize("pinned_mb", [0, 5])
def test_a_task_overflows_if_its_waiter_holds_what_it_needs(world, has_pattern, pinned_mb):
    waiter = script("waiter", 120, awaits="setter", terms={"inputs": {"input": pinned_mb * MB}})
    if has_pattern:
        waiter.estimate = Estimate(120 * MB, 120 * MB, 1.0, ((0.0, 120 * MB), (0.5, MB)))
    world.submit(waiter)
    world.step()
    world.step()
    world.submit(script("setter", 100))
    world.finish(patience_s=1)
    assert outcomes(world) == {"waiter": "ok", "setter": "ok"} and overflows(world) == {"setter": 100}


@pytest.mark.parametrize("terms", [{"declared_bytes": 100 * MB}, {"inputs": {"input": 100 * MB}}])
def test_a_task_starts_without_room_if_its_waiter_holds_that(world, terms):
    world.submit(script("waiter", 120, awaits="setter"))
    world.step()
    world.submit(script("setter", 90, terms=terms))
    world.finish(patience_s=1)
    assert outcomes(world) == {"waiter": "ok", "setter": "ok"} and overflows(world) == {"setter": 90}


def test_a_task_that_insists_on_what_fits_no_device_gets_it_from_the_next_tier(world):
    stubborn = world.submit(script("stubborn", 0))
    world.settle()
    answers = []
    for world.now_s in (1, 5, 9, 12):
        world.placement.blocked(stubborn.lease, 0, 300 * MB, world.now_s)
        answers += map(type, world.placement.decide(world.now_s))
    assert answers == [Refuse, Refuse, Refuse, Overflow]


def test_a_task_that_fits_where_its_input_lies_runs_there(world):
    (holder,) = world.nodes.values()
    world.join("other")
    world.placement.set_resident(holder.worker, 0, ["map"])
    readers = [world.submit(script(f"r{n}", 1, terms={"inputs": {"map": 600 * MB}})) for n in range(12)]
    for _ in range(3):
        world.decide()
    assert {each.lease.worker for each in readers if each.lease} == {holder.worker}
    assert not any(each.outcome for each in readers)


def test_cancelling_releases_a_restartable_tasks_blocked_thread(world):
    world.submit(script("holder", 150))
    blocked = world.submit(script("blocked", 100, expected_mb=1, terms=restartable()))
    world.step()
    world.cancel(blocked)
    world.settle()
    assert world.running_keys() == {"holder"}


def test_a_task_too_large_for_the_device_is_refused_after_a_real_attempt_and_its_neighbours_finish(world):
    large = world.submit(script("large", 201, expected_mb=500))
    fits = world.submit(script("overrated", 10, expected_mb=500))
    world.finish()
    assert fits.outcome == "ok" and isinstance(large.outcome, DoesNotFit)
    assert "201 MB" in str(large.outcome) and "200 MB" in str(large.outcome)


def test_a_declared_size_is_refused_at_once(world):
    large = world.submit(script("large", 1, terms={"declared_bytes": 201 * MB}))
    world.decide()
    assert isinstance(large.outcome, DoesNotFit)


@pytest.mark.parametrize("may_restart", [False, True])
def test_a_task_that_outgrows_its_device_overflows_or_moves_to_a_larger_one(world, may_restart):
    large = world.submit(script("large", 300, expected_mb=1, terms={"restartable": may_restart}))
    world.settle()
    world.join("larger", 400 * MB)
    world.finish()
    assert large.outcome == "ok" and large.restarts == may_restart and bool(overflows(world)) != may_restart


def test_a_soft_capacity_refuses_nothing_to_a_task_alone(world):
    world.lose(*world.nodes.values())
    world.join(soft=True)
    large = world.submit(script("large", 100, 500, expected_mb=1))
    world.finish()
    assert large.outcome == "ok"


def test_an_opaque_task_is_not_refused_for_memory_that_another_process_holds_for_a_while(world):
    (device,) = world.placement.ledger.devices.values()
    world.placement.set_capacity(device, 100 * MB)
    opaque = world.submit(Script("opaque", (150 * MB,), Estimate(20 * MB, 20 * MB, 1.0, is_per_process=True)))
    for _ in range(10):
        world.step()
    assert opaque.outcome is None
    world.placement.set_capacity(device, 200 * MB)
    world.finish()
    assert opaque.outcome == "ok"


def test_a_task_that_keeps_returning_to_its_peak_is_trimmed_only_once(world):
    pattern = ((0.0, 100 * MB), (0.05, 10 * MB))
    saw = world.submit(Script("saw", (100 * MB, 10 * MB) * 6, Estimate(100 * MB, 100 * MB, 0.1, pattern)))
    world.step()
    lease = saw.lease
    world.placement.observed(lease, Activity.BUSY, 100 * MB, world.now_s)
    world.finish()
    assert saw.outcome == "ok" and lease.growths == 1


def test_a_quiet_task_keeps_what_it_has_used_while_other_memory_is_on_its_way_back(world):
    quiet = world.submit(script("quiet", 90, 10, 90))
    world.submit(script("busy", 100))
    world.step()
    world.step("quiet")
    world.placement.observed(quiet.lease, Activity.IDLE, 90 * MB, world.now_s)
    world.submit(script("next", 80))
    world.wait(5)
    assert quiet.lease.size_bytes == 90 * MB


@pytest.mark.parametrize("is_per_process", [False, True])
@pytest.mark.parametrize("larger_one_joins", [False, True])
def test_nothing_is_refused_while_a_larger_worker_may_still_join(world, is_per_process, larger_one_joins):
    world.placement.more_workers_expected = True
    large = world.submit(Script("large", (300 * MB,), Estimate(MB, MB, 1.0, is_per_process=is_per_process)))
    for _ in range(6):
        world.step()
        world.wait(10)
    assert large.outcome is None
    if larger_one_joins:
        world.join("larger", 400 * MB)
    world.placement.more_workers_expected = False
    world.finish()
    assert large.outcome == "ok" if larger_one_joins else isinstance(large.outcome, DoesNotFit)


def test_a_task_that_no_device_has_room_for_runs_even_if_one_of_them_is_too_small(world):
    small = world.join("small", 100 * MB).worker
    world.submit(script("probe", 90, expected_mb=None, awaits="setter", terms={"allowed": frozenset([small.id])}))
    world.submit(script("waiter", 190, awaits="setter", kind="other"))
    for _ in range(3):
        world.step()
    setter = world.submit(script("setter", 0, expected_mb=None, terms={"inputs": {"input": 40 * MB}}))
    world.finish()
    assert setter.outcome == "ok"


def test_memory_that_cannot_overflow_ends_in_an_error_that_names_its_holders(world):
    world.lose(*world.nodes.values())
    world.join(backend="cuda")
    world.submit(script("waiter", 120, awaits="program"))
    world.step()
    program = world.submit(script("program", 100, terms={"external": True, "declared_bytes": 100 * MB}))
    world.finish()
    assert isinstance(program.outcome, Stalled) and "task waiter holds 120 MB" in str(program.outcome)


def hold_only_thread(world, capacity_bytes, waits_as):
    """A worker joins, and gives its one thread to a task that waits for "setter"."""
    worker = world.join("other", capacity_bytes, threads=1).worker
    world.submit(script("waiter", 0, awaits="setter", waits_as=waits_as, terms={"allowed": frozenset([worker.id])}))
    for _ in range(3):
        world.step()


@pytest.mark.parametrize("waits_as", [Activity.WAITING, Activity.IDLE])
def test_a_device_whose_threads_all_wait_is_no_way_out_of_a_dead_end(world, waits_as):
    world.placement.set_capacity(world.placement.ledger.devices["gpu"], 100 * MB)
    hold_only_thread(world, 200 * MB, waits_as)
    setter = world.submit(script("setter", 130))
    world.finish()
    assert setter.outcome == "ok" and overflows(world) == {"setter": 130}


def test_a_prediction_does_not_keep_a_task_for_a_larger_device_whose_threads_all_wait(world):
    hold_only_thread(world, 400 * MB, Activity.WAITING)
    world.submit(script("setter", 130, expected_mb=300))
    world.finish()
    assert outcomes(world) == {"waiter": "ok", "setter": "ok"}
