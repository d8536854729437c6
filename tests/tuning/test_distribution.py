import asyncio
import os
import signal
import time
from collections import Counter

import dask
import pytest
from distributed import Client, get_client, get_worker

import gpuflow
from gpuflow.cluster.requests import plugin_of
from gpuflow.errors import ClusterError, GpuflowWarning, InputError
from gpuflow.tuning.runner import POLL_INTERVAL_S
from tests.clusters import ask, attached, host_client, rows, wait_until

#: No load on the machine makes up for a difference as large as this.
WATTS = {"0": 1e6, "1": 1}


@pytest.fixture(scope="module")
def client():
    with host_client(2, 2) as client:
        yield client


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def square(number):
    return number**2


def where(_):
    time.sleep(0.01)
    return str(get_worker().name)


def test_a_first_call_returns_results_in_order_and_records_them(client):
    assert gpuflow.distribute(square, iter(range(12)), objective="time") == [number**2 for number in range(12)]
    attempts = rows("gpuflow-store")
    assert sorted(row["features"]["number"] for row in attempts) == list(range(12))
    assert {(row["function"], row["device_id"]) for row in attempts} == {("square", "0"), ("square", "1")}
    assert ask(client, lambda plugin: plugin is None)


def test_it_joins_a_run_and_uses_its_watts(client, tmp_path):
    with attached(client, tmp_path / "store", watts=WATTS) as run, dask.config.set({"gpuflow.watts": None}):
        counts = Counter(gpuflow.distribute(where, range(20), objective="energy"))
    assert counts == {"0": 1, "1": 19}
    assert len(rows(tmp_path / "store", run_id=run.id)) == 20
    assert not os.path.exists("gpuflow-store")


def test_a_generous_deadline_leaves_the_work_to_the_frugal_device(client):
    found = gpuflow.distribute(where, range(30), objective="energy", deadline_s="1h", watts={"host": 1e6, 1: 1})
    assert found.count("1") > found.count("0")


def test_no_items_equal_items_and_chosen_workers(client):
    assert gpuflow.distribute(square, []) == []
    assert gpuflow.distribute(where, ["same"] * 3, workers=[1]) == ["1"] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "energy"}, "device '[01]' has no energy counter: state its watts"),
        ({"objective": "balanced", "watts": {"0": 10}}, "device '1' has no energy counter"),
        ({"objective": "speed"}, "objective must be"),
        ({"deadline_s": -1}, "deadline_s must be"),
        ({"deadline_s": 0.02}, "a deadline of 20 ms is impossible for 500 chunks"),
        ({"workers": ["gpu7"]}, "none of the workers"),
        ({"items": 3}, "items must be"),
        ({"fn": "square"}, "fn must be"),
    ],
)
def test_bad_arguments_are_named(client, arguments, message):
    with pytest.raises(InputError, match=message):
        gpuflow.distribute(**{"fn": where, "items": range(500), **arguments})
    wait_until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_a_bad_item_raises_its_own_error(client):
    with pytest.raises(ZeroDivisionError):
        gpuflow.distribute(lambda number: 1 / number, [3, 2, 1, 0, 4])


def fails_on_the_first_worker(number):
    if str(get_worker().name) == "0":
        raise RuntimeError("Xid 79")
    return number


def test_a_device_that_raises_is_left_out(client):
    with pytest.warns(GpuflowWarning) as warned:
        assert gpuflow.distribute(fails_on_the_first_worker, range(40)) == list(range(40))
    assert "device 0 failed on item" in str(warned[-1].message)
    assert "gets no more: RuntimeError('Xid 79')" in str(warned[-1].message)


def test_a_function_that_must_not_run_again_is_not_retried(client):
    with pytest.raises(RuntimeError, match="Xid 79"):
        gpuflow.distribute(gpuflow.task(restartable=False)(fails_on_the_first_worker), range(8))


def test_the_work_goes_on_if_gpuflow_detaches(client):
    async def detach(dask_scheduler):
        await plugin_of(dask_scheduler).stop("failed")

    def detaches(number):
        if number == 2:
            get_client().run_on_scheduler(detach)
            time.sleep(2 * POLL_INTERVAL_S)
        return number

    assert gpuflow.distribute(detaches, range(6), workers=[0]) == list(range(6))


def test_an_asynchronous_client_gets_an_awaitable(client):
    async def distribute():
        async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as other:
            return await gpuflow.distribute(square, range(4), client=other)

    assert asyncio.run(distribute()) == [0, 1, 4, 9]


def test_a_cluster_without_workers_is_waited_for_and_then_named():
    with (
        host_client(0) as empty,
        dask.config.set({"gpuflow.stall-timeout": 0.1}),
        pytest.raises(ClusterError, match="no worker"),
    ):
        gpuflow.distribute(square, [1], client=empty)


def test_killing_a_worker_loses_no_chunk(tmp_path):
    def kills_once(number):
        if number == 5 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    with host_client(2, 1, processes=True) as own:
        assert gpuflow.distribute(kills_once, range(12), client=own) == list(range(12))
    assert (tmp_path / "killed").exists()
