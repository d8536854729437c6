import pytest

import gpuflow
from gpuflow.errors import InputError


@pytest.mark.parametrize(
    ("name", "count"), [("n_workers", -1), ("n_workers", 0.5), ("threads_per_worker", 0), ("workers_per_device", "2")]
)
def test_a_bad_count_is_named(name, count):
    with pytest.raises(InputError, match=f"{name} must be a whole number"):
        gpuflow.local_cluster(**{name: count})
