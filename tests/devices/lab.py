"""Where a test of a back end runs. With a GPU, fake or real, that is another process.

CuPy's allocator, CUDA's context and the fakes all belong to a process. So a helper that has imported CuPy, without
starting CUDA, forks one. A real card is slow to make a context, so tests may share a fork for as long as each leaves it
as it found it.
"""

import faulthandler
import os
import pickle
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module

import cloudpickle
import pytest

from gpuflow.devices import LimitAction, open_backend
from gpuflow.devices.driver.accounts import ACCOUNT_VARIABLE
from tests.fake_gpu import runtime

MB = 10**6
#: Reached only by a failing test, however loaded the machine.
TIMEOUT_S = 60


class Lab:
    def __init__(self, kind, machine=None):
        self.kind, self.machine = kind, machine
        self.warnings = []
        self.backend = None

    @property
    def runtime(self):
        """The fake CUDA runtime."""
        return runtime

    def open(self, **options):
        name = "host" if self.kind == "host" else "auto"
        self.backend = open_backend(name, worker_name="lab", warn=self.warnings.append, **options)
        return self.backend

    def empty(self, size_bytes):
        return self.backend.arrays.empty(size_bytes, "u1")

    def measure(self, call, limit_bytes=None, gate=lambda _: LimitAction.REFUSE, **options):
        """The call's result and its `Measurement`."""
        meter = self.backend.meter(limit_bytes, gate, **options)
        result = meter.run(call)
        return result, meter.close()

    def start(self, call, limit_bytes=None, gate=lambda _: LimitAction.REFUSE, **options):
        """Run the call in a thread. Returns its meter and its future."""
        meter, pool = self.backend.meter(limit_bytes, gate, **options), ThreadPoolExecutor(1)
        future = pool.submit(meter.run, call)
        pool.shutdown(wait=False)
        return meter, future

    def hold(self, call=lambda: None, limit_bytes=None, **options):
        """A task that has made the call and keeps running. Returns its meter, and a function that ends it."""
        has_called, may_end = threading.Event(), threading.Event()

        def task():
            try:
                result = call()
            finally:
                has_called.set()
            assert may_end.wait(TIMEOUT_S)
            return result

        def end():
            may_end.set()
            return future.result(TIMEOUT_S)

        meter, future = self.start(task, limit_bytes, **options)
        assert has_called.wait(TIMEOUT_S)
        return meter, end


def overflow(_total_bytes):
    """A gate."""
    return LimitAction.OVERFLOW


def about(size_bytes):
    return pytest.approx(size_bytes, rel=0.01, abs=4096)


class Helper:
    def __init__(self, environment):
        command = [sys.executable, "-c", f"import {__name__} as lab; lab._serve()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._is_used = False

    def call(self, test, arguments, *, may_share=False, limit_s=2 * TIMEOUT_S):
        """A test that takes longer than the limit prints its stacks and fails."""
        if self._is_used and not may_share:
            self._ask(None)
        # By value, so that its assertions stay as pytest has rewritten them.
        module = sys.modules[test.__module__]
        cloudpickle.register_pickle_by_value(module)
        try:
            request = cloudpickle.dumps((test, arguments)), may_share, limit_s
        finally:
            cloudpickle.unregister_pickle_by_value(module)
        outcome, text = self._ask(request)
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def close(self):
        self._process.communicate(timeout=3 * TIMEOUT_S)

    def _ask(self, request):
        """None only ends the present fork."""
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        outcome, text, self._is_used = pickle.load(self._process.stdout)
        return outcome, text


def _serve():
    # Each fork would import these again.
    for name in ("cupy", "gpuflow.devices.cuda.backend", "tests.clusters"):
        import_module(name)

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def answer(*words):
        pickle.dump(words, answers)
        answers.flush()

    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if not (pid := os.fork()):
            try:
                _run_tests(request, answer)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if status := os.waitpid(pid, 0)[1]:
            answer("failed", f"its process ended with {os.waitstatus_to_exitcode(status)}", False)


def _run_tests(request, answer):
    """This one, and those that follow for as long as the process can be shared."""
    environment = dict(os.environ)
    while request is not None:
        pickled, may_share, limit_s = request
        faulthandler.dump_traceback_later(limit_s, exit=True)
        backends = []
        outcome, text = _outcome(pickled, backends)
        if ACCOUNT_VARIABLE in os.environ:  # set once for each process
            environment[ACCOUNT_VARIABLE] = os.environ[ACCOUNT_VARIABLE]
        os.environ.clear()
        os.environ.update(environment)
        may_go_on = may_share and outcome != "failed" and _tidy_up(backends)
        faulthandler.cancel_dump_traceback_later()
        answer(outcome, text, may_go_on)
        if not (may_go_on and sys.stdin.buffer.peek(1)):
            return
        request = pickle.load(sys.stdin.buffer)
    answer("ended", "", False)


def _outcome(pickled, backends):
    """It adds the back ends that the test has opened to the list."""
    arguments = {}
    try:
        test, arguments = pickle.loads(pickled)
        test(**arguments)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except BaseException:
        return "failed", traceback.format_exc()
    finally:
        backends += [lab.backend for lab in arguments.values() if isinstance(lab, Lab) and lab.backend]
    return "passed", ""


def _tidy_up(backends):
    """Returns whether the next test would find nothing of the last: no thread, meter, memory or fault."""
    # The driver meter's own thread is a daemon, and lasts as long as the process.
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        if not thread.daemon and (thread.join(0.2) or thread.is_alive()):
            return False
    try:
        closed = [weakref.ref(backend) for backend in backends]
        while backends:
            if not _closes_clean(backends.pop()):
                return False
        # This fails beside a back end that was opened some other way, and collects those that were closed.
        return _closes_clean(Lab("gpu").open()) and not any(backend() for backend in closed)
    except Exception:
        return False


def _closes_clean(backend):
    with closing(backend):
        backend.release_caches()
        return not (backend.resident_bytes() or backend.is_poisoned_by(RuntimeError()))
