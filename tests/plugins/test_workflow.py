"""One workflow with every sort of job. Each job starts Snakemake anew, so the tests share a single run."""

import pytest

from tests.analysis.stores import words
from tests.plugins.snakefiles import attempts, outcomes, run, terminal_of
from tests.programs import MB

pytestmark = pytest.mark.timeout(400)

SNAKEFILE = """
    import sys

    envvars: "MY_SECRET"

    rule all:
        input: "hold/100/it's $HOME.txt", "flaky.txt", "broken.txt", "huge.txt", "odd.txt", "late.txt"

    checkpoint plan:
        output: "plan.txt"
        run:
            with open(output[0], "w") as plan:
                plan.write("found")

    rule early:
        output: "early/{name}.txt"
        group: "pair"
        resources: gpu=1
        shell: "echo {wildcards.name} > {output}"

    rule middle:
        input: "early/{name}.txt"
        output: "middle/{name}.txt"
        group: "pair"
        resources: gpu=1
        shell: "cp {input} {output}"

    rule late:
        input: lambda _: f"middle/{open(checkpoints.plan.get().output[0]).read()}.txt"
        output: "late.txt"
        localrule: True
        shell: "cp {input} {output}"

    rule hold:
        input: "Snakefile"
        output: "hold/{mb}/{label}.txt"
        params: 7, method="fast"
        resources: gpu=1, gpu_mem_mb=300
        shell:
            "{sys.executable} -S -c 'import os, time; data = b\\"x\\" * {wildcards.mb} * 10**6; "
            "os.fork(); os.fork(); time.sleep(1)'; echo said aloud; "
            "echo $CUDA_VISIBLE_DEVICES $MY_SECRET > {output:q}"

    rule flaky:
        input: "plan.txt"  # Snakemake loses a job that it retries while a checkpoint ends.
        output: "flaky.txt"
        retries: 1
        log: "flaky.log"
        resources: gpu=1
        shell: "touch {output}; [ -e tried ] || {{ touch tried; printf 'out of %s' memory > {log}; exit 1; }}"

    rule broken:
        output: "broken.txt"
        log: "broken.log"
        shell: "touch {output}; echo mesh is $((6 * 7)) > {log}; false # not out of memory"

    rule odd:
        output: "odd.txt"
        resources: gpu="a100"
        shell: "touch {output}"

    rule huge:
        output: "huge.txt"
        resources: gpu=1, gpu_mem_mb=5000
        shell: "touch {output}"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a workflow")
    options = ["-j", "3", "--keep-going", "--show-failed-logs", "--gpuflow-capacity", "1GB"]
    assert run(folder, SNAKEFILE, *options, env={"MY_SECRET": "hunter2"}) == 1
    return folder


def test_each_attempt_is_one_row_and_other_jobs_go_on_after_a_failure(folder):
    assert sorted((row["kind"], row["status"]) for row in attempts(folder)) == [
        ("broken", "error"),
        ("flaky", "ok"),
        ("flaky", "oom"),
        ("hold", "ok"),
        ("huge", "oom"),
        ("pair_early_middle", "ok"),
        ("plan", "ok"),
    ]
    assert outcomes(folder) == ["error"]


def test_wildcards_params_and_input_sizes_are_features(folder):
    (row,) = attempts(folder, kind="hold")
    size = (folder / "Snakefile").stat().st_size
    assert row["features"].items() >= {"mb": 100, "method": "fast", "params.0": 7, "input_bytes": size}.items()
    assert [file["path"] for file in row["output_files"]] == [str(folder / "hold/100/it's $HOME.txt")]


def test_a_declared_share_is_leased_and_shared_pages_count_once(folder):
    (row,) = attempts(folder, kind="hold")
    assert (row["first_lease_bytes"], row["peak_method"]) == (300 * MB, "process_tree_pss")
    assert 100 * MB < row["peak_bytes"] < 300 * MB


def test_a_job_gets_its_device_and_variables_and_the_store_gets_no_secret(folder):
    (row,) = attempts(folder, kind="hold")
    assert (folder / "hold/100/it's $HOME.txt").read_text().split() == [row["device_id"], "hunter2"]
    assert "hunter2" not in str(attempts(folder))


def test_a_rule_without_a_gpu_takes_no_lease(folder):
    (row,) = attempts(folder, kind="plan")
    assert (row["device_id"], row["first_lease_bytes"]) == (None, None)


def test_a_group_runs_after_its_checkpoint_on_one_share(folder):
    (row,) = attempts(folder, kind="pair_early_middle")
    assert (folder / "late.txt").read_text() == "found\n"
    assert row["device_id"] and row["features"]["jobs"] == 2


def test_retries_are_snakemakes(folder):
    assert [row["extra"]["snakemake_attempt"] for row in attempts(folder, kind="flaky")] == [1, 2]
    assert (folder / "flaky.txt").exists()


def test_a_failed_job_keeps_its_log_and_loses_its_output(folder):
    assert "mesh is 42" in terminal_of(folder)
    assert (folder / "broken.log").exists() and not (folder / "broken.txt").exists()
    assert f"Its log {folder / 'broken.log'} ended: mesh is 42" in words(folder / "store", "explain", "broken")


def test_an_impossible_size_is_refused_with_both_figures(folder):
    (refusal,) = {line for line in terminal_of(folder).splitlines() if "DoesNotFit" in line}
    assert "5 GB" in refusal and "1 GB" in refusal


def test_a_bad_resource_fails_its_own_job_and_is_named(folder):
    assert "the resource gpu of rule odd must be a whole number, not 'a100'" in terminal_of(folder)


def test_the_terminal_has_the_jobs_words_and_not_their_snakemakes(folder):
    assert "\nsaid aloud\n" in terminal_of(folder)
    assert "Storing output in storage" not in terminal_of(folder)
    assert "Traceback" not in terminal_of(folder)
