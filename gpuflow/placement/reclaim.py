"""Getting memory back by trims, spills and revocations, and telling when waiting for it is in vain."""

import enum
import heapq
from collections.abc import Hashable, Iterable, Mapping

from gpuflow.errors import DoesNotFit, Stalled
from gpuflow.placement.events import Decision, Revoke, Spill, Trim
from gpuflow.placement.filters import describe_need, larger_worker
from gpuflow.placement.ledger import Ledger
from gpuflow.placement.state import (
    Device,
    Lease,
    LeaseState,
    Policy,
    RetryState,
    Spillable,
    Task,
    TrimState,
    Worker,
    leases_of,
)
from gpuflow.units import format_seconds, format_size

#: Each task that already overflows on a busy device makes the next one wait this many times as long.
_TIMEOUT_GROWTH = 4
#: An error that named more would not be read.
_HOLDERS_NAMED = 5


#: A lease this far above its pattern is trimmed. If the task still holds the memory, that is tried again after this
#: share of its run time so far.
_TOLERANCE = 1.1
_RETRY_SHARE = 0.04
#: These keep a very short task or step from waking the scheduler without pause.
_LEAST_RETRY_S = 0.01
_LEAST_STEP_S = 0.001


#: After this many out-of-memory errors beside co-tenants, a task runs alone.
_TRIES_WITH_CO_TENANTS = 2
#: A task that had all of a device but this share has had its chance there.
_NEGLIGIBLE_SHARE = 0.05
#: Where a kind's first lease starts between its likely peak (0) and its upper bound (1), and what a deadlock adds.
_FIRST_SAFETY_MARGIN = 0.1
_SAFETY_MARGIN_PER_DEADLOCK = 0.3


class Prospect(enum.Enum):
    #: Memory is on its way back.
    COMING = enum.auto()
    #: Only tasks that are stuck or blocked hold what is missing.
    HELD = enum.auto()
    #: No other task holds anything, and nothing more can be spilled.
    EXHAUSTED = enum.auto()


