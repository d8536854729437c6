"""The workers that gpuflow starts, with the real dask-cuda on fake GPUs."""

import json
import subprocess
import sys
import textwrap
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpuflow.launch.mps import MpsDaemon
from tests.clusters import TIMEOUT_S, gpuflow_command, rows
from tests.fake_gpu import ROOT, Machine, card, uuid_of
from tests.launch.fake_mps import FakeMps
from tests.plugins import snakefiles

pytestmark = pytest.mark.skipif(find_spec("dask_cuda") is None, reason="dask-cuda is not installed")


@pytest.fixture
def machine(tmp_path):
    return Machine.create(tmp_path / "machine")


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeMps(tmp_path / "mps")
    for name, value in fake.variables.items():
        monkeypatch.setenv(name, value)
    return fake


@pytest.fixture
def run(machine, store, fake):
    def run(scenario, *, error=None, warning=None, variables=(), **options):
        command = [sys.executable, "-m", "tests.launch.gpu_scenarios", store, scenario, json.dumps(options)]
        environment = machine.environment(DASK_TEMPORARY_DIRECTORY=str(machine.folder), **dict(variables))
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3 * TIMEOUT_S)
        if error:
            assert done.returncode and error in done.stderr.splitlines()[-1], done.stderr
            return None
        # Dask's workers print tracebacks of their own now and then as they close.
        assert done.returncode == 0 and (f'File "{ROOT}/gpuflow/' not in done.stderr or warning), done.stderr
        assert not warning or done.stderr.count(warning) == 1, done.stderr
        found = json.loads(done.stdout)
        assert found["left"] == []
        return found

    return run


def test_workers_are_added_for_queued_tasks_and_retired_for_one_that_needs_the_card(run, store):
    found = run(
        "grow_then_need_the_card", threads_per_worker=4, security=True, protocol="tls", resources={"licence": 1}
    )
    first, *added = found["workers"]
    assert (first["added"], first["resources"], found["plan"]) == (None, {"licence": 1}, 1) and len(added) >= 2
    for worker in added:
        assert (worker["added"], worker["resources"], worker["protocol"]) == ("1", {}, "tls")
        assert all(worker[name] == first[name] for name in ("gpus", "threads", "buffer"))
    assert found["large"] and found["kept"]
    finished = [row["key"] for row in rows(store, status="ok")]
    assert len(finished) == len(set(finished))


def test_no_result_is_lost_when_the_first_worker_is_retired(run):
    assert run("retire_the_first", threads_per_worker=3)["sum"] == sum(range(1, 41))


def test_a_worker_that_is_still_starting_ends_with_the_cluster(run):
    assert len(run("close_while_starting")["pids"]) > 2


def test_cupy_tasks_cause_none(run):
    assert run("cupy_alone")["started"] == 0


@pytest.mark.parametrize(
    "options", [{"workers_per_device": 1}, {"rmm_pool_size": "500MB"}, {"memory_limit": "1GB"}], ids=str
)
def test_none_is_added_against_the_options_or_without_ram(run, options):
    found = run("queue_briefly", **options)
    assert (found["started"], found["workers"]) == (0, 1)


def test_failed_starts_warn_once_and_the_run_goes_on(run):
    found = run("fail_to_add", warning="a worker could not be added")
    assert (len(found["workers"]), found["after"]) == (1, 1)


def test_mps_serves_the_workers_ends_a_busy_one_safely_and_is_removed(run, machine, fake):
    machine.reset(card(0), card(1), card(2))
    found = run("restart_a_busy_client", mps=True, n_workers=1, variables={"CUDA_VISIBLE_DEVICES": "1,2"})
    (start,), (worker,) = fake.events("start"), found["workers"]
    assert start["gpus"] == worker["gpus"] == f"{uuid_of(1)},{uuid_of(2)}" and worker["pipes"] == start["pipes"]
    assert fake.terminated() == {worker["pid"]} and found["status"] == "finished"
    assert len(fake.events("quit")) == 1 and not Path(start["pipes"]).parent.exists()


