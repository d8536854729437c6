import os
import signal
import subprocess
import sys

import psutil
import pytest

from gpuflow.devices.processes import OUTPUT_LIMIT_BYTES, Output, ProcessTree
from gpuflow.devices.tree_memory import TreeMemory
from gpuflow.errors import InputError
from tests.programs import MB, is_alive, noted_processes, python, stubborn_family, wait_for, wait_until_gone


def run(argv, **options):
    stdout, stderr = outputs = options.pop("outputs", (Output(), Output()))
    with ProcessTree(argv, outputs=outputs, grace_s=0.2, **options) as tree:
        assert tree.wait(60)
    return tree.ending(), stdout.text, stderr.text


def test_a_program_gets_its_words_folder_and_environment(tmp_path):
    code = "import os, sys; print(sys.argv[1:], os.getcwd(), os.environ['X']); sys.exit('no')"
    ending, stdout, stderr = run(python(code, "$X; *", ""), env={"X": "y"}, cwd=str(tmp_path))
    assert (ending.exit_code, ending.stopped) == (1, False)
    assert (stdout, stderr) == (f"['$X; *', ''] {tmp_path} y\n", "no\n")


def test_it_starts_with_ordinary_signals_and_no_stray_files():
    _, stdout, _ = run(["sh", "-c", "ls /proc/$$/fd; yes | head -n 1; exec grep SigBlk /proc/self/status"])
    assert stdout.split() == ["0", "1", "2", "y", "SigBlk:", "0" * 16]


def test_long_output_is_copied_whole_and_kept_in_part(tmp_path):
    code = f"import sys; sys.stdout.buffer.write(b'a' * {3 * OUTPUT_LIMIT_BYTES} + b'\\xff!')"
    _, stdout, _ = run(python(code), outputs=(Output(str(tmp_path / "copy")), Output()))
    assert len(stdout) == OUTPUT_LIMIT_BYTES and stdout.endswith("a\ufffd!")
    assert (tmp_path / "copy").stat().st_size == 3 * OUTPUT_LIMIT_BYTES + 2


@pytest.mark.parametrize(("program", "cause"), [("no-such-program", "No such file"), ("/", "Permission denied")])
def test_a_program_that_cannot_start_is_named(program, cause):
    with pytest.raises(InputError, match=f"cannot start '{program}': {cause}"):
        run([program])


def test_stopping_ends_daemons_too(tmp_path):
    with ProcessTree(stubborn_family(tmp_path), grace_s=0.2) as tree:
        family = noted_processes(tmp_path)
        assert {process.pid for process in family} <= set(tree.pids())
    assert not any(map(is_alive, family))
    assert (tree.ending().exit_code, tree.ending().stopped) == (-signal.SIGTERM, True)


def test_what_a_finished_program_leaves_behind_is_ended():
    ending, stdout, _ = run(["sh", "-c", "setsid sleep 600 & echo $!"])
    assert (ending.exit_code, ending.stopped) == (0, False)
    assert not psutil.pid_exists(int(stdout))


def test_killing_the_owner_leaves_no_orphan(tmp_path):
    code = "import sys; from gpuflow.devices.processes import *; ProcessTree(sys.argv[1:], grace_s=0.2).wait(600)"
    with subprocess.Popen([sys.executable, "-c", code, *stubborn_family(tmp_path)], start_new_session=True) as owner:
        try:
            noted_processes(tmp_path)
            everyone = psutil.Process(owner.pid).children(recursive=True)
        finally:
            os.killpg(owner.pid, signal.SIGKILL)
    wait_until_gone(everyone)


def test_killing_the_supervisor_leaves_no_orphan(tmp_path):
    with ProcessTree(stubborn_family(tmp_path)) as tree:
        family = noted_processes(tmp_path)
        tree.pids()
        wait_for(lambda: tree.wait(0) or tree.program_pid)
        psutil.Process(tree.program_pid).parent().kill()
        assert tree.wait(30)
    wait_until_gone(family)
    assert tree.ending().stopped


def poll_when_ready(code, lines=1):
    stdout = Output()
    with ProcessTree(python(f"import os, time\n{code}\ntime.sleep(600)"), outputs=(stdout, Output())) as tree:
        wait_for(lambda: tree.wait(0.01) or stdout.text == "\n" * lines)
        return TreeMemory().poll(tree.pids())


def test_pages_shared_by_forks_count_once():
    code = f"data = b'x' * {100 * MB}\nif os.fork() and os.fork() and os.fork(): print(flush=True)"
    assert 100 * MB < poll_when_ready(code) < 125 * MB


def test_separate_processes_add_up():
    assert 100 * MB < poll_when_ready(f"os.fork()\ndata = b'x' * {50 * MB}\nprint(flush=True)", lines=2) < 125 * MB


def test_a_spike_before_the_poll_is_seen():
    assert 80 * MB < poll_when_ready(f"data = b'x' * {80 * MB}\ndel data\nprint(flush=True)") < 100 * MB


def test_a_process_that_no_poll_saw_has_its_own_size_and_not_ours():
    ballast = b"x" * (200 * MB)
    ending, _, _ = run(["sh", "-c", '"$@"; true', "sh", *python(f"data = b'x' * {60 * MB}")])
    assert 60 * MB < ending.largest_rss_bytes < 80 * MB < len(ballast)


def test_a_filter_that_the_shell_left_behind_finishes_its_output(tmp_path):
    ending, _, _ = run(["bash", "-c", "echo whole > >(sleep 2; cat > out)"], cwd=str(tmp_path))
    assert (ending.stopped, (tmp_path / "out").read_text()) == (False, "whole\n")
