"""Run the tests that ship in `dask.array` on a cluster with gpuflow, and those that fail again on a stock cluster.

python -m benchmarks.dask_array_suite [-o FILE] [TEST_FILE]...

It fails if a test passes only on the stock cluster. The module is also the pytest plugin that provides the cluster.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import click
import dask.array.utils
import pytest
from distributed import Client

import gpuflow
from benchmarks.harness import output_option, write_results
from gpuflow.cli.output import print_table

_TESTS = Path(dask.array.__file__).parent / "tests"
_FOLDER, _ATTACH = "SUITE_FOLDER", "SUITE_ATTACH"
_SELECTED, _OUTCOMES = "selected.json", "outcomes.jsonl"
_TRIES = 3
_TEST_TIMEOUT_S = 300


@pytest.fixture(scope="session", autouse=True)
def cluster_client() -> Iterator[Client]:
    store = Path(os.environ[_FOLDER], "store")
    with (
        gpuflow.local_cluster(1, 4, backend="host", processes=False, dashboard_address=None) as cluster,
        Client(cluster) as client,
        gpuflow.attach(client, store, backend="host", capacity="4GB") if os.environ[_ATTACH] else nullcontext(),
    ):
        yield client


def pytest_configure() -> None:
    """Most of the tests compare through `assert_eq`, which would otherwise compute in the calling thread."""
    compare = dask.array.utils.assert_eq
    compare.__defaults__ = tuple(None if value == "sync" else value for value in compare.__defaults__ or ())


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if (selected := Path(os.environ[_FOLDER], _SELECTED)).exists():
        names = set(json.loads(selected.read_text()))
        items[:] = [item for item in items if item.nodeid in names]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or report.outcome != "passed":
        with Path(os.environ[_FOLDER], _OUTCOMES).open("a") as file:
            print(json.dumps([report.nodeid, report.outcome]), file=file)


def run_file(name: str, *, attach: bool, only: list[str] | None = None) -> dict[str, str]:
    """The outcome of each test. A file gets a cluster of its own, as a scheduler slows down over many computations."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "--disable-warnings", f"--timeout={_TEST_TIMEOUT_S}"]
    command += ["-p", "benchmarks.dask_array_suite", "-p", "no:cacheprovider", "-c", os.devnull, f"--rootdir={_TESTS}"]
    with tempfile.TemporaryDirectory() as folder:
        outcomes, store = Path(folder, _OUTCOMES), Path(folder, "store")
        outcomes.touch()
        if only is not None:
            Path(folder, _SELECTED).write_text(json.dumps(only))
        environment = {**os.environ, _FOLDER: folder, _ATTACH: "1" if attach else ""}
        subprocess.run([*command, str(_TESTS / name)], env=environment, check=False)
        if store.exists() and "failed" in gpuflow.read(store, "events")["message"].to_pylist():
            raise click.ClickException(f"gpuflow detached during {name}, so its tests ran on stock Dask")
        return dict(json.loads(line) for line in outcomes.read_text().splitlines())


def judge(name: str, outcomes: dict[str, str]) -> dict[str, str]:
    """Put what became of each failure in its place. Some tests draw random data, and fail now and then anywhere."""
    verdicts = dict(outcomes)
    for _ in range(_TRIES):
        for attach, settling, verdict in ((False, "failed", "fails on stock Dask too"), (True, "passed", "unsteady")):
            if failed := [test for test, outcome in verdicts.items() if outcome == "failed"]:
                again = run_file(name, attach=attach, only=failed)
                verdicts.update((test, verdict) for test in failed if again.get(test) == settling)
    return verdicts


@click.command(help=__doc__)
@click.argument("files", nargs=-1)
@output_option
def main(files: tuple[str, ...], output: Path | None) -> None:
    verdicts: dict[str, str] = {}
    for name in files or sorted(path.name for path in _TESTS.glob("test_*.py") if "cupy" not in path.name):
        verdicts |= judge(name, run_file(name, attach=True))
        write_results(output, {"tests": verdicts})
    if not verdicts:
        raise click.ClickException("no test ran")
    print_table(["outcome", "tests"], Counter(verdicts.values()).items())
    for test, verdict in verdicts.items():
        if verdict in ("failed", "unsteady"):
            click.echo(f"{verdict}: {test}")
    sys.exit("failed" in verdicts.values())


if __name__ == "__main__":
    main()
