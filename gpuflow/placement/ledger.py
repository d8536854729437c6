"""Who holds how much.

The other modules propose, and the ledger refuses whatever would break a promise: a lease beyond the room that there is
on a device or a node, or one on a device that another task holds exclusively.
"""

import itertools
from collections.abc import Hashable, Iterable
from weakref import WeakValueDictionary

from gpuflow.placement.state import (
    Activity,
    Device,
    Lease,
    LeaseState,
    Node,
    Policy,
    Spillable,
    Standby,
    TrimState,
    Worker,
)
from gpuflow.records import MemoryScope

#: What a task of unknown duration counts as in `Worker.active_s`: long enough that nothing queues behind it.
_UNKNOWN_DURATION_S = 3600.0

#: A revocation can come too late, a task can catch its restart, and several of a task's threads can block.
_TRANSITIONS = {
    LeaseState.PROPOSED: (LeaseState.GRANTED,),
    LeaseState.GRANTED: (LeaseState.RUNNING, LeaseState.REVOKING, LeaseState.CLOSED),
    LeaseState.REVOKING: (LeaseState.RUNNING, LeaseState.CLOSED),
    LeaseState.RUNNING: (LeaseState.BLOCKED, LeaseState.CLOSED),
    LeaseState.BLOCKED: (LeaseState.RUNNING, LeaseState.BLOCKED, LeaseState.RESTARTING, LeaseState.CLOSED),
    LeaseState.RESTARTING: (LeaseState.BLOCKED, LeaseState.CLOSED),
    LeaseState.CLOSED: (),
}


class InvalidLeaseTransition(RuntimeError):
    """The ledger refused a change, and is as it was. It is a fault of the caller's, never of a user's."""


