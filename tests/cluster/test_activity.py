"""A quiet thread's wait is told by the code that it is inside, whatever that is called."""

import concurrent.futures
import gc
import sys
import threading

import pytest
from distributed import Event, Lock

from gpuflow.cluster.activity import _doing
from gpuflow.devices.stacks import stacks_of
from gpuflow.placement import Activity
from tests.clusters import TIMEOUT_S, wait_until


def assert_is_seen_as(activity, wait, release):
    thread = threading.Thread(target=wait)
    thread.start()
    try:
        wait_until(lambda: _doing(thread.ident) is activity)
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
    module = {"threading": threading, "_doing": _doing}
    exec(compile("def sync(): return _doing(threading.get_ident())", path, "exec"), module)
    assert module["sync"]() is Activity.IDLE


def test_reading_a_stack_collects_no_garbage_and_leaves_the_collector_as_it_was():
    def descend(depth):
        return descend(depth - 1) if depth else stacks_of([threading.get_ident()])

    def note(phase, _):
        collected_in.append(sys._getframe(1).f_locals.get("frames"))

    collected_in, thresholds = [], gc.get_threshold()
    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        (stack,) = descend(50).values()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert stack.count(descend.__code__) == 51 and not any(collected_in) and gc.isenabled()
