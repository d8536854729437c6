"""Programs under the driver meter, on a fake GPU."""

from importlib.util import find_spec

import pytest

import gpuflow
from gpuflow.errors import GpuflowWarning
from tests.clusters import MB, TIMEOUT_S, results, rows, wait_until
from tests.cuda import work
from tests.cuda.clusters import attached, fake_client
from tests.fake_gpu import build_program, card
from tests.plugins import snakefiles

#: FOLDER NAME OTHER FIRST_MB SECOND_MB: takes its second block once the other has its first, and notes a failure.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **arguments) {
    void *block;
    if (chdir(arguments[1]) || cudaMalloc(&block, atol(arguments[4]) * 1000000)) return 3;
    fclose(fopen(arguments[2], "w"));
    for (int tries = 0; access(arguments[3], F_OK); tries++)
        if (usleep(10000) || tries > 9000) return 4;
    if (cudaMalloc(&block, atol(arguments[5]) * 1000000)) return fclose(fopen("saw a failure", "w")), 5;
    return 0;
}
"""


def command(folder, *arguments):
    return gpuflow.command([build_program(PROGRAM), folder, *arguments])


def test_of_two_programs_that_block_each_other_one_overflows_and_sees_no_failure(one_worker, store, tmp_path):
    machine, client = one_worker
    with attached(client, store):
        results(client.compute([command(tmp_path, *pair, 300, 500) for pair in ("ab", "ba")]))
    assert sorted(row["extra"].get("overflow_bytes", 0) for row in rows(store)) == [0, 500 * MB]
    assert {row["peak_bytes"] for row in rows(store, status="ok")} == {800 * MB}
    assert machine.refusals() == 0 and not (tmp_path / "saw a failure").exists()


@pytest.mark.skipif(find_spec("dask_cuda") is None, reason="needs dask-cuda")
def test_snakemake_runs_such_a_job_again_without_using_up_its_retries(machine, tmp_path):
    snakefile = f"""
        rule all:
            input: "a-b.done", "b-a.done"
        rule meet:
            output: touch("{{own}}-{{other}}.done")
            resources: gpu=1
            shell: "{build_program(PROGRAM)} . {{wildcards.own}} {{wildcards.other}} 300 500"
    """
    environment = machine.environment(DASK_GPUFLOW__BACKEND="auto", DASK_GPUFLOW__HEADROOM="30MB")
    assert snakefiles.run(tmp_path, snakefile, "-j", "2", env=environment) == 0
    assert sorted(row["status"] for row in snakefiles.attempts(tmp_path)) == ["ok", "ok", "restarted"]
    assert machine.refusals() == 0 and not (tmp_path / "saw a failure").exists()


def test_a_program_that_fits_no_device_is_refused_at_its_first_attempt(one_worker, store, tmp_path):
    machine, client = one_worker
    with attached(client, store), pytest.raises(gpuflow.DoesNotFit, match=r"needs at least 1\.\d+ GB"):
        client.compute(command(tmp_path, "a", "a", 100, 1000)).result(TIMEOUT_S)
    assert [row["status"] for row in rows(store)] == ["oom"] and machine.refusals() == 0


def test_programs_share_where_nvml_hides_their_ids(one_worker, store, tmp_path):
    machine, client = one_worker
    machine.set(in_container=True)
    with attached(client, store):
        results(client.compute([command(tmp_path, *pair, 100, 100) for pair in ("ab", "ba")]))
    assert [(row["peak_bytes"], row["peak_method"]) for row in rows(store)] == [(200 * MB, "driver_meter")] * 2


def test_a_program_that_escapes_the_meter_is_sampled(one_worker, store, tmp_path):
    machine, client = one_worker
    unmetered = ["env", f"LD_LIBRARY_PATH={machine.environment()['LD_LIBRARY_PATH']}"]
    with attached(client, store):
        future = client.compute(gpuflow.command([*unmetered, build_program(PROGRAM), tmp_path, "a", "seen", 300, 0]))
        wait_until(lambda: client.run(work.held_bytes).popitem()[1] > 250 * MB)
        (tmp_path / "seen").touch()
        results([future])
    assert [(row["peak_bytes"], row["peak_method"]) for row in rows(store)] == [(320 * MB, "nvml_process")]


def test_on_an_exclusive_card_programs_take_turns_beside_python_tasks_that_use_no_gpu(machine, store, tmp_path):
    machine.reset(card(exclusive_process=True))
    with fake_client(machine) as client, attached(client, store):
        programs = [command(tmp_path, name, name, 100, 100) for name in "abcd"]
        assert results([client.submit(len, "no GPU"), *client.compute(programs)])[0] == 6
        assert not machine.usage()
        results([client.submit(work.hold, MB)])
        with pytest.warns(GpuflowWarning, match="Exclusive_Process.*MPS"):
            assert client.compute(command(tmp_path, "e", "e", 1, 1)).exception(TIMEOUT_S).returncode == 3
    assert len(rows(store, status="ok")) == 6
