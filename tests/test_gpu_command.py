"""The one command for a GPU machine, as far as it can be checked without one."""

import json
import subprocess
import sys

from benchmarks import gpu
from tests.clusters import TIMEOUT_S
from tests.fake_gpu import Machine


def test_it_names_every_file_that_has_a_gpu_test():
    named = gpu.STEPS["tests"].command.split()
    marked = [path.relative_to(gpu.ROOT) for path in gpu.ROOT.glob("tests/*/*.py") if "mark.gpu" in path.read_text()]
    assert marked and [path for path in marked if str(path) not in named and str(path.parent) not in named] == []


def test_a_step_that_overruns_is_stopped(tmp_path):
    with (tmp_path / "log").open("w") as log:
        result = gpu.run_step(gpu.Step("timeit -n 999999999 sum(range(9999))", 1), 0.2, tmp_path, log)
    assert result["outcome"] == "timed out"


def test_it_writes_each_steps_figures_to_the_folder(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", tmp_path / "out", "--only", "doctor"]
    environment = Machine.create(tmp_path / "machine").environment()
    subprocess.run(command, cwd=gpu.ROOT, env=environment, timeout=TIMEOUT_S, capture_output=True)
    assert "Fake GPU" in str(json.loads((tmp_path / "out" / "results.json").read_text())["doctor"]["figures"])
