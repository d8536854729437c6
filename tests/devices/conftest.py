import os

import pytest

from tests.devices.lab import Helper, Lab
from tests.fake_gpu import ROOT, Machine, skip_without_gpu
from tests.metered import metered, with_meter

REAL = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(scope="session")
def _fake_machine(tmp_path_factory):
    machine = Machine.create(tmp_path_factory.mktemp("fake-gpu"))
    helper = Helper(metered(machine))
    yield machine, helper
    helper.close()


@pytest.fixture(scope="session")
def _sampled_machine(tmp_path_factory):
    machine = Machine.create(tmp_path_factory.mktemp("fake-gpu"))
    helper = Helper(machine.environment())
    yield machine, helper
    helper.close()


@pytest.fixture(scope="session")
def _real_machine():
    skip_without_gpu()
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    helper = Helper(with_meter({**os.environ, "PYTHONPATH": path}))
    yield None, helper
    helper.close()


def _lab(request):
    if request.param == "host":
        return Lab("host")
    name = "real" if request.param == "gpu" else request.param
    machine, request.node.helper = request.getfixturevalue(f"_{name}_machine")
    if machine:
        machine.reset()
    return Lab(request.param, machine)


@pytest.fixture(params=["host", "fake", "sampled", REAL])
def lab(request):
    """Each back end."""
    return _lab(request)


@pytest.fixture(params=["fake", REAL])
def cuda(request):
    return _lab(request)


@pytest.fixture(params=["fake"])
def fake(request):
    return _lab(request)


@pytest.fixture(params=["sampled"])
def sampled(request):
    """A fake GPU, in a process without the driver meter."""
    return _lab(request)


@pytest.fixture(params=[REAL])
def gpu(request):
    return _lab(request)


#: Time on a card is short, and nothing else runs there.
_LIMIT_ON_A_CARD_S = 30


def pytest_pyfunc_call(pyfuncitem):
    if helper := getattr(pyfuncitem, "helper", None):
        code = pyfuncitem.obj.__code__
        arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
        if pyfuncitem.get_closest_marker("gpu"):
            helper.call(pyfuncitem.obj, arguments, may_share=_may_share(pyfuncitem), limit_s=_LIMIT_ON_A_CARD_S)
        else:
            # To try on the fake GPU how the tests that also run on a card bear sharing.
            is_tried = "GPUFLOW_TEST_SHARE_CONTEXTS" in os.environ and not arguments.keys().isdisjoint(["lab", "cuda"])
            helper.call(pyfuncitem.obj, arguments, may_share=is_tried and _may_share(pyfuncitem))
        return True
    return None


def _may_share(item):
    return not item.get_closest_marker("own_process")
