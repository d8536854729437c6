"""Lineage of the files that real workloads make on a real cluster."""

import json
import os
import shutil
import uuid
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from prov.model import ProvDocument, ProvGeneration, ProvUsage

from tests.analysis.stores import answer, invoke, words
from tests.clusters import attached, host_client, results, rows

#: The workers share this process.
OPEN_DATASETS = {}


@pytest.fixture(scope="module")
def client():
    with host_client(threads=2) as client:
        yield client


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs_of(store, name):
    return sorted({Path(file["path"]).name for file in answer(store, "lineage", name)["inputs"]})


def make(*names):
    for name in names:
        np.save(name, np.arange(1.0, 41))


def lazy(name):
    return da.map_blocks(lambda block_id: np.load(name)[block_id[0] * 10 :][:10], chunks=((10,) * 4,), meta=np.ones(0))


def test_from_netcdf_through_zarr_to_netcdf_in_two_runs(client, store):
    for name in ("a", "b"):
        xr.Dataset({"t": (("time", "x"), np.ones((4, 1000)))}).to_netcdf(f"{name}.nc")
    with attached(client, store), xr.open_mfdataset(["a.nc", "b.nc"], combine="nested", concat_dim="time") as data:
        (data * 2).to_zarr("mid.zarr", consolidated=False)
    with attached(client, store) as run:
        (xr.open_zarr("mid.zarr", consolidated=False) + 1).to_netcdf("out.nc")
    assert (
        inputs_of(store, "out.nc") == inputs_of(store, "mid.zarr") == inputs_of(store, "mid.zarr/t") == ["a.nc", "b.nc"]
    )
    text = words(store, "lineage", "out.nc")
    assert "was written by 2 tasks" in text and "changed since" not in text
    # The reading task is handed the whole variable, and takes one chunk of it.
    readers = [row for row in rows(store, run_id=run.id) if "mid.zarr" in str(row["input_files"])]
    assert readers and all(32_000 <= row["features"]["input_bytes"] < 33_000 for row in readers)

    document = ProvDocument.deserialize(content=invoke(store, "export", "--format", "prov").stdout, format="json")
    used = {record.args[1] for record in document.get_records(ProvUsage)}
    made = {record.args[0] for record in document.get_records(ProvGeneration)}
    names = [{Path(str(document.get_record(each)[0].label)).name for each in ids} for ids in (used & made, used - made)]
    assert "mid.zarr" in names[0] and {"a.nc", "b.nc"} <= names[1]

    words(store, "export", "--format", "crate", "-o", "crate")
    graph = json.loads(Path("crate/ro-crate-metadata.json").read_text())["@graph"]
    (mid,) = [{"@id": each["@id"]} for each in graph if str(each.get("name")).endswith("mid.zarr")]
    assert all(any(mid in np.ravel(each.get(side, [])) for each in graph) for side in ("object", "result"))
    assert any(str(each.get("name")).endswith("/a.nc") for each in graph)


@pytest.mark.parametrize(
    ("writing", "reading"),
    [({}, {}), ({"partition_on": "k"}, {}), ({"name_function": lambda n: f"t{n}.parquet"}, {"filesystem": "arrow"})],
    ids=["plain", "partitioned", "own names, read by Arrow"],
)
def test_from_csv_through_a_parquet_folder(client, store, writing, reading):
    for name in ("a", "b"):
        pd.DataFrame({"k": [1, 2], "x": [1.0, 2.0]}).to_csv(f"{name}.csv", index=False)
    with attached(client, store):
        dd.read_csv("*.csv").to_parquet("mid", **writing)
    with attached(client, store):
        dd.read_parquet(str(Path("mid").resolve()), **reading)[["x"]].to_csv("out/*.csv")
    assert {Path(file["path"]).name for row in rows(store) for file in row["output_files"] or ()} <= {
        "mid",
        "0.csv",
        "1.csv",
        "2.csv",
        "3.csv",
    }
    assert inputs_of(store, "mid") == inputs_of(store, "out") == ["a.csv", "b.csv"]


def test_a_store_that_is_written_anew_appended_to_or_edited(client, store):
    def write(name, **options):
        xr.Dataset({"t": ("x", lazy(name))}).to_zarr("mid.zarr", consolidated=False, **options)

    def copy():
        da.from_zarr("mid.zarr", "t").to_zarr("out.zarr", mode="w")

    make("old.npy", "new.npy", "more.npy")
    with attached(client, store):
        write("old.npy")
        write("new.npy", mode="w")
    with attached(client, store):
        write("more.npy", append_dim="x")
        copy()
    assert inputs_of(store, "mid.zarr") == inputs_of(store, "out.zarr") == ["more.npy", "new.npy"]
    Path("mid.zarr/t/c/0").touch()
    with attached(client, store):
        copy()
    assert inputs_of(store, "out.zarr") == ["mid.zarr", "more.npy", "new.npy"]


def test_a_remote_store_links_two_runs(client, store):
    make("raw.npy")
    url = f"memory://{uuid.uuid4().hex}/mid.zarr"
    with attached(client, store):
        lazy("raw.npy").to_zarr(url)
    with attached(client, store):
        da.from_zarr(url).to_zarr("out.zarr")
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert inputs_of(store, url) == inputs_of(store, "out.zarr") == ["raw.npy"]


def test_an_edit_of_the_same_size_is_not_the_tasks(client, store):
    def copy(step):
        Path(f"{step + 1}.txt").write_text(Path(f"{step}.txt").read_text())

    Path("0.txt").write_text("abc")
    with attached(client, store):
        results([client.submit(copy, 0)])
    with attached(client, store):
        Path("1.txt").write_text("xyz")
        results([client.submit(copy, 1)])
    assert (inputs_of(store, "1.txt"), inputs_of(store, "2.txt")) == (["0.txt"], ["1.txt"])
    assert "has been changed since" in words(store, "lineage", "1.txt")


def fill_half(half):
    OPEN_DATASETS["t"][half * 20 : half * 20 + 20] = np.load(f"{half}.npy")[:20]


def test_a_file_that_is_closed_only_after_the_tasks_that_filled_it(client, store, monkeypatch):
    make("0.npy", "1.npy")
    with attached(client, store), h5py.File("mid.h5", "w") as file:
        monkeypatch.setitem(OPEN_DATASETS, "t", file.create_dataset("t", (40,), "f8", chunks=(20,)))
        results(client.map(fill_half, range(2)))
    # However long closing took, here it took a second.
    closed_s = max(row["ended_at"] for row in rows(store)).timestamp() + 1
    os.utime("mid.h5", (closed_s, closed_s))
    with attached(client, store):
        results([client.submit(lambda: shutil.copy("mid.h5", "out.h5"))])
    assert inputs_of(store, "mid.h5") == inputs_of(store, "out.h5") == ["0.npy", "1.npy"]
    assert not answer(store, "lineage", "mid.h5")["has_changed"]
