import os

import dask
import pytest

from gpuflow.programs.environment import undo_nannys_variables
from tests.clusters import host_client

# No test may reach an MPS daemon that this machine runs.
os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.path.join(os.devnull, "none")
# Dask closes a nanny whose worker takes 15 s to come back, as one may on a busy machine.
dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"})


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def client():
    """One host worker of eight threads, in this process."""
    with host_client() as client:
        yield client


@pytest.fixture
def keyless_client():
    """The same, on a cluster that another process can connect to."""
    with host_client(protocol="tcp") as client:
        yield client


@pytest.fixture(scope="module", autouse=True)
def _no_default_scheduler_left():
    """Clients that close out of order leave Dask's config asking for one."""
    yield
    dask.config.config.pop("scheduler", None)


@pytest.fixture(scope="module", autouse=True)
def _no_variables_of_a_nanny_left():
    """A nanny sets them in this process too, and later tests would pass them on as the user's."""
    yield
    undo_nannys_variables(os.environ)
