import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import ROOT
from tests.clusters import gpuflow_command, rows
from tests.plugins import snakefiles

app = pytest.importorskip("openmm.app")

from workflows import molecular_dynamics  # noqa: E402

SCRIPT = ROOT / "workflows" / "molecular_dynamics.py"
#: A box of water that ships with OpenMM.
WATER = Path(app.__file__).parent / "data" / "tip3p.pdb"


def energies_in(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:]


def test_a_structure_and_a_box_of_argon_in_one_run(tmp_path):
    atoms = [line for line in WATER.read_text().splitlines() if line.startswith("ATOM")]
    (tmp_path / "drops.pdb").write_text("\n".join(atoms[: 3 * 40]))
    arguments = ["drops.pdb", "--cells", 4, "--steps", 100, "-o", "energies.csv"]
    done = gpuflow_command("run", "--backend", "host", SCRIPT, *arguments, cwd=tmp_path)
    assert done.returncode == 0 and "Every run of 2 shared out its heat" in done.stdout, done.stderr
    assert energies_in(tmp_path / "energies.csv").shape == (22, 2)
    attempts = rows(tmp_path / "gpuflow-store", status="ok")
    assert {row["function"] for row in attempts} == {"run_argon", "run_structure"}
    [run] = rows(tmp_path / "gpuflow-store", "runs")
    assert json.loads(run["versions"])["openmm"] == molecular_dynamics.openmm.__version__


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"", "no ATOM"), (b"\xff\xfe\x00", "no ATOM"), (b"ATOM  1\n", "")]
)
def test_a_file_that_is_no_structure_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.pdb").write_bytes(content)
    with pytest.raises(ValueError, match=rf"cannot use .*bad\.pdb as a PDB file: .*{cause}"):
        molecular_dynamics.run_structure(tmp_path / "bad.pdb", 50, 1)


def test_the_snakefile_gives_what_the_function_gives(tmp_path):
    pytest.importorskip("snakemake")
    shutil.copy(SCRIPT, tmp_path)
    config = ["--config", "cells=[4,5]", "replicas=1", "steps=50"]
    assert snakefiles.run(tmp_path, SCRIPT.with_suffix(".smk").read_text(), "-j", "2", *config) == 0
    assert sorted(row["features"]["cells"] for row in snakefiles.attempts(tmp_path, status="ok")) == [4, 5]
    expected = molecular_dynamics.run_argon(5, 50, 1)
    assert energies_in(tmp_path / "results" / "argon_5_1.csv") == pytest.approx(expected, rel=1e-3)
