"""The distribution, as a user installs it."""

import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from tblib import pickling_support

from gpuflow import errors
from tests.clusters import MB, TIMEOUT_S, rows
from tests.fake_gpu import Machine

ROOT = Path(__file__).parents[1]
#: With a cluster of its own, as those that gpuflow starts on a GPU need dask-cuda.
WORKFLOW = """
import distributed, gpuflow, numpy
from tests.fake_gpu import driver

def on_gpu():
    driver.use_device()
    driver.free(driver.allocate(2**25))
    return 3_000_000

def in_ram(size):
    return len(numpy.ones(size, "u1"))

with distributed.Client(processes=False, threads_per_worker=2, dashboard_address=None) as client:
    print(gpuflow.__file__, client.submit(in_ram, client.submit(on_gpu)).result())
"""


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


@pytest.fixture(scope="module", params=["git URL", "wheel of the sdist"])
def venv(request, tmp_path_factory):
    """A new environment with gpuflow installed in it, which borrows the dependencies of this one."""
    source, venv = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("venv")
    for name in ("gpuflow", "plugins"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if request.param == "git URL":
        if not shutil.which("git"):
            pytest.skip("needs git")
        for words in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit --no-gpg-sign -m all"):
            run("git", *words.split(), cwd=source)
        requirement = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (requirement,) = source.glob("dist/*-abi3-*.whl")

    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # A folder named in a .pth file comes after the new environment's own, and its .pth files are not read. So the
    # editable install of the checkout cannot fill a gap. The checkout is listed for the sake of tests.fake_gpu.
    (packages_of(venv) / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")
    run(venv / "bin/python", "-m", "pip", "install", "--ignore-installed", *offline, requirement, cwd=venv)
    shutil.rmtree(source)
    return venv


def packages_of(venv):
    (folder,) = venv.glob("lib/python*/site-packages")
    return folder


def test_an_install_has_every_file_but_the_c_sources(venv):
    for parent, package in ((ROOT, "gpuflow"), (ROOT / "plugins", "snakemake_executor_plugin_gpuflow")):
        found = (path.relative_to(parent) for path in (parent / package).rglob("*.*"))
        files = [path for path in found if "__pycache__" not in path.parts and path.suffix not in (".c", ".h")]
        assert files and [path for path in files if not (packages_of(venv) / path).exists()] == []


def test_an_install_runs_a_workflow_with_both_meters_built_in(venv, tmp_path):
    environment = Machine.create(tmp_path / "machine").environment(XDG_CACHE_HOME=str(tmp_path / "cache"))
    stand_ins = [each for each in environment["PYTHONPATH"].split(os.pathsep) if "fake_gpu" in Path(each).parts]
    environment["PYTHONPATH"] = os.pathsep.join(stand_ins)
    (tmp_path / "script.py").write_text(WORKFLOW)
    printed = run(venv / "bin/gpuflow", "run", "script.py", cwd=tmp_path, env=environment)
    assert printed.split() == [str(packages_of(venv) / "gpuflow/__init__.py"), "3000000"]
    (meter,) = tmp_path.glob("cache/gpuflow/driver-meter/*/libcuda.so.1")
    assert meter.resolve().is_relative_to(venv.resolve())
    attempts = {row["function"]: row for row in rows(tmp_path / "gpuflow-store")}
    assert (attempts["on_gpu"]["peak_method"], attempts["on_gpu"]["peak_bytes"]) == ("driver_meter", 2**25)
    assert attempts["in_ram"]["host_peak_bytes"] >= 3 * MB
