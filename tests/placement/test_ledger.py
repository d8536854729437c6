"""What the ledger refuses whoever asks, and the facts that it keeps."""

import pytest

from gpuflow.placement import Device, Lease, LeaseState, Policy, Spillable, Task, Worker
from gpuflow.placement.ledger import InvalidLeaseTransition, Ledger


@pytest.fixture
def ledger():
    ledger = Ledger(Policy())
    for name in ("first", "second"):
        ledger.add_worker(Worker(name, Device(name, 100), 8))
    yield ledger
    ledger.validate()


def grant(ledger, size_bytes, worker="first", other_devices=(), **terms):
    task = Task(len(ledger.leases), "kind", **terms)
    lease = Lease(task, ledger.workers[worker], size_bytes, None, bool(size_bytes), is_exclusive=task.owns_device)
    ledger.grant(lease, size_bytes, 0.0, other_devices=tuple(ledger.devices[name] for name in other_devices))
    return lease


def block(ledger, lease, wanted_bytes):
    ledger.start(lease, 0.0)
    ledger.block(lease, lease.size_bytes, wanted_bytes, 1.0)
    return lease


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_an_exclusive_lease_is_never_granted_with_another(ledger, first, second):
    grant(ledger, 1, exclusive=first)
    with pytest.raises(InvalidLeaseTransition, match="cannot share"):
        grant(ledger, 1, exclusive=second)


def test_an_empty_lease_cannot_grow_on_any_device_of_an_exclusive_one(ledger):
    grant(ledger, 1, other_devices=["second"], devices=2)
    for worker in ("first", "second"):
        empty = block(ledger, grant(ledger, 0, worker), 10)
        ledger.overdraw(empty, 1)
        with pytest.raises(InvalidLeaseTransition, match="cannot share"):
            ledger.grow(empty, 10, 2.0)


@pytest.mark.parametrize("other_devices", [[], ["second"]], ids=["too few", "one is in use"])
def test_a_task_on_several_devices_gets_all_of_them_whole(ledger, other_devices):
    grant(ledger, 1, "second")
    with pytest.raises(InvalidLeaseTransition):
        grant(ledger, 1, other_devices=other_devices, devices=2)


def test_no_lease_is_granted_or_grown_beyond_the_capacity(ledger):
    lease = block(ledger, grant(ledger, 60), 101)
    with pytest.raises(InvalidLeaseTransition, match="overdraw"):
        grant(ledger, 40, inputs={"input": 1})
    with pytest.raises(InvalidLeaseTransition, match="overdraw"):
        ledger.grow(lease, 101, 2.0)


def test_a_lease_takes_only_the_transitions_of_its_state(ledger):
    lease = grant(ledger, 1)
    with pytest.raises(InvalidLeaseTransition, match="GRANTED to BLOCKED"):
        ledger.block(lease, 1, 2, 0.0)
    ledger.revoke(lease)
    ledger.start(lease, 0.0)
    assert lease.state is LeaseState.RUNNING
    ledger.close(lease)
    with pytest.raises(InvalidLeaseTransition, match="CLOSED to BLOCKED"):
        ledger.block(lease, 1, 2, 0.0)


def test_stalls_add_up_and_are_left_out_of_the_work(ledger):
    lease = block(ledger, grant(ledger, 1), 2)
    ledger.grow(lease, 2, 3.0)
    ledger.block(lease, 2, 3, 4.0)
    ledger.block(lease, 2, 4, 5.0)
    assert (lease.stall_s(7.0), lease.work_s(7.0)) == (5.0, 2.0)


def test_only_leases_that_used_a_device_together_had_co_tenants(ledger):
    earlier = grant(ledger, 1)
    ledger.close(earlier)
    together, empty, elsewhere = [grant(ledger, 1) for _ in range(3)], grant(ledger, 0), grant(ledger, 1, "second")
    assert all(lease.had_co_tenants for lease in together)
    assert not any(lease.had_co_tenants for lease in (earlier, empty, elsewhere))


@pytest.mark.parametrize("change", [None, "a task ends", "a task blocks", "more is resident", "a result arrives"])
def test_a_spills_answer_holds_only_for_the_state_that_was_asked_about(ledger, change):
    lease, worker = grant(ledger, 1), ledger.workers["first"]
    ledger.begin_spill(worker)
    {
        None: lambda: None,
        "a task ends": lambda: ledger.close(lease),
        "a task blocks": lambda: block(ledger, lease, 2),
        "more is resident": lambda: ledger.set_resident(worker, 1),
        "a result arrives": lambda: ledger.set_resident(worker, 0, arrived=["result"]),
    }[change]()
    ledger.end_spill(worker, Spillable.NOTHING, 2.0)
    assert worker.spillable is (Spillable.MAYBE if change else Spillable.NOTHING) and not worker.is_spilling
