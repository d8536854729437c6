"""The host's overflow tier: NumPy's blocks in a mapped file."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpuflow.devices import LimitAction, open_backend
from tests.devices.lab import MB, TIMEOUT_S, about


@pytest.fixture
def backend(tmp_path):
    return open_backend("host", worker_name="w", warn=pytest.fail, overflow_folder=str(tmp_path))


def overflowing(backend, limit_bytes):
    return backend.meter(limit_bytes, lambda _: LimitAction.OVERFLOW)


def mappings_in(folder):
    return sum(str(folder) in line for line in Path("/proc/self/maps").read_text().splitlines())


def descriptors_in(folder):
    return [link for link in Path("/proc/self/fd").iterdir() if os.path.realpath(link).startswith(str(folder))]


def printed_by(script, folder):
    start = f"""if True:
        import os, resource, numpy as np
        from gpuflow.devices import LimitAction, open_backend
        backend = open_backend("host", worker_name="w", warn=print, overflow_folder={str(folder)!r})
        meter = backend.meter(0, lambda _: LimitAction.OVERFLOW)
    """
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_what_is_handed_over_is_no_longer_resident_in_whichever_tier(backend):
    meter = overflowing(backend, 4 * MB)
    large, small, kept = meter.run(lambda: (np.ones(5 * MB, "u1"), np.ones(2 * MB, "u1"), np.ones(MB, "u1")))
    meter.close()
    backend.adopt(received := np.ones(3 * MB, "u1"))
    backend.hand_over([large, small[::2], small, received, np.ones(MB, "u1")])
    assert backend.resident_bytes() == about(kept.nbytes)
    del large, small, received
    assert backend.resident_bytes() == about(kept.nbytes)


def test_one_block_overflows_and_the_next_that_fits_is_ordinary(backend, tmp_path):
    meter = overflowing(backend, 3 * MB)
    large, small = meter.run(lambda: (np.full(5 * MB, 7, "u1"), np.ones(2 * MB, "u1")))
    assert (meter.live_bytes, meter.overflow_bytes) == (2 * MB, 5 * MB)
    measured = meter.close()
    assert (measured.peak_bytes, measured.overflow_bytes, measured.overdrawn_bytes) == (about(7 * MB), 5 * MB, 0)
    assert max(held for _, held in measured.usage) == measured.peak_bytes and not measured.peak_is_lower_bound
    backend.adopt((large, small))
    assert (backend.resident_bytes(), large.sum(), large.ctypes.data % 16) == (2 * MB, 35 * MB, 0)
    assert (mappings_in(tmp_path), list(tmp_path.iterdir())) == (1, [])
    del large
    assert (meter.overflow_bytes, mappings_in(tmp_path), descriptors_in(tmp_path)) == (0, 0, [])


def test_a_resized_block_moves_between_the_tiers_with_its_contents(backend):
    meter = overflowing(backend, 2 * MB)

    def task():
        values, seen = np.full(MB, 3, "u1"), []
        for size, limit in [(4 * MB, 2 * MB), (4 * MB + 8, 2 * MB), (9 * MB, 0), (3 * MB, 0), (5 * MB, 6 * MB)]:
            meter.set_limit(limit)
            values.resize(size, refcheck=False)
            seen.append((meter.live_bytes, meter.overflow_bytes))
        return values, seen

    values, seen = meter.run(task)
    assert seen == [(0, 4 * MB), (0, 4 * MB + 8), (0, 9 * MB), (0, 3 * MB), (5 * MB, 0)]
    assert (values.sum(), meter.close().peak_bytes) == (3 * MB, 9 * MB)


def test_random_blocks_never_overlap_and_zeros_are_zero(backend, tmp_path):
    def task(random):
        held = {}
        for step in range(3000):
            values = np.zeros(int(2 ** random.uniform(0, 20)), "u1")
            assert not values.any()
            values[:] = step % 255 + 1
            old, mark = held.get(slot := random.integers(60), (values, values[0]))
            assert old.min() == old.max() == mark
            held[slot] = values, values[0]

    meter, random = overflowing(backend, 0), np.random.default_rng(0)
    meter.run(lambda: task(random))
    assert (meter.overflow_bytes, mappings_in(tmp_path)) == (0, 0)


def test_libraries_give_the_same_results_when_everything_overflows(backend):
    given = np.random.default_rng(0).integers(500, size=(5000, 3))

    def work():
        frame = pd.DataFrame(given)
        return np.r_[frame[0].value_counts(), frame.groupby(1).sum()[2], np.fromiter(iter(given.ravel()), float)]

    np.testing.assert_array_equal(overflowing(backend, 0).run(work), work())


def test_very_many_small_blocks_take_few_mappings_and_one_descriptor(backend, tmp_path):
    meter = overflowing(backend, 0)
    arrays = meter.run(lambda: [np.empty(100 + index % 3 * 100, "u1") for index in range(200_000)])
    assert meter.overflow_bytes == sum(map(len, arrays))
    assert mappings_in(tmp_path) < 200 and len(descriptors_in(tmp_path)) == 1


def test_freed_blocks_give_their_disk_back(backend, tmp_path):
    arrays = overflowing(backend, 0).run(lambda: [np.empty(20 * MB, "u1"), np.empty(MB, "u1")])
    (file,) = descriptors_in(tmp_path)
    assert file.stat().st_blocks * 512 > 21 * MB
    del arrays[0]
    assert file.stat().st_blocks * 512 < 2 * MB


def test_without_room_on_disk_an_allocation_fails_and_a_resize_overdraws(tmp_path):
    script = """
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 * 10**6, 4 * 10**6))

        def task():
            values = np.ones(10**6, "u1")
            try:
                np.ones(10**7, "u1")
            except MemoryError:
                values.resize(10**7, refcheck=False)
                return values

        values = meter.run(task)
        print(values.sum(), meter.live_bytes, meter.overflow_bytes)
    """
    assert printed_by(script, tmp_path) == ["1000000", "10000000", "0"]


def test_a_folder_that_is_gone_is_a_memory_error(backend, tmp_path):
    tmp_path.rmdir()
    with pytest.raises(MemoryError):
        overflowing(backend, 0).run(lambda: np.empty(MB))


def test_parent_and_forked_child_do_not_see_each_others_writes(tmp_path):
    script = """
        def task():
            mine, yours, freed = np.ones(10**5), np.ones(10**5), np.ones(10**5)
            wait, go = os.pipe()
            if not (pid := os.fork()):
                os.read(wait, 1)
                yours[:] = 5
                os._exit(int(mine.max() + freed.max() + freed.min()))
            mine[:] = 9
            del freed
            later = np.full(10**5, 8.0)
            os.write(go, b"!")
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), yours.max(), mine.min(), later.min())

        meter.run(task)
    """
    assert printed_by(script, tmp_path) == ["3", "1.0", "9.0", "8.0"]
