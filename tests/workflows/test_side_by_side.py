import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.side_by_side import cases
from benchmarks.side_by_side.contest import ALONE, COLD, DECLARED, PROCESSES, WARM, Result, judge
from benchmarks.side_by_side.rig import Outcome, Rig, Shape
from benchmarks.side_by_side.tables import markdown
from tests.clusters import MB, TIMEOUT_S, rows
from tests.fake_gpu import Machine, uuid_of


def outcome(makespan_s, peak_bytes=MB, energy_j=None):
    return judge(Outcome(makespan_s, 0.0, peak_bytes, energy_j, None), 100 * MB)


def first_row(table):
    headings, _, cells = ([cell.strip() for cell in line.split("|")] for line in table.splitlines()[:3])
    return dict(zip(headings, cells, strict=True))


def test_a_policy_that_once_passes_the_capacity_is_no_rival():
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


def test_declared_sizes_hold_tasks_apart_and_the_gauge_sees_their_memory(tmp_path):
    case, shape = cases.load("products"), Shape(8)
    graph = case.graph(0.8, 1, tmp_path / "input")
    task_bytes = 2 * 8 * next(task.args[0] for task in graph.tasks.values() if task.func is cases.product) ** 2
    with Rig(None, [shape]) as rig:
        rig.warm_up(graph)
        declared = rig.run_declared(case, graph, shape, dict.fromkeys(graph.tasks, task_bytes), task_bytes)
        wrong = rig.run_stock(cases.Case(case.build, lambda results: 1 / 0), graph, shape)
    assert declared.failure is None and declared.energy_j is None
    assert declared.peak_bytes == pytest.approx(task_bytes, rel=0.45)
    assert wrong.failure.startswith("ZeroDivisionError")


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
    command = [sys.executable, "-c", ON_A_GPU, uuid_of(0)]
    printed = subprocess.check_output(command, env=Machine.create(tmp_path).environment(), timeout=TIMEOUT_S)
    peak_bytes, energy_j = json.loads(printed)
    assert peak_bytes == pytest.approx(100 * MB, rel=0.05) and energy_j > 0


def test_the_command(tmp_path):
    options = ["--host", "--scale", "0.05", "--repeats", "1", "--keep", tmp_path / "kept", "-o", tmp_path / "out.json"]
    command = [sys.executable, "-m", "benchmarks.side_by_side", "nbody", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=2 * TIMEOUT_S)
    assert done.returncode == 0 and "| nbody" in done.stdout, done.stderr
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert list(result["outcomes"]) == [ALONE, "2 threads", "4 threads", "8 threads", DECLARED, COLD, WARM]
    assert all(run["failure"] in (None, "passed the capacity") for [run] in result["outcomes"].values())
    assert [len(rows(tmp_path / "kept" / "nbody" / store, "runs")) for store in ("cold-1", "warm-1")] == [1, 2]
