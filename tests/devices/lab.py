"""Where a test of a back end runs. With a GPU, fake or real, that is a process of its own.

CuPy's allocator, CUDA's context and the fakes all belong to a process. So a helper that has imported CuPy, without
starting CUDA, forks once for each test.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

from gpuflow.devices import open_backend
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

    def measure(self, call, limit_bytes=None, gate=lambda _: False, **options):
        """The call's result and its `Measurement`."""
        meter = self.backend.meter(limit_bytes, gate, **options)
        result = meter.run(call)
        return result, meter.close()

    def start(self, call, limit_bytes=None, gate=lambda _: False, **options):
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


def about(size_bytes):
    return pytest.approx(size_bytes, rel=0.01, abs=4096)


class Helper:
    def __init__(self, environment):
        command = [sys.executable, "-c", f"import {__name__} as lab; lab._serve()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def call(self, test, arguments):
        # By value, so that its assertions stay as pytest has rewritten them.
        module = sys.modules[test.__module__]
        cloudpickle.register_pickle_by_value(module)
        try:
            pickle.dump(cloudpickle.dumps((test, arguments)), self._process.stdin)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
        self._process.stdin.flush()
        outcome, text = pickle.load(self._process.stdout)
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def close(self):
        self._process.communicate(timeout=3 * TIMEOUT_S)


def _serve():
    import cupy  # noqa: F401

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if not (pid := os.fork()):
            signal.alarm(2 * TIMEOUT_S)
            pickle.dump(_outcome(request), answers)
            answers.flush()
            os._exit(0)
        if status := os.waitpid(pid, 0)[1]:
            pickle.dump(("failed", f"its process ended with {os.waitstatus_to_exitcode(status)}"), answers)
            answers.flush()


def _outcome(request):
    try:
        test, arguments = pickle.loads(request)
        test(**arguments)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""
