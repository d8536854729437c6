import re
from pathlib import Path

import pytest
import yaml

from gpuflow.settings import Settings

MANUAL = (Path(__file__).parents[2] / "docs" / "time-and-energy.md").read_text()


def test_the_examples_run(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(example, names)
    assert names["best"].keys() == {"block", "size"}
    assert names["pi"] == pytest.approx(3.14, abs=0.01)


def test_the_watts_are_a_valid_setting():
    [example] = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
    assert Settings.load(**yaml.safe_load(example)["gpuflow"]).watts == {"host": (45, 10), "node7-cpu": (90, 0)}