class Reclaimer:
    """Makes room on a full device without losing work, and tells when nothing can."""

    def __init__(self, ledger: Ledger, policy: Policy, decisions: list[Decision]) -> None:
        self._ledger, self._policy, self._decisions = ledger, policy, decisions
        #: By device: when it was found at a dead end. An entry lasts while each round finds that again.
        self._stalled_since_s: dict[str, float] = {}
        self._still_stalled: dict[str, float] = {}

    def begin_round(self) -> None:
        self._stalled_since_s, self._still_stalled = self._still_stalled, {}

    def is_stalled(self, device: Device) -> bool:
        return device.id in self._still_stalled

    def keep_stall(self, device: Device) -> None:
        if (since_s := self._stalled_since_s.get(device.id)) is not None:
            self._still_stalled[device.id] = since_s

    def stalled_s(self, device: Device, now_s: float) -> float:
        """Note a dead end, and return how long it has lasted."""
        since_s = self._still_stalled[device.id] = self._stalled_since_s.get(device.id, now_s)
        return now_s - since_s

    def make_room(self, worker: Worker, need_bytes: int, task: Task, now_s: float) -> Prospect:
        """Trim, spill and take back unstarted leases, as far as waiting alone will not give that much room."""
        contenders = worker.contenders(need_bytes)
        others, quiet = self._holders(worker, need_bytes, task, now_s)
        progressing = [lease for lease in others if lease.is_progressing(now_s) and lease not in quiet]
        for lease in others:
            # A task that has only just gone quiet may be starved of the processor, and soon need again what it had.
            is_spared = progressing and lease.has_used_most and lease not in quiet
            is_idle = lease in quiet or lease.is_stuck(now_s)
            if is_idle and lease.trim is TrimState.NONE and not (is_spared or lease.is_sampled):
                self._ledger.begin_trim(lease)
                self._decisions.append(Trim(lease, 0))
        if not progressing:
            self.keep_stall(worker.device)  # a trim or a spill that is only tried again does not end it
        if any(lease.trim is TrimState.ASKED for lease in others) or any(
            contender.is_spilling for contender in contenders
        ):
            return Prospect.COMING

        short_bytes = need_bytes - worker.room_bytes
        # Left alone, results would push the tasks out until they ran one at a time.
        if 2 * sum(contender.resident_bytes for contender in contenders) < worker.reach_bytes:
            short_bytes -= sum(lease.size_bytes for lease in progressing if not lease.has_seceded)
        if short_bytes > 0 and self.spill(
            contenders, short_bytes, {worker: task.inputs}, now_s, thorough=not progressing
        ):
            return Prospect.COMING
        if progressing:
            return Prospect.COMING
        unstarted = [lease for lease in others if lease.started_s is None]
        for lease in unstarted:
            self.revoke(lease)
        return Prospect.COMING if unstarted else Prospect.HELD if others else Prospect.EXHAUSTED

    def spill(
        self,
        workers: list[Worker],
        size_bytes: int,
        keep: Mapping[Worker, Iterable[Hashable]],
        now_s: float,
        *,
        thorough: bool,
    ) -> bool:
        """Ask the fullest worker that may have something to give. Returns whether there was one."""
        known_dry = Spillable.NOTHING if thorough else Spillable.NO_RESULTS
        able = [w for w in workers if w.resident_bytes and w.spillable < known_dry]
        # Results are released without notice, so a dry worker is asked again now and then.
        for worker in workers:
            if worker.spillable and now_s - worker.spilled_at_s > self._policy.grace_s / 2:
                self._ledger.forget_spill_answer(worker)
        if not able:
            return False
        worker = max(able, key=lambda w: w.resident_bytes)
        self._ledger.begin_spill(worker)
        self._decisions.append(
            Spill(worker, max(0, worker.resident_bytes - size_bytes), tuple(keep.get(worker, ())), thorough)
        )
        return True

    def revoke(self, lease: Lease) -> None:
        if lease.state is LeaseState.GRANTED:
            self._ledger.revoke(lease)
            self._decisions.append(Revoke(lease))

    def is_wait_in_vain(self, worker: Worker, need_bytes: int, task: Task, prospect: Prospect, now_s: float) -> bool:
        """Whether a task that waits, after all that `make_room` could do, should overflow."""
        device, policy = worker.device, self._policy
        others, quiet = self._holders(worker, need_bytes, task, now_s)
        overflowing = [
            lease
            for lease in device.leases.values()
            if lease.overflow_bytes and lease.task is not task and lease.is_progressing(now_s) and lease not in quiet
        ]
        own_bytes = sum(lease.size_bytes for lease in worker.leases.values() if lease.task is task)
        lasting_bytes = sum(lease.size_bytes for lease in quiet if lease.trim is TrimState.DONE or lease.is_sampled)
        is_hopeless = lasting_bytes > 0 and own_bytes + need_bytes + lasting_bytes > worker.reach_bytes
        if is_hopeless and not overflowing:
            return True
        if prospect is not Prospect.COMING:
            stalled_s = self.stalled_s(device, now_s)
            others_could_leave = need_bytes - worker.room_bytes <= device.best_capacity_bytes - device.capacity_bytes
            has_own_overflow = any(ls.overflow_bytes for ls in worker.leases.values() if ls.task is task)
            # Added workers retire for it, and the last takes it to the first worker. That takes as long as it takes.
            may_move = task.restartable and len(device.workers) > 1
            return all(lease in quiet or lease.state is LeaseState.BLOCKED for lease in others) and (
                stalled_s >= (policy.stall_timeout_s if may_move else policy.grace_s)
                or has_own_overflow
                or not others_could_leave
            )
        timeout_s = policy.stall_timeout_s * _TIMEOUT_GROWTH ** len(overflowing)
        at_work = [lease for lease in others if lease.state is LeaseState.RUNNING and lease not in quiet]
        return bool(at_work) and all(lease.may_be_polling(timeout_s, now_s) for lease in at_work)

    def stall_error(self, worker: Worker, task: Task, total_bytes: int, now_s: float) -> Stalled | None:
        """At a dead end, for memory that cannot overflow: the error, once waiting has had its chance."""
        if (waited_s := self.stalled_s(worker.device, now_s)) < self._policy.stall_timeout_s:
            return None
        holders = [ls for ls in worker.device.leases.values() if ls.task is not task and ls.holds_memory]
        return Stalled(
            f"{describe_need(task, total_bytes)} that cannot overflow, and nothing has moved for "
            f"{format_seconds(waited_s)}: {self._describe_usage(worker, holders)}"
        )

    def has_lost_its_threads(self, worker: Worker, now_s: float) -> bool:
        """Whether each is held by a task that waits, perhaps for the very task that needs one."""
        return worker.threads <= sum(
            not lease.has_seceded and lease.is_stuck(now_s) and lease.has_gone_quiet(self._policy, now_s)
            for lease in worker.leases.values()
        )

    def _holders(self, worker: Worker, need_bytes: int, task: Task, now_s: float) -> tuple[list[Lease], list[Lease]]:
        """The other leases that are in the task's way, and those of them that may be waiting for it.

        A task that has started may hold any lock, so for it no long silence is as usual.
        """
        leases = leases_of(worker.contenders(need_bytes))
        has_started = any(lease.task is task for lease in leases)
        others = [lease for lease in leases if lease.task is not task and lease.holds_memory]
        return others, [
            lease
            for lease in others
            if lease.has_gone_quiet(self._policy, now_s) and (has_started or lease.is_stuck(now_s))
        ]

    def _describe_usage(self, worker: Worker, holders: list[Lease]) -> str:
        device = worker.device
        largest = sorted(holders, key=lambda lease: -lease.size_bytes)[:_HOLDERS_NAMED]
        parts = [f"task {lease.task.key} holds {format_size(lease.size_bytes)}" for lease in largest]
        if resident_bytes := sum(each.resident_bytes for each in device.workers):
            parts.append(f"inputs, results and caches that cannot be spilled hold {format_size(resident_bytes)}")
        if foreign_bytes := device.best_capacity_bytes - device.capacity_bytes:
            parts.append(f"other processes hold {format_size(foreign_bytes)}")
        return f"of the {format_size(worker.reach_bytes)} of device {device.id}, {', '.join(parts) or 'none is free'}"


