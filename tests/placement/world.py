"""Scripted workers around a real `Placement`. Orders and reports wait in queues, so that they can race."""

from collections import deque
from dataclasses import dataclass, field

from gpuflow.cluster.protocol import GrantLease
from gpuflow.cluster.standby import StandbyGate
from gpuflow.placement import (
    Activity,
    Device,
    Estimate,
    Fail,
    Grant,
    Grow,
    Lease,
    Overflow,
    Placement,
    Policy,
    Promote,
    Refuse,
    Restart,
    Restore,
    Revoke,
    Spill,
    Spillable,
    Task,
    Trim,
    Worker,
)
from gpuflow.placement import Node as Machine

MB = 10**6


@dataclass(eq=False)
class Script:
    """What a task really does."""

    key: str
    #: The bytes that it holds, step by step.
    steps: tuple[int, ...]
    estimate: Estimate | None = None
    kind: str = "kind"
    output_bytes: int = 0
    #: After its last step it waits for the task with this key to end.
    awaits: str | None = None
    waits_as: Activity = Activity.WAITING
    secedes: bool = False
    #: Keyword arguments of `Task`.
    terms: dict = field(default_factory=dict)

    #: "ok", "cancelled" or an error.
    outcome: object = None
    task: Task | None = None
    lease: Lease | None = None
    restarts: int = 0
    most_overflow_bytes: int = 0


@dataclass(eq=False)
class Run:
    script: Script
    lease: Lease
    limit_bytes: int
    standby: tuple | None = None
    held_bytes: int = 0
    overflow_bytes: int = 0
    step: int = 0
    is_blocked: bool = False
    is_waiting: bool = False
    has_seceded: bool = False


@dataclass(eq=False)
class Node:
    worker: Worker
    orders: deque = field(default_factory=deque)
    reports: deque = field(default_factory=deque)
    queued: list[Run] = field(default_factory=list)
    running: list[Run] = field(default_factory=list)
    stored: dict[str, int] = field(default_factory=dict)
    unspillable: set[str] = field(default_factory=set)
    reported: dict[str, int] = field(default_factory=dict)
    gate: StandbyGate = field(default_factory=StandbyGate)
    sent_bytes: int = 0

    @property
    def held_bytes(self):
        return sum(self.stored.values()) + sum(run.held_bytes for run in self.running)


