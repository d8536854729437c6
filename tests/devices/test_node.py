import os
import subprocess

import psutil
import pytest

from gpuflow.devices import node
from gpuflow.devices.node import node_limits, ram_used_bytes
from tests.programs import python

MIB = 2**20
MACHINE = (64, 512 * 1024 * MIB)


@pytest.fixture(autouse=True)
def _a_large_machine_outside_slurm(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(node, "CPU_COUNT", MACHINE[0])
    monkeypatch.setattr(node, "_machine_ram_bytes", lambda: MACHINE[1])
    monkeypatch.setattr(node, "_CGROUPS", tmp_path)
    monkeypatch.setattr(node, "_OWN_CGROUPS", tmp_path / "own")


VERSION_1 = {
    "own": "3:cpuset:/\n2:cpu,cpuacct:/job/step\n1:memory:/job/step\n0::/",
    "cpu,cpuacct/job/cpu.cfs_quota_us": 250_000,
    "cpu,cpuacct/job/cpu.cfs_period_us": 100_000,
    "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/job/step/cpu.cfs_period_us": 100_000,
    "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
    "memory/job/memory.limit_in_bytes": 300 * MIB,
    "memory/job/memory.usage_in_bytes": 290 * MIB,
    "memory/job/memory.stat": f"active_file 0\ntotal_active_file {90 * MIB}\ntotal_inactive_file {100 * MIB}",
}
VERSION_2 = {
    "own": "0::/job/step",
    "job/cpu.max": "250000 100000",
    "job/step/cpu.max": "max 100000",
    "job/step/memory.max": "max",
    "job/memory.max": 400 * MIB,
    "job/memory.high": 300 * MIB,
    "job/memory.current": 290 * MIB,
    "job/memory.stat": f"anon 1\nactive_file {90 * MIB}\ninactive_file {100 * MIB}",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_cgroup_above_this_one_counts_and_its_page_cache_is_free(tmp_path, files):
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    assert (node_limits()[:2], ram_used_bytes()) == ((3, 300 * MIB), 100 * MIB)


@pytest.mark.parametrize(
    ("variables", "limits"),
    [
        ({}, MACHINE),
        ({"MEM_PER_NODE": "0", "CPUS_ON_NODE": "128", "MEM_PER_CPU": "much"}, MACHINE),
        ({"MEM_PER_NODE": "300", "CPUS_ON_NODE": "2"}, (2, 300 * MIB)),
        ({"MEM_PER_GPU": "300", "GPUS_ON_NODE": "2"}, (64, 600 * MIB)),
        ({"MEM_PER_CPU": "100", "CPUS_ON_NODE": "1", "JOB_CPUS_PER_NODE": "4(x12)"}, (4, 400 * MIB)),
        ({"MEM_PER_CPU": "100", "CPUS_ON_NODE": "2", "JOB_CPUS_PER_NODE": "4(x2),2"}, (2, 200 * MIB)),
        ({"CPUS_ON_NODE": "8", "CPU_BIND_TYPE": "mask_cpu:", "CPU_BIND_LIST": "0x03,0x0C,0x30"}, (6, MACHINE[1])),
    ],
)
def test_slurms_allocation_counts_where_nothing_enforces_it(monkeypatch, variables, limits):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert node_limits()[:2] == limits


def test_without_a_cgroup_the_jobs_own_processes_are_counted(monkeypatch):
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURMD_NODENAME": "n1"}
    for name, value in {**job, "SLURM_MEM_PER_NODE": "1"}.items():
        monkeypatch.setenv(name, value)
    # It leaves this process's tree, as if another step of the job had started it.
    holder = python(f"import os; os.fork() and os._exit(0); x = b'x' * {200 * MIB}; print(flush=True); os.read(0, 1)")
    others_bytes = []
    for variables in ({**job, "SLURMD_NODENAME": "n2"}, job):
        with subprocess.Popen(holder, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
            parent.wait(60)
            parent.stdout.readline()
            own = psutil.Process()
            tree_bytes = sum(each.memory_info().rss for each in (own, *own.children(recursive=True)))
            others_bytes.append(ram_used_bytes() - tree_bytes)
    assert others_bytes[0] < 100 * MIB < others_bytes[1]
