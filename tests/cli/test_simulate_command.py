import json
import time

import numpy as np
import pytest
from click.testing import CliRunner

from gpuflow.cli import main
from gpuflow.store import write_sealed
from tests.clusters import MB, attached, results

BEGAN = 1.7e9


def attempt(number, start_s, duration_s=10.0, *, ready_s=0.0, **columns):
    times = {"ready_at": ready_s, "started_at": start_s + 0.005, "ended_at": start_s + 0.005 + duration_s}
    return {
        "attempt_id": f"a{number}",
        "run_id": "run",
        "key": f"task-{number}",
        "kind": "kind",
        "status": "ok",
        "backend": "host",
        "device_id": "0",
        "duration_s": duration_s,
        "peak_bytes": 60 * MB,
        "concurrency": 3.0,
        "extra": {"cpu_s": 0.01},
        **{name: BEGAN + seconds for name, seconds in times.items()},
        "wait_reason": "memory" if start_s > ready_s else None,
        **columns,
    }


def write(store, attempts, *, has_devices=True):
    joined = {"event": "worker_joined", "worker": "w", "device_id": "0", "time": BEGAN, "extra": {"threads": 8}}
    tables = {"runs": [{"run_id": "run", "started_at": BEGAN}], "attempts": attempts}
    if has_devices:
        tables["devices"] = [{"run_id": "run", "device_id": "0", "backend": "host", "capacity_bytes": 200 * MB}]
        tables["events"] = [{"run_id": "run", **joined}]
    write_sealed(store, "run", tables)
    return store


@pytest.fixture
def recorded(tmp_path):
    """Twelve tasks of 60 MB that sleep for 10 s, three at a time."""
    return write(tmp_path, [attempt(number, 10 * (number // 3)) for number in range(12)])


def invoke(store, *arguments):
    return CliRunner().invoke(main, ["simulate", "--store", str(store), *arguments])


def answer(store, *arguments):
    result = invoke(store, "--json", *arguments)
    assert result.exit_code == 0, result.output
    parsed = json.loads(result.stdout)
    return parsed | {each["policy"]: each for each in parsed["policies"]}


def test_every_policy_is_shown_and_labelled_as_simulated(recorded):
    found = answer(recorded)
    times_s = {name: found[name]["makespan_s"] for name in ("warm", "exact", "threads", "one-per-device")}
    assert times_s == pytest.approx({"warm": 40, "exact": 40, "threads": 20, "one-per-device": 120}, rel=0.01)
    assert found["simulated"] is True and found["recorded_makespan_s"] == pytest.approx(40, rel=0.01)
    assert found["threads"]["overflows"] and not found["gpuflow"]["overflows"]
    assert "slow each other down" in found["caveats"][0]
    text = invoke(recorded).output
    assert text.startswith("Simulated, not measured") and "one-per-device" in text and "would have failed" in text


@pytest.mark.parametrize(
    ("arguments", "makespan_s"),
    [
        (["--devices", "1000"], 10),
        (["--capacity", "130MB"], 60),
        (["--threads", "1"], 120),
        (["--slices", "2"], 60),
        (["--devices", "2", "--capacity", "400MB", "--slices", "2"], 10),
    ],
)
def test_other_hardware(recorded, arguments, makespan_s):
    assert answer(recorded, "--policy", "exact", *arguments)["exact"]["makespan_s"] == pytest.approx(makespan_s, 0.01)


def test_a_device_with_twice_the_bandwidth_takes_half_the_time(recorded):
    arguments = ["calibrate", "--store", str(recorded), "--device", "faster", "--memory-bandwidth", "20GB"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    found = answer(recorded, "--run", "run", "--policy", "exact", "--device", "faster")
    assert found["exact"]["makespan_s"] == pytest.approx(20, rel=0.01)


def test_a_card_that_is_too_small_says_so(recorded):
    assert answer(recorded, "--capacity", "50MB")["gpuflow"]["failed"] == 12
    assert "needs at least 60 MB" in invoke(recorded, "--capacity", "50MB").output


def test_run_times_are_corrected_for_their_co_tenants(tmp_path):
    alone = [attempt(number, number, 1.0, concurrency=1.0, extra={}) for number in range(6)]
    shared = [attempt(6 + number, 6 + 3 * (number // 3), 3.0, extra={}) for number in range(12)]
    found = answer(write(tmp_path, alone + shared))
    assert found["one-per-device"]["makespan_s"] == pytest.approx(18, rel=0.1) and not found["caveats"]


def test_dependencies_and_a_script_that_waits_for_results_are_kept(tmp_path):
    chain = [attempt(0, 0), attempt(1, 10.01, ready_s=10.01, dependencies=["a0"]), attempt(2, 25, ready_s=25)]
    found = answer(write(tmp_path, chain), "--devices", "3", "--policy", "exact")
    assert found["exact"]["makespan_s"] == pytest.approx(35, rel=0.01)


def test_a_task_submitted_while_others_ran_keeps_its_time_and_the_output_says_so(tmp_path):
    found = answer(write(tmp_path, [attempt(0, 0), attempt(1, 8, ready_s=8)]), "--policy", "exact")
    assert found["exact"]["makespan_s"] == pytest.approx(18, rel=0.01) and "mid-run" in found["caveats"][-1]


def test_a_trace_without_devices_times_or_peaks_needs_only_a_capacity(tmp_path):
    bare = dict.fromkeys(["ready_at", "started_at", "ended_at", "device_id", "concurrency", "key"])
    rows = [attempt(0, 0, **bare), attempt(1, 0, peak_bytes=None, **bare), attempt(2, 0, status="oom")]
    store = write(tmp_path, rows, has_devices=False)
    assert "--capacity" in invoke(store).output
    found = answer(store, "--capacity", "1GB")
    assert (found["tasks"], found["recorded_makespan_s"], len(found["caveats"])) == (2, None, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--capacity", "lots"], "--capacity must be a size"),
        (["--capacity", "0"], "more than 0 bytes"),
        (["--devices", "0"], "--devices"),
        (["--devices", "1000000000"], "at most 100,000"),
        (["--device", "unheard-of"], "unheard-of"),
        (["--run", "other"], "no run 'other'"),
    ],
)
def test_bad_arguments_get_a_message_that_names_the_cause(recorded, arguments, cause):
    result = invoke(recorded, *arguments)
    assert result.exit_code and isinstance(result.exception, SystemExit) and cause in result.output


def make(size_bytes):
    time.sleep(0.02)
    return np.ones(size_bytes, np.uint8)


def test_a_live_run_replays(client, store):
    with attached(client, store):
        arrays = client.map(make, [size * MB for size in range(10, 90, 10)])
        results(client.map(np.sum, arrays))
    found = answer(store)
    assert all(each["finished"] == 16 for each in found["policies"])
    assert found["devices"] == [{"count": 1, "capacity_bytes": 200 * MB, "threads": 8, "model": None}]
    assert 80 * MB <= found["gpuflow"]["peak_bytes"] <= 200 * MB
