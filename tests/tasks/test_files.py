import os
from pathlib import Path

import dask
import pytest

from gpuflow.tasks import files, stat_files, with_file_features
from tests.tasks.graphs import described, of_call, of_function


def load(source=None, folder=None):
    pass


def sizes(paths):
    return {Path(file["path"]).name: file["size"] for file in stat_files(paths)}


@pytest.fixture
def data(tmp_path, monkeypatch):
    (tmp_path / "store" / "inner").mkdir(parents=True)
    for name, size in (("a.npy", 100), ("données 1.NPY", 30), ("store/0", 5), ("store/inner/1", 7)):
        (tmp_path / name).write_bytes(bytes(size))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "spell",
    [
        lambda folder: "a.npy",
        lambda folder: "./a.npy",
        lambda folder: "~/a.npy",
        lambda folder: folder / "a.npy",
        lambda folder: f"file://{folder}/a.npy",
        lambda folder: {"inputs": [str(folder / "a.npy"), "a.npy"]},
    ],
)
def test_a_named_file_is_found_however_it_is_spelled(data, spell):
    assert sizes(of_call(load, spell(data)).paths) == {"a.npy": 100}


def test_a_path_that_another_task_returns(data):
    [task] = of_function("load", dask.delayed(load)(dask.delayed(data.joinpath)("données 1.NPY")))
    assert sizes(task.paths) == {"données 1.NPY": 30}


def test_a_bare_word_is_a_path_only_under_a_name_that_says_so(data):
    assert of_call(load, "store").paths == ()
    assert sizes(of_call(load, folder="store").paths) == {"store": 12}


def test_dasks_readers_name_their_files(data):
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    pd.DataFrame({"a": range(9)}).to_parquet(data / "t.parquet")
    found = sizes(path for task in described(dd.read_parquet(data / "t.parquet").a.sum()) for path in task.paths)
    assert found == {"t.parquet": (data / "t.parquet").stat().st_size}


def test_what_is_no_file_is_left_out(data):
    os.mkfifo("pipe")
    os.symlink("nowhere", "broken")
    os.symlink(data / "store", "store/loop")
    assert sizes(["missing.npy", "pipe", "broken", "a\0b", "x" * 5000, "store"]) == {"store": 12}


@pytest.mark.parametrize("spell", [str, Path, os.path.abspath, lambda name: f"file://{os.path.abspath(name)}"])
def test_a_name_that_is_not_utf8_is_found_and_can_be_stored(data, spell):
    name = os.fsdecode(b"caf\xe9.npy")
    Path(name).write_bytes(b"12")
    task = of_call(load, spell(name))
    assert sizes(task.paths) == {"caf\ufffd.npy": 2}
    assert task.features["source"].isprintable()


def test_a_huge_folder_has_an_unknown_size(data, monkeypatch):
    monkeypatch.setattr(files, "MAX_FOLDER_ENTRIES", 2)
    assert sizes(["store"]) == {"store": None}
    assert with_file_features({"n": 1.0}, stat_files(["store"])) == {"n": 1.0}


def test_sizes_become_features(data):
    assert with_file_features({"input_bytes": 8.0}, stat_files(["a.npy", "store"])) == {
        "input_bytes": 120,
        "file_bytes": 112,
        "largest_file_bytes": 100,
        "file_count": 2,
    }
