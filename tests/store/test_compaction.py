import itertools
import os
import shutil

import pyarrow.parquet as pq
import pytest

from gpuflow.errors import StoreError
from gpuflow.store import StoreWriter, compact, compaction, parts, read, write_sealed
from tests.store.writing import attempt, contents, killed_at_each_step, process, statuses


def fill(store, numbers):
    for number in numbers:
        assert write_sealed(store, f"part{number}", {"attempts": [attempt(number)]})


def sealed_peaks(store):
    return sorted(pq.read_table(store / "v1" / "attempts")["peak_bytes"].to_pylist())


def test_compaction_keeps_the_rows_and_remembers_the_names_of_the_parts(store):
    for numbers in (range(3), range(3, 6)):
        fill(store, numbers)
        before = read(store)
        compact(store)
        assert read(store).equals(before)
        assert len(os.listdir(store / "v1" / "attempts")) == 2  # with the one that has no rows
    assert len(os.listdir(store / "replaced")) == 1
    shutil.rmtree(store / "replaced")
    assert not write_sealed(store, "part0", {"attempts": [attempt(0)]})
    assert sealed_peaks(store) == list(range(6))


def test_compaction_refuses_beside_a_live_writer_and_changes_nothing(store):
    fill(store, range(3))
    with process("writer = StoreWriter(store); say('ready'); input()", store) as child:
        child.stdout.readline()
        before = contents(store / "v1")
        with pytest.raises(StoreError, match=f"process {child.pid} on .* is writing"):
            compact(store)
        assert contents(store / "v1") == before


def test_compaction_gives_way_to_a_run_that_starts_while_it_merges(store, monkeypatch):
    fill(store, range(3))
    merge, writers = compaction._full_row_groups, []
    monkeypatch.setattr(compaction, "_full_row_groups", lambda *a: writers.append(StoreWriter(store)) or merge(*a))
    with pytest.raises(StoreError, match="a run began"):
        compact(store)
    writers[0].append("attempts", attempt(3))
    writers[0].close()
    assert sealed_peaks(store) == [0, 1, 2, 3]


def test_a_part_that_arrives_just_before_the_swap_is_never_out_of_sight(store, monkeypatch):
    fill(store, range(3))
    move, seen = compaction.move, []

    def move_between_a_write_and_a_read(source, target):
        fill(store, [3])
        move(source, target)
        seen.append(len(statuses(store)))

    monkeypatch.setattr(compaction, "move", move_between_a_write_and_a_read)
    compact(store)
    assert (seen, sealed_peaks(store)) == ([4], [0, 1, 2, 3])


def test_a_reader_starts_again_when_compaction_moves_its_files(store, monkeypatch):
    fill(store, range(3))
    calls = itertools.count()

    def open_late(path, table):
        if next(calls) == 2:
            compact(store)
        return parts.open_part(path, table)

    monkeypatch.setattr("gpuflow.store.reading.open_part", open_late)
    assert len(statuses(store)) == 3


def test_a_kill_at_any_step_of_compaction_doubles_and_loses_nothing(tmp_path):
    original = tmp_path / "original"
    fill(original, range(3))
    code = f"import shutil; shutil.copytree({str(original)!r}, store); die_at_step(step); compact(store)"
    stores = killed_at_each_step(code, tmp_path)
    for store in stores:
        assert len(statuses(store)) == 3
        fill(store, [3])
        assert sealed_peaks(store) == [0, 1, 2, 3]
        compact(store)
        assert sealed_peaks(store) == [0, 1, 2, 3]
    assert len(stores) > 4


def test_an_interrupted_import_is_completed_after_a_compaction(store):
    tables = {"runs": [{"run_id": "run"}], "attempts": [attempt(1)]}
    write_sealed(store, "other", {"runs": [{"run_id": "other"}]})
    write_sealed(store, "run", {"runs": tables["runs"]})
    compact(store)
    assert write_sealed(store, "run", tables)
    assert (len(read(store, "runs")), len(read(store))) == (2, 1)
