"""The private MPS daemon and the ending of its clients, with a stand-in for NVIDIA's control program."""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import gpuflow
from gpuflow.devices import mps
from gpuflow.devices.processes import ProcessTree
from gpuflow.errors import DeviceError, GpuflowWarning, InputError
from gpuflow.launch.mps import MpsDaemon
from tests.clusters import TIMEOUT_S, wait_until
from tests.launch.fake_mps import BECOME_CLIENT, FakeMps
from tests.programs import is_alive

GPUS = ["GPU-aaaa", "GPU-bbbb"]


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeMps(tmp_path / "mps")
    for name, value in fake.variables.items():
        monkeypatch.setenv(name, value)
    return fake


def client_of(pipes, then="exec sleep 600"):
    tree = ProcessTree(
        ["sh", "-c", f"{BECOME_CLIENT}; {then}"], env={**os.environ, mps.PIPE_VARIABLE: pipes}, grace_s=0.2
    )
    wait_until(lambda: not tree.wait(0) and Path(pipes, f"client-{tree.program_pid}").exists())
    return tree


def test_the_daemon_is_private_has_only_the_given_gpus_and_leaves_nothing(fake, tmp_path, monkeypatch):
    (deep := tmp_path / ("deep" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with closing(MpsDaemon(GPUS)) as daemon:
        (start,) = fake.events("start")
        folders, process = [Path(start["pipes"]), Path(start["logs"])], psutil.Process(start["pid"])
        assert start["gpus"] == ",".join(GPUS) and list(map(Path, daemon.variables.values())) == folders
        assert {folder.stat().st_mode & 0o777 for folder in (*folders, folders[0].parent)} == {0o700}
    assert len(fake.events("quit")) == 1 and not is_alive(process) and not folders[0].parent.exists()


def test_it_outlasts_the_thread_that_started_it(fake):
    daemons = []
    thread = threading.Thread(target=lambda: daemons.append(MpsDaemon(GPUS)))
    thread.start()
    thread.join(TIMEOUT_S)
    with closing(daemons[0]), client_of(daemons[0].variables[mps.PIPE_VARIABLE]):
        assert not fake.events("quit") and not fake.terminated()


def test_after_sigkill_of_its_owner_its_clients_are_ended_and_it_is_removed(fake):
    code = "from gpuflow.launch.mps import MpsDaemon; MpsDaemon(['GPU-aaaa']); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (start,) = fake.events("start")
        everyone = psutil.Process(owner.pid).children(recursive=True)
        with client_of(start["pipes"]) as client:
            owner.kill()
            wait_until(lambda: not any(map(is_alive, everyone)))
            assert fake.terminated() == {client.program_pid}
    assert fake.events("quit") == [{"name": "quit", "clients": []}] and not Path(start["pipes"]).parent.exists()


@pytest.mark.parametrize("then", ["exec sleep 600", "trap '' TERM; exec sleep 600"])
def test_a_program_that_is_stopped_has_its_own_work_ended_first(fake, then):
    with closing(MpsDaemon(GPUS)) as daemon:
        pipes = daemon.variables[mps.PIPE_VARIABLE]
        with client_of(pipes):
            with client_of(pipes, then) as stopped:
                pass
            assert fake.terminated() == {stopped.program_pid}


def test_a_missing_control_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"needs nvidia-cuda-mps-control.*not on the PATH"):
        MpsDaemon(GPUS)


def test_a_daemon_that_fails_is_quoted_and_leaves_nothing(fake, monkeypatch):
    monkeypatch.setenv("FAKE_MPS_FAILURE", "no such device")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setattr(tempfile, "tempdir", short)
        with pytest.raises(DeviceError, match="could not start an MPS daemon: no such device"):
            MpsDaemon(GPUS)
        assert os.listdir(short) == []


def test_a_cluster_without_a_gpu_says_that_it_starts_none(fake):
    options = {"backend": "host", "processes": False, "dashboard_address": None}
    with pytest.warns(GpuflowWarning, match="MPS is not started"), gpuflow.local_cluster(0, mps=True, **options):
        assert not fake.events("start")
    with pytest.raises(InputError, match="mps must be True or False"):
        gpuflow.local_cluster(mps="no", **options)
