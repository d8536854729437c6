"""A quiet thread's wait is told by the code that it is inside, whatever that is called."""

import concurrent.futures
import sys
import threading

import pytest
from distributed import Event, Lock

from gpuflow.cluster.activity import _doing
from gpuflow.placement import Activity
from tests.clusters import TIMEOUT_S, wait_until


def assert_is_seen_as(activity, wait, release):
    thread = threading.Thread(target=wait)
    thread.start()
    try:
        wait_until(lambda: _doing(sys._current_frames()[thread.ident]) is activity)
    finally:
        release()
        thread.join(TIMEOUT_S)


def test_dasks_waits(client):
    event, lock = Event("event"), Lock("lock")
    assert_is_seen_as(Activity.WAITING, lambda: event.wait(TIMEOUT_S), event.set)
    lock.acquire()
    assert_is_seen_as(Activity.WAITING, lambda: Lock("lock").acquire(timeout=TIMEOUT_S), lock.release)


def test_waiting_for_a_pool_is_work():
    future = concurrent.futures.Future()
    assert_is_seen_as(Activity.BUSY, lambda: future.result(TIMEOUT_S), lambda: future.set_result(None))


@pytest.mark.parametrize("path", ["/mylib/distributed/ops.py", "/mylib/multiprocessing/ops.py"])
def test_a_users_function_of_a_like_name_is_no_such_wait(path):
    module = {"sys": sys}
    exec(compile("def sync(): return sys._getframe()", path, "exec"), module)
    frames = []
    thread = threading.Thread(target=lambda: frames.append(module["sync"]()))
    thread.start()
    thread.join(TIMEOUT_S)
    assert _doing(frames[0]) is Activity.IDLE
