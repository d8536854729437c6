"""Whatever a task's key, path or error holds reaches the scheduler and the store."""

import os

import pytest

from tests.clusters import attached, host_client, results, rows

LATIN_1_NAME = os.fsdecode(b"caf\xe9.dat")


def copy(path):
    with open(path) as source, open(f"{path}.copy", "w") as target:
        target.write(source.read())
    return f"{path}.copy".encode(errors="surrogateescape")


@pytest.mark.parametrize("mode", ["place", "record"])
def test_a_file_name_that_is_not_utf8_removes_no_worker(store, tmp_path, mode):
    (path := tmp_path / LATIN_1_NAME).write_text("abc")
    with host_client(processes=True) as client:
        workers = client.nthreads()
        with attached(client, store, mode=mode):
            assert results([client.submit(copy, str(path))]) == [os.fsencode(path) + b".copy"]
        assert client.nthreads() == workers
    (row,) = rows(store)
    assert row["status"] == "ok" and len(row["input_files"]) == 1


def test_keys_with_equal_hashes_are_numbered_apart(client, store):
    with attached(client, store):
        results([client.submit(abs, number, key=("k", number)) for number in (-1, -2)])
    assert [row["attempt"] for row in rows(store)] == [1, 1]
