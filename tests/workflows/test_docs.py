import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_example(page):
    [example] = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    exec(example, {"__name__": "__main__"})


def test_building_a_workflow(capsys):
    run_example("workflows.md")
    assert "24 clusters contracted" in capsys.readouterr().out
