import errno
import fcntl
import os
import shutil
import signal
import stat
import threading
from contextlib import ExitStack
from itertools import takewhile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuflow.errors import GpuflowWarning, StoreError
from gpuflow.store import StoreWriter, compact, live_runs, read, recent_attempts, write_sealed
from gpuflow.store import writer as writer_module
from tests.store.writing import attempt, contents, finish, killed_at_each_step, process, statuses

BUSY_WRITER = """
    writer_module.SEAL_BYTES = 20_000
    writer, run = StoreWriter(store), sys.argv[2]
    writer.begin(attempt(-1, run))
    for number in range(int(sys.argv[3])):
        writer.begin(attempt(number, run))
        writer.append("attempts", attempt(number, run))
        if number % 10 == 9:
            writer.flush()
            say(number)
    writer.close()
"""


def sealed_count(store):
    return pq.read_table(store / "v1" / "attempts").num_rows


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_writer_keeps_what_it_flushed_and_its_running_attempts_are_lost(store, ending):
    with process(BUSY_WRITER, store, "run", 10**9) as child:
        while int(child.stdout.readline()) < 200:
            pass
        assert live_runs(store) == {"run"}
        assert "run--1" not in statuses(store)
        child.send_signal(ending)
        assert child.wait(60) == -ending
        flushed = max(map(int, ["209", *child.stdout.read().split()]))
    seen = statuses(store)
    assert seen["run--1"] == "lost"
    assert all(seen[f"run-{number}"] == "ok" for number in range(flushed + 1))
    assert live_runs(store) == set()

    StoreWriter(store).close()
    assert (statuses(store), sealed_count(store), os.listdir(store / "journal")) == (seen, len(seen), [])


def test_an_idle_run_is_live_after_its_rows_are_sealed(store):
    writer = StoreWriter(store)
    writer.append("runs", {"run_id": "run"})
    writer.flush(seal=True)
    assert live_runs(store) == {"run"}
    writer.close()
    assert live_runs(store) == set()


