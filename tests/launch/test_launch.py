"""`gpuflow launch` with stand-ins for srun and squeue. tests/slurm has the real ones."""

import json
import math
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import dask.config
import psutil
import pytest
from click.testing import CliRunner

from gpuflow.cli import main
from gpuflow.launch.job_cluster import config_variables
from gpuflow.launch.slurm_job import SlurmJob, step_environment
from tests.fake_gpu import Machine, card, uuid_of
from tests.launch.fake_mps import FakeMps
from tests.launch.scripts import GROW, assert_key_is_private, assert_wants_a_certificate, outcomes, query, write_scripts
from tests.programs import MB, is_alive, listening_sockets, noted_processes

TIMEOUT_S = 170

STAND_INS = {
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "squeue": "cat time-left",
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """This process is in a Slurm job, whose folder is returned."""
    write_scripts(tmp_path)
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "time-left").write_text("7 UNLIMITED\n")
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "n1", "SLURM_STEP_NUM_TASKS": ""}
    for name, value in {**variables, "PATH": f"{tmp_path}:{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextmanager
def launched(*arguments, backend="host", env=None):
    argv = [sys.executable, "-m", "gpuflow", "launch", "--backend", backend, "--store", "store", *arguments]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launch:
        try:
            yield launch
        finally:
            launch.kill()


def test_a_script_gets_its_arguments_its_neighbours_and_its_exit_code(job):
    with launched("--name", "mine", "code/sum.py", "--store", "3") as launch:
        output, _ = launch.communicate(timeout=TIMEOUT_S)
    assert launch.returncode == 3 and "sum 2000.0" in output and "Traceback" not in output, output
    assert set(query(job / "store", "attempts", "status, device_id")) == {("ok", "n1")}
    assert (outcomes(job / "store"), query(job / "store", "runs", "name")) == (["error"], [("mine",)])
    assert not list(job.glob(".gpuflow-tls-*"))


def test_the_cluster_is_private_and_sigterm_seals_the_store(job):
    with launched("code/endless.py") as launch:
        noted_processes(job)
        everyone = psutil.Process(launch.pid).children(recursive=True)
        assert_key_is_private(job)
        assert {host for host, _ in listening_sockets([psutil.Process(launch.pid), *everyone])} == {"127.0.0.1"}
        host, port = noted_processes(job)[0].environ()["DASK_SCHEDULER_ADDRESS"].removeprefix("tls://").split(":")
        assert_wants_a_certificate((host, int(port)))
        launch.terminate()
        output, _ = launch.communicate(timeout=TIMEOUT_S)
    assert launch.returncode == 128 + signal.SIGTERM, output
    assert not any(map(is_alive, everyone))
    assert [status for (status,) in query(job / "store", "attempts", "status")].count("ok") == 5
    assert outcomes(job / "store") == ["interrupted"]


def test_each_gpu_gets_a_dask_cuda_worker_on_the_private_cluster(job):
    if find_spec("dask_cuda") is None:
        pytest.skip("needs dask-cuda")
    env = Machine.create(job / "machine", card(0, 4000 * MB), card(1, 4000 * MB)).environment(
        CUDA_VISIBLE_DEVICES="0,1"
    )
    with launched("code/endless.py", backend="auto", env=env) as launch:
        noted_processes(job)
        everyone = psutil.Process(launch.pid).children(recursive=True)
        assert {host for host, _ in listening_sockets([psutil.Process(launch.pid), *everyone])} == {"127.0.0.1"}
        launch.terminate()
        print(launch.communicate(timeout=TIMEOUT_S)[0])
    assert not any(map(is_alive, everyone))
    assert sorted(query(job / "store", "devices", "backend, device_id")) == [("cuda", uuid_of(n)) for n in (0, 1)]


def test_a_node_adds_workers_under_its_own_mps_and_leaves_nothing(job):
    if find_spec("dask_cuda") is None:
        pytest.skip("needs dask-cuda")
    fake = FakeMps(job / "mps")
    env = Machine.create(job / "machine", card(0, 4000 * MB)).environment(**fake.variables)
    (job / "grow.py").write_text(GROW)
    with launched("--mps", "grow.py", backend="auto", env=env) as launch:
        output, _ = launch.communicate(timeout=TIMEOUT_S)
    assert launch.returncode == 0, output
    (start,), (first, *added) = fake.events("start"), json.loads((job / "workers.json").read_text())
    assert added and all((each["added"], each["protocol"]) == ("1", "tls") for each in added)
    assert {(each["pipes"], each["gpus"]) for each in (first, *added)} == {(start["pipes"], uuid_of(0))}
    assert len(fake.events("quit")) == 1 and not os.path.exists(start["pipes"])
    assert not any(psutil.pid_exists(each["pid"]) for each in (first, *added))


def test_losing_every_node_stops_the_script(job):
    with launched("code/endless.py") as launch:
        noted_processes(job)
        everyone = psutil.Process(launch.pid).children(recursive=True)
        (node,) = (process for process in everyone if process.cmdline()[1:3] == ["-m", "gpuflow.launch.node"])
        node.kill()
        output, _ = launch.communicate(timeout=TIMEOUT_S)
    assert launch.returncode == 1 and "the workers of every node have ended" in output, output
    assert not any(map(is_alive, everyone))
    assert outcomes(job / "store") == ["error"]


def test_a_failing_srun_is_an_error_and_not_a_wait(job):
    (job / "srun").write_text("#!/bin/sh\nexit 1\n")
    with launched("code/sum.py") as launch:
        output, _ = launch.communicate(timeout=TIMEOUT_S)
    assert launch.returncode == 1 and "workers started on only 0 of 1 nodes" in output, output


@pytest.mark.parametrize(
    ("variables", "arguments", "cause"),
    [
        ({"SLURM_JOB_ID": None}, ["code/sum.py"], "this is not a Slurm job"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, ["code/sum.py"], "start it once, without srun"),
        ({}, ["missing.py"], "cannot read the script missing.py"),
        ({}, ["--margin", "soon", "code/sum.py"], "--margin must be a positive time"),
        ({}, ["--interface", "nosuch0", "code/sum.py"], "nosuch0"),
        ({}, ["--protocol", "tcp", "code/sum.py"], "'tcp' is not one of 'tls', 'ucx'"),
        ({}, ["--store", "time-left", "code/sum.py"], "time-left"),
    ],
)
def test_faults_are_found_before_anything_starts(job, variables, arguments, cause):
    (job / "srun").write_text("#!/bin/sh\ntouch started\n")
    result = CliRunner(env=variables).invoke(main, ["launch", *arguments])
    assert result.exit_code and cause in result.output and not (job / "started").exists()


@pytest.mark.filterwarnings("always::gpuflow.errors.GpuflowWarning")
def test_ucx_comes_with_a_warning(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed_ucxx", None)
    result = CliRunner().invoke(main, ["launch", "--protocol", "ucx", "code/sum.py"])
    assert "Warning: --protocol ucx has no authentication" in result.output
    assert "needs the package distributed-ucxx" in result.output


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [
        ("7 0:59", 59),
        ("7 1:02:03", 3723),
        ("7 2-00:00:01", 172_801),
        ("8 5:00\n7 1:00", 60),
        ("7 UNLIMITED", math.inf),
        ("7 INVALID", None),
        ("", None),
    ],
)
def test_the_time_left_is_read_from_squeue(job, monkeypatch, answer, seconds):
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    (job / "time-left").write_text(answer)
    assert SlurmJob.current().seconds_left() == seconds


def test_workers_are_spared_the_layout_of_the_jobs_own_tasks():
    variables = {"SLURM_GPUS_PER_TASK": "1", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7", "HOME": "/h"}
    assert step_environment(variables) == {"SLURM_JOB_ID": "7", "HOME": "/h"}


def test_config_survives_the_environment():
    config = {"gpuflow.store": "/data/it's 1e3", "gpuflow.capacity": "200", "distributed.comm.require-encryption": True}
    received = dask.config.collect_env(config_variables(config))
    assert {key: dask.config.get(key, config=received) for key in config} == config
