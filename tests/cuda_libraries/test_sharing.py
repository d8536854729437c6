"""The main job on the fake GPU: each real library, under default settings, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clusters import rows
from tests.cuda_libraries.libraries import BLOCK_BYTES, NEEDS, PROGRAM, needs
from tests.cuda_libraries.sizes import CARD_BYTES, HOLD_S, SIZES
from tests.fake_gpu import Machine, build_program, card
from tests.plugins import snakefiles

TIMEOUT_S = 400
pytestmark = [needs("dask-cuda", "jax-cuda13-plugin"), pytest.mark.timeout(3 * TIMEOUT_S)]

SNAKEFILE = """
    rule all:
        input: expand("out/{size}", size=config["sizes"]), ["neighbour"] * config["surprise"]
    rule hold:
        output: "out/{size}"
        resources: gpu=1
        shell: '''
            size={wildcards.size}
            if [ {config[surprise]} = 1 ]; then
                until [ -e holding ]; do sleep 0.1; done
                size=$((8 * size))
                touch asking
            fi
            {config[program]} $size {config[hold_s]} > {output}
        '''
    rule neighbour:
        output: "neighbour"
        resources: gpu=1, gpu_mem_mb=config["card_mb"] * 55 // 100
        shell: '''
            {config[program]} $(({config[card_mb]} * 500000)) 300 & program=$!
            sleep 3; touch holding
            until [ -e asking ]; do sleep 0.1; done
            sleep 5; kill $program; touch {output}
        '''
"""


@pytest.fixture
def machine(tmp_path):
    return Machine.create(tmp_path / "machine", card(0, CARD_BYTES))


def most_at_once(attempts):
    spans = [(row["started_at"], row["ended_at"]) for row in attempts]
    return max(sum(start <= at < end for start, end in spans) for at, _ in spans)


def check_run(machine, attempts, counted_bytes):
    """Returns the attempts that finished."""
    finished = [row for row in attempts if row["status"] == "ok" and row["key"] in counted_bytes]
    assert len(finished) == len(SIZES)
    assert machine.high_water_bytes() <= CARD_BYTES and machine.refusals() == 0
    for row in finished:
        assert row["peak_method"] in ("driver_meter", "cupy_allocator") and not row["peak_is_lower_bound"]
        assert row["peak_bytes"] == pytest.approx(counted_bytes[row["key"]], rel=0.02, abs=BLOCK_BYTES)
    return finished


def check_second_run(finished):
    """Its small tasks come first. In another order, each may as well fill the card beside a large one."""
    assert most_at_once([row for row in finished if row["peak_bytes"] < CARD_BYTES / 4]) >= 3


def check_surprise(attempts):
    (row,) = attempts
    assert row["status"] == "ok" and row["stalled_s"] > 0
    assert row["peak_bytes"] == pytest.approx(CARD_BYTES / 2, rel=0.02) and row["first_lease_bytes"] < CARD_BYTES / 4


def latest_run(store):
    return max(rows(store, "runs"), key=lambda row: row["started_at"])["run_id"]


@pytest.mark.parametrize(
    "libraries",
    [*(pytest.param(name, marks=mark) for name, mark in NEEDS.items()), ",".join([*NEEDS, "program"])],
)
def test_a_dask_script(machine, tmp_path, libraries):
    store, script = tmp_path / "gpuflow-store", Path(__file__).with_name("main_job.py")
    processes = () if libraries in ("cupy", "program") else ("--devices", "all")

    def run(**variables):
        command = [sys.executable, "-m", "gpuflow", "run", *processes, script, libraries, build_program(PROGRAM)]
        environment = machine.environment(DASK_TEMPORARY_DIRECTORY=str(tmp_path), **variables)
        done = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, timeout=TIMEOUT_S)
        assert done.returncode == 0
        return check_run(machine, rows(store, run_id=latest_run(store)), json.loads(done.stdout))

    run()
    check_second_run(run(SURPRISE="1", SMALL_FIRST="1"))
    check_surprise(rows(store, key="surprise"))
    assert not rows(store, "events", event="warning")
    if libraries == "cupy":
        assert len(rows(store, "events", event="worker_joined")) == 2


def test_a_program_under_snakemake(machine, tmp_path):
    store = tmp_path / "store"

    def run(sizes, *options, surprise=0):
        config = {"sizes": sizes, "surprise": surprise, "card_mb": CARD_BYTES // 10**6, "hold_s": HOLD_S}
        (tmp_path / "config.json").write_text(json.dumps({**config, "program": str(build_program(PROGRAM))}))
        arguments = ["-j", "8", "--forceall", "--configfile", "config.json", *options]
        environment = machine.environment(DASK_GPUFLOW__BACKEND="auto")
        with snakefiles.started(tmp_path, SNAKEFILE, *arguments, env=environment) as snakemake:
            assert snakemake.wait(TIMEOUT_S) == 0
        return rows(store, run_id=latest_run(store), kind="hold")

    small_first = ["--prioritize", *(f"out/{size}" for size in SIZES if size < CARD_BYTES / 4)]
    for options in ([], small_first):
        attempts = run(SIZES, *options)
        counted_bytes = {
            row["key"]: int(Path(row["output_files"][0]["path"]).read_text())
            for row in attempts
            if row["status"] == "ok"
        }
        finished = check_run(machine, attempts, counted_bytes)
    check_second_run(finished)
    check_surprise(run([CARD_BYTES // 16], surprise=1))
