"""A pytest plugin for a run that may be cut short: it prints each failure and writes its figures as they happen.

A module that needs a package which the machine lacks is skipped, and listed among the figures.
"""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu import ROOT


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--figures", type=Path, required=True, help="The file for the outcomes, as JSON.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Reporter(config))


class _Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._passed: dict[str, float] = {}
        self._failed: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._not_imported: dict[str, str] = {}
        self._selected_count: int | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        call = getattr(report, "call", None)
        if report.failed and call and (package := _missing_package(call.excinfo.value)):
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {package}")
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._show_failure(report)
        elif report.skipped:
            self._not_imported[report.nodeid] = _reason(report)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected_count = len(session.items)
        self._write(None)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._passed.pop(report.nodeid, None)
            self._show_failure(report)
        elif report.skipped:
            self._skipped[report.nodeid] = _reason(report)
        elif report.when == "call":
            self._passed[report.nodeid] = round(report.duration, 2)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._write(None)
        self._config.option.tbstyle = "no"  # They have been shown.
        if session.exitstatus == pytest.ExitCode.OK and not self._passed:
            self._print("Every test was skipped:", *(f"{name}: {why}" for name, why in self._skipped.items()))
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _show_failure(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        crash = getattr(report.longrepr, "reprcrash", None)
        summary = crash.message.strip().partition("\n")[0] if crash else ""
        if not summary or "Traceback" in summary:
            summary = report.longreprtext.strip().rpartition("\n")[2]
        self._failed[report.nodeid] = summary[:300]
        captured = (f"--- {title}\n{text}" for title, text in report.sections)
        self._print(f"FAILED {report.nodeid}", report.longreprtext, *captured)

    def _print(self, *texts: str) -> None:
        terminal = self._config.get_terminal_writer()
        terminal.write("\n".join(["", *texts, ""]), flush=True)

    def _write(self, running: str | None) -> None:
        figures: dict[str, Any] = {
            "selected": self._selected_count,
            "interrupted": running,
            "failed": self._failed,
            "skipped": self._skipped,
            "not_imported": self._not_imported,
            "passed_in_s": self._passed,
        }
        self._config.option.figures.write_text(json.dumps(figures))


def _missing_package(error: BaseException | None) -> str | None:
    """One of this project's own modules is never missing for a good reason."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    package = ((error and error.name) or "").partition(".")[0]
    return None if any((folder / package).exists() for folder in (ROOT, ROOT / "plugins")) else package


def _reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return text.removeprefix("Skipped: ")
