import pytest

from gpuflow.cli import hints as module
from gpuflow.cli.hints import hints


def attempt(start_s, end_s, wait_reason=None, **extra):
    return {"ready_at": 1, "started_at": 1 + start_s, "ended_at": 1 + end_s, "wait_reason": wait_reason, "extra": extra}


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(module, "CPU_COUNT", 4)


def test_idle_gpus_are_counted():
    assert hints([attempt(0, 1)], 1) == hints([attempt(0, 1)], 0) == hints([], 4) == []
    (hint,) = hints([attempt(0, 1)], 4)
    assert "3 other GPUs stayed idle" in hint and "--devices all" in hint


def test_tasks_that_waited_for_the_process():
    (hint,) = hints([attempt(0, 10), attempt(10, 20, "opaque")], 1)
    assert "--workers-per-device" in hint
    assert not hints([attempt(0, 10), attempt(10, 20, "memory")], 1)
    assert not hints([attempt(0, 1), *[attempt(1, 2, "opaque")] * 20], 1)


@pytest.mark.parametrize(
    ("count", "extra", "is_hinted"),
    [
        (4, {"cpu_s": 5}, True),
        (4, {"cpu_s": 20}, False),  # each had a core
        (4, {"cpu_s": 0.1}, False),  # they waited for something else
        (4, {"cpu_s": 5, "cpu_wait_s": 15}, False),  # the node had no core to spare
        (1, {"cpu_s": 20}, False),
    ],
)
def test_tasks_that_took_turns_at_the_gil(count, extra, is_hinted):
    assert ["--devices N" in hint for hint in hints([attempt(0, 20, **extra)] * count, 0)] == [True] * is_hinted
