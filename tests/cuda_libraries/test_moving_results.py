"""The real PyTorch's, JAX's and Numba's results are spilled, sent, scattered and gathered, on fake GPUs."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.clusters import TIMEOUT_S, rows
from tests.fake_gpu import Machine, card

#: Three processes import the library.
SCRIPT_TIMEOUT_S = 5 * TIMEOUT_S
pytestmark = pytest.mark.timeout(SCRIPT_TIMEOUT_S + TIMEOUT_S)

_TORCH = find_spec("torch")
_IS_INSTALLED = {
    "torch": _TORCH and Path(_TORCH.origin).with_name("lib").joinpath("libtorch_cuda.so").exists(),
    "jax": find_spec("jax_plugins"),
    "numba": find_spec("numba_cuda"),
    "dask-cuda": find_spec("dask_cuda"),
}


def needs(name):
    return pytest.mark.skipif(not _IS_INSTALLED[name], reason=f"no CUDA build of {name} is installed")


each_library = pytest.mark.parametrize(
    "library", [pytest.param(name, marks=needs(name)) for name in ("torch", "jax", "numba")]
)
each_worker = pytest.mark.parametrize(
    "options",
    [
        pytest.param({"memory_limit": "8GB"}, id="plain"),
        pytest.param({"device_memory_limit": "default"}, id="dask-cuda", marks=needs("dask-cuda")),
    ],
)


def run_script(folder, gpus, scenario, options, library):
    machine = Machine.create(folder / "machine", *map(card, range(gpus)))
    script = "tests.cuda_libraries.moving_results_script"
    command = [sys.executable, "-m", script, folder / "store", scenario, json.dumps(options), library]
    environment = machine.environment(DASK_TEMPORARY_DIRECTORY=str(folder), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=SCRIPT_TIMEOUT_S)
    assert done.returncode == 0, done.stderr
    return folder / "store"


@each_library
@each_worker
def test_every_kind_of_result_comes_back_as_it_was(tmp_path, library, options):
    run_script(tmp_path, 2, "move_each", {**options, "n_workers": 2}, library)


@needs("torch")
def test_a_tensor_from_a_second_gpu_lands_on_the_workers_own(tmp_path):
    run_script(tmp_path, 2, "land_on_own_gpu", {}, "torch")


@each_library
@each_worker
def test_eight_wrapped_results_of_a_fifth_of_the_device_are_kept_and_used(tmp_path, library, options):
    store = run_script(tmp_path, 1, "overfill", options, library)
    assert rows(store, "events", event="spill")
    assert {(row["status"], row["peak_method"]) for row in rows(store) if row["key"].startswith("upload")} == {
        ("ok", "driver_meter")
    }