class PatternTrimmer:
    """Takes back the part of a lease that its pattern says is no longer needed."""

    def __init__(self, ledger: Ledger, decisions: list[Decision]) -> None:
        self._ledger, self._decisions = ledger, decisions
        #: A heap of (when to look, lease id). An entry is void unless its time is the one in `_next_s`.
        self._due: list[tuple[float, int]] = []
        self._next_s: dict[int, float] = {}
        #: The leases that came back to a peak that their pattern had called past. They are trimmed no more.
        self._off_pattern: set[int] = set()

    def look_at(self, lease: Lease, at_s: float) -> None:
        self._next_s[lease.id] = at_s
        heapq.heappush(self._due, (at_s, lease.id))

    def forget(self, lease: Lease) -> None:
        self._next_s.pop(lease.id, None)
        self._off_pattern.discard(lease.id)

    def note_blocked(self, lease: Lease, wanted_bytes: int, now_s: float) -> None:
        """Call it before the ledger has seen `wanted_bytes`."""
        if lease.peak_to_come_bytes(now_s) < wanted_bytes <= _TOLERANCE * (lease.seen_bytes or 0):
            self._off_pattern.add(lease.id)

    def note_growth(self, lease: Lease, now_s: float) -> float:
        """Returns when to look at it again. A trim sent at once could undo the growth before the task had used it."""
        self.look_at(lease, now_s + _retry_s(lease, now_s))
        return self._next_s[lease.id]

    def decide(self, now_s: float) -> float:
        """Returns when to look again."""
        while self._due:
            at_s, lease_id = self._due[0]
            is_void = self._next_s.get(lease_id) != at_s
            if at_s > now_s and not is_void:
                return at_s
            heapq.heappop(self._due)
            lease = self._ledger.leases.get(lease_id)
            if lease and not is_void and (wait_s := self._follow(lease, now_s)) is not None:
                self.look_at(lease, now_s + wait_s)
        return float("inf")

    def _follow(self, lease: Lease, now_s: float) -> float | None:
        """Trim it if its peak has passed. Returns how long it can be left alone; None is until it grows."""
        assert lease.pattern
        if lease.state is LeaseState.BLOCKED or lease.id in self._off_pattern:
            return None
        step, work_s = lease.pattern_step(now_s), lease.work_s(now_s)
        level_bytes = lease.pattern[step][1]
        if lease.size_bytes <= _TOLERANCE * level_bytes:
            return max(_LEAST_STEP_S, lease.pattern[step + 1][0] - work_s) if step + 1 < len(lease.pattern) else None
        if lease.trim is TrimState.NONE or (lease.trim is TrimState.DONE and not lease.is_stuck(now_s)):
            self._ledger.begin_trim(lease)
            self._decisions.append(Trim(lease, level_bytes))
        return _retry_s(lease, now_s)


