import pytest

from gpuflow.launch import allowance

MIB = 2**20


@pytest.fixture(autouse=True)
def _outside_slurm(monkeypatch, tmp_path):
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)
    monkeypatch.setattr(allowance, "_CGROUPS", tmp_path)
    monkeypatch.setattr(allowance, "_OWN_CGROUPS", tmp_path / "own")


@pytest.mark.parametrize(
    ("own", "root", "name", "none"),
    [("0::/job/step", "", "memory.max", "max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes", 2**63)],
)
def test_the_limit_of_a_cgroup_above_this_one_counts(tmp_path, own, root, name, none):
    (tmp_path / "own").write_text(f"3:cpuset:/\n{own}\n")
    (tmp_path / root / "job/step").mkdir(parents=True)
    (tmp_path / root / "job/step" / name).write_text(f"{none}\n")
    (tmp_path / root / "job" / name).write_text(f"{300 * MIB}\n")
    assert allowance.ram_bytes() == 300 * MIB


def test_slurms_grant_counts_where_nothing_enforces_it(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "200")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert (allowance.ram_bytes(), allowance.cores()) == (200 * MIB, 1)