def test_a_sites_mps_is_used_and_left_alone(run, fake):
    with closing(MpsDaemon([uuid_of(0)])) as site:
        (worker,) = run("run_a_program", mps=True, variables=site.variables)["workers"]
        (start,) = fake.events("start")
        assert worker["pipes"] == start["pipes"] and not fake.events("quit")


@pytest.mark.parametrize("has_own_cluster", [False, True])
def test_gpuflow_run_starts_mps_or_says_that_it_has_not(machine, fake, tmp_path, has_own_cluster):
    cluster = "Client(processes=False, protocol='tcp', host='127.0.0.1', dashboard_address='127.0.0.1:0')"
    (tmp_path / "script.py").write_text(
        f"import dask, os\nfrom distributed import Client\nclient = {cluster if has_own_cluster else None}\n"
        "print(dask.delayed(os.getenv)('CUDA_MPS_PIPE_DIRECTORY').compute())"
    )
    done = gpuflow_command("run", "--mps", "script.py", cwd=tmp_path, env=machine.environment())
    assert done.returncode == 0 and ("--mps had no effect" in done.stderr) == has_own_cluster, done.stderr
    assert [start["pipes"] for start in fake.events("start")] == ([] if has_own_cluster else done.stdout.split())
    assert len(fake.events("quit")) == (not has_own_cluster)


OWN_PROCESS = """
    import os, dask
    from tests.cuda import work
    MB = 10**6
    def block(fill, *_): return work.make(12 * MB, fill)
    own = block(200)
    passed = dask.delayed(lambda: own[: 2 * MB])()
    chain = [dask.delayed(block)(0, passed)]
    for fill in range(1, 8):
        chain.append(dask.delayed(block)(fill, chain[-1]))
    last = dask.delayed(len)(chain[-1])
    firsts = [dask.delayed(lambda array, _: array[:1].item())(array, last) for array in chain]
    view, pid, fills = dask.delayed(lambda view, *fills: (view, os.getpid(), fills))(passed, *firsts).compute()
    print(view.data.ptr == own.data.ptr, pid == os.getpid(), *fills)
"""


def test_a_script_without_a_client_is_metered_and_spills_in_its_own_process(machine, store, tmp_path):
    machine.reset(card(0), card(1))
    (tmp_path / "script.py").write_text(textwrap.dedent(OWN_PROCESS))
    options = {"cwd": tmp_path, "env": machine.environment()}
    done = gpuflow_command("run", "--store", store, "--capacity", "60MB", "script.py", **options)
    assert done.stdout == "True True 0 1 2 3 4 5 6 7\n", done.stderr
    assert "1 other GPU stayed idle" in done.stderr and "Warning" not in done.stderr
    (device,) = rows(store, "devices")
    assert (device["device_id"], device["extra"]["driver_meter"]) == (uuid_of(0), True)
    assert rows(store, "events", event="spill")


def test_snakemakes_jobs_are_clients_of_its_mps(machine, fake, tmp_path):
    pytest.importorskip("snakemake")
    snakefile = """
        rule job:
            output: "pipes"
            resources: gpu=1
            shell: "printenv CUDA_MPS_PIPE_DIRECTORY > {output}"
    """
    environment = machine.environment(DASK_GPUFLOW__BACKEND="auto")
    assert snakefiles.run(tmp_path, snakefile, "-j", "1", "--gpuflow-mps", env=environment) == 0
    assert [start["pipes"] for start in fake.events("start")] == (tmp_path / "pipes").read_text().split()
    assert len(fake.events("quit")) == 1


def test_a_worker_that_only_runs_programs_holds_no_context(run):
    assert [worker["has_context"] for worker in run("run_a_program")["workers"]] == [False]


def test_an_exclusive_card_has_one_worker_unless_there_is_mps(run, machine):
    machine.reset(card(exclusive_process=True))
    found = run("queue_briefly")
    assert (found["started"], found["workers"]) == (0, 1)
    run("run_a_program", workers_per_device=2, error="Exclusive_Process mode, so 2 workers can share it only")
    assert len(run("run_a_program", workers_per_device=2, mps=True)["workers"]) == 2


def test_a_killed_worker_that_is_slow_to_end_fails_no_close(run):
    assert not run("close_with_no_time_to_exit")["left"]
