"""No control code from a store, a file or an argument reaches the terminal."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from gpuflow.cli import main
from gpuflow.store import write_sealed

CODES = "\x1b]0;title\x07\x9b2J"


@pytest.fixture
def hostile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = dict.fromkeys(("key", "kind", "function", "error", "device_id", "wait_reason"), f"f{CODES}")
    attempt = {"attempt_id": "a", "status": "ok", "backend": "host", "peak_bytes": 1, "duration_s": 1.0, **texts}
    tables = {
        "runs": {"name": CODES, "command": [CODES]},
        "attempts": {**attempt, "features": {CODES: CODES}, "started_at": 1.0, "ended_at": 2.0},
        "kernels": {"name": CODES},
    }
    write_sealed("gpuflow-store", "part", {name: [{"run_id": f"r{CODES}", **row}] for name, row in tables.items()})
    (tmp_path / "gpuflow-store" / "v1" / "events" / f"{CODES}.parquet").touch()
    (tmp_path / f"{CODES}.csv").write_text(f"kind,peak_mb\na,{CODES}\n")


@pytest.mark.parametrize(
    "arguments",
    [
        *([command] for command in ("runs", "show", "explain", "lineage", "diff", "kernels", "predict", "compact")),
        *([command, "nothing"] for command in ("explain", "lineage", "diff", "predict")),
        *([command, CODES] for command in ("runs", "explain", "predict", "import", "run")),
        *(["show", option, CODES] for option in ("--run", "--store")),
        ["predict", "f", f"x{CODES}=1"],
        ["simulate", "--capacity", "1GB"],
        ["import", f"{CODES}.csv"],
        ["export", "-o", f"out{CODES}.csv"],
        ["show", f"--{CODES}"],
        [f"--{CODES}"],
        [CODES],
    ],
    ids=ascii,
)
@pytest.mark.filterwarnings("always::gpuflow.errors.GpuflowWarning")
def test_no_line_holds_one(hostile, arguments):
    result = CliRunner().invoke(main, arguments, color=True, catch_exceptions=False)
    assert result.output and not {"\x1b", "\x07", "\x9b"} & set(result.output)


def test_csv_is_escaped_on_a_terminal_and_exact_elsewhere(hostile):
    command = [sys.executable, "-m", "gpuflow", "export", "--format", "csv"]
    assert CODES.encode() in subprocess.run(command, capture_output=True, timeout=120).stdout
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal), open(screen, "rb", buffering=0) as reading:
        os.close(terminal)
        with suppress(OSError):  # how a terminal says that its last writer has gone
            while data := reading.read(4096):
                shown += data
    assert b"\\x1b]0;title" in shown and b"\x1b" not in shown
