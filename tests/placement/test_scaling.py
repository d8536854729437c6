"""When a GPU gets more workers and gives them up, on a real `Placement` whose state is set by hand."""

import itertools

import pytest

from gpuflow.placement import Device, Estimate, Lease, Placement, Task, Worker
from gpuflow.placement.scaling import IDLE_S, Add, Retire, ScalingPolicy, WorkerGroup
from gpuflow.records import MemoryScope

MB = 10**6
CARD_BYTES = 1000 * MB
CONTEXT_BYTES = 50 * MB


class Node:
    def __init__(self, gpus=1, **facts):
        self.placement = Placement(self)
        self.scaling = ScalingPolicy(self.placement, self)
        self.scaling.note_cpu_share("train", 0.05)
        self._estimates, self._keys = {}, itertools.count()
        facts = {"most_count": 8, "cores": 8, **facts}
        devices = [Device(f"gpu{gpu}", CARD_BYTES, "cuda", context_bytes=CONTEXT_BYTES) for gpu in range(gpus)]
        self.groups = [WorkerGroup(self._join(device), **facts) for device in devices]
        self.group = self.groups[0]

    def estimate(self, task, device):
        return self._estimates[task.key]

    def transfer_s(self, size_bytes):
        return 0.0

    def add_worker(self):
        device = self.group.device
        self.group.added.append(self._join(device))
        self.placement.set_capacity(device, device.capacity_bytes - CONTEXT_BYTES)
        return self.group.added[-1]

    def run(self, size_mb, seconds=10.0, worker=None):
        task = self._task(size_mb, seconds)
        lease = Lease(task, worker or self.group.first, size_mb * MB, self._estimates[task.key])
        self.placement.ledger.grant(lease, lease.size_bytes, 0.0)
        self.placement.started(lease, 0.0)
        return lease

    def queue(self, sizes_mb, seconds=10.0, reason="opaque", **terms):
        for size_mb in sizes_mb:
            task = self._task(size_mb, seconds, **terms)
            self.placement.pending.add(task)
            task.wait_reason = self.placement.pending.queue_of(task).reason = reason

    def decide(self, now_s=0.0):
        return self.scaling.decide(self.groups, now_s)

    def added_count(self, now_s=0.0):
        return sum(isinstance(change, Add) for change in self.decide(now_s))

    def stall(self):
        self.placement.is_stalled = lambda device: True

    def _join(self, device):
        worker = Worker(f"w{len(self.placement.ledger.workers)}", device, 8)
        self.placement.add_worker(worker)
        return worker

    def _task(self, size_mb, seconds, **terms):
        task = Task(next(self._keys), "train", **terms)
        self._estimates[task.key] = Estimate(size_mb * MB, size_mb * MB, seconds, is_per_process=True)
        return task


def busy_node(size_mb=100, seconds=10.0, **facts):
    node = Node(**facts)
    for group in node.groups:
        node.run(size_mb, seconds, group.first)
    return node


@pytest.mark.parametrize(("size_mb", "count"), [(100, 3), (290, 2), (310, 1), (470, 1), (480, 0), (900, 0)])
def test_as_many_start_at_once_as_fit_with_a_context_each(size_mb, count):
    node = busy_node(size_mb)
    node.queue([size_mb] * 20)
    assert node.added_count() == count


