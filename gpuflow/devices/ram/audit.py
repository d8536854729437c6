"""The process's one audit: it follows the running tasks, and has allocators give back what they keep."""

import gc
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

import gpuflow.devices._numpy_account as sampler
from gpuflow.devices.metering import is_importing
from gpuflow.devices.ram.attribution import Attribution, Change, Holder, Work
from gpuflow.devices.ram.children import Children
from gpuflow.devices.residents import Residents
from gpuflow.devices.stacks import stacks_of

#: Less than this is the interpreter's own coming and going, and is charged to nobody.
RESOLUTION_BYTES = 2 * 2**20
#: In less time a task cannot fault that much in, so its end needs no sample.
_BRIEF_S = 0.001
#: The share of a task's time that may go to collecting its garbage, or to polling its child processes.
_SPARE_SHARE = 0.1
_CHILDREN_INTERVAL_S = 0.05
#: Changes that keep coming are judged in batches this far apart, since each batch takes the GIL from the tasks.
_BATCH_INTERVAL_S = 0.02
#: What the threads with these names take is the worker's, or a script's.
_OWN_THREADS = ("MainThread", "gpuflow-", "Dask-Offload", "Dask-Actor", "IO loop", "Profile")


@dataclass(slots=True, eq=False)
class Tenant:
    """A running task, as the audit sees it."""

    kind: str
    #: Gives the most that its meter has counted since this was last called.
    take_metered_peak: Callable[[], int]
    holder: Holder = field(default_factory=Holder)
    #: Python's name for its thread, and the kernel's.
    ident: int = 0
    thread_id: int = 0
    began_s: float = 0.0
    ended_s: float = 0.0
    #: What earlier tasks left in an allocator, where it may draw on it unseen.
    inherited_bytes: int = 0
    #: The most that the audit has charged to it, and the most of that and the metered together.
    most_bytes: int = 0
    peak_bytes: int = 0
    children_bytes: int = 0
    has_imported: bool = False


@dataclass(slots=True)
class _KindRecord:
    is_trusted: bool = False
    #: How many of its tasks have left memory behind, and the most that one has taken by itself.
    leaving_count: int = 0
    most_gain_bytes: int = 0


