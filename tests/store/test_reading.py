import json
import math
import os
import threading
from datetime import UTC, datetime
from pathlib import Path

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpuflow
from gpuflow.errors import InputError, StoreError
from gpuflow.records import SCHEMAS
from gpuflow.store import StoreWriter, compact, parts, read, recent_attempts, resolve_run, write_sealed
from tests.store.writing import attempt, contents, statuses

READERS = {
    "pandas": pd.read_parquet,
    "duckdb": lambda folder: duckdb.connect().sql(f"select * from '{folder}/*.parquet'").to_arrow_table().to_pandas(),
    "polars": lambda folder: pl.read_parquet(folder).to_pandas(),
    "dask": lambda folder: dd.read_parquet(folder).compute(scheduler="sync"),
}


@pytest.mark.parametrize("reader", READERS)
def test_other_tools_read_every_table_when_empty_during_a_run_and_after_compaction(store, reader):
    def check(rows):
        for table, schema in SCHEMAS.items():
            frame = READERS[reader](str(store / "v1" / table))
            assert (list(frame.columns), len(frame)) == (schema.names, rows)
        return READERS[reader](str(store / "v1" / "attempts"))

    writer = StoreWriter(store)
    check(0)
    for number in range(2):
        lists = {"usage": [{"t_s": 0.5, "bytes": 7}], "input_files": [{"path": "a", "size": 1, "mtime": 1.7e9}]}
        for table in SCHEMAS:
            writer.append(table, attempt(number, features={"n": number}, **(lists if number else {})))
        writer.flush(seal=True)
    check(2)
    writer.close()
    compact(store)
    last = check(2).sort_values("peak_bytes").iloc[-1]
    assert (json.loads(last["features"]), last["ended_at"].timestamp()) == ({"n": 1}, 1.7e9 + 1)
    assert list(last["usage"]) == [{"t_s": 0.5, "bytes": 7}]


def test_other_tools_never_meet_an_unfinished_file(store):
    writer, enough = StoreWriter(store), threading.Event()

    def write():
        for number in range(40):
            writer.append("attempts", attempt(number))
            writer.flush(seal=True)
        enough.set()

    thread = threading.Thread(target=write, daemon=True)
    thread.start()
    while not enough.is_set():
        for reader in READERS.values():
            assert reader(str(store / "v1" / "attempts"))["attempt_id"].is_unique
    writer.close()
    assert len(statuses(store)) == 40


def test_read_includes_unsealed_rows_and_writes_nothing(store):
    writer = StoreWriter(store)
    writer.append("attempts", attempt(1))
    writer.flush(seal=True)
    writer.append("attempts", attempt(2, run="other"))
    writer.begin(attempt(3))
    writer.flush()
    before = contents(store / "v1")
    rows = gpuflow.read(store)
    assert (rows.schema, rows["peak_bytes"].to_pylist()) == (SCHEMAS["attempts"], [1, 2])
    assert read(store, run="other", columns=["peak_bytes"]).to_pylist() == [{"peak_bytes": 2}]
    assert contents(store / "v1") == before
    writer.close()
    assert statuses(store) == {"run-1": "ok", "other-2": "ok", "run-3": "lost"}


def test_one_run_is_read_from_parts_of_its_own_and_from_shared_ones(store):
    for number, runs in enumerate([["b"], ["a", "b", "c"], ["b", None], ["a", "c"], ["c"]]):
        write_sealed(store, f"part{number}", {"attempts": [attempt(number, run) for run in runs]})
    assert read(store, run="b", columns=["peak_bytes"]).to_pydict() == {"peak_bytes": [0, 1, 2]}


