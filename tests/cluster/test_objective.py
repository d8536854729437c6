import time
from collections import Counter

import dask
import pytest
from distributed import get_worker

import gpuflow
from gpuflow.cluster.calibrated import Calibrations
from gpuflow.errors import InputError
from gpuflow.models.analytical import calibration_extra
from gpuflow.placement import Device, Estimate, Task
from gpuflow.tuning import calibration
from tests.clusters import attached, host_client, results, wait_until


@pytest.fixture(scope="module")
def client():
    with host_client(2, 1) as client:
        yield client


def where(_):
    time.sleep(0.01)
    return str(get_worker().name)


def learn_on_each_worker(client):
    for name in (0, 1):
        results(client.map(where, range(3), workers=[name], pure=False))


@pytest.mark.parametrize("objective", ["energy", "balanced"])
def test_an_ordinary_graph_keeps_to_the_frugal_device(client, tmp_path, objective):
    with attached(client, tmp_path, objective=objective, watts={"0": 1e9, "1": 1}):
        learn_on_each_worker(client)
        assert Counter(dask.compute(*map(dask.delayed(where), range(30)))) == {"1": 30}
        assert results([client.submit(where, "restricted", workers=[0])]) == ["0"]


def test_a_device_that_draws_as_much_idle_is_put_to_work(client, tmp_path):
    with attached(client, tmp_path, objective="energy", watts={"0": [1e9, 1e9], "1": 1}):
        learn_on_each_worker(client)
        wait_until(lambda: "0" in results(client.map(where, range(40), pure=False)))


def test_the_plan_gives_way_when_its_device_leaves(tmp_path):
    with host_client(2, 1) as own, attached(own, tmp_path, objective="energy", watts={"0": 1e9, "1": 1}):
        learn_on_each_worker(own)
        own.retire_workers(names=[1], close_workers=True)
        assert results(own.map(where, range(3), pure=False)) == ["0"] * 3


def test_an_energy_objective_without_watts_is_refused_on_attaching(client, tmp_path):
    with dask.config.set({"gpuflow.objective": "energy"}), pytest.raises(InputError, match="state its watts"):
        gpuflow.attach(client, tmp_path)


def test_placement_takes_transfer_times_from_a_calibration(tmp_path):
    assert Calibrations(str(tmp_path), lambda: 1e6, print).transfer_s(10**6) == pytest.approx(1.002)
    extra = calibration_extra("host", "CPU", "network", timings=[(1e3, 0.1), (1e6, 7.0)])
    calibration.keep(str(tmp_path), calibration.Calibration([{"extra": extra}], []))
    assert Calibrations(str(tmp_path), lambda: 1e6, print).transfer_s(10**6) == pytest.approx(7)


def test_placement_expects_less_time_on_the_quicker_of_two_calibrated_gpus(tmp_path):
    for model, rate in (("slow", 1e9), ("quick", 3e9)):
        calibration.keep(str(tmp_path), calibration.state("cuda", model, {"memory": rate}))
    calibrated = Calibrations(str(tmp_path), lambda: 1e6, print)
    devices = [Device(model, 10**10, "cuda", model=model) for model in ("slow", "quick", "unknown")]
    for device in devices:
        calibrated.note_device(device)
    expected = [calibrated.adjusted(Estimate(10**9, 10**9, 2.0), Task("key", "kind"), each) for each in devices]
    assert [estimate.duration_s for estimate in expected] == pytest.approx([3, 1, 2], rel=1e-3)