def _retry_s(lease: Lease, now_s: float) -> float:
    return max(_LEAST_RETRY_S, _RETRY_SHARE * lease.work_s(now_s))


def choose_victim(holders: list[Lease], now_s: float) -> Lease | None:
    """The blocked task with the least work to lose, if restarts can let another go on."""
    blocked = [lease for lease in holders if lease.state is LeaseState.BLOCKED]
    restartable = [lease for lease in blocked if lease.task.restartable]
    for victim in sorted(restartable, key=lambda lease: (lease.work_s(now_s), -lease.id)):
        for survivor in blocked:
            freed_bytes = sum(ls.size_bytes + ls.task.input_bytes for ls in restartable if ls is not survivor)
            helps = len(blocked) == len(holders) or survivor.missing_bytes <= survivor.worker.room_bytes + freed_bytes
            if survivor is not victim and helps:
                return victim
    return None


class Retries:
    """What is remembered between the attempts of a task, so that the next one does not fail the same way."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_identity: dict[Hashable, RetryState] = {}
        self._safety_margins: dict[str, float] = {}

    def recall(self, task: Task) -> RetryState | None:
        return self._by_identity.get(_identity(task)) if self._by_identity else None

    def note(self, task: Task) -> RetryState:
        return self._by_identity.setdefault(_identity(task), RetryState())

    def forget(self, identity: Hashable) -> None:
        self._by_identity.pop(identity, None)

    def safety_margin(self, kind: str) -> float:
        return self._safety_margins.get(kind, _FIRST_SAFETY_MARGIN)

    def note_deadlock(self, kind: str) -> None:
        self._safety_margins[kind] = min(1.0, self.safety_margin(kind) + _SAFETY_MARGIN_PER_DEADLOCK)

    def note_restart(self, task: Task, wanted_bytes: int) -> RetryState:
        self.note_deadlock(task.kind)
        retry = self.note(task)
        retry.floor_bytes = max(retry.floor_bytes, wanted_bytes)
        return retry

    def note_out_of_memory(self, lease: Lease, message: str, *, may_refuse: bool) -> DoesNotFit | None:
        """The device itself refused. Returns the error if the task has already had all the room there is."""
        task, worker = lease.task, lease.worker
        retry = self.note(task)
        retry.out_of_memory_count += 1
        was_last_resort = retry.exclusive and task.retry is retry and lease.is_exclusive
        had_most = lease.most_bytes + task.input_bytes >= (1 - _NEGLIGIBLE_SHARE) * worker.reach_bytes
        had_everything = (had_most and not lease.had_co_tenants) or (
            was_last_resort and (had_most or worker.device.soft)
        )
        if was_last_resort and not had_everything:
            # Stuck tasks or other processes held the rest, so it now waits for more than it had.
            retry.floor_bytes = lease.most_bytes + int(_NEGLIGIBLE_SHARE * worker.reach_bytes)
        if had_everything:
            if (may_refuse or worker.device.soft) and larger_worker(self._ledger, task, worker, 0) is None:
                self.forget(_identity(task))
                return DoesNotFit(
                    f"task {task.key} ran out of memory alone on {worker.device.id}, the largest device it may use, "
                    f"whose capacity is {format_size(worker.reach_bytes)}: {message}"
                )
            retry.outgrew_bytes = worker.reach_bytes
        retry.retry_bytes = 2 * max(lease.size_bytes, lease.seen_bytes or 0)
        retry.exclusive = retry.exclusive or had_everything or retry.out_of_memory_count >= _TRIES_WITH_CO_TENANTS
        return None


def _identity(task: Task) -> Hashable:
    return task.key if task.identity is None else task.identity