def test_mixed_short_tasks_on_two_cores_get_workers_for_the_small_ones():
    node = busy_node(350, 1.5, cores=2)
    node.queue([100 + 500 * (7 * place % 23) // 22 for place in range(23)], 1.5)
    assert node.added_count() == 3


def test_contexts_come_first_out_of_what_a_stated_capacity_leaves():
    node = busy_node(240, spare_bytes=3 * CONTEXT_BYTES)
    node.queue([240] * 20)
    assert node.added_count() == 3


@pytest.mark.parametrize(("shares", "count"), [([1.0], 1), ([0.6], 2), ([1.0, 0.1], 3), ([], 1)])
def test_cores_are_judged_by_how_busy_the_tasks_keep_them(shares, count):
    node = busy_node(cores=2)
    node.scaling = ScalingPolicy(node.placement, node)
    for share in shares:
        node.scaling.note_cpu_share("train", share)
    node.queue([100] * 20)
    assert node.added_count() == count


@pytest.mark.parametrize(
    "terms",
    [
        {"reason": "memory"},
        {"reason": "interference"},
        {"reason": "threads"},
        {"external": True},
        {"allowed": frozenset({"w0"})},
        {"resources": {"GPU": 1}},
        {"exclusive": True},
    ],
    ids=str,
)
def test_none_is_added_for_tasks_that_it_could_not_start(terms):
    node = busy_node()
    node.queue([100] * 20, **terms)
    assert node.decide() == []


@pytest.mark.parametrize(("tasks", "seconds", "count"), [(20, 0.1, 0), (2, 1.0, 0), (1, 600.0, 1), (5000, 0.1, 3)])
def test_none_is_added_for_work_that_will_be_over_before_it_has_started(tasks, seconds, count):
    node = busy_node(seconds=seconds)
    node.queue([100] * tasks, seconds)
    assert node.added_count() == count


def test_an_unknown_kind_gets_workers_once_it_has_run_for_a_while_and_has_shown_that_it_needs_them():
    node = Node()
    probe = node.run(100)
    node.queue([100] * 2)
    node.estimate, probe.estimate = lambda task, device: None, None
    assert node.added_count(30.0) == 0
    node.placement.set_scope(probe, MemoryScope.PROCESS)
    assert [node.added_count(now_s) for now_s in (0.0, 0.5, 30.0)] == [0, 0, 2]


@pytest.mark.parametrize(
    ("facts", "count"),
    [({"starting_count": 2}, 1), ({"starting_count": 3}, 0), ({"most_count": 2}, 1), ({"is_short_of_ram": True}, 0)],
    ids=str,
)
def test_a_group_keeps_to_its_bounds(facts, count):
    node = busy_node(**facts)
    node.queue([100] * 20)
    assert node.added_count() == count


def test_none_is_added_beside_an_idle_one():
    node = busy_node()
    worker = node.add_worker()
    node.queue([50] * 40)
    assert node.added_count() == 0
    node.run(50, worker=worker)
    assert node.added_count() == 6


def test_few_tasks_are_spread_over_the_gpus():
    node = busy_node(seconds=600.0, gpus=2)
    node.queue([100] * 2, 600.0)
    assert [change.group for change in node.decide()] == node.groups


def test_none_is_added_just_ahead_of_a_task_that_needs_its_room():
    node = busy_node()
    node.queue([990, *[100] * 20])
    assert node.decide() == []


def test_an_added_worker_is_retired_once_it_has_long_been_idle():
    node = Node()
    idle, used, busy, pinned = (node.add_worker() for _ in range(4))
    node.run(100, worker=busy)
    node.group.pinned.add(pinned)
    assert node.decide() == []
    node.scaling.note_used(used.id, IDLE_S / 2)
    assert node.decide(IDLE_S - 1) == []
    assert node.decide(IDLE_S) == [Retire(idle)]


def test_idle_workers_are_retired_when_ram_is_short():
    node = Node(is_short_of_ram=True)
    idle, busy = node.add_worker(), node.add_worker()
    node.run(100, worker=busy)
    assert node.decide() == [Retire(idle)]


@pytest.mark.parametrize(("size_mb", "count"), [(850, 0), (880, 1), (940, 2), (1000, 3), (1001, 0)])
def test_those_whose_contexts_keep_a_task_out_are_retired_the_idle_first(size_mb, count):
    node = Node()
    busy, *idle = (node.add_worker() for _ in range(3))
    node.run(100, worker=busy)
    node.queue([size_mb], reason="memory")
    retirements = node.decide()
    assert retirements == [Retire(worker) for worker in [*idle, busy][:count]]
    node.group.retiring.update(change.worker for change in retirements)
    assert node.decide() == []


def test_idle_workers_are_retired_at_a_dead_end_that_lasts():
    node = Node()
    idle = node.add_worker()
    node.stall()
    assert [node.decide(now_s) for now_s in (0.0, 0.5, 1.0)] == [[], [], [Retire(idle)]]


def test_none_is_retired_for_a_task_that_fits_another_gpu():
    node = Node(gpus=2)
    node.add_worker()
    node.queue([990], reason="memory")
    assert node.decide() == []


def test_a_task_that_outgrows_the_room_keeps_its_own_worker_while_others_can_go():
    node = Node()
    own, other = node.add_worker(), node.add_worker()
    node.placement.blocked(node.run(100, worker=own), 100 * MB, 990 * MB, 0.0)
    node.stall()
    assert node.decide() == [Retire(other)]


def test_a_restartable_task_that_fits_only_on_the_first_worker_is_moved_there_and_left_alone():
    node = Node()
    worker = node.add_worker()
    lease = node.run(100, worker=worker)
    node.placement.blocked(lease, 100 * MB, 990 * MB, 0.0)
    node.stall()
    assert node.decide() == node.decide(1.0) == []
    lease.task.restartable = True
    assert node.decide(1.0) == [Retire(worker, abandons_task=True)]

    del node.placement.is_stalled
    node.placement.remove_worker(node.group.added.pop())
    node.placement.set_capacity(node.group.device, CARD_BYTES)
    node.run(100)
    node.queue([100] * 20)
    node.placement.pending.add(lease.task)
    assert node.added_count() == 0
    node.placement.withdraw(lease.task.key)
    assert node.added_count() == 3
