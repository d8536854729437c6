"""`gpuflow launch` with stand-ins for srun and squeue. tests/slurm has the real ones."""

import asyncio
import hashlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec

import dask.config
import psutil
import pytest
from click.testing import CliRunner

from gpuflow.cli import main
from gpuflow.errors import GpuflowWarning
from gpuflow.launch import job_run
from gpuflow.launch.job_cluster import config_variables
from gpuflow.launch.job_nodes import JobNode, nodes_of
from gpuflow.launch.job_script import JobScript
from gpuflow.launch.slurm_job import SlurmJob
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
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def allocate(job, *lines):
    """Have scontrol tell of these nodes."""
    (job / "record").write_text("\n".join(["JobId=7 JobName=job", *(f"     Nodes={line}" for line in lines)]))
    (job / "scontrol").write_text("#!/bin/sh\ncat record\n")
    (job / "scontrol").chmod(0o755)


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


def test_a_script_that_shuts_the_cluster_down_goes_on(job):
    (job / "last.py").write_text(
        "import os, time, psutil, distributed\n"
        "client = distributed.Client()\n"
        "(step,) = client.run(lambda: psutil.Process().parent().ppid()).values()\n"
        "client.shutdown()\n"
        "while psutil.pid_exists(step):\n"  # until `launch` has seen its end
        "    time.sleep(0.1)\n"
        "print('written up')\n"
    )
    with launched("last.py") as launch:
        output, _ = launch.communicate(timeout=TIMEOUT_S)
    assert launch.returncode == 0 and "written up" in output, output


def test_an_allocated_gpu_that_would_get_no_worker_is_an_error(job):
    allocate(job, "n1 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)")
    env = Machine.create(job / "machine", card(0, 4000 * MB)).environment(CUDA_VISIBLE_DEVICES="0")
    with launched("code/sum.py", backend="auto", env=env) as launch:
        output, _ = launch.communicate(timeout=TIMEOUT_S)
    assert launch.returncode == 1 and "node n1: Slurm has allocated 2 GPU(s) there, and 1 can" in output, output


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
        ({"SLURM_GPUS_PER_TASK": "1"}, ["code/sum.py"], "does not tell which GPUs the job has on each node"),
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
def test_the_time_left_is_read_from_squeue(job, answer, seconds):
    (job / "time-left").write_text(answer)
    assert SlurmJob.current().seconds_left() == seconds


def test_a_heterogeneous_job_ends_with_its_shortest_component(job):
    (job / "time-left").write_text("7 5:00\n8 1:00\n9 0:01")
    assert SlurmJob("7", 1, ("8",)).seconds_left() == 60


class Answers:
    """A job whose squeue gives these answers in turn, and then the last one again."""

    def __init__(self, *seconds_left):
        self.unused = list(seconds_left)

    def seconds_left(self):
        return self.unused.pop(0) if len(self.unused) > 1 else self.unused[0]


def outcome_after(*seconds_left, passed_s=0):
    """Once it has acted on every answer but the last two. `passed_s` go by after the first."""

    async def watch():
        stop = job_run._Stop(answers, margin_s=600)
        stop._ends_at -= passed_s
        while len(answers.unused) > 1 and not stop.outcome:
            stop.ask_again()
            await asyncio.sleep(0.01)
        return stop.outcome

    answers = Answers(*seconds_left)
    return asyncio.run(asyncio.wait_for(watch(), TIMEOUT_S))


@pytest.mark.parametrize(("answers", "outcome"), [([None] * 20, None), ([500], "walltime")])
def test_only_squeue_can_shorten_the_time_left(monkeypatch, answers, outcome):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) - 3600))
    assert outcome_after(9000, *answers, 9000, 9000) == outcome


@pytest.mark.parametrize(("failures", "outcome"), [(3, None), (20, "walltime")])
def test_a_silent_squeue_is_asked_again_at_the_last_moment(failures, outcome):
    assert outcome_after(9000, *[None] * failures, *[90_000] * 3, passed_s=8400) == outcome


@pytest.mark.parametrize("first_answer", [None, 9000])
def test_an_end_that_cannot_be_had_is_a_warning(monkeypatch, first_answer):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) - 3600))
    with pytest.warns(GpuflowWarning, match="squeue does not tell when this job ends"):
        assert outcome_after(first_answer, *[None] * 20, passed_s=10_000) is None


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("", 0),
        ("gpu:12(IDX:0-11)", 12),
        ("gpu:a100:2(IDX:0,3),gpu:1g.5gb:1(IDX:4),gpu:v100:0(IDX:)", 3),
        ("nic:1(IDX:0),gpu:2080(CNT:2)", 2),
        ("shard:4(IDX:0),gpumem(CNT:9)", 0),
    ],
)
def test_a_nodes_gpus_are_read_from_scontrol(job, gres, count):
    allocate(job, f"n1 CPU_IDs=0-3 Mem=500 GRES={gres}")
    assert [(node.name, node.gpu_count, node.ram_mib) for node in nodes_of(SlurmJob.current())] == [("n1", count, 500)]


def test_a_step_has_its_own_components_memory_and_none_of_the_jobs_layout():
    kept = {"SLURM_JOB_ID": "7", "SLURM_JOB_ID_HET_GROUP_1": "8", "HOME": "/h"}
    layout = {"SLURM_GPUS_PER_TASK": "1", "SLURM_NTASKS_HET_GROUP_1": "4", "SLURM_GPUS": "3", "SLURM_EXACT": "1"}
    variables = {**kept, **layout, "SLURM_MEM_PER_NODE": "100", "SLURM_MEM_PER_CPU_HET_GROUP_1": "200"}
    assert JobNode("n2", (), component=1).step_environment(variables) == {**kept, "SLURM_MEM_PER_CPU": "200"}
    assert JobNode("n1", (), ram_mib=300).step_environment(variables) == {**kept, "SLURM_MEM_PER_NODE": "300"}


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("env A=1 snakemake -j2", "workflow/Snakefile"),
        ("python -m snakemake --profile mine", "other.smk"),
        ("sh -e run.sh other.smk", "run.sh"),
        ("./run.sh other.smk", "run.sh"),
    ],
)
def test_a_programs_code_is_the_users_own_file(job, monkeypatch, line, code):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    for name in ("workflow/Snakefile", "other.smk", "run.sh", "mine/config.yaml"):
        (job / name).parent.mkdir(exist_ok=True)
        (job / name).write_text(f"snakefile: other.smk  # {name}")
    (job / "run.sh").chmod(0o755)
    program, *arguments = line.split()
    row = JobScript.of(program, arguments).run_row()
    assert row["script_hash"] == hashlib.sha256((job / code).read_bytes()).hexdigest()


def test_config_survives_the_environment():
    config = {"gpuflow.store": "/data/it's 1e3", "gpuflow.capacity": "200", "distributed.comm.require-encryption": True}
    received = dask.config.collect_env(config_variables(config))
    assert {key: dask.config.get(key, config=received) for key in config} == config
