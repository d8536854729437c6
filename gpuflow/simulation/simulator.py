"""The event loop that stands in for Dask's scheduler and workers around a real `Placement`."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpuflow.errors import GpuflowError
from gpuflow.placement import (
    Activity,
    Device,
    Fail,
    Grant,
    Grow,
    Lease,
    Node,
    Overflow,
    Placement,
    Policy,
    Refuse,
    Restart,
    Restore,
    Revoke,
    Spill,
    Spillable,
    Trim,
    Worker,
)
from gpuflow.records import MemoryScope
from gpuflow.simulation.graph import Graph
from gpuflow.simulation.node import SimulatedAttempt, SimulatedWorker
from gpuflow.simulation.predictors import Informed, SimulatedTask
from gpuflow.simulation.workload import Machine, Result, Work, Workload

_NEVER = float("inf")
_UNLIMITED_BYTES = 2**60
#: Dask's scheduler sends tasks out one at a time, and spends about this long on each.
_DISPATCH_S = 0.0005
_BACKED_UP_SHARE = 0.05
#: In a cluster of so many devices, events within this share of a short task's run time are decided together; in a
#: smaller one, within less. Otherwise every one of its events would cost a round.
_MANY_DEVICES, _ROUND_SHARE = 100, 0.01
#: While nothing happens, the looks that placement asks for grow apart by this share of the time since.
_IDLE_SHARE = 0.1


class Simulator:
    def __init__(
        self, workload: Workload, machines: Sequence[Machine], predictor: Informed, policy: Policy | None = None
    ) -> None:
        self._workload, self._predictor, self._graph = workload, predictor, Graph(workload)
        self._placement, self._result = Placement(predictor, policy), Result()
        predictor.connect(self._placement.sharing)
        self._nodes: dict[Worker, SimulatedWorker] = {}
        for machine in machines:
            capacity_bytes = machine.capacity_bytes if predictor.is_metered else _UNLIMITED_BYTES
            device = Device(machine.name, capacity_bytes, machine.backend, machine.host, machine.model, machine.soft)
            device.meters_tasks = device.meters_programs = machine.backend == "cuda"
            device.computed_s = _NEVER  # a simulated task never polls for another
            worker = Worker(machine.name, device, machine.threads)
            if machine.node_limits and predictor.learns:  # stock Dask knows no such limits
                worker.node = Node(machine.host, *machine.node_limits)
            self._placement.add_worker(worker)
            self._nodes[worker] = SimulatedWorker(machine, worker, workload.slowdown)
        self._runs: dict[Lease, SimulatedAttempt] = {}
        #: The nodes that have each result, on the device or spilled.
        self._holders: dict[Work, dict[SimulatedWorker, None]] = defaultdict(dict)
        self._phases = iter(workload.phases)
        self._phase_left: set[Work] = set()
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._serials = itertools.count()
        self._now_s = self._changed_s = self._dispatched_s = 0.0
        self._decided_s, self._round_due_s = -_NEVER, _NEVER
        durations_s = sorted(work.duration_s for work in workload.works) or [0.0]
        self._round_s = _ROUND_SHARE * min(1.0, len(machines) / _MANY_DEVICES) * durations_s[len(durations_s) // 10]

    def run(self) -> Result:
        self._begin_phase()
        events, policy = self._events, self._placement.policy
        while self._graph.unsettled:
            if events and events[0][0] <= self._round_due_s:
                self._now_s, _, act, arguments = heapq.heappop(events)
                act(*arguments)
            elif events or self._round_due_s - self._changed_s < 100 * policy.stall_timeout_s:
                self._now_s = self._round_due_s
                self._decide()
            else:
                raise GpuflowError(f"the simulation stalled with {len(self._graph.unsettled)} tasks left")
        return self._result

    def _after(self, delay_s: float, act: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (self._now_s + delay_s, next(self._serials), act, arguments))

    def _wake(self) -> None:
        self._changed_s = self._now_s
        # A scheduler that is still sending out earlier tasks gains nothing by deciding at once.
        pause_s = max(self._round_s, _BACKED_UP_SHARE * (self._dispatched_s - self._now_s))
        self._round_due_s = min(self._round_due_s, max(self._now_s, self._decided_s + pause_s))

    # The script and the scheduler

    def _begin_phase(self) -> None:
        self._release([work for work in self._holders if not self._graph.is_needed(work)])
        while not self._phase_left and (phase := next(self._phases, None)):
            self._phase_left = self._graph.unsettled.intersection(phase.works)
            for work in phase.works:
                self._after(phase.pause_s + work.submitted_s, self._submit, work)

    def _submit(self, work: Work) -> None:
        if self._graph.submit(work):
            self._make_ready(work)

    def _make_ready(self, work: Work) -> None:
        nearby_bytes: dict[str, int] = {}
        for source in work.inputs:
            for node in self._holders.get(source, ()):
                nearby_bytes[node.worker.id] = nearby_bytes.get(node.worker.id, 0) + source.output_bytes
        task = SimulatedTask(
            work.key,
            work.kind,
            (0, work.rank, self._graph.position[work]),
            {source.key: source.output_bytes for source in work.inputs if source.output_bytes},
            nearby_bytes,
            declared_bytes=self._predictor.declared_bytes(work),
            devices=work.devices,
            external=work.is_per_process,  # a live run would start a worker process for it
            has_dependents=self._graph.is_needed(work),
            threads=work.threads,
            ram_bytes=work.ram_bytes,
            work=work,
        )
        self._placement.submit(task, self._now_s)
        self._wake()

    def _decide(self) -> None:
        now_s, trip_s = self._now_s, self._workload.trip_s
        self._decided_s, self._round_due_s = now_s, _NEVER
        for decision in self._placement.decide(now_s):
            match decision:
                case Grant(lease):
                    self._send(lease)
                case Grow(lease):
                    self._after(trip_s, self._grow, self._runs[lease], lease.size_bytes)
                case Overflow(lease):
                    self._after(trip_s, self._overflow, self._runs[lease])
                case Restore(lease, limit_bytes):
                    self._runs[lease].limit_bytes = limit_bytes
                case Trim(lease, floor_bytes):
                    self._after(trip_s, self._trim, self._runs[lease], floor_bytes)
                case Revoke(lease):
                    self._after(trip_s, self._revoke, self._runs[lease])
                case Restart(lease):
                    self._after(trip_s, self._end, self._runs[lease], "restarted")
                case Refuse(lease, error):
                    self._after(trip_s, self._end, self._runs[lease], "oom", error)
                case Spill(worker, target_bytes, keep, thorough):
                    self._spill(self._nodes[worker], target_bytes, keep, thorough)
                case Fail(SimulatedTask(work=work), error):
                    self._fail(work, error)
        if (wanted_s := self._placement.next_decision_s) is not None:
            least_s = max(self._round_s, _IDLE_SHARE * (now_s - self._changed_s))
            self._round_due_s = min(self._round_due_s, max(wanted_s, now_s + least_s))

    def _send(self, lease: Lease) -> None:
        assert isinstance(lease.task, SimulatedTask)
        node, work = self._nodes[lease.worker], lease.task.work
        limit_bytes = lease.size_bytes if self._predictor.is_metered and work.devices != 0 else _UNLIMITED_BYTES
        time_factor = node.machine.time_factor(work) if node.machine.time_factor else 1.0
        run = self._runs[lease] = SimulatedAttempt(work, lease, node, limit_bytes, time_factor)
        missing_bytes = sum(source.output_bytes for source in work.inputs if source not in node.stored)
        fetch_s = self._predictor.transfer_s(missing_bytes) if missing_bytes else 0.0
        self._dispatched_s = max(self._dispatched_s + _DISPATCH_S, self._now_s)
        self._after(self._dispatched_s - self._now_s + self._workload.trip_s + fetch_s, self._arrive, run)

    def _fail(self, work: Work, error: Exception) -> None:
        lost, unneeded = self._graph.fail(work)
        self._result.errors[work.key] = str(error)
        self._result.skipped += len(lost) - 1
        self._settled(lost, unneeded)

    def _settled(self, works: Iterable[Work], unneeded: Iterable[Work]) -> None:
        self._result.makespan_s = self._now_s
        self._release(unneeded)
        if self._phase_left:
            self._phase_left.difference_update(works)
            if not self._phase_left:
                self._begin_phase()
        self._wake()

    def _release(self, results: Iterable[Work]) -> None:
        for result in results:
            for node in self._holders.pop(result, ()):
                node.drop(result)
                self._placement.set_resident(node.worker, node.stored_bytes, left=[result.key])

    # The workers

    def _arrive(self, run: SimulatedAttempt) -> None:
        if run.lease in self._runs:
            run.node.queued.append(run)
            run.node.advance(self._now_s)
            self._carry_on(run.node)

    def _carry_on(self, node: SimulatedWorker) -> None:
        """Fill the idle threads and plan the node's next event. It must have been advanced to now."""
        while node.queued and len(node.running) < node.worker.threads:
            run = node.queued.popleft()
            node.enter(run, self._now_s)
            self._keep(node, run.work.inputs)
            self._placement.started(run.lease, self._now_s)
            if not run.lease.is_sampled:
                scope = MemoryScope.PROCESS if run.work.is_per_process else MemoryScope.THREAD
                self._placement.set_scope(run.lease, scope)
            self._result.most_running = max(self._result.most_running, len(node.running))
            if run.lease.pattern:
                self._wake()
        node.set_paces()
        self._plan(node)

    def _plan(self, node: SimulatedWorker) -> None:
        due_s, run = node.next_due()
        node.planned = (due_s, run) if run else None
        if run:
            self._after(due_s - self._now_s, self._reach, node, node.planned)

    def _reach(self, node: SimulatedWorker, plan: tuple[float, SimulatedAttempt]) -> None:
        """A task has come to its next allocation, or to its end."""
        if plan is not node.planned:
            return
        run, work = plan[1], plan[1].work
        node.advance(self._now_s)
        if run.next_step == len(work.usage):
            self._end(run, "ok")
        elif (size_bytes := self._on_device(run, work.usage[run.next_step][1])) <= run.limit_bytes:
            self._hold(run, size_bytes)
        elif not run.lease.is_sampled:
            run.blocked_at_s, run.limit_bytes = self._now_s, run.held_bytes
            self._placement.blocked(run.lease, run.held_bytes, size_bytes, self._now_s)
            self._wake()
            self._carry_on(node)
        elif node.machine.soft or node.used_bytes - run.held_bytes + size_bytes <= node.machine.capacity_bytes:
            run.limit_bytes = size_bytes
            self._placement.overdrew(run.lease, size_bytes)
            self._placement.observed(run.lease, Activity.BUSY, size_bytes, self._now_s)
            self._hold(run, size_bytes)
        else:
            self._placement.observed(run.lease, Activity.BUSY, size_bytes, self._now_s)
            self._end(run, "oom", self._placement.out_of_memory(run.lease, "the device refused an allocation"))

    def _on_device(self, run: SimulatedAttempt, total_bytes: int) -> int:
        """What a task frees is taken to be its latest blocks, which are those that overflowed."""
        if run.overflow_bytes:
            run.overflow_bytes = min(run.overflow_bytes, max(total_bytes - run.held_bytes, 0))
            self._placement.overflowed(run.lease, run.overflow_bytes, self._now_s)
        return total_bytes - run.overflow_bytes

    def _hold(self, run: SimulatedAttempt, size_bytes: int) -> None:
        node, result = run.node, self._result
        node.hold(run, size_bytes)
        result.peak_bytes = max(result.peak_bytes, node.pinned_bytes)
        if node.pinned_bytes > node.machine.capacity_bytes and not (node.machine.soft or run.has_overfilled):
            run.has_overfilled, result.overflows = True, result.overflows + 1
        self._plan(node)

    def _grow(self, run: SimulatedAttempt, limit_bytes: int) -> None:
        run.limit_bytes = limit_bytes
        self._result.growths += 1
        self._resume(run)

    def _overflow(self, run: SimulatedAttempt) -> None:
        self._result.slowed += not run.overflow_bytes
        run.overflow_bytes = run.work.usage[run.next_step][1] - run.held_bytes
        self._resume(run)

    def _resume(self, run: SimulatedAttempt) -> None:
        assert run.blocked_at_s is not None
        run.node.advance(self._now_s)
        run.stalled_s += self._now_s - run.blocked_at_s
        run.blocked_at_s = None
        self._carry_on(run.node)

    def _trim(self, run: SimulatedAttempt, floor_bytes: int) -> None:
        if run.lease in self._runs:
            before_bytes, run.limit_bytes = run.limit_bytes, max(run.held_bytes, min(floor_bytes, run.limit_bytes))
            self._placement.trimmed(run.lease, run.limit_bytes if run.blocked_at_s is None else None)
            if run.limit_bytes < before_bytes:
                self._wake()

    def _revoke(self, run: SimulatedAttempt) -> None:
        if run.started_s is None:
            if run in run.node.queued:
                run.node.queued.remove(run)
            del self._runs[run.lease]
            self._placement.ended(run.lease, self._now_s)
            self._make_ready(run.work)

    def _end(self, run: SimulatedAttempt, status: str, error: Exception | None = None) -> None:
        node, work, lease, now_s, result = run.node, run.work, run.lease, self._now_s, self._result
        node.advance(now_s)
        node.leave(run, now_s)
        del self._runs[lease]
        if self._predictor.learns:
            self._predictor.observe(run.row(status, now_s), lease.worker.device.hardware)
        self._placement.ended(lease, now_s, lease.work_s(now_s) if status == "ok" else None)
        if status == "ok":
            result.finished += 1
            if lease.task.wait_reason:
                result.wait_reasons[lease.task.wait_reason] += 1
            if work.kept_bytes:
                node.keep_for_good(work.kept_bytes)
                self._placement.set_resident(node.worker, node.stored_bytes)
            self._keep(node, [work])
            ready, unneeded = self._graph.finish(work)
            for dependent in ready:
                self._make_ready(dependent)
            self._settled([work], unneeded)
        elif error:
            self._fail(work, error)
        else:
            result.restarts += 1
            self._make_ready(work)
        self._carry_on(node)

    def _keep(self, node: SimulatedWorker, results: Sequence[Work]) -> None:
        if results := [result for result in results if result.output_bytes]:
            for result in results:
                node.store(result)
                self._holders[result][node] = None
            self._placement.set_resident(node.worker, node.stored_bytes, [result.key for result in results])

    def _spill(self, node: SimulatedWorker, target_bytes: int, keep: Iterable[object], thorough: bool) -> None:
        evicted = node.spill(target_bytes, set(keep))
        size_bytes = sum(result.output_bytes for result in evicted)
        self._result.spilled_bytes += size_bytes
        dry = Spillable.NOTHING if thorough else Spillable.NO_RESULTS
        spillable = Spillable.MAYBE if node.stored_bytes <= target_bytes else dry

        def report() -> None:
            left = [result.key for result in evicted if result not in node.stored]
            self._placement.set_resident(node.worker, node.stored_bytes, left=left)
            self._placement.spilled(node.worker, spillable, self._now_s)
            self._wake()

        self._after(self._workload.trip_s + (self._predictor.transfer_s(size_bytes) if size_bytes else 0.0), report)
