"""A task that lacks only what its worker is about to free starts there without word from the scheduler."""

import pytest

from gpuflow.placement import Policy, Promote, Spill
from tests.placement.world import MB, World, script

SOON_S = 0.1


@pytest.fixture
def world():
    world = World(Policy(stall_timeout_s=20, stands_by=True))
    world.node = world.join()
    yield world
    world.finish()
    world.placement.ledger.validate()


def end_unheard(world, key):
    """The worker goes on alone: no report reaches the scheduler."""
    run = next(run for run in world.node.running if run.script.key == key)
    while run in world.node.running:
        assert world.advance(world.node, run)
    world.start_next(world.node)


def test_it_takes_over_the_memory_of_a_task_that_ends(world):
    _, second, third = (world.submit(script(key, 150, duration_s=SOON_S)) for key in "abc")
    world.settle()
    assert world.running_keys() == {"a"} and second.lease.standby and third.lease is None
    end_unheard(world, "a")
    assert world.running_keys() == {"b"}
    world.settle()
    assert (second.lease.first_bytes, second.task.wait_reason) == (150 * MB, "memory")
    assert third.lease.standby and world.node.worker.room_bytes >= 0


def test_it_takes_the_place_of_one_of_its_kind(world):
    world.placement.sharing.set_limit(("host", None), "kind", 1)
    _, second = (world.submit(script(key, 1, duration_s=SOON_S)) for key in "ab")
    world.submit(script("other", 1, duration_s=SOON_S, kind="other"))
    world.settle()
    end_unheard(world, "other")
    assert world.running_keys() == {"a"}
    end_unheard(world, "a")
    assert world.running_keys() == {"b"} and second.task.wait_reason == "interference"


def test_a_lower_limit_is_reached(world):
    world.placement.sharing.set_limit(("host", None), "kind", 3)
    for number in range(12):
        world.submit(script(f"t{number}", 1, duration_s=SOON_S))
    world.settle()
    world.placement.sharing.set_limit(("host", None), "kind", 1)
    for _ in range(4):
        end_unheard(world, min(world.running_keys()))
        world.settle()
    assert len(world.running_keys()) == 1


def test_it_does_not_start_in_room_that_a_result_has_kept(world):
    world.submit(script("a", 150, duration_s=SOON_S, output_bytes=100 * MB))
    world.submit(script("b", 150, duration_s=SOON_S))
    world.settle()
    end_unheard(world, "a")
    assert not world.running_keys()
    world.settle()
    assert world.running_keys() == {"b"} and "a" not in world.node.stored


def test_it_takes_over_a_released_result_without_a_spill(world):
    world.node.stored["old"] = 150 * MB
    world.report(world.node)
    world.settle()
    world.release(world.node, "old")
    task = world.submit(script("a", 100))
    world.decide()
    while world.node.orders:
        world.obey(world.node)
    world.settle()
    assert world.running_keys() == {"a"} and task.task.wait_reason is None
    assert not any(isinstance(each, Spill) for each in world.decisions)


def test_the_scheduler_promotes_it_if_the_room_came_first(world):
    world.submit(script("a", 150, duration_s=SOON_S))
    world.settle()
    end_unheard(world, "a")
    world.submit(script("b", 150, duration_s=SOON_S))
    world.settle()
    assert world.running_keys() == {"b"} and any(isinstance(each, Promote) for each in world.decisions)


def test_it_moves_on_when_the_task_before_it_is_late(world):
    _, second = (world.submit(script(key, 150, duration_s=SOON_S)) for key in "ab")
    world.settle()
    other = world.join("other")
    world.wait(0.5)
    assert second.lease.worker is other.worker


def test_none_stands_by_behind_a_long_task(world):
    _, second = (world.submit(script(key, 150, duration_s=5.0)) for key in "ab")
    world.wait(4)
    assert second.lease is None
    world.wait(0.95)
    assert second.lease.standby
