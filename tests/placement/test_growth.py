"""Leases that turn out too small, and waits that the ledger cannot see."""

import pytest

from gpuflow.errors import DoesNotFit, Stalled
from gpuflow.placement import Activity, Estimate, Restart, Trim, Warn
from tests.placement.world import MB, Script, script


def outcomes(world):
    return {key: each.outcome for key, each in world.scripts.items()}


def restarts(world):
    return [decision.lease.task.key for decision in world.decisions if isinstance(decision, Restart)]


@pytest.mark.parametrize("steps_mb", [(90,), (10, 30, 50, 70, 90)])
def test_a_prediction_nine_times_too_low_costs_no_restart(world, steps_mb):
    for number in range(8):
        world.submit(script(f"t{number}", *steps_mb, expected_mb=10))
    world.finish()
    assert set(outcomes(world).values()) == {"ok"} and not restarts(world)


def test_a_deadlock_restarts_only_the_task_with_least_work_to_lose(world):
    world.submit(script("old", 80, 140, expected_mb=80))
    world.wait(5)
    world.submit(script("young", 80, 140, expected_mb=80))
    world.finish()
    assert outcomes(world) == {"old": "ok", "young": "ok"} and restarts(world) == ["young"]
    assert world.scripts["young"].task.floor_bytes == 140 * MB


def test_a_task_that_is_not_restartable_is_never_the_victim(world):
    world.submit(script("old", 80, 140, expected_mb=80))
    world.wait(5)
    world.submit(script("young", 80, 140, expected_mb=80, terms={"restartable": False}))
    world.finish()
    assert outcomes(world) == {"old": "ok", "young": "ok"} and restarts(world) == ["old"]


@pytest.mark.parametrize("activity", [Activity.BUSY, Activity.IDLE])
def test_a_slow_neighbour_causes_no_restart(world, activity):
    slow = world.submit(script("slow", 120))
    world.submit(script("growing", 50, 100, expected_mb=50))
    world.step()
    world.step("growing")
    world.placement.observed(slow.lease, activity, None, world.now_s)
    world.wait(10 * world.placement.policy.stall_timeout_s)
    world.finish()
    assert outcomes(world) == {"slow": "ok", "growing": "ok"} and not restarts(world)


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
def test_a_waiter_that_holds_what_its_setter_needs_is_named_in_an_error(world, has_pattern, pinned_mb):
    """Trims and spills that are tried again and again must not put the error off."""
    waiter = script("waiter", 120, awaits="setter", terms={"inputs": {"input": pinned_mb * MB}})
    if has_pattern:
        waiter.estimate = Estimate(120 * MB, 120 * MB, 1.0, ((0.0, 120 * MB), (0.5, MB)))
    world.submit(waiter)
    world.step()
    world.step()
    setter = world.submit(script("setter", 100))
    world.step()
    world.wait(19)
    assert setter.outcome is None
    world.wait(3)
    assert isinstance(setter.outcome, Stalled) and "task waiter holds 120 MB" in str(setter.outcome)


def test_a_stall_is_only_a_warning_while_a_task_elsewhere_works(world):
    world.submit(script("waiter", 120, awaits="setter"))
    world.step()
    world.step()
    other = world.join("other", 10 * MB).worker
    world.submit(script("elsewhere", 1, terms={"allowed": frozenset([other.id])}))
    setter = world.submit(script("setter", 100))
    world.step("setter")
    world.wait(100)
    assert setter.outcome is None
    assert sum(isinstance(decision, Warn) for decision in world.decisions) == 1


def blocked_inside_a_lock(world):
    holder = world.submit(script("holder", 120, awaits="locker", waits_as=Activity.LOCKED))
    world.step()
    world.step()
    world.wait(100)
    locker = world.submit(script("locker", 10, 100, expected_mb=10))
    world.step("locker")
    world.step("locker")
    return holder, locker


def test_a_task_blocked_inside_a_lock_restarts_to_let_go_of_it(world):
    holder, locker = blocked_inside_a_lock(world)
    assert restarts(world) == ["locker"] and holder.outcome is None
    holder.awaits = None
    world.finish()
    assert holder.outcome == locker.outcome == "ok"


def test_a_lock_that_a_restart_leaked_ends_in_an_error(world):
    holder, _ = blocked_inside_a_lock(world)
    world.wait(19)
    assert holder.outcome is None
    world.wait(3)
    assert isinstance(holder.outcome, Stalled) and "acquire()" in str(holder.outcome)


def test_cancelling_releases_a_blocked_thread(world):
    world.submit(script("holder", 150))
    blocked = world.submit(script("blocked", 100, expected_mb=1))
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


def test_a_task_that_outgrows_its_device_moves_to_a_larger_one(world):
    large = world.submit(script("large", 300, expected_mb=1))
    world.settle()
    world.join("larger", 400 * MB)
    world.finish()
    assert large.outcome == "ok" and large.restarts == 1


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


def test_a_task_that_no_device_has_room_for_gets_its_error_even_if_one_of_them_is_too_small(world):
    small = world.join("small", 100 * MB).worker
    world.submit(script("probe", 90, expected_mb=None, awaits="setter", terms={"allowed": frozenset([small.id])}))
    world.submit(script("waiter", 190, awaits="setter", kind="other"))
    for _ in range(3):
        world.step()
    setter = world.submit(script("setter", 0, expected_mb=None, terms={"inputs": {"input": 40 * MB}}))
    world.finish()
    assert isinstance(setter.outcome, Stalled)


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
    assert isinstance(setter.outcome, Stalled) and "other processes hold 100 MB" in str(setter.outcome)


def test_a_prediction_does_not_keep_a_task_for_a_larger_device_whose_threads_all_wait(world):
    hold_only_thread(world, 400 * MB, Activity.WAITING)
    world.submit(script("setter", 130, expected_mb=300))
    world.finish()
    assert outcomes(world) == {"waiter": "ok", "setter": "ok"}
