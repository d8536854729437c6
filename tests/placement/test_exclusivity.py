"""An exclusive task has its device to itself, unless it waits for other tasks."""

import pytest

from gpuflow.placement import Activity, LeaseState
from tests.placement.world import Script, World, script


def start_exclusive(world, **fields):
    exclusive = world.submit(script("exclusive", 8, terms={"exclusive": True}, **fields))
    world.step()
    return exclusive


def submit_on_empty_lease(world, **terms):
    """Its kind has never allocated, but it does."""
    return world.submit(script("empty", 96, expected_mb=0, duration_s=0.01, kind="plain", terms=terms))


def test_a_task_on_an_empty_lease_does_not_grow_beside_an_exclusive_task(world):
    exclusive, empty = start_exclusive(world), submit_on_empty_lease(world)
    world.step("empty")
    world.wait(100)
    lease = empty.lease
    assert lease.state is LeaseState.BLOCKED and not lease.size_bytes
    world.finish()
    assert exclusive.outcome == empty.outcome == "ok" and not empty.restarts and not lease.had_co_tenants


def test_a_task_on_an_empty_lease_does_not_grow_on_a_programs_other_device(world):
    world.join("second")
    program = world.submit(script("program", 1, terms={"devices": 2, "external": True}))
    world.settle()
    empty = submit_on_empty_lease(world, allowed=frozenset([program.lease.other_devices[0].workers[0].id]))
    world.step("empty")
    assert empty.lease.state is LeaseState.BLOCKED
    world.finish()
    assert empty.outcome == "ok"


def test_an_exclusive_task_does_not_start_beside_an_empty_lease_that_has_grown(world):
    submit_on_empty_lease(world)
    world.step()
    exclusive = start_exclusive(world)
    assert world.running_keys() == {"empty"} and exclusive.task.wait_reason == "exclusive"


@pytest.mark.parametrize(("waits_as", "secedes"), [(Activity.WAITING, False), (Activity.BUSY, True)])
def test_an_exclusive_task_gives_way_to_the_growth_that_it_waits_for(world, waits_as, secedes):
    exclusive = start_exclusive(world, awaits="empty", waits_as=waits_as, secedes=secedes)
    lease, empty = exclusive.lease, submit_on_empty_lease(world)
    world.step("empty")
    world.finish()
    assert exclusive.outcome == empty.outcome == "ok" and lease.had_co_tenants


def test_an_exclusive_lease_is_taken_back_if_the_task_that_it_shuts_out_has_taken_its_thread():
    world = World()
    node = world.join(threads=1)
    exclusive = world.submit(script("exclusive", 8, duration_s=0.01, terms={"exclusive": True}))
    empty = submit_on_empty_lease(world)
    world.decide()
    node.orders.reverse()  # as when the first one's inputs are late
    world.finish()
    assert exclusive.outcome == empty.outcome == "ok"


def test_an_empty_lease_overflows_beside_an_exclusive_task_that_may_be_waiting_for_its_lock(world):
    exclusive = start_exclusive(world)
    submit_on_empty_lease(world)
    world.step("empty")
    world.placement.observed(exclusive.lease, Activity.IDLE, None, world.now_s)
    world.wait(11)
    world.step("empty")
    assert world.running_keys() == {"exclusive"}


def test_a_first_task_that_is_quiet_while_its_library_loads_keeps_its_slot_for_a_while():
    world = World()
    world.join(backend="cuda", meters_tasks=True)
    loading = world.submit(Script("loading", (0,), awaits="second", waits_as=Activity.IDLE))
    second = world.submit(Script("second", (0,)))
    world.step("loading")
    world.step("loading")
    world.wait(10)
    assert loading.lease.activity is Activity.IDLE and second.lease is None
    world.finish()
    assert loading.outcome == second.outcome == "ok"
