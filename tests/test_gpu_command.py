"""The one command for a GPU machine, as far as it can be checked without one."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

import psutil
import pytest

from benchmarks.gpu import ROOT, parts, results, running
from benchmarks.gpu.__main__ import run_step
from tests.clusters import TIMEOUT_S
from tests.fake_gpu import Machine, card


@pytest.fixture
def checkout(tmp_path):
    """A copy with nothing built, so that the command writes nothing to the real one."""
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__", "results")
    for name in ("benchmarks", "gpuflow", "plugins"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=unbuilt)
    for name in ("README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path / "checkout")
    return tmp_path / "checkout"


def command(checkout, *arguments, environment=None):
    argv = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    return subprocess.run(argv, cwd=checkout, env=environment, timeout=2 * TIMEOUT_S, capture_output=True, text=True)


def test_each_part_fits_ten_minutes_and_all_fit_half_an_hour_with_time_to_start_machines():
    limits_s = [parts.limit_s(part) for part in parts.PARTS]
    assert max(limits_s) <= 540 and sum(limits_s) <= 1440
    assert running.DUMPS_S < parts.CLOSING_S
    names = [name for steps in parts.PARTS.values() for name in steps]
    assert len(names) == len(set(names))


def test_the_manual_gives_each_parts_limit_and_steps():
    manual = (ROOT / "docs" / "benchmarks.md").read_text()
    for part, steps in parts.PARTS.items():
        (row,) = (line for line in manual.splitlines() if line.startswith(f"| `{part}` | {parts.limit_s(part)} s |"))
        assert [name for name in steps if f"`{name}`" not in row] == []


def test_it_prepares_a_bare_checkout_and_keeps_a_fake_gpus_figures_apart(checkout, tmp_path):
    (checkout / "wheels").mkdir()
    with zipfile.ZipFile(checkout / "wheels" / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
        wheel.writestr("carried-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1\n")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    environment = Machine.create(tmp_path / "machine", card(model="NVIDIA H100 80GB")).environment()
    done = command(checkout, "doctor", "-o", tmp_path / "out", environment=environment)

    assert (checkout / "build" / "gpu-site" / "carried.py").exists(), done.stdout + done.stderr
    assert list(checkout.glob("gpuflow/devices/_numpy_account*.so"))
    written = tmp_path / "out" / "NVIDIA-H100-80GB.json"
    found = json.loads(written.read_text())
    assert found["is_fake"] and "NVIDIA H100 80GB" in str(found["steps"]["doctor"]["figures"])
    assert "gpuflow doctor" in done.stdout and done.stdout == (tmp_path / "out" / "log.txt").read_text()
    assert "fake GPU" in command(checkout, "--merge", written).stderr
    assert not (checkout / "benchmarks" / "results").exists()


def test_runs_on_several_machines_merge_into_one_file_in_which_the_latest_of_each_step_stands(checkout, tmp_path):
    runs = {"later": {"doctor": "2026-02"}, "earlier": {"doctor": "2026-01", "facts": "2026-01"}}
    for name, steps in runs.items():
        steps = {step: {"measured_at": month} for step, month in steps.items()}
        (tmp_path / name).write_text(json.dumps({"card": {"model": "A card"}, "is_fake": False, "steps": steps}))
    assert command(checkout, "--merge", *(tmp_path / name for name in runs)).returncode == 0
    merged = json.loads((checkout / "benchmarks" / "results" / "A-card.json").read_text())
    assert merged["steps"] == {"doctor": {"measured_at": "2026-02"}, "facts": {"measured_at": "2026-01"}}


def test_no_committed_results_are_a_fake_gpus():
    assert [path for path in results.COMMITTED.glob("*.json") if json.loads(path.read_text())["is_fake"]] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["metre"], "no part or step 'metre'"),
        (["-o", "benchmarks/results"], "cannot be benchmarks/results"),
        (["--merge", "README.md"], "cannot merge README.md"),
        (["doctor"], "No GPU is visible"),
    ],
)
def test_bad_input(checkout, arguments, message):
    done = command(checkout, *arguments, environment={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode and message in done.stdout + done.stderr and "Traceback" not in done.stdout + done.stderr


HANGS = """
import os, subprocess, sys, threading
def hang_in_child():
    print("hanging", os.getpid(), flush=True)
    threading.Event().wait(600)
