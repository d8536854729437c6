import pytest

from gpuflow.store import compaction
from gpuflow.store import writer as writer_module


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def seal_only_on_request(monkeypatch):
    monkeypatch.setattr(writer_module, "FIRST_SEAL_S", 1e9)
    monkeypatch.setattr(writer_module, "LONGEST_SEAL_S", 1e9)


@pytest.fixture(autouse=True)
def watch_silent_writers_briefly(monkeypatch):
    monkeypatch.setattr(compaction, "WATCH_S", 0)
