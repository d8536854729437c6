"""Fit, growth and containment, judged by the tasks' own time stamps."""

import time

import numpy as np
import pytest
from distributed import wait

import gpuflow
from benchmarks.holding import hold, mixed_sizes, most_held_bytes
from tests.cluster.tasks import Secret, block, hold_mb, hold_secret, hold_until
from tests.clusters import MB, TIMEOUT_S, ask, attached, gpuflow_command, host_client, results, rows, wait_until


def test_mixed_tasks_share_a_device_and_never_overfill_it(client, store):
    with attached(client, store):
        spans = results(client.map(hold, mixed_sizes(0), seconds=0.1))
    assert most_held_bytes(spans) <= 200 * MB
    assert most_held_bytes((began, ended, 1) for began, ended, _ in spans) > 2
    assert {row["status"] for row in rows(store)} == {"ok"}


def test_tasks_that_need_nine_times_their_prediction_grow_and_run_once(client, store):
    with attached(client, store):
        results([client.submit(hold_secret, Secret(10), pure=False) for _ in range(12)])
    with attached(client, store) as run:
        spans = results([client.submit(hold_secret, Secret(90), pure=False) for _ in range(8)])
    attempts = rows(store, run_id=run.id)
    assert most_held_bytes(spans) <= 200 * MB
    assert [(row["attempt"], row["status"]) for row in attempts] == [(1, "ok")] * 8
    assert min(row["first_lease_bytes"] for row in attempts) < 15 * MB


def test_a_task_larger_than_the_device_fails_alone(client, store):
    with attached(client, store):
        futures = client.map(hold_mb, [20, 201, 30, 40])
        with pytest.raises(gpuflow.DoesNotFit, match=r"201 MB.*200 MB") as caught:
            futures[1].result(TIMEOUT_S)
        assert len(results([futures[0], *futures[2:]])) == 3
    assert isinstance(caught.value, MemoryError)
    (refused,) = rows(store, status="oom")
    assert refused["peak_is_lower_bound"] and refused["peak_bytes"] >= 201 * MB


def test_a_declared_size_is_leased_or_refused_without_an_attempt(client, store, signals):
    with attached(client, store):
        results([client.submit(gpuflow.task(peak_bytes="50MB")(lambda: 1), key="fits")])
        with pytest.raises(gpuflow.DoesNotFit, match=r"300 MB.*200 MB"):
            results([client.submit(gpuflow.task(peak_bytes="300MB")(lambda: signals.set("ran")))])
    assert signals.count("ran") == 0
    assert rows(store, key="fits")[0]["first_lease_bytes"] == 50 * MB


def test_a_prediction_alone_never_refuses_a_task(client, store):
    with attached(client, store, "900MB"):
        results([client.submit(hold_secret, Secret(500), 0, pure=False) for _ in range(5)])
    with attached(client, store):
        results([client.submit(hold_secret, Secret(5), 0)])
    assert {row["status"] for row in rows(store)} == {"ok"}


def test_waiting_for_a_larger_device_is_opt_in(store):
    with host_client() as client, attached(client, store, {"0": "50MB", "1": "200MB"}, wait_for_capacity=True):
        future = client.submit(gpuflow.task(restartable=True)(hold_mb), 100)
        wait_until(lambda: rows(store, status="restarted"))
        client.cluster.scale(2)
        future.result(TIMEOUT_S)
    assert [row["device_id"] for row in rows(store, status="ok")] == ["1"]


def test_a_restartable_task_moves_to_the_device_that_can_hold_it(store):
    movable = gpuflow.task(restartable=True)(hold_secret)
    with host_client(2, 4) as client, attached(client, store, {"0": "40MB", "1": "200MB"}):
        results([client.submit(movable, Secret(size), pure=False) for size in [5] * 8 + [100] * 6])
    assert {row["device_id"] for row in rows(store, status="ok") if row["peak_bytes"] > 40 * MB} == {"1"}


def hold_then_double(signals):
    first = block(80)
    signals.meet("both", 2)
    return first.nbytes + block(60).nbytes


