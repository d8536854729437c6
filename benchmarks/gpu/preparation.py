"""Making a checkout ready to run, with no network, and naming the card."""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu import ROOT
from benchmarks.gpu.running import Show, run

_WHEELS, _SITE = ROOT / "wheels", ROOT / "build" / "gpu-site"
_DESCRIBE_CARD = """
import json, sys
from gpuflow.devices import discovery, nvml
gpu = next(iter(discovery.find_gpus()), None) or sys.exit("No GPU is visible.")
facts = {name: getattr(gpu, name) for name in ("model", "total_bytes", "compute_capability")}
print(json.dumps({**facts, "driver": nvml.driver_version()}))
"""


class NotReady(Exception):
    pass


def prepare(limit_s: float, show: Show) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns the environment in which the steps run, and the facts of the first visible card."""
    deadline_s = time.monotonic() + limit_s
    wheels = sorted(_WHEELS.glob("*.whl"))
    path = [os.environ.get("PYTHONPATH"), ROOT, ROOT / "plugins", _SITE if wheels else None]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}

    def python(what: str, *arguments: str | Path, **options: Any) -> None:
        left_s = deadline_s - time.monotonic()
        outcome = run([sys.executable, *arguments], left_s, show, environment=environment, cwd=ROOT, **options)
        if outcome != "ok":
            raise NotReady(f"{what} {outcome}")

    installed, names = _SITE / "wheels.txt", "\n".join(wheel.name for wheel in wheels)
    if wheels and not (installed.exists() and installed.read_text() == names):
        shutil.rmtree(_SITE, ignore_errors=True)
        offline = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--root-user-action=ignore"]
        python("installing the wheels", "-m", "pip", "install", *offline, "--target", _SITE, *wheels)
        installed.write_text(names)
    # A copy of a checkout may not keep the times by which a build is known to be stale.
    python("building the C parts", "setup.py", "--quiet", "build_ext", "--inplace", "--force")
    with tempfile.TemporaryFile() as printed:
        python("naming the card", "-c", _DESCRIBE_CARD, stdout=printed)
        printed.seek(0)
        return environment, json.load(printed)
