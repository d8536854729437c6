"""A store that several nodes share: their clocks differ, and NFS calls a removed file stale."""

import errno
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuflow.errors import StoreError
from gpuflow.store import StoreWriter, compact, compaction, live_runs, write_sealed
from gpuflow.store.journal import find_journals
from gpuflow.store.layout import Layout
from tests.clusters import wait_until
from tests.store.writing import attempt, process, statuses

WRITER_ELSEWHERE = """
    import socket
    writer_module.FIRST_SEAL_S = writer_module.LONGEST_SEAL_S = 1e9
    real_time, socket.gethostname = time.time, lambda: "another-node"
    time.time = lambda: real_time() + float(sys.argv[2])
    writer = StoreWriter(store, lambda message: None)
    writer.append("attempts", attempt(0))
    writer.begin(attempt(1))
    writer.flush()
    say("running")
    input()
    writer.append("attempts", attempt(1))
    writer.close()
"""


@contextmanager
def writer_elsewhere(store, skew_s=0):
    with process(WRITER_ELSEWHERE, store, skew_s) as child:
        child.stdout.readline()
        yield child
        child.communicate("\n", timeout=120)
    assert statuses(store) == {"run-0": "ok", "run-1": "ok"}
    assert pq.read_table(store / "v1" / "attempts").num_rows == 2


def let_an_hour_pass(monkeypatch):
    monkeypatch.setattr(Layout, "now", lambda _: time.time() + 3600)


@pytest.mark.parametrize(("writers_skew_s", "readers_skew_s"), [(-86_400, 0), (0, 86_400)])
def test_a_wrong_clock_does_not_make_a_writer_look_gone(store, monkeypatch, writers_skew_s, readers_skew_s):
    with writer_elsewhere(store, writers_skew_s), monkeypatch.context() as patch:
        real_time = time.time
        patch.setattr(time, "time", lambda: real_time() + readers_skew_s)
        assert (statuses(store), live_runs(store)) == ({"run-0": "ok"}, {"run"})
        with pytest.raises(StoreError, match="on another-node"):
            compact(store)


def test_compaction_sees_a_heartbeat_whatever_the_file_systems_clock_says(store, monkeypatch):
    def until_a_heartbeat(_):
        before = find_journals(Layout.at(store))[0].written_at
        wait_until(lambda: find_journals(Layout.at(store))[0].written_at != before)

    let_an_hour_pass(monkeypatch)
    monkeypatch.setattr(compaction, "time", SimpleNamespace(sleep=until_a_heartbeat))
    with writer_elsewhere(store), pytest.raises(StoreError, match="on another-node is writing"):
        compact(store)


def test_a_suspended_writer_takes_back_the_attempts_that_were_sealed_as_lost(store, monkeypatch):
    write_sealed(store, "other", {"events": [{"run_id": "other"}]})
    with writer_elsewhere(store) as child:
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        let_an_hour_pass(monkeypatch)
        for _ in range(2):
            compact(store)
        assert sorted(pq.read_table(store / "v1" / "attempts")["status"].to_pylist()) == ["lost", "ok"]
        child.send_signal(signal.SIGCONT)


def stale():
    return OSError(errno.ESTALE, os.strerror(errno.ESTALE))


@pytest.mark.parametrize("question", [statuses, live_runs])
@pytest.mark.parametrize("rotates", [True, False])
@pytest.mark.parametrize("call", ["read_bytes", "stat"])
@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_a_journal_that_goes_stale_is_read_all_the_same(store, monkeypatch, question, rotates, call, earlier_calls):
    writer = StoreWriter(store)
    writer.flush(seal=True)
    writer.begin(attempt(1))
    writer.append("attempts", attempt(0))
    writer.flush()
    expected, real, calls = question(store), getattr(Path, call), []

    def on_nfs(path, **options):
        if path.suffix == ".journal":
            calls.append(path)
            if len(calls) == earlier_calls + 1:
                writer.flush(seal=rotates)
                raise stale()
        return real(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, call, on_nfs)
        assert question(store) == expected
    writer.close()


def test_a_part_that_another_node_replaced_is_opened_again(store, monkeypatch):
    write_sealed(store, "part", {"attempts": [attempt(0)]})
    open_file, errors = pa.OSFile, [stale()]

    def on_nfs(path):
        if path.endswith(b"part.parquet") and errors:
            raise errors.pop()
        return open_file(path)

    monkeypatch.setattr(pa, "OSFile", on_nfs)
    assert statuses(store) == {"run-0": "ok"}
