"""Programs on the cuda back end: on fake GPUs, and on real ones where there are any."""

import os
import subprocess
import sys

import pytest

from tests.clusters import rows
from tests.fake_gpu import ROOT, Machine, card, skip_without_gpu, uuid_of
from tests.programs import MB, gpu_holder

# Plain workers, each of which sees its own GPU first, as under dask-cuda.
SCRIPT = """
import sys
from distributed import Client, Nanny, Scheduler, SpecCluster
import gpuflow
from gpuflow.devices import visible_gpus

store, *holder = sys.argv[1:]
gpus = visible_gpus()[:2]
local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
views = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[n:] + gpus[:n])} for n in range(len(gpus))]
workers = {n: {"cls": Nanny, "options": {**local, "nthreads": 4, "env": view}} for n, view in enumerate(views)}
with SpecCluster(workers, {"cls": Scheduler, "options": {**local, "dashboard": False}}) as cluster:
    with Client(cluster) as client, gpuflow.attach(client, store, backend="cuda"):
        gpuflow.command(holder).compute()
        for devices in (None, 0, len(gpus)):
            print(gpuflow.command(["printenv", "CUDA_VISIBLE_DEVICES"], devices=devices).compute().stdout, end="")
"""


@pytest.mark.parametrize("machine", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_program_sees_only_its_gpus_and_its_tree_is_metered(tmp_path, machine):
    if machine == "real":
        skip_without_gpu()
        env = os.environ
    else:
        env = Machine.create(tmp_path / "machine", card(0, 4000 * MB), card(1, 4000 * MB)).environment()
    holder = ["sh", "-c", '"$@"; true', "sh", *gpu_holder(300 * MB)]
    argv = [sys.executable, "-c", SCRIPT, tmp_path / "store", *holder]
    done = subprocess.run(argv, env=env, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True, timeout=170)

    share, none, whole = done.stdout.splitlines()
    held, shared, unleased, _ = sorted(rows(tmp_path / "store"), key=lambda row: row["started_at"])
    assert (share, none, unleased["device_id"]) == (shared["device_id"], "", None)
    assert sorted(whole.split(",")) == sorted(row["device_id"] for row in rows(tmp_path / "store", "devices"))
    assert held["peak_method"] == "driver_meter" and held["host_peak_bytes"] > 0
    assert held["peak_bytes"] == pytest.approx(300 * MB, rel=0.01) and held["extra"]["unmetered_bytes"] > 0
    if machine == "fake":
        assert sorted(whole.split(",")) == [uuid_of(0), uuid_of(1)]
