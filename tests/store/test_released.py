"""Stores written by earlier releases. Neither they nor the JSON beside each, which lists its rows, may ever change.

`v1-host` has a finished run, an invented kernel profile, and a killed run whose journal was never sealed.
`v1-invented` has made-up values in every column, both in compacted parts and in a torn journal from another node.
"""

import json
import shutil
import warnings
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import gpuflow
from gpuflow.cli import main
from gpuflow.errors import GpuflowWarning
from gpuflow.records import SCHEMAS
from gpuflow.store import compact, write_sealed
from tests.clusters import MB, attached, results, rows
from tests.store.writing import contents

RELEASED = sorted(path for path in (Path(__file__).parent / "released").iterdir() if path.is_dir())
HOST, INVENTED = (Path(__file__).parent / "released" / name for name in ("v1-host", "v1-invented"))


def as_text(row):
    return json.dumps(row, default=str, sort_keys=True)


def rows_of(released):
    return json.loads(released.with_suffix(".json").read_text())


def assert_whole(released, read_table):
    for table, expected in rows_of(released).items():
        found = read_table(table).select(list(expected[0])).to_pylist()
        assert sorted(map(as_text, found)) == sorted(map(as_text, expected))


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.name)
def test_it_opens_whole_and_stays_so_when_it_is_compacted(released, store):
    shutil.copytree(released, store)
    before = contents(store)
    with warnings.catch_warnings(action="error", category=GpuflowWarning):
        assert_whole(released, lambda table: gpuflow.read(store, table))
        assert contents(store) == before
        assert compact(store).journals_sealed == 1
        assert_whole(released, lambda table: pq.read_table(store / "v1" / table))


@pytest.mark.parametrize("run_id", ["first", "killed"], ids=["in a part", "in a journal"])
def test_every_column_has_a_value_to_lose(run_id):
    for table, schema in SCHEMAS.items():
        of_run = [row for row in rows_of(INVENTED)[table] if row["run_id"] == run_id]
        assert {name for row in of_run for name, value in row.items() if value is not None} == set(schema.names)


def test_the_parts_that_were_merged_are_still_known_by_name(store):
    shutil.copytree(INVENTED, store)
    assert not write_sealed(store, "first", {"runs": [{"run_id": "first"}]})


@pytest.mark.parametrize("command", ["runs", "show", "kernels", "predict", "simulate"])
def test_commands_answer_from_it(command, store):
    shutil.copytree(HOST, store)
    result = CliRunner().invoke(main, [command, "--store", str(store), "--json"])
    assert result.exit_code == 0 and json.loads(result.stdout), result.output


def test_a_new_run_learns_from_it(client, store):
    shutil.copytree(HOST, store)
    with attached(client, store) as run:
        results([client.submit(gpuflow.task(kind="fill")(lambda size_bytes: None), 25 * MB)])
    assert 25 * MB <= rows(store, run_id=run.id)[0]["predicted_bytes"] < 100 * MB
