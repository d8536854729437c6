import html
import re

import pytest

from gpuflow.web.report import report_html
from tests.analysis.kernels import stores as kernel_stores
from tests.analysis.kernels.stores import CRUNCHING, STREAMING, imported, overlapping
from tests.analysis.stores import attempt, write_eventful_run, write_run
from tests.clusters import TIMEOUT_S, attached, host_client
from tests.web.snapshots import MARKUP


def text_of(store):
    body = report_html(store).partition("<main")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def test_it_opens_with_findings_in_plain_words(tmp_path):
    write_eventful_run(tmp_path)
    findings = text_of(tmp_path).partition("Memory over time")[0]
    for finding in (
        "1 attempt of blur ran out of memory. DoesNotFit: blur needs 120 MB",
        "1 attempt of sum was restarted. it had least work to lose",
        "Low memory predictions cost 1.5 s of task time. Most went to sum, for which 1 of 2 was too low",
        "GPUs were idle 75% of the time. That is 15 s of 20 s, over 2 GPUs. 1 ran no task at all. 200 J went to no",
        "25% of the GPU memory leased to tasks went unused.",
        "2.5 s of work gave no result. That is 33% of all task time",
        "because running more tasks at once on the device was measured to be no faster",
        "sbatch --nodes=1 --gpus-per-node=1",
    ):
        assert finding in findings


def test_a_failure_that_a_later_attempt_made_good_and_a_run_that_was_killed(tmp_path):
    attempts = [attempt("a", key="k", status="lost"), attempt("b", key="k", start=1, end=2)]
    write_run(tmp_path, "r", attempts, end=None)
    text = text_of(tmp_path)
    assert "The run did not finish: cut short. 1 attempt of blur was lost. 1 finished when run again." in text


def test_kernels_with_their_classes_groups_and_pairs(tmp_path):
    kernel_stores.write_run(tmp_path, "r", kernels=[imported(MARKUP, 2, STREAMING), imported("gemm", 1, CRUNCHING)])
    text = text_of(tmp_path)
    assert f"#1 {MARKUP} 1 2 s - DRAM high - 1" in text and "#2 gemm 1 1 s fp32 - high - 2" in text
    assert "Groups of similar kernels" in text and "expected to gain from sharing a device: 1 of 3" in text


def test_pairs_that_were_measured(tmp_path):
    kernel_stores.write_run(tmp_path, "r", attempts=overlapping(), devices=[kernel_stores.device()])
    assert re.search(r"crunch copy yes 1\.\d\d. measured", text_of(tmp_path))


def failed(name, function, error, **columns):
    return attempt(name, function, key=name, status="error", error=error, **columns)


def test_every_cause_of_failure_is_told_with_a_task_and_its_arguments(tmp_path):
    missing = "FileNotFoundError: [Errno 2] No such file: '/data/{}.nc'"
    attempts = [failed(f"m{n}", ["load", "plot"][n % 2], missing.format(n), features={"year": n}) for n in range(30)]
    causes = ["KeyError: 'lat'", "ValueError: empty", "ValueError: not square", "exit code 1", "exit code 137", MARKUP]
    attempts += [failed(f"k{n}", "load", error, features={"n": n}) for n, error in enumerate(causes)]
    write_run(tmp_path, "r", attempts)
    top, _, text = text_of(tmp_path).partition(" Failures ")
    assert "3 more failed, of 3 other causes." in top
    assert f"30 attempts of load and plot failed. {missing.format(0)} Task m0 of load Arguments year=0" in text
    assert "Task m1 of plot Arguments year=1" in text and "And 10 attempts more" in text
    for n, error in enumerate(causes):
        assert f"1 attempt of load failed. {error} Task k{n} of load Arguments n={n}" in text


def test_endless_wordings_of_one_error_hide_no_other(tmp_path):
    attempts = [failed(f"v{n}", "parse", f"ValueError: no gene {'a' * n}") for n in range(1, 101)]
    write_run(tmp_path, "r", [*attempts, failed("o", "parse", "OSError: disk full")])
    text = text_of(tmp_path)
    assert "60 attempts of parse failed with other such errors." in text and "OSError: disk full Task o" in text


def test_the_script_s_own_error(tmp_path):
    error = f'Traceback (most recent call last):\n  File "job.py", line 7, in <module>\nKeyError: {MARKUP}'
    ending = {"time": 9, "event": "run_ended", "extra": {"outcome": "error", "error": error}}
    write_run(tmp_path, "r", [attempt("a")], end=None, events=[ending])
    text = text_of(tmp_path)
    assert f"The script ended with an error. KeyError: {MARKUP} No task failed." in text
    assert 'File "job.py", line 7, in <module>' in text


def log_in(password):
    raise PermissionError(f"{password} was refused")


def test_what_a_real_script_raises_is_told_without_its_task_s_secret(tmp_path):
    with host_client() as client, pytest.raises(PermissionError), attached(client, tmp_path):
        client.submit(log_in, password="made-up-word").result(TIMEOUT_S)
    text = text_of(tmp_path)
    assert "The script ended with an error. PermissionError: *** was refused" in text
    assert "in log_in" in text and "made-up-word" not in text
