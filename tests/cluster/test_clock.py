"""A record's times are on the scheduler's clock, whatever its worker's says."""

import time
from types import SimpleNamespace

import pytest

from gpuflow.cluster import attempt, worker
from gpuflow.cluster.worker_state import WorkerClock
from tests.cluster.tasks import identity
from tests.clusters import attached, host_client, results, rows


def offsets_s(*reports):
    clock = WorkerClock()
    return [clock.note_report(sent_at, received_at) or clock.offset_s for sent_at, received_at in reports]


def test_a_late_report_does_not_move_the_offset():
    assert offsets_s((0, 5.001), (1, 6.3), (2, 7.002)) == pytest.approx([5.001] * 3)


def test_a_quicker_report_corrects_it_at_once():
    assert offsets_s((10, 5.3), (11, 6.001)) == pytest.approx([-4.7, -4.999])


def test_a_clock_that_was_set_back_is_followed():
    reports = [(now - (30 if now else 0), now) for now in range(0, 130, 10)]
    assert offsets_s(*reports)[-1] == 30


def skew_clock(by_s):
    """For gpuflow alone, since Tornado's timers would not survive it."""
    attempt.time = worker.time = SimpleNamespace(**{**vars(time), "time": lambda: time.time() + by_s})


def test_no_task_starts_before_its_input_ended_on_a_worker_with_another_time(store):
    with host_client(2, 1, processes=True) as client:
        workers = list(client.nthreads())
        for address, by_s in zip(workers, (3600, -3600), strict=True):
            client.run(skew_clock, by_s, workers=[address])
        began_at, link = time.time(), 0
        with attached(client, store):
            for number in range(8):
                link = client.submit(identity, link, key=f"link-{number}", workers=[workers[number % 2]])
            results([link])
        ended_at = time.time()
    links = sorted(rows(store), key=lambda row: row["key"])
    times = [row[column].timestamp() for row in links for column in ("ready_at", "started_at", "ended_at")]
    assert len(links) == 8
    assert [began_at, *times, ended_at] == sorted([began_at, *times, ended_at])
    assert all(began_at <= row["time"].timestamp() <= ended_at for row in rows(store, "samples"))
