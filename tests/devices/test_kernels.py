import sys

import pytest

from gpuflow.devices.occupancy import Multiprocessor, theoretical_occupancy
from gpuflow.records import KERNELS
from tests.devices.fake_libraries import Cupti

VOLTA = Multiprocessor(2048, 32, 65536, 96 * 1024, 0)
ADA = Multiprocessor(1536, 24, 65536, 100 * 1024, 1024)
HOPPER = Multiprocessor(2048, 32, 65536, 228 * 1024, 1024)


@pytest.mark.parametrize(
    ("limits", "threads", "registers", "shared_bytes", "warps"),
    [
        (HOPPER, 256, 32, 0, 64),
        (HOPPER, 32, 16, 0, 32),  # the number of blocks limits it
        (HOPPER, 256, 33, 0, 48),  # 33 registers take 40
        (HOPPER, 96, 72, 0, 27),  # seven warps fit in each quarter of the registers
        (HOPPER, 128, 32, 57 * 1024, 12),  # the reserved kilobyte costs the fourth block
        (HOPPER, 1024, 128, 0, 0),
        (VOLTA, 128, 32, 48 * 1024, 8),
        (ADA, 1024, 32, 0, 32),
        (ADA, 33, 0, 0, 48),
    ],
)
def test_theoretical_occupancy(limits, threads, registers, shared_bytes, warps):
    assert theoretical_occupancy(limits, threads, registers, shared_bytes) == warps / (limits.threads / 32)


def test_overlapping_tasks_each_get_their_own_kernels(fake):
    cupti = Cupti()
    backend = fake.open(kernels=True)
    cupti.launch("before any task")
    meter, end = fake.hold(lambda: [cupti.launch("stencil", registers=64) for _ in range(3)])
    _, second = fake.measure(lambda: (cupti.launch("sum", 128), cupti.launch("sum", 64, duration_ns=None)))
    end()
    (stencil,) = meter.close().kernels
    assert stencil.keys() <= set(KERNELS.names)
    assert (stencil["name"], stencil["launches"], stencil["duration_s"]) == ("stencil", 3, 3e-6)
    assert (stencil["grid"], stencil["block"], stencil["theoretical_occupancy"]) == ([10, 1, 1], [256, 1, 1], 0.5)
    assert [(row["block"][0], row["duration_s"]) for row in second.kernels] == [(128, 1e-6), (64, None)]
    assert (stencil["extra"]["may_be_incomplete"], second.kernels[0]["extra"]["may_be_incomplete"]) == (False, True)
    backend.close()
    assert not cupti.enabled and fake.warnings == []


def test_the_rows_of_one_attempt_are_bounded(fake):
    from gpuflow.devices.cuda.kernels import MAX_SHAPES

    cupti = Cupti()
    fake.open(kernels=True)
    rows = fake.measure(lambda: [cupti.launch(f"kernel{number}") for number in range(MAX_SHAPES + 5)])[1].kernels
    assert len(rows) == MAX_SHAPES and rows[0]["extra"]["may_be_incomplete"]


def test_the_profiler_is_left_alone_unless_asked_for(fake):
    cupti = Cupti()
    fake.open()
    assert fake.measure(lambda: cupti.launch("stencil"))[1].kernels == []
    assert not cupti.enabled


@pytest.mark.parametrize("failing", ["import", "activity_enable", "activity_flush_all"])
def test_a_missing_or_refused_profiler_warns_once(fake, failing):
    def refuse(*_):
        raise RuntimeError("CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED")

    if failing == "import":
        sys.modules["cupti"] = None
    else:
        setattr(Cupti(), failing, refuse)
    fake.open(kernels=True)
    assert [fake.measure(lambda: 7)[0] for _ in range(3)] == [7, 7, 7]
    (warning,) = fake.warnings
    assert ("gpuflow[cu13] brings it" if failing == "import" else "MULTIPLE_SUBSCRIBERS") in warning
