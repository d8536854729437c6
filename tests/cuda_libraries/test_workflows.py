"""The GPU paths of the workflows. A fake GPU computes nothing, so these show that they run, and what is measured."""

import subprocess
import sys

import pytest

from benchmarks.gpu import ROOT
from tests.clusters import rows
from tests.cuda_libraries.libraries import NEEDS, needs
from tests.fake_gpu import CONTEXT_BYTES, MB, Machine

TIMEOUT_S = 400
pytestmark = [needs("dask-cuda"), pytest.mark.timeout(TIMEOUT_S + 60)]


def finished_attempts(tmp_path, script, *options):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{script}")
    machine = Machine.create(tmp_path / "machine")
    command = [sys.executable, "-m", "gpuflow", "run", "--quiet", *options, "script.py"]
    environment = machine.environment(DASK_TEMPORARY_DIRECTORY=str(tmp_path), OPENMM_CACHE_DIR=str(tmp_path))
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=TIMEOUT_S, check=True)
    assert machine.refusals() == 0
    attempts = rows(tmp_path / "gpuflow-store", status="ok")
    assert {row["backend"] for row in attempts} == {"cuda"}
    return sorted(attempts, key=lambda row: row["started_at"])


MOLECULAR_DYNAMICS = """
import dask
from workflows.molecular_dynamics import run_argon
for cells in (4, 12):
    dask.delayed(run_argon)(cells, 50, 1).compute()
"""


@needs("OpenMM-CUDA-13")
def test_an_openmm_run_is_charged_for_its_context_and_its_arrays(tmp_path):
    small, large = finished_attempts(tmp_path, MOLECULAR_DYNAMICS)
    assert CONTEXT_BYTES < small["peak_bytes"] < large["peak_bytes"] < 2 * CONTEXT_BYTES
    assert {small["peak_method"], large["peak_method"]} == {"driver_meter"}


CACHED_MODEL = """
import functools, dask, torch

@functools.cache
def load_model():
    return torch.empty(100_000_000, dtype=torch.uint8, device="cuda")

def classify(size):
    return len(load_model()) + len(torch.empty(size, dtype=torch.uint8, device="cuda"))

for _ in range(3):
    dask.delayed(classify)(30_000_000).compute()
"""


@NEEDS["pytorch"]
def test_a_cached_model_is_charged_only_to_the_task_that_loads_it(tmp_path):
    attempts = finished_attempts(tmp_path, CACHED_MODEL, "--workers-per-device", "1")
    assert [row["peak_bytes"] for row in attempts] == pytest.approx([130 * MB, 30 * MB, 30 * MB], rel=0.1)


CLIMATOLOGY = """
from pathlib import Path
from workflows import climatology
climatology.YEARS, climatology.BANDS = [2001], 2
climatology.climatology(climatology.make_up_record(Path.cwd(), 16, 0), None, Path("out.zarr")).compute()
"""


@needs("xarray", "zarr")
def test_the_climatologys_bands_are_on_the_gpu(tmp_path):
    attempts = finished_attempts(tmp_path, CLIMATOLOGY)
    band_bytes = 365 * 8 * 32 * 4
    for name in ("to_device", "subtract_normal"):
        peaks_bytes = [row["peak_bytes"] for row in attempts if name in row["function"]]
        assert len(peaks_bytes) == 2 and min(peaks_bytes) >= band_bytes
