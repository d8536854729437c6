from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake_executor_plugin_gpuflow.connection import Connection

from gpuflow.cluster.requests import join_run
from gpuflow.errors import ClusterError, InputError
from gpuflow.settings import Settings
from tests.clusters import host_client, rows
from tests.plugins.snakefiles import attempts, run, terminal_of
from tests.programs import MB

SEE_DEVICES = """
    rule all:
        input: "two.txt", "whole.txt"

    rule two:
        output: "two.txt"
        resources: gpu=2
        shell: "echo $CUDA_VISIBLE_DEVICES > {output}"

    rule whole:
        output: "whole.txt"
        resources: gpu=1, gpu_exclusive=1, gpu_mem_mb=1
        shell: "echo $CUDA_VISIBLE_DEVICES > {output}"
"""


def test_whole_devices_on_a_cluster_that_outlives_the_workflow(tmp_path):
    with host_client(n_workers=2, protocol="tcp") as client:
        client.write_scheduler_file(str(tmp_path / "scheduler.json"))
        assert run(tmp_path, SEE_DEVICES, "-j", "2", "--gpuflow-scheduler", "scheduler.json") == 0
        assert client.submit(abs, -1).result() == 1
    assert sorted((tmp_path / "two.txt").read_text().strip().split(",")) == ["0", "1"]
    first, second = sorted(attempts(tmp_path), key=lambda row: row["started_at"])
    assert first["ended_at"] <= second["started_at"]


def test_a_job_that_sharing_crowded_out_runs_again_without_retries(tmp_path):
    snakefile = """
        rule all:
            input: "greedy.txt", "neighbour.txt"

        rule greedy:
            output: "greedy.txt"
            resources: gpu=1, gpu_mem_mb=300
            shell:
                "until [ -e began ]; do sleep 0.05; done; touch {output}; "
                "[ -e tried ] || {{ touch tried; printf 'CUDA error: out of %s' memory >&2; exit 1; }}"

        rule neighbour:
            output: "neighbour.txt"
            threads: 0  # The two must meet, even on one core.
            resources: gpu=1, gpu_mem_mb=300
            shell: "touch began; until [ -e tried ]; do sleep 0.05; done; touch {output}"
    """
    with host_client(protocol="tcp") as client:
        options = ["-j", "2", "--gpuflow-scheduler", client.scheduler.address, "--gpuflow-capacity", "2GB"]
        assert run(tmp_path, snakefile, *options) == 0
    failed, rerun = attempts(tmp_path, kind="greedy")
    assert (failed["status"], failed["first_lease_bytes"], rerun["status"]) == ("oom", 300 * MB, "ok")
    assert rerun["first_lease_bytes"] >= 600 * MB
    assert "runs again with more room" in terminal_of(tmp_path)


def test_a_second_workflow_is_never_recorded_as_part_of_the_first(tmp_path):
    with host_client() as client:

        def connect(name):
            return Connection(SimpleNamespace(scheduler=client.scheduler.address, store=str(tmp_path)), name, 1)

        # As under `gpuflow launch`, something else holds the run between the workflows.
        other = Settings.load(store=str(tmp_path / "launch"))
        client.run_on_scheduler(join_run, settings=other, run_row={}, handle="h", client_id=None, gives_way=True)
        first = connect("first")
        with pytest.raises(ClusterError, match="is recording the workflow in"):
            connect("refused")
        first.close("ok")
        connect("second").close("ok")
    assert sorted(Path(row["extra"]["script"]).name for row in rows(tmp_path, "runs")) == ["first", "second"]


def test_a_bad_flag_is_named_without_a_traceback(tmp_path):
    assert run(tmp_path, SEE_DEVICES, "-j", "1", "--gpuflow-capacity", "plenty") == 1
    assert "capacity must be a size" in terminal_of(tmp_path) and "Traceback" not in terminal_of(tmp_path)


@pytest.mark.parametrize("contents", [None, "[]"])
def test_a_bad_scheduler_file_is_refused_at_once(tmp_path, contents):
    path = tmp_path / "scheduler.json"
    if contents:
        path.write_text(contents)
    with pytest.raises(InputError, match="neither a scheduler file"):
        Connection(SimpleNamespace(scheduler=str(path)), "Snakefile", 1)
