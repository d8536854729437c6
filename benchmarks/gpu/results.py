"""One file of results for each model of card, in which the latest run of each step stands."""

import json
import os
import re
from pathlib import Path
from typing import Any

from benchmarks.gpu import ROOT

#: Only real cards have a file here.
COMMITTED = ROOT / "benchmarks" / "results"

#: "card", "is_fake", and "steps" by name.
Results = dict[str, Any]


def is_fake(card: dict[str, Any]) -> bool:
    """By either sign, since a test may give its fake card any name."""
    return "fake" in str(card["model"]).lower() or any(name.startswith("FAKE_GPU") for name in os.environ)


def add(results: Results, folder: Path) -> Path:
    """Merge them into their card's file in the folder."""
    if results["is_fake"] and folder.resolve() == COMMITTED.resolve():
        raise ValueError("a fake GPU's figures do not belong among those of real cards")
    path = folder / f"{re.sub(r'[^A-Za-z0-9.]+', '-', str(results['card']['model'])).strip('-.')}.json"
    earlier = json.loads(path.read_text()) if path.exists() else results
    if earlier["is_fake"] != results["is_fake"]:
        raise ValueError(f"{path} would mix a fake GPU's figures with a real card's")
    steps = dict(earlier["steps"])
    for name, step in results["steps"].items():
        if name not in steps or steps[name]["measured_at"] <= step["measured_at"]:
            steps[name] = step
    folder.mkdir(parents=True, exist_ok=True)
    # The command may be killed at any moment.
    unfinished = path.with_suffix(".new")
    unfinished.write_text(json.dumps({**results, "steps": steps}, indent=2) + "\n")
    return unfinished.replace(path)
