"""The sharing of one process between tests, which a real card relies on."""

import os
import sys
import threading
from contextlib import closing, suppress

import pytest

from tests.devices.lab import MB, TIMEOUT_S, Helper, Lab
from tests.fake_gpu import Machine
from tests.metered import metered


@pytest.fixture(scope="module")
def helper(tmp_path_factory):
    with closing(Helper(metered(Machine.create(tmp_path_factory.mktemp("machine"))))) as helper:
        yield helper


def pid_of(helper, folder, act=lambda _: None, may_share=True, **options):
    def test(lab):
        (folder / "pid").write_text(str(os.getpid()))
        lab.open()
        lab.measure(lambda: lab.empty(MB).nbytes)
        act(lab)

    helper.call(test, {"lab": Lab("fake")}, may_share=may_share, **options)
    return (folder / "pid").read_text()


def test_tidy_tests_share_a_process_and_one_that_asks_gets_its_own(helper, tmp_path):
    first, second, own, after = (pid_of(helper, tmp_path, may_share=each) for each in (True, True, False, True))
    assert first == second and len({second, own, after}) == 3


TRACES = {
    "failure": lambda lab: 1 / 0,
    "crash": lambda lab: os._exit(3),
    "memory": lambda lab: setattr(sys, "kept", lab.measure(lambda: lab.empty(MB))[0]),
    "thread": lambda lab: lab.hold(),
    "poison": lambda lab: lab.start(lab.runtime.launch_illegal_access)[1].exception(TIMEOUT_S),
}


@pytest.mark.parametrize("trace", TRACES)
def test_a_test_that_leaves_a_trace_is_the_last_of_its_process(helper, tmp_path, trace):
    before = pid_of(helper, tmp_path)
    with suppress(pytest.fail.Exception):
        pid_of(helper, tmp_path, TRACES[trace])
    assert (tmp_path / "pid").read_text() == before != pid_of(helper, tmp_path)


def test_a_test_that_hangs_fails_alone(helper, tmp_path):
    with pytest.raises(pytest.fail.Exception, match="its process ended"):
        pid_of(helper, tmp_path, lambda _: threading.Event().wait(TIMEOUT_S), limit_s=0.2)
    assert pid_of(helper, tmp_path)