def test_rows_reach_the_disk_without_a_flush(store):
    code = """
        from gpuflow.store import read
        writer = StoreWriter(store)
        writer.append("attempts", attempt(1))
        while not len(read(store)):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert finish(code, store)[0] == -signal.SIGKILL
    assert statuses(store) == {"run-1": "ok"}


def test_a_kill_at_any_step_of_sealing_doubles_and_loses_nothing(tmp_path):
    code = """
        writer = StoreWriter(store)
        writer.begin(attempt(2))
        writer.append("attempts", attempt(1))
        writer.append("events", {"run_id": "run", "event": "spill"})
        writer.flush()
        die_at_step(step)
        writer.flush(seal=True)
        writer.close()
    """
    stores = killed_at_each_step(code, tmp_path)
    for store in stores:
        for _ in ("as it was left", "after recovery"):
            assert statuses(store) == {"run-1": "ok", "run-2": "lost"}
            assert len(read(store, "events")) == 1
            StoreWriter(store).close()
        assert sealed_count(store) == 2
    assert len(stores) > 5


def test_an_interpreter_that_exits_seals_its_records(store):
    assert finish("w = StoreWriter(store); w.begin(attempt(2)); w.append('attempts', attempt(1))", store)[0] == 0
    assert (statuses(store), sealed_count(store)) == ({"run-1": "ok", "run-2": "lost"}, 2)


def test_several_processes_write_at_once_while_one_reads(store):
    with ExitStack() as stack:
        children = [stack.enter_context(process(BUSY_WRITER, store, run, 300)) for run in "abc"]
        children[0].stdout.readline()
        before = {}
        while any(child.poll() is None for child in children):
            now = statuses(store)
            assert before.items() <= now.items()
            before = now
        assert [child.returncode for child in children] == [0, 0, 0]
    expected = {f"{run}-{number}": "ok" if number >= 0 else "lost" for run in "abc" for number in range(-1, 300)}
    assert (statuses(store), sealed_count(store)) == (expected, 903)


def test_writers_that_recover_the_same_journal_seal_it_once(store):
    code = "w = StoreWriter(store); w.begin(attempt(2)); w.append('attempts', attempt(1)); w.flush(); os._exit(0)"
    finish(code, store)
    warnings = []
    threads = [threading.Thread(target=lambda: StoreWriter(store, warnings.append).close()) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert (statuses(store), sealed_count(store), warnings) == ({"run-1": "ok", "run-2": "lost"}, 2, [])


def test_a_disk_that_fills_up_warns_once_and_catches_up_when_there_is_room(store):
    """The kernel refuses the writes, in the middle of a frame."""
    code = """
        import resource
        writer = StoreWriter(store, say)
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, most))
        for number in range(50):
            writer.append("attempts", attempt(number))
            writer.flush(seal=number % 10 == 0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        writer.close()
    """
    exit_code, warnings = finish(code, store)
    assert (exit_code, warnings) == (0, [f"cannot write to the store {store}: File too large; the run goes on"])
    assert len(statuses(store)) == sealed_count(store) == 50
    assert os.listdir(store / "staging") == []


def test_a_disk_that_stays_full_bounds_memory_and_keeps_the_earlier_records(store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    warnings = []
    writer = StoreWriter(store, warnings.append)
    writer.append("attempts", attempt(0))
    writer.flush(seal=True)
    monkeypatch.setattr(writer_module, "MAX_PENDING_BYTES", 20_000)
    monkeypatch.setattr(os, "fsync", full)
    for number in range(1, 20):
        writer.append("attempts", attempt(number))
        writer.flush()
    writer.close()
    assert len(warnings) == 3 and "No space left" in warnings[0] and "dropped" in warnings[1]
    assert warnings[2].startswith("19 of this run's records are lost")
    assert statuses(store) == {"run-0": "ok"}


@pytest.mark.parametrize("unwritten", [0, 3])
def test_a_disk_that_is_full_at_close_tells_the_loss_and_leaves_no_run_open(store, unwritten):
    code = """
        import resource
        writer = StoreWriter(store, say)
        writer.append("attempts", attempt(0))
        writer.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        for number in range(int(sys.argv[2])):
            writer.append("attempts", attempt(number + 1))
        writer.close()
        say("closed")
        input()
    """
    with process(code, store, unwritten) as child:
        said = list(takewhile(lambda line: line != "closed\n", child.stdout))
        assert "File too large" in said[0]
        assert [line[:33] for line in said[1:]] == ["3 of this run's records are lost:"] * bool(unwritten)
        assert live_runs(store) == set()
        assert compact(store).journals_sealed == 1
        assert child.poll() is None
    assert (statuses(store), sealed_count(store)) == ({"run-0": "ok"}, 1)


def test_a_new_store_is_private_and_a_folder_that_exists_keeps_its_mode(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o775)
    for name, mode in (("new", 0o700), ("shared", 0o775)):
        StoreWriter(tmp_path / name).close()
        assert (tmp_path / name).stat().st_mode & 0o777 == mode


def test_a_file_system_without_locks_or_folder_syncs_will_do(store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    sync = os.fsync
    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, refuse)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "fsync", lambda fd: refuse() if stat.S_ISDIR(os.fstat(fd).st_mode) else sync(fd))
    warnings = []
    for number in range(2):
        writer = StoreWriter(store, warnings.append)
        writer.append("attempts", attempt(number))
        writer.close()
    compact(store)
    assert (len(statuses(store)), warnings) == (2, [])


def test_recording_goes_on_when_the_store_is_removed(store):
    warnings = []
    writer = StoreWriter(store, warnings.append)
    writer.flush(seal=True)
    shutil.rmtree(store)
    writer.append("attempts", attempt(1))
    writer.close()
    assert statuses(store) == {"run-1": "ok"}
    assert len(warnings) == 1 and "was removed" in warnings[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: bytes(len(data)),
        lambda data: data[:4] + bytes(byte ^ 1 for byte in data[4:2000]) + data[2000:],
    ],
    ids=["empty", "cut", "zeros", "flipped"],
)
def test_a_damaged_part_is_skipped_with_a_warning_and_compaction_sets_it_aside(store, damage):
    for number in range(3):
        write_sealed(store, f"part{number}", {"attempts": [attempt(number)]})
    part = store / "v1" / "attempts" / "part1.parquet"
    part.write_bytes(damaged := damage(part.read_bytes()))
    with pytest.warns(GpuflowWarning, match="part1.parquet is damaged"):
        assert read(store)["attempt_id"].to_pylist() == ["run-0", "run-2"]
    with pytest.warns(GpuflowWarning, match="part1.parquet is damaged"):
        assert len(recent_attempts(store, per_kind=9).rows("host", "blur")) == 2
    with pytest.warns(GpuflowWarning, match="it is now"):
        compact(store)
    assert sealed_count(store) == 2
    assert [path.read_bytes() for path in (store / "damaged").iterdir()] == [damaged]


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EMFILE, errno.EIO])
def test_a_part_that_the_system_fails_to_open_is_not_taken_for_damaged(store, monkeypatch, code):
    for number in range(2):
        write_sealed(store, f"part{number}", {"attempts": [attempt(number)]})
    open_file = pa.OSFile

    def failing(path):
        if path.endswith(b"part1.parquet"):
            raise OSError(code, "failed to open")
        return open_file(path)

    with monkeypatch.context() as patch:
        patch.setattr(pa, "OSFile", failing)
        with pytest.warns(GpuflowWarning, match=f"part1.parquet was skipped: {os.strerror(code)}"):
            assert list(statuses(store)) == ["run-0"]
        with pytest.raises(StoreError, match=os.strerror(code)):
            compact(store)
    assert list(statuses(store)) == ["run-0", "run-1"]


def test_a_link_to_a_missing_part_does_not_hide_the_rest(store):
    write_sealed(store, "part", {"attempts": [attempt(0)]})
    (store / "v1" / "attempts" / "link.parquet").symlink_to("not-fetched")
    with pytest.warns(GpuflowWarning, match="link.parquet was skipped"):
        assert list(statuses(store)) == ["run-0"]


def test_a_journal_that_cannot_be_opened_does_not_hide_the_rest(store):
    write_sealed(store, "part", {"attempts": [attempt(1)]})
    (store / "journal" / "other-000001.journal").mkdir()
    with pytest.warns(GpuflowWarning, match="other-000001.journal was skipped"):
        assert len(read(store)) == 1
    assert live_runs(store) == set()


EVERY_USE = {
    "write": StoreWriter,
    "import": lambda store: write_sealed(store, "part", {"attempts": [attempt(1)]}),
    "read": read,
    "history": lambda store: recent_attempts(store, per_kind=1),
    "compact": compact,
}


@pytest.mark.parametrize("use", EVERY_USE)
def test_a_newer_format_is_refused_and_left_untouched(store, use):
    write_sealed(store, "old", {"attempts": [attempt(0)]})
    (store / "v2").mkdir()
    (store / "journal" / "newer-000001.journal").write_bytes(b"of another kind")
    before = contents(store)
    with pytest.raises(StoreError, match=r"has format 2.*upgrade gpuflow"):
        EVERY_USE[use](store)
    assert contents(store) == before


@pytest.mark.parametrize("use", EVERY_USE)
@pytest.mark.parametrize("path", ["file", "file/store"])
def test_a_store_that_cannot_be_a_folder_gives_one_line(tmp_path, path, use):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=f"^[^\n]*{tmp_path / path}[^\n]*(folder|directory)$"):
        EVERY_USE[use](tmp_path / path)


def test_a_read_only_store_can_be_read_and_says_why_it_cannot_be_written(store, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    write_sealed(store, "part", {"attempts": [attempt(1)]})
    monkeypatch.setattr(os, "open", read_only)  # Permissions would not stop root.
    assert len(read(store)) == 1
    with pytest.raises(StoreError, match=f"^cannot write to the store {store}: Read-only file system$"):
        StoreWriter(store)
