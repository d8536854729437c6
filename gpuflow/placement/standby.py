"""A task that lacks only what its worker is about to free waits there, and so saves a trip to the scheduler.

The ledger holds for it only what is free. Its worker promotes it with what it frees, before it reports that, so the
room is never offered twice. If the room comes some other way, it is promoted from here.
"""

from gpuflow.placement.events import Decision, Promote
from gpuflow.placement.ledger import Ledger
from gpuflow.placement.queues import QUEUE_AHEAD_S
from gpuflow.placement.reclaim import Reclaimer
from gpuflow.placement.sharing import Sharing
from gpuflow.placement.state import Lease, LeaseState, Standby, Worker


def standby_terms(lease: Lease, sharing: Sharing, now_s: float) -> Standby | None:
    """For a proposed lease that waits for memory or for a place among its kind. None if neither is in sight."""
    task, worker = lease.task, lease.worker
    if worker.standby or not worker.takes_standby or worker.active_count >= worker.threads:
        return None
    if lease.is_of_unknown_kind or not lease.may_wait_on_worker or _has_blocked_task(worker):
        return None
    excess_count = sharing.excess_count(task, worker.device)
    short_bytes = lease.size_bytes + worker.incoming_bytes_for(task) - worker.room_bytes
    if excess_count > 1 or (short_bytes > 0 and (lease.pattern or worker.device.patterned_count)):
        return None
    coming_bytes = _coming_bytes(worker, task.kind if excess_count else None, now_s)
    if coming_bytes is None or min(coming_bytes, lease.size_bytes) < short_bytes:
        return None
    return Standby(min(coming_bytes, lease.size_bytes) if short_bytes > 0 else 0, needs_place=excess_count > 0)


def review_standbys(ledger: Ledger, sharing: Sharing, reclaimer: Reclaimer, now_s: float) -> list[Decision]:
    """Promote those that now lack nothing, and take back those that would wait long or keep a running task waiting."""
    promotions: list[Decision] = []
    for lease in [each for each in ledger.standbys.values() if each.state is LeaseState.GRANTED]:
        assert lease.standby
        worker, kind = lease.worker, lease.task.kind
        sharing.begin_round(now_s)
        needs_place = lease.standby.needs_place and sharing.excess_count(lease.task, worker.device) > 0
        short_bytes = lease.standby.lacks_bytes - worker.room_bytes
        if _has_blocked_task(worker):
            reclaimer.revoke(lease)
        elif short_bytes <= 0 and not needs_place:
            ledger.promote(lease, now_s)
            promotions.append(Promote(lease))
        elif now_s - lease.granted_s > 2 * QUEUE_AHEAD_S:
            worker.leaving.clear()
            reclaimer.revoke(lease)
        elif (coming := _coming_bytes(worker, kind if needs_place else None, now_s)) is None or coming < short_bytes:
            reclaimer.revoke(lease)
    return promotions


def _has_blocked_task(worker: Worker) -> bool:
    return any(each.state is LeaseState.BLOCKED for each in worker.device.leases.values())


def _coming_bytes(worker: Worker, kind: str | None, now_s: float) -> int | None:
    """The most that one step will soon free: a task's end, or with no kind given, the dropping of released results."""
    steps = [sum(worker.leaving.values())] if worker.leaving and kind is None else []
    for lease in worker.leases.values():
        if lease.standby or lease.task.external or not lease.estimate or kind not in (None, lease.task.kind):
            continue
        began_s = lease.granted_s if lease.started_s is None else lease.started_s + lease.past_stalls_s
        is_ending = lease.duration_s is not None and abs(began_s + lease.duration_s - now_s) < QUEUE_AHEAD_S
        if is_ending and lease.is_progressing(now_s):
            steps.append(max(lease.size_bytes - (lease.estimate.output_bytes or 0), 0))
    return max(steps, default=None)
