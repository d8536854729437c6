"""The throughput benchmark's own code. On a fake GPU its figures mean nothing."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import ROOT
from benchmarks.side_by_side import throughput
from tests.fake_gpu import Machine


def runs(*makespans_s, failure=None):
    return [{"makespan_s": makespan_s, "failure": failure} for makespan_s in makespans_s]


def test_first_runs_and_later_runs_are_compared_apart_and_a_wrong_result_gets_no_ratio():
    rows = throughput.compare(
        {
            "dask-cuda": {"nbody": runs(8, 6, 6, 60), "chain": runs(1, 1, failure="wrong")},
            "gpuflow": {"nbody": runs(4, 1, 2, 3), "chain": runs(1, 1)},
            "gpuflow, streams": {"nbody": runs(16)},
            "gpuflow, MPS": {"nbody": runs(1) + runs(1, failure="wrong")},
        }
    )
    assert {(row["case"], row["policy"]): (row["first_throughput"], row["later_throughput"]) for row in rows} == {
        ("nbody", "dask-cuda"): (1, 1),
        ("nbody", "gpuflow"): (2, 3),
        ("nbody", "gpuflow, streams"): (0.5, None),
        ("nbody", "gpuflow, MPS"): (None, None),
        ("chain", "dask-cuda"): (None, None),
        ("chain", "gpuflow"): (None, None),
    }


def test_the_command_runs_each_policy_on_a_cluster_of_its_own(tmp_path):
    pytest.importorskip("dask_cuda")
    options = ["--scale", "0.01", "--repeats", "1", "--time-limit", "1000", "-o", tmp_path / "figures.json"]
    policies = ["--policy", "dask-cuda", "--policy", "gpuflow", "--policy", "gpuflow, streams"]
    argv = [sys.executable, "-m", throughput.__name__, "chain", *policies, *options]
    environment = Machine.create(tmp_path / "machine").environment()
    done = subprocess.run(argv, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=170)

    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["outcomes"] == {"dask-cuda": "ok", "gpuflow": "ok"}, done.stderr
    assert [len(own["chain"]) for own in figures["runs"].values()] == [2, 2]
    # A fake GPU computes nothing, which the case's check must notice.
    assert done.returncode == 1 and "chain failed under gpuflow" in done.stderr
