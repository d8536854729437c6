"""What a program finds in its environment."""

import json
import os
import subprocess
import sys

import pytest

from gpuflow.programs.environment import environment_on_worker

SCRIPT = """
import json, os, gpuflow
from distributed import Client

def seen(**options):
    entries = gpuflow.command(["env", "-0"], **options).compute().stdout.split("\\0")[:-1]
    return dict(entry.split("=", 1) for entry in entries)

if __name__ == "__main__":
    cluster = gpuflow.local_cluster(backend="host", dashboard_address=None, env={"SLURM_PROCID": "3"})
    with cluster, Client(cluster):
        os.environ["SET_LATER"] = "yes"
        print(json.dumps([seen(), seen(threads=1)]))
"""
DASKS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_", "PYTHONHASHSEED")


def test_a_program_gets_the_users_variables_and_not_the_nannys(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    users = {"MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "3", "PYTHONHASHSEED": "42"}
    env = {name: value for name, value in os.environ.items() if name not in (*DASKS, "SLURM_PROCID")} | users
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=env, stdout=subprocess.PIPE, check=True, timeout=150
    )
    plain, threaded = json.loads(done.stdout)
    assert {name: plain[name] for name in DASKS if name in plain} == users
    assert plain["SET_LATER"] == "yes" and "SLURM_PROCID" not in plain
    assert not [name for name in plain.keys() - env.keys() if name.startswith("DASK_")]
    assert (threaded["OMP_NUM_THREADS"], threaded["OPENBLAS_NUM_THREADS"]) == ("1", "1")


@pytest.mark.parametrize(
    ("name", "users", "workers", "programs"),
    [
        ("SLURM_PROCID", None, "3", None),
        ("SLURM_NTASKS", "1", "4", "1"),
        ("PMIX_RANK", None, "3", None),
        ("SLURM_JOB_ID", None, "7", "7"),
        ("SLURMD_NODENAME", "n1", "n2", "n2"),
        ("CUDA_MPS_PIPE_DIRECTORY", "/n1", "/n2", "/n2"),
        ("TMPDIR", "/only/on/the/first/node", "/scratch", "/scratch"),
        ("TMPDIR", "/", "/scratch", "/"),
        ("PATH", "/mine:/bin", "/module:/bin", "/mine:/bin:/module"),
        ("CUDA_HOME", None, "/module", "/module"),
    ],
)
def test_whose_value_stands(monkeypatch, name, users, workers, programs):
    monkeypatch.setenv(name, workers)
    assert environment_on_worker({name: users} if users else {}).get(name) == programs
