from types import SimpleNamespace

import pytest
from snakemake.common.tbdstring import TBDString
from snakemake_executor_plugin_gpuflow.resources import gpus_wanted, request_of

from tests.programs import MB


def job(threads=None, **resources):
    rule = SimpleNamespace(ruleinfo=SimpleNamespace(threads=threads))
    return SimpleNamespace(name="rule", rule=rule, threads=1 if threads is None else threads, resources=resources)


@pytest.mark.parametrize(
    ("resources", "count"),
    [
        ({}, None),
        ({"gres": "scratch:10G,gpumem:8", "slurm_extra": "'--qos=gpu --cpus-per-gpu=2'"}, None),
        ({"gpu": 0, "gpu_mem_mb": 100, "gpu_model": "a100"}, 0),
        ({"nvidia_gpu": 0}, 0),
        ({"gres": "gpu:0"}, 0),
        ({"nvidia_gpu": 1}, 1),
        ({"gpus": "2"}, 2),
        ({"gpu": "a100:2"}, 2),
        ({"gpu": TBDString()}, 1),
        ({"gpu_model": "tesla"}, 1),
        ({"gres": "gpu"}, 1),
        ({"gres": "gpu:a100"}, 1),
        ({"gres": "gpu:1g.10gb:2"}, 2),
        ({"gres": "scratch:10G,gpu:a100:1,gpu:v100:2"}, 3),
        ({"gres": "shard:4"}, 1),
        ({"gpu": 0, "gres": "gpu:1"}, 1),
        ({"slurm_extra": "'--gres=gpu:2'"}, 2),
        ({"slurm_extra": "--qos=long --gres 'gpu:tesla:3'"}, 3),
        ({"slurm_extra": "--gpus=a100:2"}, 2),
        ({"slurm_extra": "'--gpus-per-node 4'"}, 4),
        ({"slurm_extra": "-G2"}, 2),
        ({"slurm_extra": "--tres-per-task=cpu=4,gres/gpu=2"}, 2),
        ({"slurm": "gres=gpu:1"}, 1),
    ],
)
def test_every_spelling_of_a_gpu(resources, count):
    assert gpus_wanted(job(**resources)) == count


@pytest.mark.parametrize(
    ("one", "threads", "ram_bytes"),
    [
        (job(), 1, None),
        (job(threads=0), None, None),
        (job(gpu=1), None, None),
        (job(threads=1, gpu=1), 1, None),
        (job(gpu=1, cpus_per_gpu=1), 1, None),
        (job(threads=4, mem_mb=300), 4, 300 * MB),
        (job(cpus_per_task=3, tasks=2, mem_mb_per_cpu=10), 6, 60 * MB),
        (job(gpu=2, cpus_per_gpu=4, mem_mb=TBDString()), 8, None),
    ],
)
def test_cores_and_ram(one, threads, ram_bytes):
    request = request_of(one, [one])
    assert (request.threads, request.ram_bytes) == (threads, ram_bytes)


@pytest.mark.parametrize(
    ("members", "devices", "may_need_none"),
    [([job(gpu=0), job(gpu=0)], 0, False), ([job(gpu=0), job()], None, True), ([job(gpu=1), job()], None, False)],
)
def test_only_gpu_0_rules_a_gpu_out(members, devices, may_need_none):
    assert request_of(job(), members)[:2] == (devices, may_need_none)
