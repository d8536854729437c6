"""The manual's links and examples. tests/test_reference.py runs those of docs/reference.

A block whose opening comment names a file is saved as that file. In the start and the how-tos, a `console` block is
run, and `# fails` marks a command that must. An `sh` block needs a GPU, Slurm or the reader's files: it is only parsed.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner
from dask.utils import parse_bytes

from gpuflow.cli import main
from tests.analysis.stores import write_eventful_run
from tests.clusters import MB, TIMEOUT_S, rows
from tests.programs import write_examples

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
STORE = "gpuflow-store"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(f"```(?:{language})\n(.*?)```", (DOCS / page).read_text(), re.S)


def prose(page):
    return "".join(page.read_text().split("```")[::2])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def execute(line):
    """The exit code and the output. Commands that only read a store stay in this process, which is much quicker."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "gpuflow" and arguments[0] not in ("run", "doctor"):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result.exit_code, result.output
    command = [sys.executable, *([] if program == "python" else ["-m", program]), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT_S)
    return done.returncode, done.stdout + done.stderr


def follow(page):
    """Do as the page says, in the current folder. Gives each command's output, with its white space collapsed."""
    write_examples(page, Path())
    said = {}
    for command in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.M)[1:]:
        line, _, shown = command.partition("\n")
        code, output = execute(line)
        assert code == line.endswith("# fails"), (line, output)
        said[line] = " ".join(output.split())
        # Figures vary from run to run, but the words that open a line do not.
        for opening in re.findall(r"^ *([A-Za-z]+(?:[ .-][A-Za-z]+)*)", shown, re.M):
            assert opening in said[line], (line, output)
    return said


def size_after(label, output):
    return parse_bytes(re.search(f"{label} ([\\d.]+ [kMG]B)", output)[1])


def enter(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The pages show a machine without a GPU.


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        enter(folder := tmp_path_factory.mktemp("start"), monkeypatch)
        return folder, follow("start.md")


@pytest.fixture
def after_the_start(start, tmp_path):
    shutil.copytree(start[0], tmp_path, dirs_exist_ok=True)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors_of(linked), f"{target}#{anchor}"


@each_page
def test_examples_parse(page):
    for line in re.findall(r"^(?:\$ |exec |DASK_\S+ )?gpuflow (.*)", "".join(blocks(page, "sh|bash|console")), re.M):
        name, *arguments = shlex.split(line, comments=True)
        main.get_command(None, name).make_context(name, arguments)
    for code in blocks(page, "python"):
        if not re.match(r"# (Snakefile|\S+\.smk)\n", code):
            compile(code, str(page), "exec")


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_pages_that_the_code_names_exist():
    sources = [path for folder in ("gpuflow", "plugins", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    texts = [path.read_text() for path in (*sources, ROOT / "Makefile", ROOT / "CHANGELOG.md")]
    assert [page for page in re.findall(r"docs/[\w/-]+\.md", "".join(texts)) if not (ROOT / page).exists()] == []


def test_modules_tests_and_benchmarks_that_the_pages_name_exist():
    paths = re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text())
    assert (
        paths
        and [path for path in paths if not any((ROOT / top / path).exists() for top in ("gpuflow", "tests"))] == []
    )
    for name in re.findall(r"python -m (benchmarks\.[\w.]*\w)", "".join(page.read_text() for page in PAGES)):
        assert (path := ROOT / name.replace(".", "/")).is_dir() or path.with_suffix(".py").exists(), name


def test_the_start(start):
    folder, said = start
    assert "mean spread 0.167" in said["gpuflow run --capacity 200MB fields.py"]
    assert size_after("Likely peak", said["gpuflow predict smooth n=10000"]) == pytest.approx(2400 * MB, rel=0.2)
    peaks_bytes = [row["peak_bytes"] for row in rows(folder / STORE, status="ok")]
    assert len(peaks_bytes) == 24 and max(peaks_bytes) == pytest.approx(150 * MB, rel=0.2)
    assert "Timeline" in (folder / "report.html").read_text()


def test_sizing_the_next_job(after_the_start):
    said = follow("how-to/size-the-next-job.md")
    assert size_after("Smallest device", said["gpuflow predict"]) == pytest.approx(165 * MB, rel=0.2)
    assert size_after("Smallest device", said["gpuflow predict --scale 4"]) == pytest.approx(2640 * MB, rel=0.2)


def test_finding_what_went_wrong(after_the_start):
    said = follow("how-to/find-what-went-wrong.md")
    assert re.search(r"Arguments: (\S+)", said["gpuflow explain"])[1] == "n=2500"
    assert "capacity" in said["gpuflow diff"]


def test_the_queries():
    write_eventful_run(STORE)
    sharing, hours = (
        duckdb.connect().sql(query).fetchall() for query in blocks("how-to/find-what-went-wrong.md", "sql")
    )
    assert {row[0] for row in sharing} == {row["function"] for row in rows(STORE, status="ok")}
    assert [3600 * each for each in hours[0]] == pytest.approx([9, 0, 0.9])


def test_dask():
    said = follow("how-to/dask.md")
    assert said["python attach.py"].startswith("[1000000.0, 4000000.0, 9000000.0]")
    assert said["gpuflow run sorting.py"].startswith("1 apple 2 pear")
    assert "pi is 3.14" in said["gpuflow run tune.py"]
    assert {"sort", "uniq"} <= {row["kind"] for row in rows(STORE)}
    [row] = rows(STORE, kind="blur")
    assert row["first_lease_bytes"] >= 24 * MB >= 0.99 * row["peak_bytes"]


def test_pytorch():
    pytest.importorskip("torch")
    [output] = follow("how-to/pytorch.md").values()
    assert float(re.search(r"least loss: (\S+)", output)[1]) < 0.2  # Guessing zero gives 0.52.


def test_snakemake():
    pytest.importorskip("snakemake")
    follow("how-to/snakemake.md")
    small, large = sorted(rows(STORE), key=lambda row: row["features"]["mb"])
    assert large["peak_bytes"] > 100 * MB and small["peak_bytes"] > 50 * MB
    assert sorted(row["predicted_bytes"] is None for row in (small, large)) == [False, True]
