"""A folder that many tasks name is walked once, until something may have changed it."""

import os
import subprocess

import pytest

from gpuflow.access import AccessLog, folders, report_of


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_LIFETIME", 10**9)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a").write_bytes(bytes(5))
    return tmp_path


def recorded_size(folder, waited_s, work=lambda: None):
    """Nothing is watched here, as with a library that gpuflow does not know."""
    log = AccessLog.begin([str(folder)], waited_s)
    work()
    report = report_of(log)
    [row] = report.input_files or report.output_files
    return row["size"]


def test_tasks_that_were_ready_together_share_a_walk(data, monkeypatch):
    walks, scandir = [], os.scandir
    monkeypatch.setattr(folders, "_count_writes", lambda: (0, 0))  # other threads of this process may write
    monkeypatch.setattr(os, "scandir", lambda path: walks.append(path) or scandir(path))
    assert [recorded_size(data, 3600) for _ in range(20)] == [5] * 20
    assert walks.count(str(data)) == 1


def test_a_task_that_became_ready_later_sees_what_another_process_changed(data, monkeypatch):
    monkeypatch.setattr(folders, "_count_writes", lambda: (0, 0))
    assert recorded_size(data, 3600) == 5
    (data / "inner" / "a").write_bytes(bytes(9))
    assert recorded_size(data, 0) == 9


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.write_bytes(bytes(9)),
        lambda file: subprocess.run(["truncate", "-s", "9", file], check=True, timeout=60),
    ],
    ids=["itself", "through a program"],
)
def test_what_a_task_changes_deep_in_the_folder_is_seen(data, change):
    assert recorded_size(data, 3600) == 5
    assert recorded_size(data, 3600, lambda: change(data / "inner" / "a")) == 9


def test_a_change_that_leaves_no_sign_is_seen_once_the_walk_has_expired(data, monkeypatch):
    monkeypatch.setattr(folders, "_count_writes", lambda: (0, 0))
    monkeypatch.setattr(folders, "_LIFETIME", 0)
    assert recorded_size(data, 3600) == 5
    assert recorded_size(data, 3600, lambda: os.truncate(data / "inner" / "a", 9)) == 9


def test_where_writes_are_not_counted_every_task_has_its_own_walk(data, monkeypatch):
    monkeypatch.setattr(folders, "_count_writes", lambda: None)
    assert recorded_size(data, 3600) == 5
    (data / "inner" / "a").write_bytes(bytes(9))
    assert recorded_size(data, 3600) == 9
