import time

import numpy as np
import pytest
from distributed import Client

import gpuflow
from gpuflow.errors import InputError
from tests.clusters import attached, host_client, rows
from workflows import nbody_sweep


@pytest.fixture(scope="module")
def client():
    with host_client(2, 4) as client:
        yield client


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kernel(block, layout="rows"):
    if block > 512:
        raise RuntimeError("too many threads")


def hold_memory(seconds):
    array = np.ones(10**5)
    time.sleep(seconds)
    return array.size


def weighted(row):
    """Stands in for a cost that no load on the machine can outweigh."""
    return 1e9 if row["block"] == 128 else 1


def test_a_first_call_finds_the_best_and_records_every_run(client):
    space = {"block": [64, 128, 1024], "layout": ["rows", "columns"]}
    best = gpuflow.sweep(kernel, space, max_runs=10, objective="time", work=weighted)
    assert best["block"] == 128 and type(best["block"]) is int
    attempts = rows("gpuflow-store")
    outcomes = sorted((row["features"]["block"], row["status"]) for row in attempts)
    assert outcomes == sorted([(64, "ok"), (128, "ok"), (1024, "error")] * 2)
    assert len({(row["function"], row["device_id"]) for row in attempts}) == 1
    assert attempts[0]["function"] == "kernel"


def test_the_recorded_times_are_those_that_decided(client):
    best = gpuflow.sweep(lambda row: time.sleep(row["s"]), [{"s": 0.05}, {"s": 0.0}], max_runs=2, repeats=2)
    runs = {row["features"]["row.s"]: row["extra"]["sweep"] for row in rows("gpuflow-store")}
    assert best["s"] == min(runs, key=lambda s: runs[s]["call_s"])
    assert runs[0.05]["call_s"] >= 0.05 and runs[0.05]["calls"] == 2 and runs[0.05]["watts"] is None


def test_runs_keep_to_the_budget_and_have_the_device_to_themselves(client, tmp_path):
    with attached(client, tmp_path / "store", watts={"host": 90}, probe_patience=60):
        others = client.map(hold_memory, [0.05] * 8, pure=False, workers=[0])
        gpuflow.sweep(kernel, {"block": range(1, 200)}, max_runs=5, objective="energy")
        client.gather(others)
    runs = rows(tmp_path / "store", function="kernel")
    assert [(row["device_id"], row["neighbours"]) for row in runs] == [("0", [])] * 5


def test_shapes_types_and_names_that_dask_reserves_reach_the_function(client):
    def multiply(shape, dtype, key, workers):
        assert (shape, dtype, key, workers) == ((8, 4), np.float32, None, 3)

    space = {"shape": [(8, 4), (4, 8)], "dtype": [np.float32, np.float64], "key": [None], "workers": 3}
    assert gpuflow.sweep(multiply, space, max_runs=4) == {
        "shape": (8, 4),
        "dtype": np.float32,
        "key": None,
        "workers": 3,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": []}, "the space is empty"),
        ({"space": {}}, "the space is empty"),
        ({"space": {"block": []}}, "the space is empty"),
        ({"space": {"block": range(10**12)}}, "the limit is 1,000,000"),
        ({"space": {"block": range(9999), "layout": range(9999)}}, "the limit is 1,000,000"),
        ({"space": [64]}, "configuration 0 must map names"),
        ({"space": {"block": [600, 700]}}, r"every run failed.*RuntimeError\('too many threads'\)"),
        ({"fn": lambda threads, tile: None}, "cannot take the configuration"),
        ({"objective": "energy"}, "state its watts"),
        ({"max_runs": 0}, "max_runs must be"),
        ({"work": lambda row: 0}, "work must give a number above 0"),
    ],
)
def test_bad_arguments_are_named(client, arguments, message):
    with pytest.raises(InputError, match=message):
        gpuflow.sweep(**{"fn": kernel, "space": {"block": [64]}, "max_runs": 3, **arguments})


def test_the_nbody_sweep_runs_on_numpy(client):
    assert nbody_sweep.tune(client, "time", 4).startswith("Best for time on NumPy: {'block'")
    runs = rows("gpuflow-store", function="accelerations")
    assert len(runs) == 4 and {"block", "grid", "bodies"} <= runs[0]["features"].keys()
    assert nbody_sweep.error_of(block=48, grid=3, bodies=200) < 1e-4


@pytest.mark.gpu
def test_the_nbody_sweep_reads_a_gpus_energy(tmp_path):
    if gpuflow.array_module().__name__ != "cupy":
        pytest.skip("needs a GPU")
    with gpuflow.local_cluster(1, dashboard_address=None) as cluster, Client(cluster) as gpu_client:
        assert "on the GPU" in nbody_sweep.tune(gpu_client, "energy", 4)
    assert all(row["extra"]["sweep"]["watts"] > 10 for row in rows("gpuflow-store", function="accelerations"))
