"""The choice of bytes to copy for strided arrays, with RAM in the device's place."""

import pickle
from itertools import combinations
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow.devices.pickling import views
from gpuflow.devices.pickling.blocks import Blocks

MEMORY = np.random.default_rng(0).integers(256, size=960, dtype="u1")


@st.composite
def arrays(draw):
    array = MEMORY.view(draw(st.sampled_from(["u1", "u2", "u8"]))).reshape(4, 6, -1)
    array = array.transpose(draw(st.permutations(range(3))))
    array = array[tuple(draw(st.slices(n)) for n in array.shape)]
    return np.broadcast_to(array, (draw(st.integers(1, 3)), *array.shape))


def view_of(array):
    return views.View("memory", array.ctypes.data - MEMORY.ctypes.data, array.shape, array.strides, array.itemsize)


def read(start, stop):
    assert 0 <= start < stop <= MEMORY.size
    return MEMORY[start:stop]


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.lists(arrays(), min_size=1, max_size=4), st.sampled_from([16, 2**25]))
def test_views_come_back_equal_aligned_and_aliased_as_they_were(originals, staging_bytes):
    blocks = Blocks(map(view_of, originals))
    with patch.object(views, "_STAGING_BYTES", staging_bytes):
        places = pickle.loads(pickle.dumps([blocks.place(view_of(each), read, np.copy) for each in originals]))
    pairs = [(each, np.ndarray(each.shape, each.dtype, *place)) for each, place in zip(originals, places, strict=True)]
    assert all(np.array_equal(original, back) and back.flags.aligned for original, back in pairs)
    aliases = [[np.shares_memory(*both) for both in zip(*two, strict=True)] for two in combinations(pairs, 2)]
    assert all(before == after for before, after in aliases)
    if not any(before for before, _ in aliases):
        taken_bytes = sum({id(place.block): place.block.size for place in places}.values())
        assert taken_bytes <= sum(view_of(each).size_bytes + 15 for each in originals)
