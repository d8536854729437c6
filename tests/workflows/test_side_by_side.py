import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks.side_by_side import __main__ as command
from benchmarks.side_by_side import cases
from benchmarks.side_by_side.contest import ALONE, COLD, DECLARED, PROCESSES, WARM, Result, judge
from benchmarks.side_by_side.rig import Outcome, Shape, timed_run
from benchmarks.side_by_side.tables import markdown
from tests.clusters import MB, TIMEOUT_S, rows
from tests.fake_gpu import Machine, uuid_of


def outcome(makespan_s, peak_bytes=MB, energy_j=None):
    return judge(Outcome(makespan_s, 0.0, peak_bytes, energy_j, None), 100 * MB)


def first_row(table):
    headings, _, cells = ([cell.strip() for cell in line.split("|")] for line in table.splitlines()[:3])
    return dict(zip(headings, cells, strict=True))


def test_a_policy_that_once_passes_the_capacity_is_not_compared_with():
    outcomes = {
        ALONE: [outcome(4.0)] * 3,
        "2 threads": [outcome(2.5), outcome(2.0), outcome(9.0)],
        "8 threads": [outcome(1.0), outcome(1.0), outcome(1.0, 150 * MB)],
        DECLARED: [outcome(3.0)] * 3,
        WARM: [outcome(2.0, energy_j=50.0)] * 3,
        PROCESSES: [outcome(1.0, 150 * MB)] * 3,
    }
    _, times, _, peaks, _, energies = markdown([Result("case", 1.0, 100 * MB, outcomes)]).split("\n\n")
    expected = {"8 threads": "1.00 s (1 failed)", "Best fixed": "2 threads", "Warm / best other": "0.80, 0.40 (failed)"}
    assert first_row(times).items() >= expected.items()
    assert first_row(peaks)["8 threads"] == "150 MB"
    assert (first_row(energies)[WARM], first_row(energies)[ALONE]) == ("50 J", "-")


ON_A_GPU = """
import json, sys, time, cupy
from benchmarks.side_by_side.gauges import GpuGauge
first = cupy.empty(1)
gauge = GpuGauge(sys.argv[1])
held = cupy.empty(10**8, "u1")
time.sleep(0.2)
print(json.dumps(gauge.stop()))
"""


def test_the_gpu_gauge_reads_memory_and_energy_through_nvml(tmp_path):
    argv = [sys.executable, "-c", ON_A_GPU, uuid_of(0)]
    printed = subprocess.check_output(argv, env=Machine.create(tmp_path).environment(), timeout=TIMEOUT_S)
    peak_bytes, energy_j = json.loads(printed)
    assert peak_bytes == pytest.approx(100 * MB, rel=0.05) and energy_j > 0


def test_gpuflow_keeps_within_a_capacity_that_eight_threads_pass(tmp_path, monkeypatch):
    """Each task takes 17 MB of about 30, which is far more than resident memory varies by."""
    monkeypatch.setattr(command, "_HOST_SHAPES", (Shape(1), Shape(8)))  # each is a cluster to start
    options = ["--host", "--scale", "0.6", "--repeats", "1", "--keep", tmp_path / "kept", "-o", tmp_path / "out.json"]
    done = CliRunner().invoke(command.main, ["products", *map(str, options)], catch_exceptions=False)
    assert done.exit_code == 0 and "| products" in done.stdout, done.output
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    failures = [(policy, run["failure"]) for policy, [run] in result["outcomes"].items()]
    assert failures == [
        (ALONE, None),
        ("8 threads", "passed the capacity"),
        (DECLARED, None),
        (COLD, None),
        (WARM, None),
    ]
    graph = cases.load("products").graph(result["scale"], 1, tmp_path / "input")
    sizes_bytes = [2 * 8 * task.args[0] ** 2 for task in graph.tasks.values() if task.func is cases.product]
    [declared] = result["outcomes"][DECLARED]
    assert declared["peak_bytes"] == pytest.approx(max(sizes_bytes), rel=0.45) and declared["energy_j"] is None
    assert [len(rows(tmp_path / "kept" / "products" / store, "runs")) for store in ("cold-1", "warm-1")] == [1, 2]


def test_a_case_whose_package_is_missing_is_left_out_with_the_reason(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert cases.runnable(["chain", "climatology", "nbody", "chain"], on_gpu=False) == ["chain", "nbody"]
    assert re.fullmatch(r"climatology is left out: .*(zarr|xarray).*\n", capsys.readouterr().err)


def test_a_workflow_is_a_case_and_a_result_that_fails_its_check_fails_the_run(client, tmp_path):
    case = cases.load("nbody")
    graph = case.graph(0.05, 1, tmp_path / "input")
    assert timed_run(case, *graph, client, None).failure is None
    wrong = cases.Case(case.build, lambda results: 1 / 0)
    assert timed_run(wrong, *graph, client, None).failure.startswith("ZeroDivisionError")
