"""A task that the device itself refused memory runs again only as after the loss of its worker."""

import numpy as np
import pytest
from distributed import Event, wait

import gpuflow
from tests.cluster.tasks import Signals
from tests.clusters import MB, TIMEOUT_S, results, rows
from tests.cuda import work
from tests.cuda.clusters import attached


def double_then_fail_once(values, literal, signals):
    values *= 2
    literal.append(1)
    signals.set("tried")
    if signals.count("tried") == 1:
        raise RuntimeError("CUDA error: out of memory")
    return float(values[0]), literal


def increment(values):
    values += 1
    return values


def test_its_inputs_are_computed_anew_and_so_are_theirs(one_worker, store, tmp_path):
    _, client = one_worker
    with attached(client, store):
        ones = client.submit(np.ones, 9, key="ones")
        twos = client.submit(increment, ones, key="twos")
        assert results([client.submit(double_then_fail_once, twos, [], Signals(tmp_path))]) == [(4.0, [1])]
    assert [len(rows(store, key=key, status="ok")) for key in ("ones", "twos")] == [2, 2]


def test_a_running_task_with_the_same_input_is_not_disturbed(one_worker, store, tmp_path):
    _, client = one_worker
    signals = Signals(tmp_path)

    @gpuflow.task(peak_bytes=MB)
    def read(values):
        signals.set("reading")
        return Event("retried").wait(TIMEOUT_S) and len(values)

    with attached(client, store):
        ones = client.submit(np.ones, 9, pure=False)
        reader = client.submit(read, ones)
        signals.wait("reading")
        assert results([client.submit(double_then_fail_once, ones, [], signals)]) == [(2.0, [1])]
        Event("retried").set()
        assert results([reader]) == [9]
    assert signals.count("reading") == 1


@pytest.mark.parametrize("cause", ["scattered", "from scattered", "marked", "input marked"])
def test_its_error_stands_if_that_cannot_be(one_worker, store, tmp_path, cause):
    _, client = one_worker
    signals, once = Signals(tmp_path), gpuflow.task(restartable=False)
    with attached(client, store):
        if "scattered" in cause:
            values = client.scatter(np.ones(9), hash=False)
            values = values if cause == "scattered" else client.submit(increment, values)
        else:
            values = client.submit(once(np.ones) if cause == "input marked" else np.ones, 9, pure=False)
        task = once(double_then_fail_once) if cause == "marked" else double_then_fail_once
        with pytest.raises(RuntimeError, match="CUDA error"):
            results([client.submit(task, values, [], signals)])
        wait(values, TIMEOUT_S)
    assert signals.count("tried") == 1


def test_the_retry_is_not_one_of_the_users(one_worker, store, tmp_path):
    _, client = one_worker
    signals = Signals(tmp_path)

    def fail_twice():
        signals.set("tried")
        if (count := signals.count("tried")) < 3:
            raise RuntimeError("CUDA error: out of memory" if count == 1 else "my own")
        return count

    with attached(client, store):
        assert results([client.submit(fail_twice, retries=1)]) == [3]


def test_an_error_of_its_own_after_a_refusal_is_neither_replaced_nor_retried(one_worker, store):
    def fail():
        try:
            work.train(2000 * MB)
        except RuntimeError as error:
            raise MemoryError("my own") from error

    with attached(one_worker[1], store), pytest.raises(MemoryError, match="my own"):
        results([one_worker[1].submit(fail)])
    assert len(rows(store)) == 1
