"""The distribution, as a user installs it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from tblib import pickling_support

from gpuflow import errors
from tests.clusters import MB, TIMEOUT_S, rows

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=2 * TIMEOUT_S, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_is_lazy():
    loaded = run(sys.executable, "-c", "import sys, gpuflow.cli; print(*sys.modules)").split()
    assert not {"distributed", "numpy", "pyarrow", "sklearn"} & set(loaded)


def test_dask_has_the_command():
    assert "doctor" in run(sys.executable, "-m", "dask", "gpuflow", "--help")


@pytest.mark.parametrize("kind", [kind for kind in vars(errors).values() if isinstance(kind, type)])
def test_errors_survive_the_way_to_a_client(kind):
    error = kind("the cause")
    pickling_support.install(error)
    arrived = pickle.loads(pickle.dumps(error))
    assert (type(arrived), str(arrived)) == (kind, "the cause")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_installed_from_a_git_url_it_runs_outside_the_checkout(tmp_path):
    """pip builds the wheel from the committed files, and installs that."""
    pip, site = (sys.executable, "-m", "pip", "--disable-pip-version-check"), tmp_path / "site"
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    run(*pip, "install", *offline, "--no-compile", "--target", site, f"git+{ROOT.as_uri()}")
    (tmp_path / "script.py").write_text(
        "import dask, gpuflow, numpy\n"
        "print(gpuflow.__file__, dask.delayed(numpy.ones)(3_000_000, 'u1').sum().compute())\n"
    )
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    printed = run(site / "bin/gpuflow", "run", "--backend", "host", "script.py", **options)
    assert printed.split() == [str(site / "gpuflow/__init__.py"), "3000000"]
    assert max(row["peak_bytes"] for row in rows(tmp_path / "gpuflow-store")) == pytest.approx(3 * MB, rel=0.05)
    assert list(site.glob("gpuflow/web/templates/*.html")) and (site / "snakemake_executor_plugin_gpuflow").is_dir()
