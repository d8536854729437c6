"""Work that many tasks share is done once, and never at the price of a stale answer."""

import queue
import time
from types import SimpleNamespace

import numpy as np
from dask._task_spec import Task

from gpuflow.cluster.calibrated import Calibrations
from gpuflow.cluster.prediction import LivePredictor, Preparation
from gpuflow.cluster.task import ready_task
from gpuflow.placement import Device
from gpuflow.tasks import SharedArguments, files
from tests.clusters import MB, TIMEOUT_S, attached, results, rows, wait_until


def use(number, data=None):
    pass


def ready(key, data=None, at=0.0, kind=None):
    state = dict.fromkeys(("priority", "resource_restrictions", "waiters"))
    ts = SimpleNamespace(key=key, run_spec=Task(key, use, 0, data), dependencies=(), **state)
    task = ready_task(ts, {}, SharedArguments(), at)
    task.kind = kind or task.kind
    return task


class IdleFitter:
    """Fits only what it is asked to fit in the calling thread."""

    def __init__(self):
        self.fitted, self.requested = [], []

    def fit(self, model):
        self.fitted.append(model)
        model.fit()

    def request(self, model, urgency):
        self.requested.append(model)


def predictor_with(fitter, history=None):
    return LivePredictor(history, 0.01, Calibrations(None, lambda: 1e9, print), fitter, print)


def test_a_kinds_first_peak_is_fitted_only_once_a_task_asks_for_it():
    predictor = predictor_with(fitter := IdleFitter())
    tasks = [ready(number, np.zeros(10), kind=f"kind{number}") for number in range(20)]
    for task in tasks:
        assert predictor.estimate(task, Device("0", 200 * MB)) is None
        row = {"backend": "host", "kind": task.kind, "status": "ok", "peak_bytes": MB, "duration_s": 1.0, "extra": {}}
        described = {"kind_version": task.description.kind.version, "features": task.description.features}
        predictor.observe(row | described, None)
    assert not fitter.fitted and not fitter.requested
    larger = predictor.estimate(ready("larger", np.zeros(100), kind="kind3"), Device("0", 200 * MB))
    assert larger.upper_bytes > MB and len(fitter.fitted) == 1


def test_a_round_asks_after_one_of_the_kinds_that_wait_for_their_history():
    kinds = [("host", f"kind{number}") for number in range(200)]
    history = SimpleNamespace(kinds=lambda: kinds, rows=lambda backend, kind: [])
    preparation = Preparation(predictor_with(fitter := IdleFitter(), history), ["host"], lambda: None)
    tasks = [ready(kind, kind=kind) for _, kind in kinds]
    assert all(map(preparation.hold, tasks))
    awaited, fitter.requested = fitter.requested[-len(kinds) :], []
    assert preparation.take_prepared(0.0) == [] and len(fitter.requested) == 1
    for model in awaited:
        model.fit()
    assert preparation.take_prepared(0.0) == tasks
    preparation.close()


def test_tasks_that_are_ready_together_have_their_folder_sized_once(tmp_path, monkeypatch):
    walks, sum_folder, wakes, prepared = [], files._sum_folder, queue.Queue(), []
    monkeypatch.setattr(files, "_sum_folder", lambda folder, mtime: walks.append(folder) or sum_folder(folder, mtime))
    (tmp_path / "a").write_bytes(bytes(5))
    preparation, at = Preparation(predictor_with(IdleFitter()), ["host"], lambda: wakes.put(None)), time.time() - 1
    for number in range(30):
        preparation.hold(ready(number, tmp_path, at))
    while len(prepared) < 30:
        wakes.get(timeout=TIMEOUT_S)
        prepared += preparation.take_prepared(at)
    preparation.close()
    assert walks.count(str(tmp_path)) == 1 and {task.description.features["file_bytes"] for task in prepared} == {5}


def test_a_folder_that_changes_between_tasks_has_its_new_size(client, store, tmp_path):
    (folder := tmp_path / "data").mkdir()
    with attached(client, store):
        for size in (5, 9):
            (folder / "a").write_bytes(bytes(size))
            results(client.map(use, [size] * 6, data=str(folder), pure=False))
    for row in rows(store):
        assert row["features"]["number"] == row["features"]["file_bytes"] == row["input_files"][0]["size"]


def test_nothing_of_a_shared_argument_outlasts_the_turn_that_read_it(client, store):
    with attached(client, store):
        results(client.map(use, range(4), data={"width": 3}))
        wait_until(lambda: not client.cluster.scheduler.plugins["gpuflow"]._shared_arguments)


def test_the_scheduler_keeps_few_of_the_batches_that_it_has_sent(client, store):
    def lengths():
        return {stream.recent_message_log.maxlen for stream in client.cluster.scheduler.stream_comms.values()}

    usual = lengths()
    with attached(client, store):
        assert max(lengths()) <= min(usual) / 10
    assert lengths() == usual