class Ledger:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.devices: dict[str, Device] = {}
        self.workers: dict[str, Worker] = {}
        self.leases: dict[int, Lease] = {}
        self._nodes: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
        self.unstarted: dict[int, Lease] = {}
        self.standbys: dict[int, Lease] = {}
        #: Workers whose room or load has changed since an index last looked.
        self.changed: dict[str, Worker] = {}
        #: Devices without a worker, on which a program that another worker started still runs.
        self._unattended: dict[str, Device] = {}
        self._lease_ids = itertools.count(1)

    # Workers and devices

    def add_worker(self, worker: Worker) -> None:
        """Workers that share a device share the first one's `Device`."""
        if (device := self._unattended.pop(worker.device.id, None)) is not None:
            device.capacity_bytes, worker.device = worker.device.capacity_bytes, device
        own = worker.device
        device = worker.device = self.devices.setdefault(own.id, own)
        device.meters_tasks &= own.meters_tasks
        device.meters_programs &= own.meters_programs
        device.workers.append(worker)
        worker.node = self._nodes.setdefault(worker.node.id, worker.node)
        self.workers[worker.id] = worker
        self.set_capacity(device, device.capacity_bytes)

    def remove_worker(self, worker: Worker) -> None:
        for lease in list(worker.leases.values()):
            self.close(lease)
        self.set_resident(worker, 0)
        self.set_accepting(worker, False)
        del self.workers[worker.id]
        worker.device.workers.remove(worker)
        if not worker.device.workers:
            del self.devices[worker.device.id]
            if worker.device.leases:
                self._unattended[worker.device.id] = worker.device

    def set_accepting(self, worker: Worker, accepting: bool) -> None:
        worker.accepting = accepting
        self._touch(worker.device)

    def set_capacity(self, device: Device, capacity_bytes: int, lost_for_good_bytes: int = 0) -> None:
        device.capacity_bytes = capacity_bytes
        device.best_capacity_bytes = max(device.best_capacity_bytes - lost_for_good_bytes, capacity_bytes)
        self._touch(device)

    def set_resident(
        self, worker: Worker, resident_bytes: int, arrived: Iterable[Hashable] = (), left: Iterable[Hashable] = ()
    ) -> None:
        """An awaited input that arrives stops being incoming in the same step in which it becomes resident."""
        change = resident_bytes - worker.resident_bytes
        if change > 0:
            self.forget_spill_answer(worker)
        worker.resident_bytes = resident_bytes
        for key in left:
            worker.leaving.pop(key, None)
            if key in worker.resident_keys:
                worker.resident_keys.remove(key)
                change += worker.awaited[key][1] if key in worker.awaited else 0
        for key in arrived:
            if key not in worker.resident_keys:
                worker.resident_keys.add(key)
                self.forget_spill_answer(worker)
                change -= worker.awaited[key][1] if key in worker.awaited else 0
        if change:
            self._commit(worker, change)

    def begin_spill(self, worker: Worker) -> None:
        worker.is_spilling, worker.is_spill_outdated = True, False

    def end_spill(self, worker: Worker, spillable: Spillable, now_s: float) -> None:
        worker.spillable = Spillable.MAYBE if worker.is_spill_outdated else spillable
        worker.is_spilling, worker.spilled_at_s = False, now_s
        self._touch(worker.device)

    def forget_spill_answer(self, worker: Worker) -> None:
        """The last one, and the one that may be on its way."""
        worker.spillable, worker.is_spill_outdated = Spillable.MAYBE, True

    # Exclusivity

    def exclusive_holder(self, device: Device, now_s: float) -> Lease | None:
        """The lease that keeps new tenants off the device now."""
        for lease in device.leases.values() if device.exclusive_count else ():
            if lease.is_exclusive and not lease.gives_way(self._policy, now_s):
                return lease
        return None

    def admits(self, device: Device, now_s: float, *, exclusive: bool) -> bool:
        """Whether the device can take a new tenant, memory aside."""
        return self.exclusive_holder(device, now_s) is None and (not exclusive or device.is_empty(now_s))

    # Nodes

    def node_holders(self, node: Node, now_s: float) -> list[Lease]:
        """Those worth waiting for. RAM cannot overflow, so a task that may only be reading gets the whole timeout."""
        return [
            lease
            for lease in node.leases.values()
            if not (lease.has_seceded or lease.activity is Activity.WAITING)
            and (lease.activity is Activity.BUSY or now_s - lease.activity_since_s < self._policy.stall_timeout_s)
            and (lease.started_s is not None or lease.is_progressing(now_s))
        ]

    def node_shortage(self, lease: Lease, now_s: float) -> str | None:
        """The wait reason, if its node lacks what it claims. A task alone may always run, as on stock Dask."""
        worker, node = lease.worker, lease.worker.node
        holders = self.node_holders(node, now_s)
        if lease.cores and lease.cores + sum(each.cores for each in holders) > node.cores:
            return "cores"
        if lease.ram_bytes and any(each.ram_bytes for each in holders) and lease.ram_bytes > node.ram_room_bytes:
            return "host_memory"
        if lease.ram_bytes and worker.host_room_bytes is not None and not lease.task.external:
            beside = [each.ram_to_come_bytes for each in holders if each.worker is worker and not each.task.external]
            if beside and lease.ram_bytes + sum(beside) > worker.host_room_bytes:
                return "host_memory"
        return None

    # A lease's transitions

    def grant(
        self,
        lease: Lease,
        size_bytes: int,
        now_s: float,
        *,
        is_probe: bool = False,
        other_devices: tuple[Device, ...] = (),
    ) -> None:
        task, worker, device = lease.task, lease.worker, lease.worker.device
        if len(other_devices) + 1 != (task.devices or 1) or (task.devices and not lease.is_exclusive):
            raise InvalidLeaseTransition(f"task {task.key} must have {task.devices or 1} devices to itself")
        if (lease.cores or lease.ram_bytes) and (shortage := self.node_shortage(lease, now_s)):
            raise InvalidLeaseTransition(f"task {task.key} would oversubscribe its node's {shortage}")
        if lease.uses_device and (device.exclusive_count or lease.is_exclusive):
            self._check_admission(lease, (device, *other_devices), now_s)
        if lease.standby and worker.standby:
            raise InvalidLeaseTransition(f"task {task.key} cannot stand by beside {worker.standby.task.key}")
        size_bytes -= lease.standby.lacks_bytes if lease.standby else 0
        change_bytes = size_bytes + (worker.incoming_bytes_for(task) if lease.awaited_inputs else 0)
        overdrawn_bytes = self._check_fit(lease, change_bytes) if change_bytes else 0
        self._transition(lease, LeaseState.GRANTED)

        lease.id, lease.granted_s, lease.overdrawn_bytes = next(self._lease_ids), now_s, overdrawn_bytes
        lease.size_bytes = lease.first_bytes = lease.most_bytes = size_bytes
        lease.is_probe, lease.other_devices = is_probe, other_devices
        if lease.has_slot or task.external:
            lease.scope = MemoryScope.PROCESS if lease.has_slot and lease.estimate else MemoryScope.UNKNOWN
        for key, size in lease.awaited_inputs.items():
            worker.awaited.setdefault(key, [0, size])[0] += 1
        if worker.active_count < worker.threads:
            worker.turnover_s = now_s
        self._count_active(lease, +1)
        self.leases[lease.id] = self.unstarted[lease.id] = worker.leases[lease.id] = lease
        if lease.cores or lease.ram_bytes:
            worker.node.leases[lease.id] = lease
        if lease.standby:
            self.standbys[lease.id] = worker.standby = lease
        device.patterned_count += lease.pattern is not None
        for each in (device, *other_devices):
            each.leases[lease.id] = lease
            each.exclusive_count += lease.is_exclusive
            if lease.uses_device:
                self._add_tenant(lease, each)
        self._commit(worker, change_bytes)

    def promote(self, lease: Lease, now_s: float) -> None:
        """The scheduler and the worker may both do so at once. Each has first seen that the room is free."""
        if standby := self._end_standby(lease):
            self._resize(lease, lease.size_bytes + standby.lacks_bytes)
            lease.first_bytes, lease.granted_s = lease.size_bytes, now_s

    def revoke(self, lease: Lease) -> None:
        self._transition(lease, LeaseState.REVOKING)
        # Nothing queues there again until a thread has turned over, or the task could be sent straight back.
        lease.worker.turnover_s, lease.worker.takes_standby = float("-inf"), False

    def start(self, lease: Lease, now_s: float) -> None:
        if lease.started_s is not None or lease.standby:
            raise InvalidLeaseTransition(f"task {lease.task.key} has already started, or still stands by")
        self._transition(lease, LeaseState.RUNNING)
        lease.started_s = lease.worker.turnover_s = now_s
        self._stop_awaiting(lease)

    def block(self, lease: Lease, held_bytes: int, wanted_bytes: int, now_s: float) -> None:
        self._transition(lease, LeaseState.BLOCKED)
        lease.restored_bytes = 0
        lease.past_stalls_s, lease.wanted_bytes, lease.blocked_s = lease.stall_s(now_s), wanted_bytes, now_s
        if not lease.is_sampled or held_bytes > lease.size_bytes:
            self._resize(lease, held_bytes)
        self.forget_spill_answer(lease.worker)  # its thread's own caches can now be emptied
        self.observe(lease, Activity.BUSY, wanted_bytes + lease.overflow_bytes, now_s)

    def grow(self, lease: Lease, size_bytes: int, now_s: float) -> None:
        """An empty lease becomes a tenant by this, on the same terms as by a grant."""
        if not lease.uses_device:
            self._check_admission(lease, lease.devices, now_s)
        overdrawn_bytes = self._check_fit(lease, size_bytes - lease.size_bytes)
        self.unblock(lease, LeaseState.RUNNING, now_s)
        if not lease.uses_device:
            self._add_tenant(lease, lease.worker.device)
        lease.overdrawn_bytes = max(lease.overdrawn_bytes, overdrawn_bytes)
        lease.growths, lease.grown_s, lease.refused = lease.growths + 1, now_s, None
        self._resize(lease, size_bytes)

    def overflow(self, lease: Lease, now_s: float) -> None:
        """Its request is served from the next tier, which takes nothing of the device."""
        overflow_bytes = lease.overflow_bytes + lease.missing_bytes
        if lease.worker.device.backend == "cuda":
            lease.worker.node.used_ram_bytes += lease.missing_bytes
        self.unblock(lease, LeaseState.RUNNING, now_s)
        self.set_overflow(lease, overflow_bytes, now_s)
        lease.refused = None

    def restore(self, lease: Lease, change_bytes: int) -> None:
        """Room that its task has not asked for."""
        self._check_fit(lease, change_bytes)
        lease.restored_bytes += change_bytes
        self._resize(lease, lease.size_bytes + change_bytes)

    def refuse(self, lease: Lease, now_s: float) -> None:
        if lease.wanted_bytes is not None and (lease.refused is None or lease.refused[0] != lease.wanted_bytes):
            lease.refused = lease.wanted_bytes, now_s
        self.unblock(lease, LeaseState.RUNNING, now_s)

    def unblock(self, lease: Lease, state: LeaseState, now_s: float) -> None:
        if lease.state is not LeaseState.BLOCKED:
            raise InvalidLeaseTransition(f"task {lease.task.key} is not blocked")
        self._transition(lease, state)
        lease.past_stalls_s, lease.wanted_bytes = lease.stall_s(now_s), None

    def close(self, lease: Lease) -> None:
        self._transition(lease, LeaseState.CLOSED)
        worker = lease.worker
        if lease.started_s is None:
            self._stop_awaiting(lease)
            self._end_standby(lease)
        else:
            worker.takes_standby = True
        if not lease.has_seceded:
            self._count_active(lease, -1)
        del self.leases[lease.id], worker.leases[lease.id]
        worker.node.leases.pop(lease.id, None)
        self.forget_spill_answer(worker)  # its inputs are free to go
        worker.device.patterned_count -= lease.pattern is not None
        for each in (worker.device, *lease.other_devices):
            del each.leases[lease.id]
            each.tenants.pop(lease.id, None)
            each.exclusive_count -= lease.is_exclusive
        for each in lease.other_devices:
            self._touch(each)
            if not each.leases:
                self._unattended.pop(each.id, None)
        self._commit(worker, -lease.size_bytes)

    # What happens to a lease in any state

    def overdraw(self, lease: Lease, held_bytes: int) -> None:
        """Nothing could refuse this. Beside an exclusive lease it earns an empty one no right to grow."""
        device = lease.worker.device
        if not (lease.uses_device or device.exclusive_count or lease.task.devices == 0):
            self._add_tenant(lease, device)
        self._resize(lease, max(lease.size_bytes, held_bytes))

    def set_overflow(self, lease: Lease, overflow_bytes: int, now_s: float) -> None:
        if not lease.overflow_bytes:
            lease.overflow_since_s = now_s
        lease.overflow_bytes = overflow_bytes

    def shrink(self, lease: Lease, size_bytes: int) -> None:
        self._resize(lease, min(lease.size_bytes, size_bytes))

    def begin_trim(self, lease: Lease) -> None:
        lease.trim = TrimState.ASKED

    def end_trim(self, lease: Lease, size_bytes: int | None) -> None:
        lease.trim = TrimState.NONE if lease.activity is Activity.BUSY else TrimState.DONE
        self._resize(lease, lease.size_bytes if size_bytes is None else size_bytes)

    def observe(self, lease: Lease, activity: Activity, peak_bytes: int | None, now_s: float) -> None:
        if activity is not lease.activity:
            lease.activity, lease.activity_since_s = activity, now_s
            if lease.trim is TrimState.DONE:
                lease.trim = TrimState.NONE
            self._touch(lease.worker.device)
        if peak_bytes is not None:
            lease.seen_bytes = max(lease.seen_bytes or 0, peak_bytes)

    def set_scope(self, lease: Lease, scope: MemoryScope) -> None:
        if lease.scope is not MemoryScope.PROCESS:
            lease.scope = scope

    def secede(self, lease: Lease) -> None:
        if not lease.has_seceded:
            self._count_active(lease, -1)
            lease.has_seceded = True
            self.changed[lease.worker.id] = lease.worker

    def cancel(self, lease: Lease) -> None:
        lease.is_cancelled = True
        self._touch(lease.worker.device)

    def validate(self) -> None:
        """Check every running total against a recount."""
        for worker in self.workers.values():
            leases = worker.leases.values()
            awaited = {k: size for ls in leases if ls.started_s is None for k, size in ls.awaited_inputs.items()}
            assert awaited.keys() == worker.awaited.keys()
            incoming = sum(size for key, (_, size) in worker.awaited.items() if key not in worker.resident_keys)
            assert worker.committed_bytes == worker.resident_bytes + incoming + sum(ls.size_bytes for ls in leases)
            assert worker.active_count == sum(not lease.has_seceded for lease in leases)
        for device in self.devices.values():
            assert device.committed_bytes == sum(worker.committed_bytes for worker in device.workers)
            assert device.exclusive_count == sum(lease.is_exclusive for lease in device.leases.values())
            assert device.tenants == {id_: lease for id_, lease in device.leases.items() if lease.uses_device}
            assert len(device.tenants) < 2 or all(lease.had_co_tenants for lease in device.tenants.values())
        for lease in self.leases.values():
            is_unstarted = lease.state in (LeaseState.GRANTED, LeaseState.REVOKING)
            assert lease.state not in (LeaseState.PROPOSED, LeaseState.CLOSED)
            assert is_unstarted == (lease.started_s is None) == (lease.id in self.unstarted)
            assert (lease.state is LeaseState.BLOCKED) == (lease.wanted_bytes is not None)
            assert (lease.id in lease.worker.node.leases) == bool(lease.cores or lease.ram_bytes)
            assert (lease.standby is not None) == (lease.id in self.standbys) == (lease.worker.standby is lease)
            assert len(set(lease.devices)) == (lease.task.devices or 1)
        assert all(device.leases and not device.workers for device in self._unattended.values())
        known = self.devices | self._unattended
        assert all(known[each.id] is each for lease in self.leases.values() for each in lease.other_devices)
        assert len(self.leases) == sum(len(worker.leases) for worker in self.workers.values())

    def _transition(self, lease: Lease, state: LeaseState) -> None:
        if state not in _TRANSITIONS[lease.state]:
            raise InvalidLeaseTransition(f"task {lease.task.key} cannot go from {lease.state.name} to {state.name}")
        lease.state = state

    def _check_admission(self, lease: Lease, devices: Iterable[Device], now_s: float) -> None:
        for device in devices:
            if not self.admits(device, now_s, exclusive=lease.is_exclusive):
                raise InvalidLeaseTransition(f"task {lease.task.key} cannot share device {device.id} with its tenants")

    def _check_fit(self, lease: Lease, change_bytes: int) -> int:
        """Returns how far that overdraws a soft capacity."""
        overdrawn_bytes = change_bytes - max(lease.worker.room_bytes, 0)
        if overdrawn_bytes <= 0:
            return 0
        if not lease.worker.device.soft:
            raise InvalidLeaseTransition(f"task {lease.task.key} would overdraw its device by {overdrawn_bytes} bytes")
        return overdrawn_bytes

    def _add_tenant(self, lease: Lease, device: Device) -> None:
        if device.tenants:
            # Where there are several, all are marked already.
            lease.had_co_tenants = next(iter(device.tenants.values())).had_co_tenants = True
        lease.uses_device, device.tenants[lease.id] = True, lease

    def _resize(self, lease: Lease, size_bytes: int) -> None:
        self._commit(lease.worker, size_bytes - lease.size_bytes)
        lease.size_bytes, lease.most_bytes = size_bytes, max(lease.most_bytes, size_bytes)

    def _commit(self, worker: Worker, change_bytes: int) -> None:
        worker.committed_bytes += change_bytes
        worker.device.committed_bytes += change_bytes
        self._touch(worker.device)

    def _touch(self, device: Device) -> None:
        device.revision += 1
        for worker in device.workers:
            self.changed[worker.id] = worker

    def _count_active(self, lease: Lease, sign: int) -> None:
        worker, duration_s = lease.worker, lease.duration_s
        worker.active_count += sign
        worker.active_s += sign * (_UNKNOWN_DURATION_S if duration_s is None else duration_s)
        if not worker.active_count:
            worker.active_s = 0.0  # sheds rounding errors

    def _end_standby(self, lease: Lease) -> Standby | None:
        standby, lease.standby = lease.standby, None
        if standby:
            del self.standbys[lease.id]
            lease.worker.standby = None
        return standby

    def _stop_awaiting(self, lease: Lease) -> None:
        worker = lease.worker
        del self.unstarted[lease.id]
        for key in lease.awaited_inputs:
            entry = worker.awaited[key]
            entry[0] -= 1
            if not entry[0]:
                del worker.awaited[key]
                if key not in worker.resident_keys:
                    self._commit(worker, -entry[1])
