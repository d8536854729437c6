"""Running tasks that need more than their lease: grow, wait, move, or break a deadlock."""

from dataclasses import dataclass, field

from gpuflow.errors import GpuflowError, Stalled
from gpuflow.placement import sizing
from gpuflow.placement.decisions import Decision, Fail, Grow, Refuse, Restart
from gpuflow.placement.eligibility import ways_out
from gpuflow.placement.ledger import Activity, Device, Lease, Ledger
from gpuflow.placement.outlook import Claim, holds_memory, is_progressing, leases_of
from gpuflow.placement.relief import Prospect, Relief, too_large
from gpuflow.placement.setbacks import Setbacks, larger_worker
from gpuflow.placement.work import Policy, Setback
from gpuflow.units import format_seconds, format_size

#: A task that wants this many times less than another holds is no rival to it.
_DWARFED = 6
#: A device on which nothing has changed is looked at no more often than this, so that rounds stay cheap.
_REVIEW_S = 0.15


@dataclass(slots=True)
class _Jam:
    """The blocked tasks of one device."""

    #: Each with its claim, once it has been the oldest.
    leases: dict[Lease, Claim | None] = field(default_factory=dict)
    claim: Claim | None = None
    #: The device's, at the last look.
    revision: int | None = None
    reviewed_s: float = 0.0


