"""A round's work does not grow with the number of kinds that wait."""

import random

import pytest

from gpuflow.placement import Estimate, Task
from gpuflow.placement.queues import PendingQueue
from tests.placement.world import MB, Script, World


class CountingWorld(World):
    estimate_count = 0

    def estimate(self, task, device):
        self.estimate_count += 1
        return super().estimate(task, device)


def submit(world, key, size_mb, **terms):
    estimate = Estimate(size_mb * MB, size_mb * MB, 0.01)
    return world.submit(Script(key, (size_mb * MB,), estimate, kind=key, terms=terms))


@pytest.mark.parametrize("size_mb", [30, 150], ids=["for a thread", "for memory"])
def test_a_round_looks_at_as_many_of_a_thousand_kinds_as_of_a_hundred(size_mb):
    def looks(kind_count):
        world = CountingWorld()
        world.join(threads=2)
        for number in range(kind_count):
            submit(world, f"task{number}", size_mb)
        world.decide()
        world.estimate_count = 0
        world.decide()
        return world.estimate_count

    assert looks(1000) == looks(100) > 0


def test_a_task_behind_many_blocked_kinds_is_found_and_its_successors_do_not_wait(world):
    for number in range(300):
        submit(world, f"blocked{number}", 1, resources={"licence": 1})
    world.decide()
    first = submit(world, "first", 1)
    world.decide()
    assert world.placement.next_decision_s <= 0.2
    world.now_s = world.placement.next_decision_s
    world.decide()
    second = submit(world, "second", 1)
    world.decide()
    assert first.lease and second.lease


def test_tasks_that_are_kept_to_other_workers_hide_none(world):
    for number in range(300):
        submit(world, f"elsewhere{number}", 1, allowed=frozenset())
    world.decide()
    free = submit(world, "free", 1)
    world.decide()
    assert free.lease


def test_a_walk_is_in_order_of_priority_whatever_has_come_and_gone():
    draw, pending, waiting = random.Random(0), PendingQueue(), {}
    for key in range(400):
        waiting[key] = Task(key, f"kind{draw.randrange(30)}", (draw.random(),))
        pending.add(waiting[key])
        if draw.random() < 0.4:
            pending.remove(waiting.pop(draw.choice(list(waiting))).key)
        assert [task for task, _ in pending.walk()] == sorted(waiting.values(), key=lambda task: task.priority)


def test_a_task_that_no_round_reached_does_not_get_another_kinds_reason():
    world = World()
    world.join().worker.resources = {"licence": 1}
    for number in range(14):
        submit(world, f"k{number}", 1, resources={"licence": 1})
    world.settle()
    plain = submit(world, "plain", 1)
    world.wait(1)
    assert "plain" in world.running_keys() and plain.task.wait_reason is None