def test_a_deadlock_overflows_one_task_and_runs_none_twice(client, store, signals):
    def scale(values):
        values *= 2
        return hold_then_double(signals) and float(values[0])

    with attached(client, store, probe_patience="100ms"):
        assert results([client.submit(scale, client.submit(np.ones, 9, pure=False)) for _ in range(2)]) == [2.0] * 2
    attempts = rows(store, function="scale")
    assert sorted(row["extra"].get("overflow_bytes", 0) for row in attempts) == [0, 60 * MB]
    assert [(row["status"], row["peak_bytes"] // MB) for row in attempts] == [("ok", 140)] * 2
    assert "60 MB overflowed to a file" in " ".join(gpuflow_command("explain", "--store", store).stdout.split())
    assert gpuflow_command("report", "--store", store, "-o", page := store.parent / "report.html").returncode == 0
    assert "1 attempt of scale overflowed, by up to 60 MB" in page.read_text()


def test_only_a_task_that_is_marked_so_is_restarted(client, store, signals):
    with attached(client, store, probe_patience="100ms"):
        marked = client.submit(gpuflow.task(restartable=True)(hold_then_double), signals, key="marked")
        signals.wait("both")
        results([marked, client.submit(hold_then_double, signals)])
    assert [row["key"] for row in rows(store, status="restarted")] == ["marked"]


def test_a_slow_neighbour_is_waited_for(client, store, signals):
    with attached(client, store, probe_patience="50ms"):
        slow = client.submit(hold_until, signals, 150)
        signals.wait("holding")
        needy = client.submit(lambda: len([block(20), signals.set("asking"), block(100)]), key="needy")
        signals.wait("asking")
        time.sleep(1.5)  # well past the wait for a quiet holder
        signals.set("go")
        results([slow, needy])
    assert [row["status"] for row in rows(store)] == ["ok", "ok"]
    assert rows(store, key="needy")[0]["stalled_s"] > 0


def test_an_overrun_never_fails_a_neighbour(client, store, signals):
    def grow_for_ever():
        kept = []
        while True:
            kept.append(block(7))

    with attached(client, store):
        modest = client.submit(hold_until, signals, 60, key="modest")
        signals.wait("holding")
        greedy = client.submit(grow_for_ever)
        wait_until(lambda: ask(client, lambda p: any(ls.wanted_bytes for ls in p.placement.ledger.leases.values())))
        signals.set("go")
        with pytest.raises(gpuflow.DoesNotFit):
            greedy.result(TIMEOUT_S)
        assert modest.result(TIMEOUT_S) == 60 * MB
    assert len(rows(store, key="modest")) == 1


def test_a_large_task_does_not_starve_among_small_ones(client, store):
    with attached(client, store):
        results(client.map(hold_mb, [10, 20, 30, 190], seconds=0))
        small = [client.submit(hold_mb, 20, 0.03 + 0.01 * (number % 7), pure=False) for number in range(20)]
        large = client.submit(hold_mb, 190, key="large")
        small += [client.submit(hold_mb, 20, 0.03 + 0.01 * (number % 7), pure=False) for number in range(120)]
        began = large.result(TIMEOUT_S)[0]
        assert sum(span[0] > began for span in results(small)) > 60


def test_an_exclusive_task_has_its_device_to_itself(client, store):
    alone = gpuflow.task(exclusive=True)(lambda: hold_mb(1))
    with attached(client, store):
        wait([client.submit(hold_mb, 1, pure=False) for _ in range(3)], TIMEOUT_S)
        futures = [client.submit(hold_mb, 1, pure=False) for _ in range(12)]
        futures += [client.submit(alone, key="alone"), *(client.submit(hold_mb, 1, pure=False) for _ in range(12))]
        results(futures)
    assert rows(store, key="alone")[0]["neighbours"] == []


def test_a_task_that_uses_no_device_is_not_held_back_by_a_full_one(client, store, signals):
    with attached(client, store):
        results([client.submit(len, "warm")])
        holder = client.submit(hold_until, signals, 195)
        signals.wait("holding")
        waiting = client.submit(hold_mb, 100)
        assert results([client.submit(len, "abc"), client.submit(str.upper, "unseen")]) == [3, "UNSEEN"]
        signals.set("go")
        results([holder, waiting])


def test_without_a_capacity_nothing_is_refused_to_a_task_alone(store):
    with host_client(memory_limit="100MB") as client, attached(client, store, None):
        spans = results(client.map(hold_mb, [80, 150, 90]))
    assert most_held_bytes(spans) == 150 * MB
