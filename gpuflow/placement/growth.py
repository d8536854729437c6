"""What happens when a running task needs more than its lease."""

from dataclasses import dataclass, field

from gpuflow.errors import Stalled
from gpuflow.placement.events import Decision, Grow, Overflow, Refuse, Restart, Restore
from gpuflow.placement.filters import can_all_peak, describe_need, larger_worker, too_large, ways_out
from gpuflow.placement.leases import SLACK_BYTES, probe_bytes
from gpuflow.placement.ledger import Ledger
from gpuflow.placement.queues import Reservation
from gpuflow.placement.reclaim import Prospect, Reclaimer, Retries, choose_victim
from gpuflow.placement.state import (
    Activity,
    Device,
    Lease,
    LeaseState,
    Policy,
    RetryState,
    TrimState,
    leases_of,
)
from gpuflow.units import format_size

#: A task that wants this many times less than another holds is no threat to it.
_DWARFED = 6
#: A device on which nothing has changed is looked at no more often than this, so that rounds stay cheap.
_REVIEW_S = 0.15


@dataclass(slots=True)
class _BlockedLeases:
    """The blocked tasks of one device."""

    #: Each with its reservation, once it has been the oldest.
    leases: dict[Lease, Reservation | None] = field(default_factory=dict)
    reservation: Reservation | None = None
    #: The device's, at the last look.
    revision: int | None = None
    reviewed_s: float = 0.0


