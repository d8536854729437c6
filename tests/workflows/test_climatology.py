import dask
import numpy as np
import pytest

from benchmarks.gpu import ROOT
from tests.clusters import MB, attached, gpuflow_command, rows

xr = pytest.importorskip("xarray")
pytest.importorskip("zarr")

from workflows import climatology  # noqa: E402


def field(start="2001-03-01", days=400, calendar="standard", rows=3):
    time = xr.date_range(start, periods=days, calendar=calendar)
    values = np.random.default_rng(0).normal(280, 5, (days, rows, 4))
    return xr.DataArray(values, {"time": time, "y": range(rows), "x": range(4)}, name="tas")


def test_a_record_larger_than_the_device_is_traced_back_to_its_files(client, store, tmp_path):
    paths = climatology.make_up_record(tmp_path, 32, 0)
    assert climatology.open_field(paths, None, {}).nbytes > 17 * MB
    output = tmp_path / "out.zarr"
    with attached(client, store, "12MB"):
        assert climatology.check(dask.compute(paths, None, output, climatology.climatology(paths, None, output)))
    assert {row["status"] for row in rows(store)} <= {"ok", "restarted"}
    traced = gpuflow_command("lineage", output, "--store", store, "--json").stdout
    assert [path for path in paths if str(path) not in traced] == []


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("a.zarr", field()),
        ("360_days.nc", field(calendar="360_day")),
        ("summer.nc", field("2001-06-01", 90)),
        ("gaps.nc", field().where(lambda values: values > 276)),
        ("time_last.nc", field().transpose("y", "x", "time")),
        ("integers.nc", field().astype("i2")),
    ],
)
def test_the_result_is_that_of_xarrays_own_groupby(tmp_path, name, record):
    path, output = tmp_path / name, tmp_path / "out.zarr"
    record.to_zarr(path, consolidated=False) if path.suffix == ".zarr" else record.to_netcdf(path)
    work = climatology.climatology([path], None, output)
    assert climatology.check(dask.compute([path], None, output, work, scheduler="sync"))
    months = record.transpose("time", ...).groupby("time.month")
    with xr.open_zarr(output, consolidated=False) as written:
        np.testing.assert_allclose(written["normal"], months.mean())
        np.testing.assert_allclose(written["anomaly"], months - months.mean(), atol=1e-9)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([xr.Dataset({"a": field(), "b": field()})], r"--variable must name .* \['a', 'b'\]"),
        ([field().assign_coords(time=range(400))], "`time` must hold dates"),
        ([field(), field("2003-01-01", rows=5)], "align|monotonic"),
    ],
)
def test_records_that_cannot_be_used(tmp_path, records, message):
    paths = [tmp_path / f"{index}.nc" for index in range(len(records))]
    for record, path in zip(records, paths, strict=True):
        record.to_netcdf(path)
    with pytest.raises(ValueError, match=message):
        climatology.climatology(paths, None, tmp_path / "out.zarr")


def test_the_command_writes_its_output_and_never_overwrites_it(tmp_path):
    field().to_netcdf(tmp_path / "tas.nc")
    command = ["run", "--quiet", ROOT / "workflows" / "climatology.py", "tas.nc", "-o", "out.zarr"]
    done = gpuflow_command(*command, cwd=tmp_path)
    assert done.returncode == 0 and "equal plain NumPy's" in done.stdout, done.stderr
    with pytest.raises(FileExistsError):
        climatology.climatology([tmp_path / "tas.nc"], None, tmp_path / "out.zarr")
