"""Sharing only when it pays, on a live cluster."""

import queue
import threading
import time

import pytest
from distributed import Event, Queue

import gpuflow
from gpuflow.cluster.fitting import Fitter
from gpuflow.cluster.interference import Interference, latest_profiles
from gpuflow.placement import Device, Placement, Worker
from gpuflow.store import recent_attempts, write_sealed
from tests.clusters import MB, TIMEOUT_S, attached, results, rows


def write_history(store, kind, seconds_by_crowd, model=None, backend="host"):
    attempts = [
        {
            "run_id": "old",
            "attempt_id": f"{crowd}-{number}",
            "kind": kind,
            "backend": backend,
            "device_id": "0",
            "status": "ok",
            "duration_s": duration_s,
            "concurrency": crowd,
            "peak_bytes": MB,
            "extra": {"overlap_s": {kind: (crowd - 1) * duration_s}},
        }
        for crowd, duration_s in seconds_by_crowd.items()
        for number in range(30)
    ]
    devices = [{"run_id": "old", "device_id": "0", "backend": backend, "model": model}]
    write_sealed(store, "old", {"attempts": attempts, "devices": devices})


@gpuflow.task(kind="fighter")
def nap(number):
    time.sleep(0.05)


@pytest.mark.parametrize("sharing", ["learned", "memory"])
def test_a_kind_that_did_not_gain_from_company_is_held_back_unless_that_is_turned_off(client, store, sharing):
    write_history(store, "fighter", {1: 0.05, 2: 0.5})
    with attached(client, store, sharing=sharing, probe_patience="60s") as run:
        for _ in range(50 if sharing == "learned" else 1):  # the advice comes from a thread
            results(client.map(nap, range(4), pure=False))
            run.flush()
            if was_held := bool(rows(store, wait_reason="interference")):
                break
    assert was_held == (sharing == "learned")


@gpuflow.task(kind="fighter")
def meet(number, count, by_polling):
    arrivals = Queue("arrivals")
    arrivals.put(number)
    if arrivals.qsize() == count:
        Event("all here").set()
    deadline_s = time.monotonic() + TIMEOUT_S
    while by_polling and not Event("all here").is_set() and time.monotonic() < deadline_s:
        time.sleep(0.01)
    return Event("all here").wait(TIMEOUT_S)


@pytest.mark.parametrize("by_polling", [False, True])
def test_tasks_that_wait_for_each_other_all_run_whatever_was_learned(client, store, by_polling):
    write_history(store, "fighter", {1: 0.05, 2: 0.5})
    arrivals = Queue("arrivals")
    with attached(client, store, probe_patience="100ms", sample_interval="50ms"):
        results([client.submit(nap, 0)])
        assert all(results(client.map(meet, range(8), count=8, by_polling=by_polling)))
    assert arrivals.qsize() == 8


class Loop:
    """Stands in for the scheduler's loop."""

    def __init__(self, store):
        self.placement, self.calls, self.warnings = Placement(None), queue.Queue(), queue.Queue()
        self.placement.add_worker(Worker("w", Device("0", 200 * MB, "cuda", model="A100"), 8))
        self.fitter = Fitter(lambda: None, self.warnings.put)
        self.interference = Interference(
            self.placement,
            store,
            recent_attempts(store, per_kind=500),
            self.fitter,
            on_loop=lambda function, *arguments: self.calls.put((function.__name__, *arguments, threading.get_ident())),
            warn=self.warnings.put,
        )


def test_history_is_fitted_off_the_loop_and_counts_only_for_its_own_model_of_device(store):
    write_history(store, "fft", {1: 1, 2: 3}, "V100", "cuda")
    loop = Loop(store)
    *call, thread = loop.calls.get(timeout=TIMEOUT_S)
    loop.fitter.close()
    assert call == ["set_limit", ("cuda", "V100"), "fft", 1] and thread != threading.get_ident()


def test_a_failure_in_learning_warns_and_lifts_all_limits(store):
    loop = Loop(store)
    loop.interference.observe({"kind": "fft", "device_id": "0", "status": "ok", "duration_s": 1, "concurrency": 2})
    assert "share a device whenever they fit" in loop.warnings.get(timeout=TIMEOUT_S)
    assert loop.calls.get(timeout=TIMEOUT_S)[0] == "forget_advice"
    loop.fitter.close()


def test_profiles_come_from_the_kernels_that_each_kind_launched(store):
    attempts = [{"run_id": "run", "attempt_id": kind, "kind": kind} for kind in ("fft", "copy")]
    kernels = [{"run_id": "run", "attempt_id": kind, "grid": [blocks]} for kind, blocks in (("fft", 512), ("copy", 4))]
    write_sealed(store, "run", {"attempts": attempts, "kernels": [*kernels, {"run_id": "z-import", "grid": [1]}]})
    assert latest_profiles(store) == {"fft": {"blocks": 512}, "copy": {"blocks": 4}}
