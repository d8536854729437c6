import pytest

from tests.analysis.stores import MB, answer, attempt, refusal, words, write_eventful_run, write_run


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    write_eventful_run(path := tmp_path_factory.mktemp("store"))
    return path


def attempt_ids(store, *arguments):
    tasks = answer(store, "explain", *arguments)["tasks"]
    return [[each["attempt"]["attempt_id"] for each in task["attempts"]] for task in tasks]


def test_failures_come_first_then_restarts_then_waits(store):
    assert attempt_ids(store) == [["e"], ["c", "d"], ["b"]]


@pytest.mark.parametrize("status", ["oom", "error"])
def test_the_task_that_ended_a_run_comes_before_those_that_were_lost_with_it(tmp_path, status):
    lost = [attempt(f"lost{number}", start=5, end=6, ready_at=0, status="lost") for number in range(3)]
    write_run(tmp_path, "run", [*lost, attempt("cause", start=0, end=6, status=status)])
    assert attempt_ids(tmp_path)[0] == ["cause"]


def test_a_failure_with_what_shared_its_device(store):
    (failed,) = answer(store, "explain", "e")["tasks"][0]["attempts"]
    assert [(other["attempt_id"], other["overlap_s"]) for other in failed["beside"]["attempts"]] == [("d", 0.5)]
    assert failed["device_at_end"]["used_bytes"] == 40 * MB
    text = words(store, "explain", "e")
    assert "It ran out of memory after 1.5 s on device d0: DoesNotFit: blur needs 120 MB" in text
    assert "It needed at least 120 MB of GPU memory (exact, from CuPy's allocator)" in text


def test_a_restart_and_a_wait_for_interference(store):
    text = words(store, "explain", "again")
    assert "It was restarted after 1 s on device d0: it had least work to lose" in text
    assert "it stalled for 500 ms" in text and "20 MB above the prediction" in text
    assert "It waited 2.5 s to start, held back because running more tasks at once" in text
    assert "1 attempt had the device while it waited" in text


def test_a_wait_for_memory_and_a_lease_that_grew(store):
    text = words(store, "explain", "b")
    assert "It waited 1 s to start, held back because no device had enough free memory" in text
    assert "its lease grew to 32 MB" in text and "It used 100 J (NVML's energy counter, split" in text


@pytest.mark.parametrize("name", ["('blur-ab12', 'b')", "(blur-ab12,b)", "12', 'b"])
def test_a_key_as_it_is_stored_or_typed_or_in_part(store, name):
    assert attempt_ids(store, name) == [["b"]]


def test_a_function_or_a_kind(store):
    assert attempt_ids(store, "sum") == attempt_ids(store, "sum-ab12") == [["c", "d"]]


@pytest.mark.parametrize("name", [".*", "%", "' OR 1=1 --", "", "caf\udce9"])
def test_a_name_is_never_a_pattern(store, name):
    assert "has no attempt, key or function like" in refusal(store, "explain", name)


def test_a_task_is_found_in_an_earlier_run_unless_a_run_is_named(tmp_path):
    write_run(tmp_path, "old", [attempt("a", "rare")])
    write_run(tmp_path, "new", [attempt("b", start=20, end=21)], start=20, end=30)
    assert answer(tmp_path, "explain", "rare")["run"]["run_id"] == "old"
    assert "run new has no attempt" in refusal(tmp_path, "explain", "rare", "--run", "new")


def test_a_task_that_never_started_and_one_that_was_lost(tmp_path):
    refused = {"attempt_id": "r", "key": "big", "function": "f", "status": "oom", "ready_at": 1, "error": "too large"}
    lost = attempt("l", start=1, end=None, peak=None, status="lost")
    write_run(tmp_path, "r", [refused, lost, attempt("n", start=4, end=5)])
    assert "It was refused before it started: too large" in words(tmp_path, "explain", "big")
    text = words(tmp_path, "explain", "l")
    assert "Its peak memory is unknown" in text and "1 attempt shared its device" in text
