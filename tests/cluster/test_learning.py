"""What the live models make of attempts whose peak is unknown, or was measured on another back end."""

from contextlib import closing

import pytest

from gpuflow.cluster.calibrated import Calibrations
from gpuflow.cluster.task import Job
from gpuflow.cluster.learning import Learning
from gpuflow.cluster.protocol import Outcome
from gpuflow.placement import Device
from gpuflow.tasks import Description, Kind

GPU, HOST = Device("gpu", 10**9, "cuda"), Device("worker", 10**9, "host")


@pytest.fixture
def learning():
    calibrated = Calibrated(None, lambda: 1e9, pytest.fail)
    with closing(Learning(None, 0.01, calibrated, on_learned=lambda: None, warn=pytest.fail)) as learning:
        yield learning


def job():
    description = Description(Kind("kind", "1", "function", None), {})
    return Job("key", "kind", description=description, ready_at=0, dependencies=[], dependency_bytes=0)


def observe(learning, device, status, peak_bytes):
    outcome = Outcome(*[None] * len(Outcome._fields))._replace(status=status, peak_bytes=peak_bytes)
    learning.observe(job(), device.backend, outcome, 1.0, None)


def test_a_host_figure_never_informs_a_gpu(learning):
    observe(learning, HOST, "ok", 10**6)
    assert learning.estimate(job(), HOST).upper_bytes >= 10**6
    assert learning.estimate(job(), GPU) is None


def test_an_unmeasurable_kind_stops_sharing_once_it_runs_out_of_memory(learning):
    observe(learning, GPU, "ok", None)
    assert learning.estimate(job(), GPU) is not None
    observe(learning, GPU, "oom", None)
    observe(learning, GPU, "ok", None)
    assert learning.estimate(job(), GPU).is_unmeasurable