class World:
    def __init__(self, policy=None):
        self.placement = Placement(self, policy or Policy(stall_timeout_s=20))
        self.now_s = 0.0
        self.nodes: dict[str, Node] = {}
        self.scripts: dict[str, Script] = {}
        self.results: dict[str, int] = {}
        self.decisions = []
        #: The devices on which a sampled task has passed its lease.
        self.overdrawn: set[str] = set()
        self._joined = 0
        #: What the workers that join have of their node.
        self.machine = Machine()

    def estimate(self, task, device):
        return self.scripts[task.key].estimate

    def transfer_s(self, size_bytes):
        return size_bytes / 1e9

    # The scheduler's side

    def join(self, device_id="gpu", capacity_bytes=200 * MB, threads=8, limit_bytes=None, allocation="", **device):
        self._joined += 1
        worker = Worker(f"w{self._joined}", Device(device_id, capacity_bytes, **device), threads, limit_bytes)
        worker.allocation, worker.node = allocation, self.machine
        self.placement.add_worker(worker)
        node = self.nodes[worker.id] = Node(worker)
        return node

    def lose(self, node):
        leases = list(node.worker.leases.values())
        del self.nodes[node.worker.id]
        self.placement.remove_worker(node.worker)
        for lease in leases:
            self._requeue(self.scripts[lease.task.key])

    def submit(self, script):
        self.scripts[script.key] = script
        script.terms.setdefault("priority", (0, len(self.scripts)))
        self._requeue(script)
        return script

    def cancel(self, script):
        script.outcome = "cancelled"
        if (lease := script.lease) is None:
            self.placement.withdraw(script.key)
        else:
            self.placement.cancelled(lease)
            self.nodes[lease.worker.id].orders.append(Revoke(lease))

    def decide(self):
        decisions = self.placement.decide(self.now_s)
        self.decisions += decisions
        for decision in decisions:
            match decision:
                case Grant(lease):
                    script = self.scripts[lease.task.key]
                    assert script.lease is None and script.outcome is None and lease.worker.accepting
                    script.lease = lease
                    limit_bytes = lease.size_bytes + (lease.standby.lacks_bytes if lease.standby else 0)
                    self.nodes[lease.worker.id].orders.append(Run(script, lease, limit_bytes, lease.standby))
                case Promote(lease):
                    self.nodes[lease.worker.id].orders.append(decision)
                case Grow(lease):
                    self.nodes[lease.worker.id].orders.append((lease, lease.size_bytes))
                case Overflow(lease) | Restore(lease) | Trim(lease) | Revoke(lease) | Restart(lease) | Refuse(lease):
                    self.nodes[lease.worker.id].orders.append(decision)
                case Spill(worker):
                    self.nodes[worker.id].orders.append(decision)
                case Fail(task, error):
                    script = self.scripts[task.key]
                    assert script.lease is None
                    script.outcome = script.outcome or error
        return decisions

    def hear(self, node):
        """Deliver one report."""
        stored, act, promoted = node.reports.popleft()
        arrived, left = stored.keys() - node.reported.keys(), node.reported.keys() - stored.keys()
        node.reported = stored
        self.placement.set_resident(node.worker, sum(stored.values()), arrived, left)
        act()
        if promoted:
            self.placement.promoted(promoted, self.now_s)

    def _requeue(self, script):
        script.lease = None
        if script.outcome is None:
            script.task = Task(script.key, script.kind, **script.terms)
            self.placement.submit(script.task, self.now_s)

    def _close(self, run, outcome=None, *, device_refused=False):
        script, lease = run.script, run.lease
        if device_refused:
            self.placement.observed(lease, Activity.BUSY, script.steps[run.step], self.now_s)
            outcome = self.placement.out_of_memory(lease, "out of memory")
        self.placement.ended(lease, self.now_s, lease.work_s(self.now_s) if outcome == "ok" else None)
        script.outcome = script.outcome or outcome
        if script.outcome == "ok" and script.output_bytes:
            self.results[script.key] = script.output_bytes
        self._requeue(script)

    # A worker's side

    def report(self, node, act=lambda: None):
        change_bytes = sum(node.stored.values()) - node.sent_bytes
        node.sent_bytes += change_bytes
        lease_id = node.gate.promote(change_bytes, may_promote=not any(run.is_blocked for run in node.running))
        promoted = next((run.lease for run in node.queued if run.lease.id == lease_id), None)
        node.reports.append((dict(node.stored), act, promoted))

    def release(self, node, key):
        """The scheduler knows of it at once, and the worker in order with the other orders."""
        self.placement.released(node.worker, key, node.stored[key])
        node.orders.append(key)

    def obey(self, node):
        """Carry out one order."""
        order = node.orders.popleft()
        if isinstance(order, Run):
            node.queued.append(order)
            if order.standby:
                terms = GrantLease(order.script.key, order.lease.id, order.limit_bytes)
                node.gate.hold(terms._replace(kind=order.script.kind, standby=order.standby))
            return
        if isinstance(order, str):
            if not any(order in run.lease.task.inputs for run in node.running):
                node.stored.pop(order, None)
            self.report(node)
            return
        if isinstance(order, Spill):
            self._spill(node, order)
            return
        lease = order[0] if isinstance(order, tuple) else order.lease
        run = next((run for run in node.queued + node.running if run.lease is lease), None)
        match order:
            case Revoke() if run in node.queued:
                node.queued.remove(run)
                node.gate.open(lease.id)
                self.report(node, lambda: self._close(run))
            case Promote():
                node.gate.open(lease.id)
            case _ if run not in node.running:
                pass
            case (_, limit_bytes):
                run.limit_bytes, run.is_blocked = limit_bytes, False
            case Overflow(_, limit_bytes):
                run.overflow_bytes = run.script.steps[run.step] - run.held_bytes
                assert run.is_blocked and 0 < run.overflow_bytes <= limit_bytes
                run.script.most_overflow_bytes = max(run.script.most_overflow_bytes, run.overflow_bytes)
                run.step, run.is_blocked = run.step + 1, False
            case Restore(_, limit_bytes):
                run.limit_bytes = run.limit_bytes if run.is_blocked else limit_bytes
            case Trim(_, floor_bytes):
                run.limit_bytes = max(run.held_bytes, min(floor_bytes, run.limit_bytes))
                size_bytes = None if run.is_blocked else run.limit_bytes
                self.report(node, lambda: self.placement.trimmed(lease, size_bytes))
            case Restart():
                assert run.is_blocked and lease.task.restartable
                run.script.restarts += 1
                self._end(node, run, None)
            case Refuse(_, error):
                self._end(node, run, error)

    def start_next(self, node):
        run = next((run for run in node.queued if not node.gate.holds(run.script.key)), None)
        if not run or sum(not run.has_seceded for run in node.running) >= node.worker.threads:
            return False
        node.queued.remove(run)
        node.running.append(run)
        node.stored.update(run.lease.awaited_inputs)
        self.report(node, lambda: self.placement.started(run.lease, self.now_s))
        return True

    def advance(self, node, run):
        """Let a running task take its next step. Returns whether it could."""
        script, lease = run.script, run.lease
        if run.is_blocked:
            return False
        if run.step < len(script.steps):
            self._allocate(node, run, script.steps[run.step])
        elif script.awaits and not getattr(self.scripts.get(script.awaits), "outcome", None):
            if run.is_waiting:
                return False
            run.is_waiting, run.has_seceded = True, script.secedes
            if script.secedes:
                self.report(node, lambda: self.placement.seceded(lease))
            self.report(node, lambda: self.placement.observed(lease, script.waits_as, max(script.steps), self.now_s))
        else:
            if script.output_bytes and not run.overflow_bytes:
                node.stored[script.key] = script.output_bytes
            self._end(node, run, "ok")
        return True

    def _allocate(self, node, run, total_bytes):
        lease, held_bytes, device = run.lease, run.held_bytes, node.worker.device
        if run.overflow_bytes:
            overflow_bytes = run.overflow_bytes = min(run.overflow_bytes, max(total_bytes - held_bytes, 0))
            self.report(node, lambda: self.placement.overflowed(lease, overflow_bytes, self.now_s))
        wanted_bytes = total_bytes - run.overflow_bytes
        if lease.is_sampled and wanted_bytes > lease.size_bytes:
            self.overdrawn.add(device.id)
        if wanted_bytes <= run.limit_bytes:
            run.held_bytes, run.step = wanted_bytes, run.step + 1
        elif not lease.is_sampled:
            run.limit_bytes, run.is_blocked = held_bytes, True
            self.report(node, lambda: self.placement.blocked(lease, held_bytes, wanted_bytes, self.now_s))
        elif not device.soft and self.held_bytes(device) - held_bytes + wanted_bytes > device.capacity_bytes:
            node.running.remove(run)
            self.report(node, lambda: self._close(run, device_refused=True))
        else:
            run.held_bytes = run.limit_bytes = wanted_bytes
            self.report(node, lambda: self.placement.overdrew(lease, wanted_bytes))

    def _end(self, node, run, outcome):
        node.running.remove(run)
        if not run.lease.task.external:
            node.gate.note_end(run.script.kind, run.limit_bytes)
        self.report(node, lambda: self._close(run, outcome))

    def _spill(self, node, order):
        pinned = {key for run in node.queued + node.running for key in run.lease.task.inputs}.union(
            order.keep, node.unspillable
        )
        spillable = Spillable.MAYBE
        for key in [key for key in node.stored if key not in pinned]:
            if sum(node.stored.values()) > order.target_bytes:
                del node.stored[key]
        if sum(node.stored.values()) > order.target_bytes:
            spillable = Spillable.NOTHING if order.thorough else Spillable.NO_RESULTS
        self.report(node, lambda: self.placement.spilled(node.worker, spillable, self.now_s))

    # Driving

    def held_bytes(self, device):
        return sum(self.nodes[worker.id].held_bytes for worker in device.workers)

    def settle(self):
        """Deliver everything and start what has a thread, while no task takes a step."""
        for _ in range(1000):
            moved = bool(self.decide())
            for node in self.nodes.values():
                moved |= bool(node.orders or node.reports)
                while node.orders:
                    self.obey(node)
                while self.start_next(node):
                    moved = True
                while node.reports:
                    self.hear(node)
            if not moved:
                return
        raise AssertionError(f"orders and reports go round for ever: {self._last_decisions()}")

    def wait(self, seconds):
        """Let time pass while no task takes a step."""
        until_s = self.now_s + seconds
        while self.now_s < until_s:
            self.settle()
            self.now_s = min(until_s, max(self.placement.next_decision_s or until_s, self.now_s + seconds / 200))
        self.settle()

    def step(self, *keys):
        """One step of each running task, or of those named. Returns whether any could take one."""
        self.settle()
        runs = [(node, run) for node in self.nodes.values() for run in node.running]
        moved = [self.advance(node, run) for node, run in runs if not keys or run.script.key in keys]
        self.settle()
        return any(moved)

    def running_keys(self):
        return {run.script.key for node in self.nodes.values() for run in node.running}

    def finish(self, patience_s=400):
        """Run until every task has an outcome and every lease is closed."""
        idle_s = 0.0
        for _ in range(5000):
            if not self.placement.ledger.leases and all(script.outcome for script in self.scripts.values()):
                return
            idle_s = 0.0 if self.step() else idle_s + (pause_s := min(0.1 + idle_s / 2, 3.0 + idle_s / 20))
            if idle_s > patience_s:
                break
            if self.placement.next_decision_s is not None:
                self.now_s += pause_s if idle_s else 0.1
        left = {key: s.task.wait_reason for key, s in self.scripts.items() if s.outcome is None}
        raise AssertionError(f"no progress: {left}, running {self.running_keys()}, last {self._last_decisions()}")

    def _last_decisions(self):
        return [type(decision).__name__ for decision in self.decisions[-6:]]


def script(key, *steps_mb, expected_mb="exact", duration_s=1.0, **fields):
    """Sizes are in MB. With `expected_mb` None, its kind is unknown."""
    steps = tuple(int(size * MB) for size in steps_mb)
    expected = max(steps) if expected_mb == "exact" else expected_mb and int(expected_mb * MB)
    return Script(key, steps, None if expected is None else Estimate(expected, expected, duration_s), **fields)
