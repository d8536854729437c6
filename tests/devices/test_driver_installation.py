"""Proving the driver meter and getting it loaded, as a user's process does."""

import json
import os
import subprocess
import sys

import pytest

from tests.clusters import TIMEOUT_S
from tests.fake_gpu import Machine
from tests.metered import with_meter

ENABLE = """
import json, os, gpuflow
answers = [gpuflow.enable_driver_meter() for _ in range(2)]
print(json.dumps({"answers": answers, **os.environ}))
"""

#: It gives four times what is asked for, as a driver would whose allocations the meter does not understand.
GREEDY_DRIVER = r"""
#include <dlfcn.h>
#include <stddef.h>
int cuInit(unsigned flags) { return ((int (*)(unsigned))dlsym(dlopen(FAKE, RTLD_NOW), "cuInit"))(flags); }
int cuMemAlloc_v2(void *address, size_t size) {
    int (*allocate)(void *, size_t) = dlsym(dlopen(FAKE, RTLD_NOW), "cuMemAlloc_v2");
    return allocate(address, 4 * size);
}
"""


@pytest.fixture
def environment(tmp_path):
    return Machine.create(tmp_path / "machine").environment(XDG_CACHE_HOME=str(tmp_path / "cache"))


def enable(environment, cwd=None):
    command = [sys.executable, "-P", "-W", "always::UserWarning", "-c", ENABLE]
    done = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT_S, check=True
    )
    return json.loads(done.stdout), done.stderr


def test_a_pass_is_remembered_and_the_users_settings_stand(environment, tmp_path):
    own = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    (tmp_path / "statistics.py").write_text("raise SystemExit('a module of the working directory ran')")
    found, printed = enable({**environment, **own}, cwd=tmp_path)
    (folder,) = (tmp_path / "cache/gpuflow/driver-meter").iterdir()
    assert (found["answers"], printed) == ([True, True], "") and folder.stat().st_mode & 0o077 == 0
    assert found["LD_LIBRARY_PATH"] == f"{folder}:{environment['LD_LIBRARY_PATH']}"
    assert found["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,release_lock_on_cudamalloc:True"
    assert (found["XLA_PYTHON_CLIENT_ALLOCATOR"], found["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ("platform", "false")
    Machine(environment["FAKE_GPU_MACHINE"]).set(cuda_is_broken=True)  # another proof would fail
    assert with_meter(environment)["LD_LIBRARY_PATH"] == found["LD_LIBRARY_PATH"]


def test_a_meter_that_disagrees_with_the_driver_is_left_out_with_one_warning(environment, tmp_path):
    folders = environment["LD_LIBRARY_PATH"]
    # The fake has the driver's own name, so this one is linked to an empty library that then becomes a link to it.
    fake, build = tmp_path / "libfake.so", ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone"]
    subprocess.run([*build, "-o", fake], input=b"", check=True, timeout=TIMEOUT_S)
    options = [f'-DFAKE="{fake}"', "-Wl,--no-as-needed", fake, "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*build, *options], input=GREEDY_DRIVER.encode(), check=True, timeout=TIMEOUT_S)
    fake.unlink()
    fake.symlink_to(os.path.join(folders.split(os.pathsep)[0], "libcuda.so.1"))
    found, printed = enable({**environment, "LD_LIBRARY_PATH": f"{tmp_path}:{folders}"})
    assert found["answers"] == [False, False] and found["LD_LIBRARY_PATH"] == f"{tmp_path}:{folders}"
    assert printed.count("the driver meter is off") == 1 and "by the driver's figure" in printed
    assert not list((tmp_path / "cache/gpuflow/driver-meter").iterdir())


def test_a_cache_that_cannot_be_written_is_named(environment, tmp_path):
    (tmp_path / "cache").write_text("")
    found, printed = enable(environment)
    assert found["answers"] == [False, False] and "set XDG_CACHE_HOME" in printed


@pytest.mark.parametrize("variable", [{"DASK_GPUFLOW__DRIVER_METER": "false"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_it_does_nothing_when_it_is_turned_off_or_there_is_no_gpu(environment, variable):
    found, printed = enable({**environment, **variable})
    assert (found["answers"], found["LD_LIBRARY_PATH"], printed) == ([False, False], environment["LD_LIBRARY_PATH"], "")
