import os

import pytest

from gpuflow.access import AccessLog, report_of, watching


@pytest.fixture
def reported(tmp_path, monkeypatch):
    """Runs a function as a worker would, in `tmp_path`, and gives the report of its files."""
    monkeypatch.chdir(tmp_path)

    def run(function, *paths):
        log, result = AccessLog.begin(paths), None
        try:
            result = function()
        finally:
            report = report_of(log, result)
        return report

    with watching():
        yield run


@pytest.fixture
def files(reported, tmp_path):
    """Likewise, but gives the names of its inputs and of its outputs."""

    def names(rows):
        return sorted(row["path"].removeprefix(f"{tmp_path}{os.sep}") for row in rows or ())

    def run(function, *paths):
        report = reported(function, *paths)
        return names(report.input_files), names(report.output_files)

    return run
