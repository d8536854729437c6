"""Memory that is, or only seems to be, beyond the reach of spilling."""

import dask.array as da
import numpy as np
import pytest
from distributed import wait

from tests.clusters import MB, TIMEOUT_S, attached, results


@pytest.mark.parametrize("is_early", [False, True], ids=["during", "before"])
def test_chunks_that_came_with_the_graph_can_be_spilled(client, store, is_early):
    values = np.random.default_rng(0).random(MB)
    x = da.from_array(values, chunks=MB // 8)
    if is_early:
        wait(x := x.persist(), TIMEOUT_S)
    with attached(client, store, "3MB", probe_patience="100ms"):
        wait(x := x.persist(), TIMEOUT_S)
        assert results([client.compute((x + 1).max())]) == [values.max() + 1]
