"""Random graphs near capacity give under gpuflow what they give on stock Dask."""

import pytest

from benchmarks.differential.comparison import compare
from tests.clusters import host_client
from tests.cuda.clusters import fake_client
from tests.fake_gpu import Machine

pytestmark = pytest.mark.filterwarnings("ignore:task .* is running slowly")


def assert_same(comparison):
    assert (comparison.differing_seeds, comparison.repeat_count) == ([], 0)
    assert comparison.overflow_count, "no graph came near the capacity"


@pytest.mark.parametrize("workers", [1, 2])
def test_on_the_host(tmp_path, workers):
    with host_client(workers, processes=True) as client:
        assert_same(compare(client, range(100 * workers, 100 * workers + 12), tmp_path, "host"))


def test_on_a_fake_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_IDLE", "1")
    with fake_client(Machine.create(tmp_path / "machine"), threads=8) as client:
        assert_same(compare(client, range(12), tmp_path, "cuda"))