def test_an_odd_value_costs_at_most_its_own_cell(store):
    warnings = []
    writer = StoreWriter(store, warnings.append)
    features = {"n": np.int64(3), "x": math.nan, "path": Path("a")}
    writer.append("attempts", attempt(1, key="bad\udc80", features=features, duration_s=math.inf, ready_at=1e30))
    writer.append("attempts", attempt(2, output_bytes=2**70))
    writer.close()
    first, second = read(store).to_pylist()
    assert (first["key"], first["duration_s"], first["ready_at"]) == ("bad\ufffd", None, None)
    assert json.loads(first["features"]) == {"n": 3, "x": None, "path": "a"}
    assert (second["output_bytes"], second["ended_at"]) == (None, datetime.fromtimestamp(1.7e9 + 2, UTC))
    assert len(warnings) == 1 and "output_bytes" in warnings[0]


def test_wrong_names_are_refused_with_the_right_ones(store):
    with pytest.raises(StoreError, match="there is no store"):
        read(store)
    with pytest.raises(InputError, match="the tables are runs, events"):
        read(store, "tasks")
    with pytest.raises(InputError, match="no column 'peak'"):
        read(store, columns=["peak"])
    assert not store.exists()


def test_a_run_is_found_by_the_start_of_its_id(store):
    for order, run in enumerate(["abc", "abd", "idle"]):
        work = [] if run == "idle" else [attempt(1, run)]
        write_sealed(store, run, {"runs": [{"run_id": run, "started_at": order}], "attempts": work})
    assert (resolve_run(store), resolve_run(store, "i")) == ("abd", "idle")
    with pytest.raises(InputError, match="start of 2 runs"):
        resolve_run(store, "ab")


def test_history_is_the_latest_useful_attempts_of_each_kind(store, monkeypatch):
    monkeypatch.setattr(parts, "ROW_GROUP_ROWS", 16)
    random = np.random.default_rng(0)
    choices = {"kind": "abc", "backend": ["host", "cuda"], "status": ["ok", "oom", "error"], "run": ["good", "bad"]}
    rows = [
        attempt(int(number), **{name: str(random.choice(list(of))) for name, of in choices.items()})
        for number in random.permutation(300)
    ]
    write_sealed(store, "one", {"attempts": rows[:100]})
    write_sealed(store, "two", {"attempts": rows[100:200]})
    writer = StoreWriter(store)
    for row in rows[200:]:
        writer.append("attempts", row)
    writer.flush()
    history = recent_attempts(store, per_kind=5, ignore_runs=["ba"])
    writer.close()
    assert len(history.kinds()) == 6
    useful = [row for row in rows if row["status"] != "error" and row["run_id"] == "good"]
    for key in history.kinds():
        expected = sorted(row["peak_bytes"] for row in useful if (row["backend"], row["kind"]) == key)[-5:]
        assert [row["peak_bytes"] for row in history.rows(*key)] == expected


def test_only_an_imported_kind_answers_to_the_end_of_its_name(store):
    rows = [
        attempt(1, kind="MAIN:ALIGN", peak_method="imported"),
        attempt(2, kind="ALIGN"),
        attempt(3, kind="my:ALIGN"),
    ]
    write_sealed(store, "part", {"attempts": rows})
    history = recent_attempts(store, per_kind=9)
    assert [row["peak_bytes"] for row in history.rows("host", "ALIGN")] == [1, 2]


def test_names_that_are_not_utf8_lose_no_row(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    store, files = tmp_path / name, [{"path": name, "size": 3, "mtime": None}]
    for number in (1, 2):
        writer = StoreWriter(store, pytest.fail)
        writer.append("attempts", attempt(number, kind=name, key=name, features={name: name}, input_files=files))
        writer.close()
    assert compact(store).tables[list(SCHEMAS).index("attempts")].rows == 2
    assert [(row["key"], row["input_files"][0]["path"]) for row in read(store).to_pylist()] == [("caf\ufffd",) * 2] * 2
    assert len(read(store, run=name)) == 0
    rows = recent_attempts(store, ignore_runs=[name]).rows("host", name)
    assert [row["features"] for row in rows] == [{"caf\ufffd": "caf\ufffd"}] * 2
