import importlib
import math

import dask
import pytest

from benchmarks.side_by_side import cases
from gpuflow.devices import visible_gpus
from tests.clusters import attached, rows
from tests.fake_gpu import skip_without_gpu

#: Each workflow, and a function of its own that the store must name.
WORKFLOWS = {
    "molecular_dynamics": "run_argon",
    "climatology": "subtract_normal",
    "nbody": "evolve",
    "svd": "read_block",
    "training": "train",
}


def load(name):
    if not cases.runnable([name], on_gpu=bool(visible_gpus())):
        pytest.skip(f"this machine lacks a package or a model that {name} needs")
    return importlib.import_module(f"workflows.{name}")


def alone(workflow, folder):
    (folder / "alone").mkdir()
    return dask.compute(*workflow.build(0.05, 3, folder / "alone"), scheduler="sync")


@pytest.mark.parametrize(("name", "function"), WORKFLOWS.items())
def test_each_passes_its_check_under_gpuflow_with_stock_dasks_results(client, tmp_path, name, function):
    workflow = load(name)
    expected = workflow.check(alone(workflow, tmp_path))
    with attached(client, tmp_path / "store", "8MB"):
        results = dask.compute(*workflow.build(0.05, 3, tmp_path))
    assert workflow.check(results) == expected
    attempts = rows(tmp_path / "store")
    assert {row["status"] for row in attempts} <= {"ok", "restarted"}
    assert any(function in row["function"] for row in attempts)
    assert not any(row["kind"] == "unknown" for row in attempts)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*WORKFLOWS, "inference"])
def test_each_passes_its_check_on_a_gpu(tmp_path, name):
    skip_without_gpu()
    workflow = load(name)
    assert workflow.check(dask.compute(*workflow.build(0.5, 3, tmp_path), scheduler="threads"))


@pytest.mark.parametrize(
    ("name", "part", "spoil"),
    [
        ("molecular_dynamics", "simulate", lambda run: lambda *given: run(*given) * [1, 0.5]),
        ("climatology", "subtract_normal", lambda subtract: lambda *given, month: subtract(*given, month - 1)),
        ("nbody", "kick_drift", lambda step: lambda xp, at, v, kick, drift: step(xp, at, v, 1.2 * kick, drift)),
        ("svd", "read_block", lambda read: lambda path: read(path).astype("f4").astype("f8")),
        ("training", "spirals", lambda draw: lambda *given: (draw(*given)[0] * math.nan, draw(*given)[1])),
    ],
)
def test_the_checks_notice_wrong_science(monkeypatch, tmp_path, name, part, spoil):
    workflow = load(name)
    monkeypatch.setattr(workflow, part, spoil(getattr(workflow, part)))
    results = alone(workflow, tmp_path)
    with pytest.raises(AssertionError):
        workflow.check(results)
