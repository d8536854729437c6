"""Journals that are torn, zero-filled or damaged at random. `FUZZ_EXAMPLES=100000 pytest` fuzzes for longer."""

import dataclasses
import os
import time
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow.errors import GpuflowWarning, StoreError
from gpuflow.store import StoreWriter, compact, journal, live_runs
from gpuflow.store.conversion import to_batch, to_table
from gpuflow.store.journal import Owner
from gpuflow.store.layout import Layout
from tests.store.writing import attempt, statuses

FUZZ = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)), deadline=None, derandomize=True, database=None)
DEAD = dataclasses.replace(Owner.this_process(), start_ticks="0")
ELSEWHERE = dataclasses.replace(DEAD, host="another-node")
ROWS = [attempt(n, features={"n": n}, usage=[{"t_s": 0.0, "bytes": n}], dependencies=["a"] * n) for n in range(4)]
BATCHES = [to_batch("attempts", [row], pytest.fail) for row in ROWS]
FRAMES = [journal.encode_frame(journal.OWNER, DEAD.encode()), *(journal.encode_batch("attempts", b) for b in BATCHES)]
JOURNAL = b"".join(FRAMES)


def leave_journal(store, data):
    StoreWriter(store).close()
    (store / "journal" / "earlier-000001.journal").write_bytes(data)


def test_every_cut_leaves_the_frames_before_it():
    ends = [len(b"".join(FRAMES[: count + 2])) for count in range(len(BATCHES))]
    for cut in {*range(0, len(JOURNAL), 37), *(end + off for end in ends for off in range(-2, 14))}:
        for tail in (b"", bytes(4096)):
            kept = journal.decode_segment(JOURNAL[:cut] + tail).batches["attempts"]
            whole = sum((JOURNAL[:cut] + tail).startswith(JOURNAL[:end]) for end in ends)
            assert kept == BATCHES[:whole]


@pytest.mark.parametrize("tail", [b"", bytes(5000)], ids=["torn", "zero-filled"])
def test_a_torn_tail_is_no_cause_for_a_warning(store, tail):
    leave_journal(store, JOURNAL[: -len(FRAMES[-1]) // 2] + tail)
    with warnings.catch_warnings(action="error"):
        assert list(statuses(store)) == ["run-0", "run-1", "run-2"]
        assert compact(store).journals_sealed == 1
        assert list(statuses(store)) == ["run-0", "run-1", "run-2"]


def test_the_frames_after_a_hole_are_kept_and_the_journal_is_set_aside(store):
    leave_journal(store, JOURNAL.replace(FRAMES[2], bytes(len(FRAMES[2]))))
    with pytest.warns(GpuflowWarning, match="some of its records are missing"):
        assert list(statuses(store)) == ["run-0", "run-2", "run-3"]
    said = []
    StoreWriter(store, said.append).close()
    assert len(said) == len(os.listdir(store / "damaged")) == 1
    assert list(statuses(store)) == ["run-0", "run-2", "run-3"]


def test_a_journal_of_zeros_is_set_aside_once_it_is_old(store):
    leave_journal(store, bytes(8192))
    os.utime(store / "journal" / "earlier-000001.journal", (0, 0))
    with pytest.warns(GpuflowWarning, match="a journal was damaged"):
        compact(store)
    assert (statuses(store), os.listdir(store / "journal")) == ({}, [])


def test_a_writer_on_another_node_is_judged_by_its_silence(store, monkeypatch):
    now = time.time()
    monkeypatch.setattr(Layout, "now", lambda _: now)
    leave_journal(
        store, journal.encode_frame(journal.OWNER, ELSEWHERE.encode()) + journal.encode_batch("begun", BATCHES[0])
    )
    assert (statuses(store), live_runs(store)) == ({}, {"run"})
    now += 100
    assert (statuses(store), live_runs(store)) == ({"run-0": "lost"}, set())
    StoreWriter(store).close()
    with pytest.raises(StoreError, match=r"on another-node .* may still be running"):
        compact(store)
    now += 300
    assert compact(store).journals_sealed == 1
    assert statuses(store) == {"run-0": "lost"}


_FILLINGS = st.binary(max_size=24) | st.integers(0, 5000).map(bytes) | st.sampled_from([b"\xffGF1", b"\xff" * 12])
_EDITS = st.lists(st.tuples(st.integers(0, len(JOURNAL)), st.integers(0, 64), _FILLINGS), max_size=5)


def edited(data, edits):
    for position, length, filling in edits:
        start = position % (len(data) + 1)
        data = data[:start] + filling + data[start + length :]
    return data


@FUZZ
@given(_EDITS)
def test_a_damaged_journal_gives_exactly_its_intact_frames(edits):
    data = edited(JOURNAL, edits)
    intact = [batch for batch, frame in zip(BATCHES, FRAMES[1:], strict=True) if frame in data]
    assert journal.decode_segment(data).batches["attempts"] == intact


@FUZZ
@given(st.sampled_from(["attempts", "events", journal.BEGUN, journal.OWNER, "unknown"]), st.booleans(), st.data())
def test_a_frame_with_a_right_checksum_and_wrong_contents_raises_nothing(topic, is_batch, data):
    payload = bytearray(BATCHES[3].serialize().to_pybytes() if is_batch else DEAD.encode())
    for position, byte in data.draw(st.lists(st.tuples(st.integers(0, len(payload) - 1), st.integers(0, 255)))):
        payload[position] = byte
    found = journal.decode_segment(journal.encode_frame(topic, bytes(payload)) + FRAMES[1])
    assert to_table("attempts", found.batches["attempts"])["attempt_id"][-1].as_py() == "run-0"
    assert found.owner is None or found.owner.is_running() in (True, False, None)