class Growth:
    def __init__(
        self, ledger: Ledger, policy: Policy, relief: Relief, setbacks: Setbacks, decisions: list[Decision]
    ) -> None:
        self._ledger, self._policy, self._relief, self._setbacks = ledger, policy, relief, setbacks
        self._decisions = decisions
        self._jams: dict[Device, _Jam] = {}
        #: Tasks that may be waiting for a lock that a restarted task never released, and since when.
        self._lock_suspects: dict[Lease, float] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._jams or self._lock_suspects)

    def add(self, lease: Lease) -> None:
        jam = self._jams.setdefault(lease.worker.device, _Jam())
        jam.leases[lease], jam.revision = None, None

    def forget(self, lease: Lease) -> None:
        self._remove(lease)
        self._lock_suspects.pop(lease, None)

    def suspect_leaked_lock(self, lease: Lease, now_s: float) -> None:
        self._lock_suspects[lease] = now_s

    def decide(self, now_s: float, *, more_workers_expected: bool) -> dict[Device, Claim]:
        """Returns the claims of the tasks that are still blocked."""
        claims = {}
        for device, jam in list(self._jams.items()):
            if jam.revision != device.revision or now_s - jam.reviewed_s >= _REVIEW_S:
                self._review(jam, now_s, more_workers_expected)
                jam.revision, jam.reviewed_s = device.revision, now_s
            else:
                self._relief.keep_stall(device)
            if jam.leases and jam.claim:
                claims[device] = jam.claim
        if self._lock_suspects:
            self._fail_on_leaked_locks(now_s)
        return claims

    def _review(self, jam: _Jam, now_s: float, more_workers_expected: bool) -> None:
        oldest_first = sorted(jam.leases, key=lambda lease: lease.id)
        if waiting := [lease for lease in oldest_first if not self._settle(lease, now_s, more_workers_expected)]:
            self._relieve(waiting, now_s, more_workers_expected)
        if first := next((lease for lease in waiting if lease.wanted_bytes is not None), None):
            jam.claim = jam.leases[first] = jam.leases[first] or Claim(first.worker, is_growth=True)
            jam.claim.review(_missing_bytes(first), now_s)

    def _settle(self, lease: Lease, now_s: float, more_workers_expected: bool) -> bool:
        worker, wanted_bytes = lease.worker, _wanted_bytes(lease)
        if _missing_bytes(lease) <= max(worker.room_bytes, 0) and not self._should_defer(lease, now_s):
            self._grow(lease, now_s)
        elif lease.cancelled and lease.task.restartable:
            self._unblock(lease, Restart(lease, "it was cancelled while it waited for memory"), now_s)
        elif wanted_bytes > worker.reach_bytes and not worker.device.soft and not more_workers_expected:
            return self._move_or_refuse(lease, now_s)
        else:
            return False
        return True

    def _should_defer(self, lease: Lease, now_s: float) -> bool:
        """Whether growing now, though it fits, invites a deadlock with tasks that will grow as well."""
        worker, wanted_bytes = lease.worker, _wanted_bytes(lease)
        room_after = worker.room_bytes - _missing_bytes(lease)
        others = [ls for ls in worker.device.leases.values() if ls is not lease and is_progressing(ls, now_s)]
        if sizing.is_surprise(lease, wanted_bytes):
            # Nobody knows where either will stop, so the one that is already growing keeps half the device to do it in.
            return 2 * room_after < worker.reach_bytes and any(
                other.growths
                and now_s - other.grown_s < self._policy.patience_s
                and lease.size_bytes <= other.size_bytes < _DWARFED * wanted_bytes
                and sizing.is_surprise(other, other.size_bytes)
                for other in others
            )
        if not lease.pattern or not any(map(holds_memory, others)):
            return False
        return not sizing.can_all_peak(
            room_after,
            (
                (wanted_bytes if each is lease else each.size_bytes, sizing.peak_to_come_bytes(each, now_s))
                for each in worker.device.leases.values()
            ),
        )

    def _relieve(self, waiting: list[Lease], now_s: float, more_workers_expected: bool) -> None:
        # A task that holds nothing cannot be part of a deadlock, so the ones that do come first.
        first = next((lease for lease in waiting if holds_memory(lease)), waiting[0])
        worker, task, missing_bytes = first.worker, first.task, _missing_bytes(first)
        if missing_bytes <= worker.room_bytes:
            return
        prospect = self._relief.make_room(worker, missing_bytes, task, now_s)
        if prospect is Prospect.COMING:
            return
        holders = [lease for lease in leases_of(worker.rivals(missing_bytes)) if holds_memory(lease)]
        if victim := _victim(holders, now_s):
            self._restart(victim, "every task on the device was waiting for memory; it had least work to lose", now_s)
        elif worker.device.soft:
            self._grow(first, now_s)
        elif prospect is Prospect.EXHAUSTED and _wanted_bytes(first) + task.input_bytes > worker.reach_bytes:
            if not more_workers_expected:
                self._move_or_refuse(first, now_s)
        elif not self._restart_for_lock(waiting, holders, now_s) and (
            error := self._relief.verdict(worker, task, _wanted_bytes(first), now_s)
        ):
            if task.restartable and any(ways_out(self._ledger, task, worker, _wanted_bytes(first), task.allowed)):
                reason = f"no more room could be made for it on device {worker.device.id}"
                self._restart(first, reason, now_s).dead_ends.update(each.id for each in worker.device.workers)
            else:
                self._refuse(first, error, now_s)

    def _restart_for_lock(self, waiting: list[Lease], holders: list[Lease], now_s: float) -> bool:
        """A holder that waits for a lock may be waiting for a blocked task, which lets go of it if it restarts."""
        locked = [lease for lease in holders if lease.activity is Activity.LOCKED]
        if not locked or self._relief.anyone_works():
            return False
        for lease in waiting:
            if lease.task.restartable and not (lease.task.setback and lease.task.setback.restarted_for_lock):
                reason = f"it was waiting for memory while task {locked[0].task.key} was waiting for a lock"
                self._restart(lease, reason, now_s).restarted_for_lock = True
                self._lock_suspects.update(dict.fromkeys(locked, now_s))
                return True
        return False

    def _fail_on_leaked_locks(self, now_s: float) -> None:
        for lease, since_s in list(self._lock_suspects.items()):
            waited_s = now_s - max(lease.activity_since_s, since_s)
            overdue = lease.activity is Activity.LOCKED and waited_s >= self._policy.stall_timeout_s
            if overdue and not self._relief.anyone_works():
                del self._lock_suspects[lease]
                message = (
                    f"task {lease.task.key} holds {format_size(lease.size_bytes)} of device {lease.worker.device.id} "
                    f"and has waited {format_seconds(waited_s)} for a lock that a restarted task may never have "
                    "released; take locks with `with`, not with a bare acquire()"
                )
                self._decisions.append(Fail(lease.task, Stalled(message)))

    def _move_or_refuse(self, lease: Lease, now_s: float) -> bool:
        task, worker, wanted_bytes = lease.task, lease.worker, _wanted_bytes(lease)
        larger = larger_worker(self._ledger, task, worker, wanted_bytes)
        if task.restartable and (larger or self._policy.wait_for_capacity):
            reason = f"it needs {format_size(wanted_bytes)}, more than device {worker.device.id} can give"
            self._restart(lease, reason, now_s).outgrew_bytes = worker.reach_bytes
        else:
            self._refuse(lease, too_large(task, wanted_bytes, worker), now_s)
        return True

    def _grow(self, lease: Lease, now_s: float) -> None:
        wanted_bytes = _wanted_bytes(lease)
        available = lease.size_bytes + max(lease.worker.room_bytes, 0)
        lease.overdrawn_bytes = max(lease.overdrawn_bytes, wanted_bytes - available)
        # A margin takes at most a quarter of what the neighbours could still have.
        margin = min(sizing.grown_bytes(lease, wanted_bytes) - wanted_bytes, (available - wanted_bytes) // 4)
        self._ledger.resize(lease, max(lease.size_bytes, wanted_bytes + max(margin, 0)))
        lease.growths, lease.grown_s = lease.growths + 1, now_s
        self._unblock(lease, Grow(lease), now_s)

    def _restart(self, lease: Lease, reason: str, now_s: float) -> Setback:
        setback = self._setbacks.note_restart(lease.task, _wanted_bytes(lease))
        lease.ending = True
        self._unblock(lease, Restart(lease, reason), now_s)
        return setback

    def _refuse(self, lease: Lease, error: GpuflowError, now_s: float) -> None:
        self._unblock(lease, Refuse(lease, error), now_s)

    def _unblock(self, lease: Lease, decision: Decision, now_s: float) -> None:
        lease.wanted_bytes = None
        lease.stalled_s += now_s - lease.blocked_s
        self._remove(lease)
        self._decisions.append(decision)

    def _remove(self, lease: Lease) -> None:
        if jam := self._jams.get(lease.worker.device):
            jam.leases.pop(lease, None)
            if not jam.leases:
                del self._jams[lease.worker.device]


def _victim(holders: list[Lease], now_s: float) -> Lease | None:
    """The blocked task with the least work to lose, if restarts can let another go on."""
    blocked = [lease for lease in holders if lease.wanted_bytes is not None]
    restartable = [lease for lease in blocked if lease.task.restartable]
    for victim in sorted(restartable, key=lambda lease: (lease.work_s(now_s), -lease.id)):
        for survivor in blocked:
            freed_bytes = sum(ls.size_bytes + ls.task.input_bytes for ls in restartable if ls is not survivor)
            helps = len(blocked) == len(holders) or _missing_bytes(survivor) <= survivor.worker.room_bytes + freed_bytes
            if survivor is not victim and helps:
                return victim
    return None


def _wanted_bytes(lease: Lease) -> int:
    assert lease.wanted_bytes is not None
    return lease.wanted_bytes


def _missing_bytes(lease: Lease) -> int:
    return _wanted_bytes(lease) - lease.size_bytes
