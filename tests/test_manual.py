import re
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from click.testing import CliRunner

from gpuflow.cli import main
from tests.clusters import MB, TIMEOUT_S, attached, results, rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def command_lines(page):
    """The words after `gpuflow` in each line of the page's examples that runs it."""
    lines = re.findall(r"^(?:\$ |exec |DASK_\S+ )?gpuflow (.*)", "".join(page.read_text().split("```")[1::2]), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def run_commands(page, start):
    chosen = [
        words for words in command_lines(ROOT / "docs" / page) if shlex.join(["gpuflow", *words]).startswith(start)
    ]
    assert chosen
    for words in chosen:
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, (words, result.output)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors_of(linked), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_examples_have_the_flags_shown(page):
    for name, *arguments in command_lines(page):
        main.get_command(None, name).make_context(name, arguments)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_each_promise_names_tests_that_exist():
    named = re.findall(r"`(\w+/test_\w+\.py)(?:::(\w+))?`", (ROOT / "docs/guarantees.md").read_text())
    assert named and all(f"def {name}" in (ROOT / "tests" / path).read_text() for path, name in named)


def test_the_readmes_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)
    (tmp_path / "example.py").write_text(example)
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert done.returncode == 0 and done.stdout.startswith("[1000000.0, 4000000.0, 9000000.0]"), done.stderr
    peaks = sorted(row["peak_bytes"] for row in rows(tmp_path / "gpuflow-store", status="ok"))
    assert peaks == pytest.approx([8 * MB, 32 * MB, 72 * MB], rel=0.02)


def test_the_query_of_slurm(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with attached(client, "gpuflow-store"):
        results(client.map(abs, range(3)))
    assert duckdb.sql(*blocks("slurm.md", "sql")).fetchall() == [("ok", 3)]


def test_the_examples_of_predict_and_of_a_stated_device(client, tmp_path, monkeypatch):
    def solve(a):
        return (a @ a).sum()

    monkeypatch.chdir(tmp_path)
    with attached(client, "gpuflow-store"):
        results([client.submit(solve, client.submit(np.ones, (n, n))) for n in (100, 200, 300)])
    run_commands("predictions.md", "gpuflow predict")
    run_commands("time-and-energy.md", "gpuflow calibrate --device")