class RamAudit:
    """Workers that share a process share its resident memory, and so this."""

    def __init__(self) -> None:
        #: A finaliser can run while it is held, and wait for the worker's loop. So the loop never takes it.
        self._lock = threading.RLock()
        self._attribution = Attribution()
        self._tenants: dict[int, Tenant] = {}
        self._kinds: dict[str, _KindRecord] = {}
        self._watched = threading.local()
        self._children: weakref.WeakValueDictionary[int, Children] = weakref.WeakValueDictionary()
        self._residents: weakref.WeakKeyDictionary[Residents, int] = weakref.WeakKeyDictionary()
        #: What has been taken, and what has died, since the allocators last gave back what they keep.
        self._unreleased_bytes = RESOLUTION_BYTES
        self._collecting_s = 0.0
        sampler.bound_heap()
        #: False without procfs.
        self.is_working = sampler.sample()

    def exempt_threads(self) -> None:
        """The calling one, and those that are known by their names to work for no task."""
        sampler.watch_thread(threading.get_native_id())
        for thread in threading.enumerate():
            if thread.native_id and thread.name.startswith(_OWN_THREADS):
                sampler.watch_thread(thread.native_id)

    def follow(self, residents: Residents) -> None:
        """The deaths of its buffers explain falls that would otherwise be put down to a task."""
        self._residents[residents] = 0

    def begin(self, tenant: Tenant) -> None:
        """In the task's thread."""
        if not (thread_id := getattr(self._watched, "thread_id", 0)):
            thread_id = self._watched.thread_id = threading.get_native_id()
            self._children[thread_id] = self._watched.children = Children(thread_id)
            sampler.watch_thread(thread_id)
        self._watched.children.turn_over()
        if was_idle := sampler.begin_task():
            self._start_threads()
        with self._lock:
            self._note_deaths()
            if was_idle or self._unreleased_bytes >= RESOLUTION_BYTES:
                self._release()
            elif sampler.has_changes():
                self._catch_up()
            if record := self._kinds.get(tenant.kind):
                tenant.holder.is_trusted = record.is_trusted
                self._hand_down(record, tenant)
            tenant.ident, tenant.thread_id, tenant.began_s = threading.get_ident(), thread_id, time.monotonic()
            self._tenants[thread_id], self._attribution.tasks[thread_id] = tenant, tenant.holder

    def end(self, tenant: Tenant) -> None:
        """In the task's thread. Its holder then has what it has left behind, its result included."""
        holder, tenant.ended_s = tenant.holder, time.monotonic()
        if must_sample := tenant.ended_s - tenant.began_s >= _BRIEF_S or holder.held_bytes:
            sampler.sample()
        with self._lock:
            try:
                if must_sample:
                    self._catch_up()
                    if holder.held_bytes >= RESOLUTION_BYTES:
                        self._release()
                    self._note_peak(tenant)
            finally:
                self._tenants.pop(tenant.thread_id, None)
                self._attribution.tasks.pop(tenant.thread_id, None)
                sampler.end_task()

    def leftover_bytes(self, tenant: Tenant, result_bytes: int) -> int:
        """What an ended task has left behind beside its result."""
        with self._lock:
            self._attribution.settle(tenant.holder, tenant.ended_s, result_bytes)
            return max(tenant.holder.held_bytes - result_bytes, 0)

    def account_for(self, tenant: Tenant, leftover_bytes: int, *, is_charged: bool) -> None:
        """Of what an ended task holds, `leftover_bytes` are not its result's. It `is_charged` unless it took little."""
        with self._lock:
            record = self._kinds.get(tenant.kind) or self._kinds.setdefault(tenant.kind, _KindRecord())
            record.is_trusted = not (is_charged or record.most_gain_bytes)
            holder, attribution = tenant.holder, self._attribution
            # An allocator that keeps what is freed keeps nearly all of it.
            is_kept = is_charged and 2 * leftover_bytes > tenant.most_bytes
            attribution.worker.held_bytes += holder.held_bytes - (leftover_bytes if is_kept else 0)
            if is_charged:
                record.most_gain_bytes = max(record.most_gain_bytes, tenant.most_bytes - tenant.inherited_bytes)
            if is_kept:
                leftover = attribution.leftovers.setdefault(tenant.kind, Holder())
                leftover.held_bytes += leftover_bytes
                leftover.gained_at_s = time.monotonic()
                # What its own thread leaves once is a cache or a model that has been loaded, and no allocator's.
                record.leaving_count += 2 if holder.helper_gain_bytes > holder.own_gain_bytes else 1
        if is_kept:
            self._collect_garbage(tenant.ended_s - tenant.began_s)

    def _release(self) -> None:
        """A task that reused what an allocator keeps would seem to take nothing."""
        with self._lock:
            self._note_deaths()
            release_free_ram()
            sampler.sample()
            self._catch_up()
            self._unreleased_bytes = self._attribution.dying_bytes = 0

    def _hand_down(self, record: _KindRecord, tenant: Tenant) -> None:
        """Some allocators cannot be asked to give back. What they keep of a kind's tasks is charged to its next."""
        if record.leaving_count > 1 and (leftover := self._attribution.leftovers.get(tenant.kind)):
            holder, size_bytes = tenant.holder, min(leftover.held_bytes, record.most_gain_bytes)
            leftover.held_bytes -= size_bytes
            tenant.inherited_bytes = holder.held_bytes = holder.recent_peak_bytes = size_bytes

    def _collect_garbage(self, task_s: float) -> None:
        if self._collecting_s <= _SPARE_SHARE * task_s:
            began_s = time.thread_time()
            gc.collect()
            self._collecting_s = time.thread_time() - began_s
            self._release()

    def _start_threads(self) -> None:
        for name, work in (("gpuflow-ram-sampler", sampler.keep_sampling), ("gpuflow-ram-audit", self._keep_up)):
            with suppress(RuntimeError):  # at the limit of threads, each task's end is still sampled
                threading.Thread(target=work, name=name, daemon=True).start()
        self.exempt_threads()

    def _keep_up(self) -> None:
        poll_at_s = 0.0
        while sampler.await_changes(_CHILDREN_INTERVAL_S):
            had_changes = sampler.has_changes()
            with self._lock:
                self._catch_up()
            if time.monotonic() >= poll_at_s:
                began_s = time.thread_time()
                self._poll_children()
                poll_at_s = time.monotonic() + max(_CHILDREN_INTERVAL_S, (time.thread_time() - began_s) / _SPARE_SHARE)
            # What an import takes is told by the stack, so that cannot wait.
            if had_changes and not any(tenant.holder.is_importing for tenant in list(self._tenants.values())):
                time.sleep(_BATCH_INTERVAL_S)

    def _poll_children(self) -> None:
        for tenant in list(self._tenants.values()):
            children = self._children.get(tenant.thread_id)
            size_bytes = children.poll_bytes() if children else 0
            if size_bytes != tenant.children_bytes:
                with self._lock:
                    if not tenant.ended_s:
                        tenant.children_bytes = size_bytes
                        self._note_peak(tenant)

    def _catch_up(self) -> None:
        if not sampler.has_changes():
            return
        changes = sampler.take_changes()
        self._note_deaths()
        stacks = stacks_of(tenant.ident for tenant in self._tenants.values())
        for tenant in self._tenants.values():
            tenant.holder.is_importing = is_importing(stacks[tenant.ident])
            tenant.has_imported |= tenant.holder.is_importing
        for fields in changes:
            change = Change(*fields[:-1], map(Work._make, fields[-1]))
            self._attribution.note(change)
            self._unreleased_bytes = max(self._unreleased_bytes + change.size_bytes, 0)
        for tenant in self._tenants.values():
            self._note_peak(tenant)

    def _note_peak(self, tenant: Tenant) -> None:
        holder = tenant.holder
        size_bytes = holder.recent_peak_bytes + tenant.children_bytes
        tenant.most_bytes = max(tenant.most_bytes, size_bytes)
        tenant.peak_bytes = max(tenant.peak_bytes, tenant.take_metered_peak() + size_bytes)
        holder.recent_peak_bytes = holder.held_bytes

    def _note_deaths(self) -> None:
        for residents, seen_bytes in list(self._residents.items()):
            if (size_bytes := residents.died_bytes() - seen_bytes) > 0:
                self._residents[residents] += size_bytes
                self._attribution.dying_bytes += size_bytes
                self._unreleased_bytes += size_bytes


def release_free_ram() -> None:
    """Have the allocators that can be asked give back what is free."""
    pa.default_memory_pool().release_unused()
    sampler.trim_heap()


_audits: list[RamAudit] = []
_opening = threading.Lock()


def process_audit() -> RamAudit:
    with _opening:
        if not _audits:
            _audits.append(RamAudit())
        return _audits[0]


os.register_at_fork(after_in_child=_audits.clear)
