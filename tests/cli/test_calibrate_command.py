import json
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import gpuflow
from gpuflow.cli import main
from gpuflow.models.analytical import Catalogue
from gpuflow.tuning import microbenchmarks
from tests.clusters import gpuflow_command, host_client, rows


def calibrate(store, *arguments):
    return CliRunner().invoke(main, ["calibrate", "--store", str(store), *arguments])


def catalogue_of(store):
    return Catalogue(gpuflow.read(store, "events").to_pylist())


def test_it_measures_this_machine_and_keeps_the_curves(tmp_path):
    done = gpuflow_command("calibrate", "--backend", "host", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Gflop/s" in done.stdout and "within one host" in done.stdout
    host = catalogue_of(tmp_path / "gpuflow-store").hardware("host")
    assert {part: curve.way for part, curve in host.curves.items()} == dict.fromkeys(
        ["fp32", "fp64", "memory", "network"], "objective"
    )
    assert 0 < host.compute_s(1e3) < host.compute_s(1e9) and 0 < host.transfer_s(1e3) < host.transfer_s(1e9)
    assert [row["source"] for row in rows(tmp_path / "gpuflow-store", "runs")] == ["calibration"]


def test_a_given_cluster_of_one_worker_has_no_network_to_measure(tmp_path, monkeypatch):
    monkeypatch.setitem(microbenchmarks._LARGEST_ARRAY_BYTES, "host", 2**14)
    with host_client(1, 1) as client:
        client.write_scheduler_file(str(tmp_path / "scheduler.json"))
        result = calibrate(tmp_path, "--scheduler", str(tmp_path / "scheduler.json"), "--backend", "host", "--json")
    methods = {row["part"]: row["method"] for row in json.loads(result.stdout)}
    assert methods == {"fp32": "measured", "fp64": "measured", "memory": "measured", "network": "typical"}


def test_on_a_gpu_every_timing_waits_for_the_device_and_copies_are_timed():
    calls = []
    stream = SimpleNamespace(synchronize=lambda: calls.append("wait"))
    work = dict.fromkeys(["matmul", "add", "asarray", "asnumpy"], lambda *_: calls.append("work"))
    arrays = SimpleNamespace(
        ones=np.ones,
        cuda=SimpleNamespace(get_current_stream=lambda: stream),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
        **work,
    )
    assert list(microbenchmarks.time_parts(arrays, 1024))[-2:] == ["host_to_device", "device_to_host"]
    assert calls == ["work", "wait"] * (len(calls) // 2)


@pytest.mark.parametrize("rate", ["25GB/s", "25 GB", "25G", "2.5e10", "200Gb/s", "200 Gbps", "200Gbit/s", "25gb/s"])
def test_a_device_can_be_described_instead(tmp_path, rate):
    assert calibrate(tmp_path, "--device", "[b]Next", "--memory-bandwidth", rate, "--fp32", "2 TFLOPS").exit_code == 0
    gpu = catalogue_of(tmp_path).named("next")
    assert (gpu.backend, gpu.curves["memory"].way) == ("cuda", "subjective")
    assert [gpu.compute_s(2.5e10), gpu.compute_s(0, 2e12, double=True)] == pytest.approx([1, 2], rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "A"], "at least --memory-bandwidth"),
        (["--memory-bandwidth", "1GB"], "give --device NAME"),
        (["--device", "A", "--memory-bandwidth", "fast"], "--memory-bandwidth must be a rate"),
        (["--device", "A", "--memory-bandwidth", "0"], "must be a rate above 0"),
        (["--device", "A", "--memory-bandwidth", "1e999"], "must be a rate above 0"),
        (["--scheduler", "missing.json"], "neither a scheduler file nor an address"),
        (["--scheduler", __file__], "neither a scheduler file nor an address"),
    ],
)
def test_bad_options_are_named_and_nothing_is_kept(tmp_path, arguments, message):
    result = calibrate(tmp_path / "store", *arguments)
    assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "store").exists() or not rows(tmp_path / "store", "events")


@pytest.mark.gpu
def test_it_measures_a_gpu(tmp_path):
    if gpuflow.array_module().__name__ != "cupy":
        pytest.skip("needs a GPU")
    assert gpuflow_command("calibrate", "--store", tmp_path).returncode == 0
    assert {curve.way for curve in catalogue_of(tmp_path).hardware("cuda").curves.values()} == {"objective"}
