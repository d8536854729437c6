import functools
import http.server
import threading
import uuid
from pathlib import Path

import fsspec
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

TABLE = pa.table({"year": [2020, 2021], "x": [1.0, 2.0]})


@pytest.fixture
def bucket():
    yield (url := f"memory://{uuid.uuid4().hex}")
    if (memory := fsspec.filesystem("memory")).exists(url):
        memory.rm(url, recursive=True)


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("name", ["a.zarr", "plain", "{bucket}/a"])
def test_a_zarr_store_is_one_dataset(files, bucket, name, zarr_format):
    name = name.format(bucket=bucket)
    array = zarr.create_array(name, name="t", shape=(40,), chunks=(4,), dtype="f8", zarr_format=zarr_format)
    assert files(lambda: array.__setitem__(slice(0, 22), 1.0)) == ([], [name])
    assert files(lambda: array.__setitem__(slice(32, 40), 0.0)) == ([], [name])
    assert files(lambda: array[:]) == ([name], [])
    assert files(lambda: zarr.open_group(name, mode="r")["t"][:8]) == ([name], [])


def test_hdf5_and_a_handle_that_an_earlier_task_opened(files):
    def write():
        with h5py.File("a.h5", "w") as file:
            file["x"] = np.ones(3)

    assert files(write) == ([], ["a.h5"])
    assert files(lambda: h5py.File("a.h5").close()) == (["a.h5"], [])
    with h5py.File("a.h5", "r+") as file:
        dataset = file["x"]
        assert files(lambda: dataset[:]) == (["a.h5"], [])
        assert files(lambda: dataset.__setitem__(0, 2)) == (["a.h5"], ["a.h5"])


def test_netcdf(files):
    assert files(lambda: netCDF4.Dataset("a.nc", "w").close()) == ([], ["a.nc"])
    assert files(lambda: netCDF4.Dataset(Path("a.nc")).close()) == (["a.nc"], [])


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy"])
def test_xarray_with_a_file_that_is_already_open(files, engine):
    assert files(lambda: xr.Dataset({"t": ("x", np.ones(3))}).to_netcdf("a.nc", engine=engine)) == ([], ["a.nc"])
    with xr.open_dataset("a.nc", engine=engine) as opened:
        assert files(lambda: opened.t.values) == (["a.nc"], [])


def test_arrows_native_files(files):
    def write_ipc():
        with pa.OSFile("a.arrow", "wb") as sink, pa.ipc.new_file(sink, TABLE.schema) as writer:
            writer.write_table(TABLE)

    assert files(lambda: pq.write_table(TABLE, "a.parquet")) == ([], ["a.parquet"])
    for read in (pq.read_table, pq.read_metadata, pd.read_parquet, lambda name: pq.ParquetFile(pa.memory_map(name))):
        assert files(functools.partial(read, "a.parquet")) == (["a.parquet"], [])
    assert files(lambda: pq.read_table(pa.OSFile("a.parquet"))) == (["a.parquet"], [])
    assert files(lambda: pq.read_table(pa.BufferReader(Path("a.parquet").read_bytes()))) == (["a.parquet"], [])
    assert files(write_ipc) == ([], ["a.arrow"])
    assert files(lambda: pa.ipc.open_file("a.arrow").read_all()) == (["a.arrow"], [])


def test_a_parquet_folder_is_one_dataset(files, bucket):
    assert files(lambda: pq.write_to_dataset(TABLE, "table", ["year"])) == ([], ["table"])
    for read in (pq.read_table, pd.read_parquet, lambda name: ds.dataset(name).to_table()):
        assert files(functools.partial(read, "table")) == (["table"], [])
    remote = f"{bucket}/table"
    assert files(lambda: TABLE.to_pandas().to_parquet(remote, partition_cols=["year"])) == ([], [remote])
    assert files(lambda: pd.read_parquet(remote)) == ([remote], [])


def test_fsspec(files, bucket):
    memory, a, b = fsspec.filesystem("memory"), f"{bucket}/a", f"{bucket}/b"

    def write():
        with fsspec.open(f"{bucket}/draft", "w") as file:
            file.write("x")
        memory.mv(f"{bucket}/draft", a)

    assert files(write) == ([], [a])
    assert files(lambda: memory.pipe(b, memory.cat(a))) == ([a], [b])
    assert files(lambda: memory.get(a, "local")) == ([a], ["local"])
    assert files(lambda: memory.put("local", b)) == (["local"], [b])
    assert files(lambda: memory.cat([f"{bucket}/missing"], on_error="omit")) == ([], [])


def test_http_without_its_secrets_and_without_a_caches_copies(files, server):
    Path("a.csv").write_text("x\n1\n")
    url = f"{server}/a.csv"

    def read_through_cache():
        with fsspec.open(f"filecache::{url}", filecache={"cache_storage": "copies"}) as file:
            file.read()

    assert files(lambda: fsspec.filesystem("http").cat_file(f"{url}?signature=abc")) == ([url], [])
    assert files(lambda: pd.read_csv(f"{url}?signature=abc")) == ([url], [])
    assert files(read_through_cache) == files(read_through_cache) == ([url], [])
    zarr.create_array("a.zarr", data=np.ones(8), chunks=(2,))
    assert files(lambda: zarr.open_array(f"{server}/a.zarr", mode="r")[:]) == ([f"{server}/a.zarr"], [])