def hang_in_parent():
    subprocess.run([sys.executable, __file__, "child"], start_new_session=True)
hang_in_child() if sys.argv[1:] else hang_in_parent()
"""


def test_a_command_that_overruns_shows_the_stacks_of_all_its_processes_and_leaves_none(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text(HANGS)
    shown, clock = bytearray(), running.time.monotonic
    # Its time is up as soon as the child hangs.
    monkeypatch.setattr(running.time, "monotonic", lambda: clock() + TIMEOUT_S * (b"\n" in shown))
    monkeypatch.setattr(running, "DUMPS_S", TIMEOUT_S)
    outcome = running.run([sys.executable, "hangs.py"], TIMEOUT_S, shown.extend, environment=os.environ, cwd=tmp_path)
    assert outcome == "timed out" and b"in hang_in_child" in shown and b"in hang_in_parent" in shown
    child = int(shown.split()[1])
    assert not [p for p in psutil.process_iter(["status"]) if p.pid == child and p.info["status"] != "zombie"]


def run_tests(tmp_path, **modules):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    for name, source in modules.items():
        (tmp_path / f"{name}.py").write_text("import os, pytest\n" + textwrap.dedent(source))
    shown = bytearray()
    result = run_step(parts.Step(parts.gpu_tests(str(tmp_path)), 0), TIMEOUT_S, os.environ, tmp_path, shown.extend)
    return result["outcome"], result["figures"], shown.decode()


PASSES = "@pytest.mark.gpu\ndef test_passes(): pass"


def test_a_module_that_needs_a_missing_package_is_listed_and_fails_nothing(tmp_path):
    outcome, figures, _ = run_tests(tmp_path, test_a="import not_on_this_machine.part", test_b=PASSES)
    assert (outcome, figures["not_imported"]) == ("ok", {"test_a.py": "needs not_on_this_machine"})
    assert list(figures["passed_in_s"]) == ["test_b.py::test_passes"]


@pytest.mark.parametrize(
    "modules",
    [
        {"test_a": "import gpuflow.gone", "test_b": PASSES},
        {"test_a": "1 / 0", "test_b": PASSES},
        {"test_a": "@pytest.mark.gpu\ndef test_skips(): pytest.skip()"},
    ],
    ids=["own module missing", "broken module", "all skipped"],
)
def test_a_step_of_tests_does_not_pass_by_default(tmp_path, modules):
    assert run_tests(tmp_path, **modules)[0] == "failed"


def test_a_failure_is_shown_and_recorded_even_if_the_run_never_ends(tmp_path):
    source = """
        pytestmark = pytest.mark.gpu
        def test_fails(): raise ValueError("the cause")
        def test_is_killed(): os._exit(9)
    """
    _, figures, shown = run_tests(tmp_path, test_a=source)
    assert "test_a.py:4: ValueError" in shown
    assert figures["failed"] == {"test_a.py::test_fails": "ValueError: the cause"}
    assert figures["interrupted"] == "test_a.py::test_is_killed"


def test_the_meters_cost_is_timed_with_and_without_it(tmp_path):
    argv = [sys.executable, "-m", "benchmarks.driver_meter_cost", "-o", tmp_path / "figures.json"]
    subprocess.run(argv, cwd=ROOT, env=Machine.create(tmp_path / "machine").environment(), timeout=170, check=True)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert all(
        figures[call][side] > 0 for call in ("allocation_and_free_s", "launch_s") for side in ("with", "without")
    )


def test_overflow_is_timed_against_the_device_for_each_meter(tmp_path):
    argv = [sys.executable, "-m", "benchmarks.overflow_cost", "-o", tmp_path / "figures.json"]
    subprocess.run(argv, cwd=ROOT, env=Machine.create(tmp_path / "machine").environment(), timeout=170, check=True)
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [row["way"] for row in rows] == ["CuPy"] * 5 + ["cudaMalloc"] * 5
    assert all(row["slowdown"] == row["overflow_s"] / row["device_s"] for row in rows)
