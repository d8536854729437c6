"""SIGTERM at the worst moments. A fork hook that is registered before gpuflow's sends it, so no luck is needed."""

import signal
import subprocess
import sys

import pytest

RUNNER = """
import os, signal, sys
from gpuflow.launch.script import load_script, report_ending, run_script
def terminate(): os.kill(os.getpid(), signal.SIGTERM)
os.register_at_fork(**{sys.argv[2]: terminate})
sys.exit(report_ending(run_script(load_script(sys.argv[1]))))
"""
FORKING = """
import os, signal, threading, time
def fork():
    if (pid := os.fork()) == 0:
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), signal.pthread_sigmask(signal.SIG_BLOCK, ()))
"""


def run(tmp_path, moment, text):
    (tmp_path / "script.py").write_text(FORKING + text)
    command = [sys.executable, "-W", "ignore", "-c", RUNNER, tmp_path / "script.py", moment]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("text", ["fork()", "threading.Thread(target=fork).start()"], ids=["main", "thread"])
def test_a_child_ends_on_a_sigterm_that_comes_before_its_first_line(tmp_path, text):
    done = run(tmp_path, "after_in_child", text)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{-signal.SIGTERM} set()\n", "")


def test_a_child_keeps_the_handler_that_the_script_set(tmp_path):
    done = run(tmp_path, "after_in_child", "signal.signal(signal.SIGTERM, lambda *_: os._exit(5)); fork()")
    assert (done.returncode, done.stdout) == (0, "5 set()\n")


@pytest.mark.parametrize("moment", ["before", "after_in_parent"])
def test_a_script_ends_on_a_sigterm_that_comes_while_it_forks(tmp_path, moment):
    done = run(tmp_path, moment, "fork(); time.sleep(30)")
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, "")
