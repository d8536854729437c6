"""What the local executor does, and a remote one does not by itself. `benchmarks.snakemake_parity` has far more."""

import json

import pytest

from tests.plugins.snakefiles import attempts, run, terminal_of
from tests.programs import MB

pytestmark = pytest.mark.timeout(400)

ODD = ["a,b", "back\\slash 'both' \"quotes\""]
SNAKEFILE = f"""
    configfile: "config.json"
    workdir: config["workdir"]
    ODD = {ODD!r}

    rule all:
        input: expand("odd/{{name}}", name=ODD), "script.json", "1.piped", "2.piped", "second", "diary"

    rule odd:
        output: "odd/{{name}}"
        threads: 0
        resources: mem="5GB", gpu=0
        shell: "printf '%s\\\\n' {{wildcards.name:q}} {{config[text]:q}} {{resources.mem_mb}} > {{output:q}}"

    rule script:
        output: "script.json"
        resources: nvidia_gpu=1
        script: "script.py"

    rule produce:
        output: pipe("{{n}}.pipe")
        threads: 2
        shell: "echo piped > {{output}}"

    rule consume:
        input: "{{n}}.pipe"
        output: "{{n}}.piped"
        shell: "cat {{input}} > {{output}}"

    rule first:
        output: "first"
        group: "chain"
        shell: "echo 5 > {{output}}"

    rule second:
        input: "first"
        output: "second"
        group: "chain"
        params: n=lambda wildcards, input: open(input[0]).read().strip()
        shell: "echo {{params.n}} > {{output}}"

    rule spoil:
        output: update("diary")
        params: who=config["service"]["api_token"]
        shell: "echo spoilt >> {{output}}; false -u alice:{{params.who}}"
"""
SCRIPT = """
import json, time
held = b"x" * 30_000_000
time.sleep(1)
json.dump(sorted(snakemake.resources.keys()), open(snakemake.output[0], "w"))
"""
TEXT = 'it\'s "$HOME" \\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("as local")
    (folder / "config.json").write_text(json.dumps({"workdir": "work", "service": {"api_token": "madeupToken"}}))
    (folder / "script.py").write_text(SCRIPT)
    (folder / "work").mkdir()
    (folder / "work" / "diary").write_text("dear diary\n")
    options = ["-j", "8", "--cores", "3", "--resources", "mem_mb=500", "--keep-going", "--forceall"]
    assert run(folder, SNAKEFILE, *options, "--config", f"text=:{TEXT}") == 1
    return folder / "work"


def test_workdir_is_applied_once_and_only_the_bad_job_fails(folder):
    assert [row["kind"] for row in attempts(folder) if row["status"] != "ok"] == ["spoil"]
    assert not (folder / "work").exists() and "Traceback" not in terminal_of(folder.parent)


def test_wildcards_config_and_capped_resources_arrive_whole(folder):
    for name in ODD:
        assert (folder / "odd" / name).read_text().splitlines() == [name, f":{TEXT}", "500"]


@pytest.mark.parametrize("kind", ["odd", "group_consume_produce"])
def test_resources_and_cores_limit_the_total_and_pipes_are_one_kind(folder, kind):
    first, second = attempts(folder, kind=kind)
    assert first["ended_at"] <= second["started_at"]


def test_a_script_gets_no_resources_that_nobody_gave_it(folder):
    assert json.loads((folder / "script.json").read_text()) == ["_cores", "_nodes", "nvidia_gpu", "tmpdir"]


def test_a_scripts_peak_leaves_out_its_snakemake(folder):
    (row,) = attempts(folder, kind="script")
    assert row["device_id"] and 30 * MB < row["peak_bytes"] < 90 * MB < row["host_peak_bytes"]


def test_a_param_that_is_still_undecided_is_no_feature(folder):
    (row,) = attempts(folder, kind="chain_first_second")
    assert "n" not in row["features"] and (folder / "second").read_text() == "5\n"


def test_a_failed_update_keeps_the_earlier_version(folder):
    assert (folder / "diary").read_text() == "dear diary\n"


def test_a_command_is_stored_as_written(folder):
    (row,) = attempts(folder, kind="spoil")
    assert row["extra"]["command"] == ["echo spoilt >> {output}; false -u alice:{params.who}"]
    assert "madeupToken" not in str(row)
