import pytest

from tests.cuda.clusters import fake_client
from tests.fake_gpu import Machine


@pytest.fixture
def machine(tmp_path):
    """One GPU of 1000 MB, until the test says otherwise."""
    return Machine.create(tmp_path / "machine")


@pytest.fixture(scope="module")
def _one_worker(tmp_path_factory):
    machine = Machine.create(tmp_path_factory.mktemp("machine"))
    with fake_client(machine) as client:
        yield machine, client


@pytest.fixture
def one_worker(_one_worker):
    """A machine and a client that a module's tests share. They leave the worker's process as they found it."""
    _one_worker[0].reset()
    return _one_worker
