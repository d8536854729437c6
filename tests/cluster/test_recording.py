"""What a run leaves in the store, and what the next run learns from it."""

import errno
import os
import warnings

import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpuflow
from gpuflow.analysis.runs import RunIndex
from tests.cluster.tasks import block, hold_mb, identity
from tests.clusters import MB, TIMEOUT_S, attached, results, rows, wait_until


def meet_holding(signals, size_mb):
    array = block(size_mb)
    signals.meet("all", 3)
    return array.nbytes


@pytest.mark.parametrize("mode", ["place", "record"])
def test_overlapping_tasks_each_get_their_own_peak(client, store, signals, mode):
    with attached(client, store, mode=mode, probe_patience="50ms"):
        results([client.submit(meet_holding, signals, size_mb) for size_mb in (10, 30, 70)])
    attempts = rows(store)
    assert sorted(row["peak_bytes"] for row in attempts) == pytest.approx([10 * MB, 30 * MB, 70 * MB], rel=0.01)
    for row in attempts:
        assert (row["status"], row["peak_method"], row["backend"]) == ("ok", "numpy_allocator", "host")
        assert set(row["neighbours"]) == {other["attempt_id"] for other in attempts if other is not row}
        assert max(point["bytes"] for point in row["usage"]) == row["peak_bytes"]
        assert row["energy_j"] is None
        assert (row["first_lease_bytes"] is None) == (mode == "record")


def test_record_mode_refuses_nothing(client, store):
    with attached(client, store, "10MB", mode="record"):
        results(client.map(hold_mb, [20, 30]))
    assert [row["status"] for row in rows(store)] == ["ok", "ok"]


def test_a_peak_has_the_result_and_not_the_inputs(client, store):
    with attached(client, store):
        source = client.submit(np.ones, 20 * MB, np.uint8, key="source")
        results([client.submit(lambda x: x[: 5 * MB].copy(), source, key="part")])
    (source,), (part,) = rows(store, key="source"), rows(store, key="part")
    assert part["peak_bytes"] == pytest.approx(5 * MB, rel=0.01)
    assert (part["input_bytes"], part["output_bytes"]) == (20 * MB, 5 * MB)
    assert part["dependencies"] == [source["attempt_id"]]


def test_a_later_run_predicts_new_sizes_from_an_earlier_one(client, store):
    with attached(client, store):
        results(client.map(hold_mb, range(5, 60, 5), seconds=0))
    with attached(client, store) as later:
        results(client.map(hold_mb, [12, 47], seconds=0))
    for row in rows(store, run_id=later.id):
        assert row["peak_bytes"] <= row["first_lease_bytes"] == row["final_lease_bytes"] <= 1.2 * row["peak_bytes"]


def test_past_runs_can_be_ignored(client, store):
    with attached(client, store) as first:
        results(client.map(hold_mb, [5, 6, 7], seconds=0))
    with attached(client, store, ignore_runs=[first.id]) as without_one:
        results([client.submit(hold_mb, 8, seconds=0)])
    with attached(client, store, history=False) as without_any:
        results([client.submit(hold_mb, 9, seconds=0)])
    for run in (without_one, without_any):
        assert [row["predicted_bytes"] for row in rows(store, run_id=run.id)] == [None]


def test_fused_and_annotated_collections_are_measured_and_limited(client, store):
    def inflate(chunk):
        return chunk + np.ones((3, *chunk.shape)).sum(axis=0)

    frame = pd.DataFrame({"group": np.arange(1000) % 7, "value": np.arange(1000.0)})
    with attached(client, store, "40MB"):
        with dask.annotate(priority=1):
            array = da.ones((4000, 1000), chunks=(500, 1000)).map_blocks(inflate, dtype=float)
        assert array.sum().compute() == 16e6
        sums = dd.from_pandas(frame, npartitions=4).groupby("group").value.sum().compute()
        assert dask.delayed(identity)(3).compute() == 3
    pd.testing.assert_series_equal(sums.sort_index(), frame.groupby("group").value.sum())
    inflating = [row for row in rows(store, status="ok") if "inflate" in row["function"]]
    assert len(inflating) == 8
    assert all(16 * MB <= row["peak_bytes"] <= row["final_lease_bytes"] <= 40 * MB for row in inflating)


def test_named_files_are_features_inputs_and_outputs(client, store, tmp_path):
    def copy(source, target):
        target.write_bytes(source.read_bytes() * 2)

    (tmp_path / "in.dat").write_bytes(b"x" * 1234)
    for _ in range(3):
        with attached(client, store):
            results([client.submit(copy, tmp_path / "in.dat", tmp_path / "out.dat", pure=False)])
    row, *reruns = rows(store)
    assert [each["features"]["file_bytes"] for each in (row, *reruns)] == [1234] * 3
    assert [(file["path"], file["size"]) for file in row["input_files"]] == [(str(tmp_path / "in.dat"), 1234)]
    assert [(file["path"], file["size"]) for file in row["output_files"]] == [(str(tmp_path / "out.dat"), 2468)]


def test_other_tools_read_the_store_during_a_run(client, store):
    with attached(client, store) as run:
        results(client.map(hold_mb, [1, 2, 3]))
        run.flush()
        folder = store / "v1" / "attempts"
        assert len(pd.read_parquet(folder)) == len(pl.read_parquet(folder)) == 3
        assert len(duckdb.read_parquet(f"{folder}/*.parquet").select("key").fetchall()) == 3


def test_a_run_records_its_settings_devices_samples_and_outcome(client, store, signals):
    with (
        pytest.raises(ZeroDivisionError),
        gpuflow.attach(client, store, backend="host", capacity=123 * MB, name="trial"),
    ):
        future = client.submit(lambda: (block(5), signals.wait("go")))
        wait_until(lambda: any(row["used_bytes"] >= 5 * MB for row in rows(store, "samples")))
        signals.set("go")
        future.result(TIMEOUT_S)
        raise ZeroDivisionError
    (run,), (device,) = rows(store, "runs"), rows(store, "devices")
    assert (run["name"], run["source"]) == ("trial", "live")
    assert (device["backend"], device["capacity_bytes"], device["device_id"]) == ("host", 123 * MB, "0")
    assert [row["extra"]["outcome"] for row in rows(store, "events", event="run_ended")] == ["error"]


def test_secrets_stay_out_of_the_store(client, store):
    def connect(url, token):
        raise OSError(f"cannot reach {url}")

    with attached(client, store), pytest.raises(OSError, match="hunter2"):
        results([client.submit(connect, "postgres://me:hunter2@db.invalid/x", token="swordfish")])
    text = repr([rows(store, table) for table in ("runs", "events", "attempts")])
    assert "hunter2" not in text and "swordfish" not in text


def test_a_disk_that_is_full_at_close_is_told_to_the_client(client, store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        with attached(client, store) as run:
            run.flush()
            monkeypatch.setattr(os, "fsync", full)
            results(client.map(abs, range(5)))
        wait_until(lambda: any("of this run's records are lost" in str(each.message) for each in shown))
    assert [listing.state for listing in RunIndex(store).listings()] == ["cut_short"]


def test_array_module_is_numpy_on_the_host(client, store):
    with attached(client, store):
        assert results([client.submit(lambda: gpuflow.array_module().__name__)]) == ["numpy"]
