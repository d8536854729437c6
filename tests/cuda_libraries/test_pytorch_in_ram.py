"""PyTorch on the CPU, whose tensors only the audit of RAM sees."""

import pytest

from tests.clusters import MB, host_client
from tests.unmetered import check_second_run, hold_tensor


def test_tensors_share_a_host_device_within_its_capacity(tmp_path):
    pytest.importorskip("torch")
    with host_client(processes=True) as client:
        check_second_run(client, tmp_path, hold_tensor, 60 * MB, least_bytes=55 * MB, capacity_bytes=200 * MB)
