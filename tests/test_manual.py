import ast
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
from tests.formats.profiles.exports import NCU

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


def test_the_examples_of_the_store(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with attached(client, "gpuflow-store"):
        results(client.map(abs, range(3)))
    exec(*blocks("store.md", "python"), names := {})
    assert names["attempts"].num_rows == len(names["frame"]) == 3
    assert duckdb.sql(*blocks("slurm.md", "sql")).fetchall() == [("ok", 3)]
    run_commands("store.md", "gpuflow compact")


def test_the_examples_of_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("profile.csv").write_text(NCU["raw.csv"])
    run_commands("kernels.md", "gpuflow")
    exec(*blocks("kernels.md", "python"), names := {})
    assert names["slowdowns"][0] == pytest.approx(1.1, rel=0.2)


def test_the_examples_of_predict_and_of_a_stated_device(client, tmp_path, monkeypatch):
    def solve(a):
        return (a @ a).sum()

    monkeypatch.chdir(tmp_path)
    with attached(client, "gpuflow-store"):
        results([client.submit(solve, client.submit(np.ones, (n, n))) for n in (100, 200, 300)])
    run_commands("predictions.md", "gpuflow predict")
    run_commands("time-and-energy.md", "gpuflow calibrate --device")


def test_the_store_page_has_every_key_of_extra():
    written = {
        key
        for path in (*ROOT.glob("gpuflow/**/*.py"), *ROOT.glob("plugins/**/*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        for key in keys_put_in_extra(node)
    }
    documented = (ROOT / "docs/store.md").read_text().partition("\n## Keys of `extra`")[2].partition("\n## ")[0]
    assert {"cpu_s", "git_dirty", "outcome", "upstream", "read_bytes"} <= written
    assert sorted(key for key in written if f"`{key}`" not in documented) == []


def keys_put_in_extra(node):
    """By `extra[KEY] = ...`, in a dict given to something named extra, in `_EXTRA`, or as an event's keywords."""

    def is_extra(target):
        return target is not None and re.search(r"\bextra('\]?)?$", ast.unparse(target))

    def keys_of(value):
        for part in ast.walk(value):
            if isinstance(part, ast.Dict):
                return [key.value for key in part.keys if isinstance(key, ast.Constant)]
        return [keyword.arg for keyword in value.keywords] if ast.unparse(value).startswith("known(") else []

    match node:
        case ast.Assign(targets=[ast.Subscript(value=holder, slice=ast.Constant(value=key))]) if is_extra(holder):
            yield key
        case ast.Assign(targets=[target], value=value) if is_extra(target):
            yield from keys_of(value)
        case ast.Assign(targets=[ast.Name(id="_EXTRA")], value=ast.Tuple(elts=keys)):
            yield from (key.value for key in keys)
        case ast.keyword(arg="extra", value=value):
            yield from keys_of(value)
        case ast.Dict(keys=keys, values=values):
            for key, value in zip(keys, values, strict=True):
                yield from keys_of(value) if is_extra(key) else ()
        case ast.Call(func=ast.Attribute(attr="event"), keywords=keywords):
            yield from {keyword.arg for keyword in keywords} - {"message", "worker", "device_id", None}
