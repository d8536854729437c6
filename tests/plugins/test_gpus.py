"""The embedded dask-cuda cluster, on fake GPUs."""

import shlex
from importlib.util import find_spec

import pytest

from tests.fake_gpu import Machine, card, uuid_of
from tests.plugins.snakefiles import attempts, run, terminal_of
from tests.programs import MB, gpu_holder

SNAKEFILE = f"""
    rule all:
        input: "share", "whole", "two", "none", "unsaid"

    rule share:
        output: "share"
        resources: gpu=1
        shell: {shlex.join(gpu_holder(300 * MB)) + "; printenv CUDA_VISIBLE_DEVICES > {output}"!r}

    rule whole:
        output: "whole"
        resources: gpu=1, gpu_exclusive=1
        shell: "printenv CUDA_VISIBLE_DEVICES > {{output}}"

    rule two:
        output: "two"
        resources: gpu=2
        shell: "printenv CUDA_VISIBLE_DEVICES > {{output}}"

    rule unsaid:
        output: "unsaid"
        shell: {shlex.join(gpu_holder(200 * MB)) + "; printenv CUDA_VISIBLE_DEVICES > {output}"!r}

    rule none:
        output: "none"
        resources: gpu=0
        shell: "printenv CUDA_VISIBLE_DEVICES > {{output}}"
"""


@pytest.mark.skipif(find_spec("dask_cuda") is None, reason="needs dask-cuda")
def test_each_rule_gets_the_gpus_that_it_asks_for(tmp_path):
    machine = Machine.create(tmp_path / "machine", card(0, 4000 * MB), card(1, 4000 * MB))
    assert run(tmp_path, SNAKEFILE, "-j", "4", env=machine.environment(DASK_GPUFLOW__BACKEND="auto")) == 0

    rows = {row["kind"]: row for row in attempts(tmp_path)}
    seen = {rule: (tmp_path / rule).read_text().strip() for rule in rows}
    assert (seen["share"], seen["whole"], seen["none"]) == (rows["share"]["device_id"], rows["whole"]["device_id"], "")
    assert sorted(seen["two"].split(",")) == [uuid_of(0), uuid_of(1)]
    assert rows["share"]["peak_method"] == "driver_meter" and rows["share"]["peak_bytes"] == pytest.approx(
        300 * MB, rel=0.01
    )
    assert (seen["unsaid"], rows["unsaid"]["first_lease_bytes"]) == (rows["unsaid"]["device_id"], 0)
    assert rows["unsaid"]["peak_bytes"] == pytest.approx(200 * MB, rel=0.01)
    assert not rows["whole"]["neighbours"] and not rows["two"]["neighbours"]


@pytest.mark.skipif(find_spec("dask_cuda") is None, reason="needs dask-cuda")
def test_without_the_driver_meter_a_rule_that_names_no_gpu_is_told_of_once(tmp_path):
    snakefile = """
        rule all:
            input: "1.quiet", "2.quiet", "local"

        rule quiet:
            output: "{n}.quiet"
            shell: "printenv CUDA_VISIBLE_DEVICES > {output}"

        rule local:
            output: "local"
            localrule: True
            shell: "env > {output}"
    """
    machine = Machine.create(tmp_path / "machine", card(0, 4000 * MB))
    env = machine.environment(DASK_GPUFLOW__BACKEND="auto", DASK_GPUFLOW__DRIVER_METER="False")
    assert run(tmp_path, snakefile, "-j", "2", env=env) == 0
    assert (tmp_path / "1.quiet").read_text() == "\n"
    assert terminal_of(tmp_path).count("Rule quiet names no GPU and gets none") == 1
    assert "PYTHONHASHSEED=6640" not in (tmp_path / "local").read_text()
