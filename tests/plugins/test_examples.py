"""The particle simulation. tests/slurm runs its whole workflow."""

import csv
import math
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.fake_gpu import skip_without_gpu
from tests.plugins.snakefiles import attempts, run

pytest.importorskip("snakemake")

PARTICLES = Path(__file__).parents[2] / "workflows" / "particles"


@pytest.mark.parametrize("build", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cold_sphere_collapses_in_its_free_fall_time(tmp_path, build):
    if build == "cuda":
        skip_without_gpu()
    if not shutil.which(compiler := "nvcc" if build == "cuda" else "c++"):
        pytest.skip(f"needs {compiler}")
    shutil.copytree(PARTICLES, tmp_path, dirs_exist_ok=True)
    counts, steps = ([600, 2000, 4000, 8000], 400) if build == "cuda" else ([600], 200)
    config = ["--config", f"build={build}", f"particles={counts}", "softenings=[0.1]", f"steps={steps}"]
    env = {"DASK_GPUFLOW__BACKEND": "cuda" if build == "cuda" else "host"}
    assert run(tmp_path, (PARTICLES / "Snakefile").read_text(), "-j", "4", *config, env=env) == 0

    summary = list(csv.DictReader((tmp_path / "results" / "summary.csv").read_text().splitlines()))
    assert [int(result["particles"]) for result in summary] == counts
    for result in summary:
        assert float(result["collapse_time"]) == pytest.approx(math.pi / 2 / math.sqrt(2), rel=0.12)
        assert float(result["energy_drift"]) < 0.03
    ran = [(row["kind"], bool(row["device_id"])) for row in attempts(tmp_path)]
    assert ran == [("build", False), *[("simulate", True)] * len(counts)]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_the_simulation(tmp_path):
    subprocess.run(["nvcc", PARTICLES / "particles.cu", "-o", tmp_path / "particles"], check=True, timeout=170)
    usage = subprocess.run([tmp_path / "particles"], capture_output=True, text=True, timeout=60)
    assert usage.returncode == 1 and "usage" in usage.stderr
