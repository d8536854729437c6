"""docs/reference: it is as the code would generate it, and its examples run, which are also those of `--help`."""

import ast
import doctest
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from click.testing import CliRunner

import gpuflow
from docs.reference.generate import PAGES, PARTS, regenerated
from gpuflow.cli import main
from gpuflow.settings import Settings
from tests.clusters import MB, TIMEOUT_S
from tests.formats.profiles.exports import NCU
from tests.formats.traces.samples import NEXTFLOW_RAW

ROOT = Path(__file__).parents[1]
TEXT = {page.name: page.read_text() for page in PAGES}
SCRIPT = """
import dask, numpy, os

def solve(n):
    return numpy.ones(n * 1000, "u1")

def save(*images):
    numpy.save("results/image.npy", images[0])

os.makedirs("results", exist_ok=True)
dask.delayed(save)(*map(dask.delayed(solve), (1000, 2000, 3000))).compute()
"""


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", TEXT[page], re.S)


EXAMPLES = [
    shlex.split(line, comments=True) for line in re.findall("^gpuflow (.*)", "".join(blocks("commands.md", "sh")), re.M)
]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder in which the examples of `gpuflow run` have run."""
    folder = tmp_path_factory.mktemp("examples")
    (folder / "script.py").write_text(SCRIPT)
    for words in (words for words in EXAMPLES if words[0] == "run"):
        command = [sys.executable, "-m", "gpuflow", *words]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_S)
        assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_page_is_stale(page):
    assert page.read_text() == regenerated(page), "run: python docs/reference/generate.py"


def test_every_generated_part_is_on_one_page():
    assert sorted(re.findall(r"<!-- generated: (\w+) -->", "".join(TEXT.values()))) == sorted(PARTS)


@pytest.mark.parametrize("name", main.list_commands(None))
def test_help_opens_with_a_sentence_and_an_example(name):
    purpose, example, *_ = main.get_command(None, name).help.split("\n\n")
    assert "\n" not in purpose and example.strip(" ").startswith("\b") and f"gpuflow {name}" in example


def test_the_examples_of_the_commands(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(recorded)
    Path("profile.csv").write_text(NCU["raw.csv"])
    Path("trace.txt").write_text(NEXTFLOW_RAW)
    Path("history.csv").write_text(*blocks("formats.md", "csv"))
    # `doctor` and a measuring `calibrate` have tests of their own. An import would become the latest run.
    for words in (words for words in EXAMPLES if words[0] not in ("run", "doctor") and words != ["calibrate"]):
        store = ["--store", str(tmp_path)] if words[0] in ("import", "kernels", "calibrate") else []
        result = CliRunner().invoke(main, [*words, *store])
        assert result.exit_code == 0 and result.output, (words, result.output)


def test_the_queries_of_the_store(recorded, monkeypatch):
    monkeypatch.chdir(recorded)
    exec(*blocks("store.md", "python"), names := {})
    assert names["attempts"].num_rows == len(names["frame"]) == 8
    assert {function: peak for function, peak, _ in names["peaks"]}["solve"] == pytest.approx(3 * MB, rel=0.05)


def test_the_example_of_a_setting():
    with dask.config.set({"gpuflow.stall-timeout": 1}):  # leaving the block undoes the example
        exec(*blocks("settings.md", "python"), {})
        assert Settings.load().stall_timeout_s == 600


def test_the_examples_in_python(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*blocks("python.md", "python"), names := {})
    assert names["bound"] >= 8 * 4000**2
    modules = (gpuflow, gpuflow.models, gpuflow.planning)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    text = "\n\n".join(inspect.getdoc(each) or "" for each in public.values() if callable(each))
    examples = doctest.DocTestParser().get_doctest(text, {"gpuflow": gpuflow, **public}, "docstrings", "", 0)
    failed, tried = doctest.DocTestRunner().run(examples)
    assert tried > 5 and not failed


def test_the_store_page_has_every_key_of_extra():
    written = {
        key
        for path in (*ROOT.glob("gpuflow/**/*.py"), *ROOT.glob("plugins/**/*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        for key in keys_put_in_extra(node)
    }
    documented = TEXT["store.md"].partition("\n## Keys of `extra`")[2].partition("\n## ")[0]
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
