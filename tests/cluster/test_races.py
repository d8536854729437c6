"""Dask's own machinery, where it could go round the ledger or lose track of a lease."""

import os
import signal

import pytest
from distributed import KilledWorker, secede

from gpuflow.cluster import protocol
from gpuflow.errors import ClusterError
from tests.cluster.tasks import block, hold_mb, hold_until, identity
from tests.clusters import MB, TIMEOUT_S, ask, attached, host_client, results, rows, wait_until
from tests.cuda import clusters as cuda_clusters
from tests.fake_gpu import Machine


def stealable_count(client):
    return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.extensions["stealing"].key_stealable))


def test_no_task_can_be_stolen_from_its_lease_until_gpuflow_detaches(client, store, signals):
    with attached(client, store):
        leased = client.submit(hold_until, signals, 10, "first")
        signals.wait("holding")
        assert stealable_count(client) == 0
        signals.set("first")
        assert results([leased]) == [10 * MB]
    free = client.submit(hold_until, signals, 10)
    signals.wait("holding", 2)
    assert stealable_count(client) == 1
    signals.set("go")
    assert results([free]) == [10 * MB]


def test_messages_that_arrive_after_their_run_disconnect_nobody(client, store):
    def send_stale_messages(run_id):
        report = protocol.pack_events(run_id, [protocol.Warned("late")], 0.0)
        orders = protocol.pack_orders(run_id, [protocol.Detach()])
        client.run(lambda dask_worker: dask_worker.batched_send(report))
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.worker_send(address, orders))

    (address,) = client.nthreads()
    with attached(client, store) as first:
        pass
    send_stale_messages(first.id)
    assert results([client.submit(identity, 1)]) == [1]
    with attached(client, store):
        send_stale_messages(first.id)
        assert results([client.submit(hold_mb, 10)])
    assert list(client.nthreads()) == [address]
    assert not rows(store, "events", event="warning")
    assert [row["status"] for row in rows(store)] == ["ok"]


def test_a_task_cancelled_after_seceding_gives_its_lease_back(client, store, signals):
    def secede_and_hold():
        secede()
        return hold_until(signals, 150)

    with attached(client, store):
        future = client.submit(secede_and_hold)
        signals.wait("holding")
        future.cancel()
        wait_until(lambda: client.cluster.workers[0].state.tasks[future.key].state == "cancelled")
        successor = client.submit(lambda: block(150).nbytes)
        signals.set("go")
        assert results([successor]) == [150 * MB]
    assert sorted(row["status"] for row in rows(store)) == ["cancelled", "ok"]


@pytest.mark.parametrize("key", [("block", 1, ("part", 2.5)), 7, "é"], ids=["nested", "number", "accented"])
def test_any_of_dasks_keys_is_leased_grown_and_spilled(client, store, key):
    with attached(client, store):
        stored = client.submit(block, 150, key=key)
        wait_until(stored.done)
        assert results([client.submit(hold_mb, 120)])
        assert results([client.submit(len, stored)]) == [150 * MB]
    assert [row["status"] for row in rows(store, key=str(key))] == ["ok"]
    assert rows(store, "events", event="spill")


def test_results_that_msgpack_cannot_hold_reach_their_dependents(client, store):
    values = [2**70, range(10**30), "a.b\0c", os.fsdecode(b"caf\xe9.dat"), 1j]
    with attached(client, store):
        made = [client.submit(lambda at: values[at], at) for at in range(len(values))]
        assert results(client.map(identity, made)) == values
    assert [row["status"] for row in rows(store)] == ["ok"] * 2 * len(values)
    assert not rows(store, "events", event="warning")


def test_a_task_that_kills_its_worker_fails_as_on_stock_dask(store):
    options = {"scheduler_kwargs": {"allowed_failures": 0}}
    with host_client(processes=True, **options) as client, attached(client, store):
        with pytest.raises(KilledWorker):
            results([client.submit(lambda: os.kill(os.getpid(), signal.SIGKILL))])
        assert results([client.submit(hold_mb, 150)])
        assert ask(client, lambda plugin: len(plugin.registry.workers)) == 1


def test_a_python_task_that_asks_for_two_gpus_is_refused_by_name(tmp_path, store):
    machine = Machine.create(tmp_path / "machine")
    with cuda_clusters.fake_client(machine) as client, cuda_clusters.attached(client, store):
        with pytest.raises(ClusterError, match=r"asks for 2 GPUs.*gpuflow\.command\(devices=N\)"):
            client.submit(abs, -1, resources={"GPU": 2}).result(TIMEOUT_S)
        assert results([client.submit(abs, -2)]) == [2]
    assert sorted(row["status"] for row in rows(store)) == ["error", "ok"]