class LeaseGrowth:
    """Running tasks that need more than their lease: they grow or wait, or one of them overflows or restarts."""

    def __init__(
        self, ledger: Ledger, policy: Policy, reclaimer: Reclaimer, retries: Retries, decisions: list[Decision]
    ) -> None:
        self._ledger, self._policy, self._reclaimer, self._retries = ledger, policy, reclaimer, retries
        self._decisions = decisions
        self._blocked: dict[Device, _BlockedLeases] = {}
        self._overflowed: dict[Lease, None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._blocked or self._overflowed)

    def add(self, lease: Lease) -> None:
        blocked = self._blocked.setdefault(lease.worker.device, _BlockedLeases())
        blocked.leases[lease], blocked.revision = None, None

    def forget(self, lease: Lease) -> None:
        if blocked := self._blocked.get(lease.worker.device):
            blocked.leases.pop(lease, None)
            if not blocked.leases:
                del self._blocked[lease.worker.device]

    def decide(self, now_s: float, *, more_workers_expected: bool) -> dict[Device, Reservation]:
        """Returns the reservations of the tasks that are still blocked."""
        reservations = {}
        for device, blocked in list(self._blocked.items()):
            if blocked.revision != device.revision or now_s - blocked.reviewed_s >= _REVIEW_S:
                self._review(blocked, now_s, more_workers_expected)
                blocked.revision, blocked.reviewed_s = device.revision, now_s
            else:
                self._reclaimer.keep_stall(device)
            if blocked.leases and blocked.reservation:
                reservations[device] = blocked.reservation
        for lease in list(self._overflowed):
            self._restore(lease)
        return reservations

    def _restore(self, lease: Lease) -> None:
        """Room goes to a task that is slow for the lack of it, ahead of those that have not started."""
        if lease.state is LeaseState.CLOSED:
            del self._overflowed[lease]
        is_at_work = lease.state is LeaseState.RUNNING and lease.activity is Activity.BUSY and lease.uses_device
        owed_bytes = lease.overflow_bytes - lease.restored_bytes
        may_have = is_at_work and lease.trim is TrimState.NONE and lease.worker.device not in self._blocked
        if may_have and 0 < owed_bytes <= lease.worker.room_bytes:
            self._ledger.restore(lease, owed_bytes)
            self._decisions.append(Restore(lease, lease.size_bytes))

    def _review(self, blocked: _BlockedLeases, now_s: float, more_workers_expected: bool) -> None:
        oldest_first = sorted(blocked.leases, key=lambda lease: lease.id)
        unsettled = [lease for lease in oldest_first if not self._settle(lease, now_s, more_workers_expected)]
        # No room that is made would help a lease that is shut out.
        if waiting := [lease for lease in unsettled if not self._shut_out_by(lease, now_s)]:
            self._reclaim(waiting, now_s, more_workers_expected)
        blocked.reservation = None
        if first := next((lease for lease in waiting if lease.state is LeaseState.BLOCKED), None):
            blocked.reservation = blocked.leases[first] = blocked.leases[first] or Reservation(
                first.worker, is_growth=True
            )
            blocked.reservation.review(first.missing_bytes, now_s)

    def _shut_out_by(self, lease: Lease, now_s: float) -> Lease | None:
        """The exclusive lease for which an empty one must wait, as a new task would."""
        return None if lease.uses_device else self._ledger.exclusive_holder(lease.worker.device, now_s)

    def _settle(self, lease: Lease, now_s: float, more_workers_expected: bool) -> bool:
        worker, wanted_bytes = lease.worker, _wanted_bytes(lease)
        holder = self._shut_out_by(lease, now_s)
        if holder and holder.started_s is None and not holder.is_progressing(now_s):
            self._reclaimer.revoke(holder)  # it waits for a thread that waits for it
        if not holder and lease.missing_bytes <= max(worker.room_bytes, 0) and not self._should_defer(lease, now_s):
            self._grow(lease, now_s)
        elif lease.is_cancelled and lease.task.restartable:
            self._restart(lease, "it was cancelled while it waited for memory", now_s)
        elif wanted_bytes + lease.overflow_bytes > worker.reach_bytes and not worker.device.soft:
            if more_workers_expected:
                return False
            self._outgrow(lease, 0, now_s)
        elif holder and holder.has_gone_quiet(self._policy, now_s):
            self._overflow(lease, now_s)
        else:
            return False
        return True

    def _should_defer(self, lease: Lease, now_s: float) -> bool:
        """Whether growing now, though it fits, invites a deadlock with tasks that will grow as well."""
        worker, wanted_bytes = lease.worker, _wanted_bytes(lease)
        room_after = worker.room_bytes - lease.missing_bytes
        others = [ls for ls in worker.device.leases.values() if ls is not lease and ls.is_progressing(now_s)]
        if _is_surprise(lease, wanted_bytes):
            # Nobody knows where either will stop, so the one that is already growing keeps half the device to do it in.
            return 2 * room_after < worker.reach_bytes and any(
                other.growths
                and now_s - other.grown_s < self._policy.patience_s
                and lease.size_bytes <= other.size_bytes < _DWARFED * wanted_bytes
                and _is_surprise(other, other.size_bytes)
                for other in others
            )
        if not lease.pattern or not any(other.holds_memory for other in others):
            return False
        return not can_all_peak(
            room_after,
            (
                (wanted_bytes if each is lease else each.size_bytes, each.peak_to_come_bytes(now_s))
                for each in worker.device.leases.values()
            ),
        )

    def _reclaim(self, waiting: list[Lease], now_s: float, more_workers_expected: bool) -> None:
        # A task that holds nothing cannot be part of a deadlock over memory, so the ones that do come first.
        holding = [lease for lease in waiting if lease.holds_memory] or waiting
        first = holding[0]
        worker, task, missing_bytes = first.worker, first.task, first.missing_bytes
        if missing_bytes <= worker.room_bytes:
            return
        prospect = self._reclaimer.make_room(worker, missing_bytes, task, now_s)
        holders = [lease for lease in leases_of(worker.contenders(missing_bytes)) if lease.holds_memory]
        input_bytes = min(task.input_bytes, worker.resident_bytes)  # a mapped file is large, and holds nothing
        total_bytes = _wanted_bytes(first) + first.overflow_bytes
        if prospect is not Prospect.COMING and (victim := choose_victim(holders, now_s)):
            self._restart(victim, "every task on the device was waiting for memory; it had least work to lose", now_s)
        elif worker.device.soft and prospect is Prospect.EXHAUSTED:
            self._grow(first, now_s)
        elif prospect is Prospect.EXHAUSTED and total_bytes + input_bytes > worker.reach_bytes:
            if not more_workers_expected:
                self._outgrow(first, input_bytes, now_s)
        elif self._reclaimer.is_wait_in_vain(worker, missing_bytes, task, prospect, now_s):
            if task.restartable and any(ways_out(self._ledger, task, worker, total_bytes, task.allowed)):
                reason = f"no more room could be made for it on device {worker.device.id}"
                self._restart(first, reason, now_s).dead_ends.update(each.id for each in worker.device.workers)
            else:
                short = [lease for lease in holding if lease.missing_bytes > lease.worker.room_bytes]
                self._overflow(min(short, key=lambda lease: _time_to_finish(lease, now_s)), now_s)

    def _outgrow(self, lease: Lease, input_bytes: int, now_s: float) -> None:
        """Its device could not hold it even alone."""
        task, worker, total_bytes = lease.task, lease.worker, _wanted_bytes(lease) + lease.overflow_bytes
        larger = larger_worker(self._ledger, task, worker, total_bytes + input_bytes)
        may_fit_elsewhere = larger or self._policy.wait_for_capacity
        refused_bytes, refused_s = lease.refused or (None, now_s)
        # One that catches its refusal and asks again, unchanged, would do so for ever.
        insists = refused_bytes == lease.wanted_bytes and now_s - refused_s >= self._policy.grace_s
        if may_fit_elsewhere and task.restartable:
            reason = f"it needs {format_size(total_bytes)}, more than device {worker.device.id} can give"
            self._restart(lease, reason, now_s).outgrew_bytes = worker.reach_bytes
        elif may_fit_elsewhere or insists:
            self._overflow(lease, now_s)
        else:
            self._ledger.refuse(lease, now_s)
            self._answer(Refuse(lease, too_large(task, total_bytes, worker)))

    def _grow(self, lease: Lease, now_s: float) -> None:
        wanted_bytes = _wanted_bytes(lease)
        available = lease.size_bytes + max(lease.worker.room_bytes, 0)
        # A margin takes at most a quarter of what the co-tenants could still have.
        margin = min(_grown_bytes(lease, wanted_bytes) - wanted_bytes, (available - wanted_bytes) // 4)
        self._ledger.grow(lease, max(lease.size_bytes, wanted_bytes + max(margin, 0)), now_s)
        self._answer(Grow(lease))

    def _overflow(self, lease: Lease, now_s: float) -> None:
        node = lease.worker.node
        if lease.worker.device.backend == "cuda" and lease.missing_bytes > node.ram_bytes - node.used_ram_bytes:
            # The kernel or the batch system would kill the whole job.
            if not any(each.state is LeaseState.RUNNING for each in self._ledger.node_holders(node, now_s)):
                need = describe_need(lease.task, _wanted_bytes(lease) + lease.overflow_bytes)
                self._ledger.refuse(lease, now_s)
                self._answer(Refuse(lease, Stalled(f"{need}, and neither its GPU nor its node's RAM has the room")))
            return
        self._overflowed[lease] = None
        if not lease.overflow_bytes:
            self._retries.note_deadlock(lease.task.kind)
        self._ledger.overflow(lease, now_s)
        self._answer(Overflow(lease, lease.overflow_bytes + probe_bytes(lease.worker.device)))

    def _restart(self, lease: Lease, reason: str, now_s: float) -> RetryState:
        retry = self._retries.note_restart(lease.task, _wanted_bytes(lease) + lease.overflow_bytes)
        self._ledger.unblock(lease, LeaseState.RESTARTING, now_s)
        self._answer(Restart(lease, reason))
        return retry

    def _answer(self, decision: Grow | Overflow | Restart | Refuse) -> None:
        self.forget(decision.lease)
        self._decisions.append(decision)


def _time_to_finish(lease: Lease, now_s: float) -> tuple[bool, float, int]:
    """For ordering. One that overflows already goes on, so that only one is slow."""
    left_s = lease.remaining_s(now_s)
    return not lease.overflow_bytes, float("inf") if left_s is None else left_s, lease.missing_bytes


def _wanted_bytes(lease: Lease) -> int:
    assert lease.wanted_bytes is not None
    return lease.wanted_bytes


def _grown_bytes(lease: Lease, wanted_bytes: int) -> int:
    """What to give where there is room. The margin widens with each growth, so that many small ones take few trips."""
    if lease.pattern and (levels := [level for _, level in lease.pattern if level >= wanted_bytes]):
        return min(levels)
    if wanted_bytes <= lease.most_bytes:
        return lease.most_bytes  # it was trimmed between two of its peaks
    return int(wanted_bytes * (1 + min(0.5, 0.02 * 2 ** min(lease.growths, 5)))) + SLACK_BYTES


def _is_surprise(lease: Lease, size_bytes: int) -> bool:
    """Whether this is so far beyond the prediction that the task's final need is anyone's guess."""
    expected = max(lease.first_bytes, lease.estimate.upper_bytes if lease.estimate else 0)
    return size_bytes > 1.25 * expected + lease.worker.device.capacity_bytes / 100
