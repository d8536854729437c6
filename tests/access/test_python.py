# ruff: noqa: SIM115
import bz2
import gzip
import inspect
import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from gpuflow.access.report import MAX_FILES
from tests.clusters import TIMEOUT_S

REAL_OPEN = open


def old_file(name, text="abc"):
    Path(name).write_text(text)
    os.utime(name, (1e9, 1e9))


@pytest.mark.parametrize(
    "opener",
    [
        lambda *args: open(*args),
        lambda name, mode: Path(name).open(mode),
        gzip.open,
        bz2.open,
        tarfile.open,
        zipfile.ZipFile,
    ],
    ids=["open", "pathlib", "gzip", "bz2", "tarfile", "zipfile"],
)
def test_the_standard_librarys_ways_to_open_a_file(files, opener):
    assert files(lambda: opener("a", "w").close()) == ([], ["a"])
    assert files(lambda: opener("a", "r").close()) == (["a"], [])


@pytest.mark.parametrize(
    ("name", "save", "load"),
    [
        ("a.npy", np.save, np.load),
        ("a.npy", np.save, lambda name: np.load(name, mmap_mode="r")),
        ("a.npz", np.savez, lambda name: np.load(name).close()),
        ("a.txt", np.savetxt, np.loadtxt),
        ("a.txt.gz", np.savetxt, np.genfromtxt),
        ("a.bin", lambda name, array: array.tofile(name), np.fromfile),
    ],
)
def test_numpy(files, name, save, load):
    assert files(lambda: save(name, np.ones(3))) == ([], [name])
    assert files(lambda: load(name)) == ([name], [])


def test_a_file_is_known_by_its_final_name_and_scratch_files_not_at_all(files):
    def work():
        with tempfile.NamedTemporaryFile(dir=".") as scratch:
            Path(scratch.name).read_bytes()
        os.mkdir("staging")
        shutil.copy("in", "staging/draft")
        os.replace("staging/draft", "staging/out")
        os.rename("staging", "done")
        Path("done/out").read_text()

    old_file("in")
    assert files(work) == (["in"], ["done/out"])


def test_an_input_is_recorded_as_it_was_found(reported):
    old_file("a")
    report = reported(lambda: Path("a").write_text(Path("a").read_text() * 2))
    assert [(file["size"], file["mtime"]) for file in report.input_files] == [(3, 1e9)]
    assert [file["size"] for file in report.output_files] == [6]


def test_opening_for_writing_is_not_yet_writing(files):
    def work():
        open("a", "r+").close()
        for name, mode in [("b", "x"), ("missing", "r"), ("no/folder", "w"), (".", "r")]:
            with suppress(OSError):
                open(name, mode).close()

    old_file("a")
    old_file("b")
    assert files(work) == (["a"], [])


def test_imports_and_caches_are_left_out(files, tmp_path, monkeypatch):
    Path("reads_its_settings.py").write_text("open('settings').close()")
    Path("settings").touch()
    Path(".cache").mkdir()
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        inspect.getsource(__import__("reads_its_settings"))
        Path(".cache/kernel").write_text("x")
        Path("/proc/self/status").read_text()

    assert files(work) == ([], [])
    del sys.modules["reads_its_settings"]


def test_threads_work_for_the_task_that_uses_them(files):
    def in_thread():
        (thread := threading.Thread(target=Path("c").write_text, args=["x"])).start()
        thread.join(TIMEOUT_S)

    with ThreadPoolExecutor(1) as pool:
        for name in "ab":
            assert files(lambda: pool.submit(Path(name).write_text, "x").result(TIMEOUT_S)) == ([], [name])  # noqa: B023
    assert files(in_thread) == ([], ["c"])


def test_tasks_that_overlap_keep_their_files_apart(files):
    both = threading.Barrier(2, timeout=TIMEOUT_S)

    def task(name):
        return files(lambda: (both.wait(), Path(name).write_text("x"), both.wait()))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(task, "ab", timeout=TIMEOUT_S)) == [([], ["a"]), ([], ["b"])]


def test_arguments_and_the_result_stand_in_where_nothing_was_seen(files, reported):
    def copy(target):
        subprocess.run(["cp", "in", target], check=True, timeout=TIMEOUT_S)

    old_file("in")
    assert files(lambda: copy("out"), "in", "out") == (["in"], ["out"])
    assert reported(lambda: copy("new"), "in", "new").extra == {"output_paths": [1]}
    assert files(lambda: copy("made.txt") or "made.txt") == ([], ["made.txt"])
    assert files(lambda: "./in") == ([], [])
    assert files(lambda: Path("in").read_text(), ".") == (["in"], [])


def test_very_many_files_are_recorded_as_their_folder(files):
    Path("tiles").mkdir()
    assert files(lambda: [Path(f"tiles/{n}").write_text("x") for n in range(MAX_FILES + 1)]) == ([], ["tiles"])


def test_a_task_cannot_tell_the_open_that_it_gets_from_the_real_one(files):
    class Holder:
        opener = open

    def work():
        assert open == REAL_OPEN and open is io.open and inspect.isbuiltin(open) and os.open in os.supports_dir_fd
        assert (open.__name__, inspect.signature(open)) == ("open", inspect.signature(REAL_OPEN))
        assert pickle.loads(pickle.dumps([open, REAL_OPEN, os.replace])) == [REAL_OPEN, REAL_OPEN, os.replace]
        Holder().opener(file="a", mode="w").close()
        with pytest.raises(FileNotFoundError) as caught:
            open("missing")
        assert [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)] == ["work"]
        with pytest.raises(TypeError, match="expected str, bytes or os"):
            open(None)

    assert files(work) == ([], ["a"])


def printed_by(script, folder):
    """In a process that no other test's worker is watching."""
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_last_worker_to_leave_undoes_everything(tmp_path):
    script = """if True:
        import builtins, bz2, io, os, sys, threading, fsspec, pyarrow.parquet
        from gpuflow.access import watching
        owners = (builtins, io, os, bz2, threading.Thread, fsspec.AbstractFileSystem, pyarrow.parquet.ParquetFile)
        def state():
            return [list(map(id, vars(owner).values())) for owner in owners], list(sys.meta_path), open.__module__
        before = state()
        with watching():
            with watching():
                pass
            print(state() == before)
        print(state() == before)
    """
    assert printed_by(script, tmp_path) == ["False", "True"]


def test_no_library_is_imported_for_the_watch_and_one_that_a_task_imports_is_watched(tmp_path):
    script = """if True:
        import sys
        from gpuflow.access import AccessLog, report_of, watching
        modules = set(sys.modules)
        with watching():
            assert set(sys.modules) == modules and not {"h5py", "zarr", "netCDF4", "xarray"} & modules
            log = AccessLog.begin()
            import h5py
            h5py.File("a.h5", "w").close()
            report = report_of(log)
        print(report.input_files, len(report.output_files), type(h5py._hl.files.__loader__).__name__)
    """
    assert printed_by(script, tmp_path) == ["None", "1", "SourceFileLoader"]
