"""`gpuflow.command` on real clusters."""

import os
import signal
import subprocess
import sys

import dask
import psutil
import pytest

import gpuflow
from gpuflow.cluster.requests import snapshot_of_run
from gpuflow.devices.node import node_limits
from gpuflow.errors import ClusterError, InputError
from tests.clusters import TIMEOUT_S, attached, host_client, results, rows, wait_until
from tests.programs import MB, noted_processes, python, stubborn_family, wait_until_gone


@pytest.fixture(scope="module")
def client():
    with host_client(n_workers=2) as client:
        yield client


def compute(client, task):
    return client.compute(task).result(timeout=TIMEOUT_S)


def test_a_program_is_measured_and_its_files_are_recorded(client, tmp_path):
    source, copy, last = (tmp_path / name for name in ("in put", "copy", "last"))
    source.write_bytes(b"x" * 1000)
    code = f"import shutil, sys; data = b'x' * {60 * MB}; shutil.copy(*sys.argv[1:3]); print('done')"
    first = gpuflow.command(python(code, source, copy), inputs=[source], outputs=[copy], params={"side": 3})
    second = gpuflow.command(["cp", copy, last], inputs=[first], outputs=[last])
    with attached(client, tmp_path / "store"):
        done, _ = results(client.compute([first, second]))

    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
    made, copied = sorted(rows(tmp_path / "store"), key=lambda row: row["started_at"])
    assert (made["status"], made["peak_method"]) == ("ok", "process_tree_pss")
    assert 60 * MB < made["peak_bytes"] < 85 * MB
    assert (made["features"]["side"], made["features"]["file_bytes"]) == (3, 1000)
    assert [(file["path"], file["size"]) for file in made["input_files"]] == [(str(source), 1000)]
    assert (copied["kind"], copied["dependencies"]) == ("cp", [made["attempt_id"]])
    assert copied["input_files"] == made["output_files"]
    assert [file["path"] for file in copied["output_files"]] == [str(last)]


def test_arguments_reach_no_shell_and_secrets_reach_no_store(client, tmp_path):
    words = [f"$(touch {tmp_path}/made)", "; *", "", "--token", "hunter2"]
    with attached(client, tmp_path / "store"):
        done = compute(client, gpuflow.command(["printf", "%s|", *words]))
    assert done.stdout == "|".join(words) + "|"
    assert not (tmp_path / "made").exists()
    assert "hunter2" not in str(rows(tmp_path / "store"))


def test_a_program_sees_only_its_leased_devices(client, tmp_path):
    argv = ["printenv", "CUDA_VISIBLE_DEVICES"]
    with attached(client, tmp_path):
        seen = {n: compute(client, gpuflow.command(argv, devices=n)).stdout.strip() for n in (None, 0, 1, 2)}
        with pytest.raises(ClusterError, match="needs 3 devices of one node; the most is 2"):
            compute(client, gpuflow.command(argv, devices=3))
    shared, none, whole, _ = sorted(rows(tmp_path, status="ok"), key=lambda row: row["started_at"])
    assert (seen[None], seen[1]) == (shared["device_id"], whole["device_id"])
    assert (seen[0], none["device_id"], none["first_lease_bytes"]) == ("", None, None)
    assert sorted(seen[2].split(",")) == ["0", "1"]


def test_a_program_on_a_host_device_gets_numpy_from_array_module(client, tmp_path):
    argv = [sys.executable, "-c", "import gpuflow; print(gpuflow.array_module().__name__)"]
    with attached(client, tmp_path):
        assert compute(client, gpuflow.command(argv, devices=1)).stdout == "numpy\n"


def test_a_failure_is_raised_and_recorded_once(client, tmp_path):
    with attached(client, tmp_path):
        with pytest.raises(subprocess.CalledProcessError, match="sh exited with code 42: bad mesh") as failure:
            compute(client, gpuflow.command(["sh", "-c", "echo bad mesh >&2; exit 42"]))
        with pytest.raises(InputError, match="cannot start 'no-such-program'"):
            compute(client, gpuflow.command(["no-such-program"]))
    assert (failure.value.returncode, failure.value.stderr) == (42, "bad mesh\n")
    assert [row["status"] for row in rows(tmp_path)] == ["error", "error"]


def test_out_of_memory_is_retried_with_more_room(client, tmp_path):
    script = tmp_path / "solve.sh"
    script.write_text('if rm "$1"; then echo "CUDA error: out of memory" >&2; exit 1; fi')
    with attached(client, tmp_path / "store"):
        for _ in range(3):
            compute(client, gpuflow.command(["sh", script, tmp_path / "fault"]))
        (tmp_path / "fault").touch()
        compute(client, gpuflow.command(["sh", script, tmp_path / "fault"]))
    failed, retried = sorted(rows(tmp_path / "store"), key=lambda row: row["started_at"])[3:]
    assert (failed["status"], failed["peak_is_lower_bound"]) == ("oom", True)
    assert (retried["status"], retried["key"], retried["attempt"]) == ("ok", failed["key"], 2)
    assert retried["first_lease_bytes"] > failed["first_lease_bytes"]


def test_out_of_memory_alone_ends_in_does_not_fit(client, tmp_path):
    with attached(client, tmp_path), pytest.raises(gpuflow.DoesNotFit, match="bad_alloc"):
        compute(client, gpuflow.command(["sh", "-c", "echo std::bad_alloc >&2; kill -ABRT $$"]))
    assert {row["status"] for row in rows(tmp_path)} == {"oom"}


@pytest.mark.parametrize("name", ["TERM", "KILL"])
def test_a_kill_is_not_taken_for_out_of_memory(client, tmp_path, name):
    with attached(client, tmp_path), pytest.raises(subprocess.CalledProcessError) as failure:
        compute(client, gpuflow.command(["sh", "-c", f"echo recovered from out of memory; kill -{name} $$"]))
    assert failure.value.returncode == -signal.Signals[f"SIG{name}"]
    assert [row["status"] for row in rows(tmp_path)] == ["error"]


def test_learned_programs_share_a_device(tmp_path):
    script = tmp_path / "meet.sh"
    script.write_text('mktemp -p "$1"; until [ "$(ls "$1" | wc -l)" -ge 3 ]; do sleep 0.05; done')
    meeting = tmp_path / "meeting"
    meeting.mkdir()
    with host_client() as client, attached(client, tmp_path / "store", sharing="memory"):
        compute(client, gpuflow.command(["sh", script, tmp_path]))
        results(client.compute([gpuflow.command(["sh", script, meeting]) for _ in range(3)]))
    assert sorted(len(row["neighbours"]) for row in rows(tmp_path / "store")) == [0, 2, 2, 2]


def test_programs_that_declare_all_cores_run_one_at_a_time_on_the_nodes(client, tmp_path):
    argv = ["sh", "-c", "echo $OMP_NUM_THREADS; sleep 0.3"]
    with attached(client, tmp_path):
        done = results(client.compute([gpuflow.command(argv, devices=0, threads=10_000) for _ in range(2)]))
    first, second = sorted(rows(tmp_path), key=lambda row: row["started_at"])
    assert first["ended_at"] <= second["started_at"]
    assert [int(each.stdout) for each in done] == [node_limits().cores] * 2


@pytest.mark.parametrize("mode", ["place", "record"])
def test_cancelling_leaves_no_orphan(client, tmp_path, mode):
    with attached(client, tmp_path / "store", mode=mode):
        future = client.compute(gpuflow.command(stubborn_family(tmp_path)))
        family = noted_processes(tmp_path)
        future.cancel()
        wait_until_gone(family)
        wait_until(lambda: rows(tmp_path / "store", status="cancelled"))
    assert len(rows(tmp_path / "store")) == 1


def test_cancelling_leaves_no_orphan_on_stock_dask(client, tmp_path):
    future = client.compute(gpuflow.command(stubborn_family(tmp_path)))
    family = noted_processes(tmp_path)
    future.cancel()
    wait_until_gone(family)


def test_killing_the_worker_leaves_no_orphan_and_the_program_runs_again(tmp_path):
    argv = ["sh", "-c", '[ -e "$0/pids" ] || exec "$@"', tmp_path, *stubborn_family(tmp_path)]
    with host_client(processes=True) as client, attached(client, tmp_path / "store"):
        (worker_pid,) = client.run(os.getpid).values()
        future = client.compute(gpuflow.command(argv))
        family = noted_processes(tmp_path)
        wait_until(lambda: client.run_on_scheduler(snapshot_of_run)["running"])
        psutil.Process(worker_pid).kill()
        wait_until_gone(family)
        assert future.result(timeout=TIMEOUT_S).returncode == 0
    assert sorted(row["status"] for row in rows(tmp_path / "store")) == ["lost", "ok"]


def test_files_in_a_directory_that_the_worker_lacks_are_not_written_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    task = gpuflow.command(["touch", "out"], outputs=["out"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gone").rmdir()
    with pytest.raises(InputError, match="which its worker lacks"):
        task.compute(scheduler="threads")


@pytest.mark.parametrize(("size", "mark"), [(3 * MB, ""), (2**26 + 5, "[gpuflow dropped the first 5 bytes]\n")])
def test_stdout_is_whole_or_says_that_it_is_not(size, mark):
    done = gpuflow.command(["head", "-c", size, "/dev/zero"]).compute(scheduler="threads")
    assert (done.stdout.rstrip("\0"), len(done.stdout)) == (mark, len(mark) + min(size, 2**26))


def test_it_runs_without_a_cluster():
    (done,) = dask.compute(gpuflow.command(["echo", 1.5]), scheduler="threads")
    assert done.stdout == "1.5\n"


@pytest.mark.parametrize(
    ("argv", "options", "cause"),
    [
        ("echo hello", {}, "argv must be a list"),
        ([], {}, "argv must be a list"),
        ([""], {}, "must begin with a program"),
        (["echo", None], {}, "not a NoneType"),
        (["echo", "a\0b"], {}, "NUL"),
        (["echo", dask.delayed(1)], {}, "name it in inputs"),
        (["echo"], {"devices": -1}, "devices must be"),
        (["echo"], {"devices": 0.5}, "devices must be"),
        (["echo"], {"threads": 0}, "threads must be"),
        (["echo"], {"restartable": "yes"}, "restartable must be"),
        (["echo"], {"params": [1]}, "params must be a dict"),
        (["echo"], {"outputs": 3}, "outputs must be a list"),
    ],
)
def test_bad_arguments_are_refused_at_once(argv, options, cause):
    with pytest.raises(InputError, match=cause):
        gpuflow.command(argv, **options)
