"""`gpuflow doctor`."""

import os
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import click

import gpuflow
from gpuflow.cli.options import json_option, store_option
from gpuflow.cli.output import print_json, print_table
from gpuflow.cluster.capacity import HOST_CAPACITY_SHARE
from gpuflow.cluster.compat.scheduler import check_classes
from gpuflow.devices.diagnosis import Finding, diagnose
from gpuflow.errors import GpuflowError
from gpuflow.settings import Settings
from gpuflow.store import read
from gpuflow.units import format_size

_VERDICTS = {True: "ok", False: "FAULT", None: "absent"}
_EXTRAS = {"snakemake": "snakemake", "prometheus-client": "metrics"}


@click.command("doctor")
@store_option
@json_option
def main(store: str, as_json: bool) -> None:
    """Check whether this machine is ready for gpuflow.

    \b
        gpuflow doctor

    Run it where the workers will run. It lists the GPUs, the memory that tasks may use, how that is measured, and what
    is missing. The exit code is 1 if something would stop a run.
    """
    findings = [_dask(), *diagnose(), _budget(), _store(Path(store).expanduser()), *map(_extra, _EXTRAS)]
    if as_json:
        print_json([{"check": what, "status": _VERDICTS[ok].lower(), "detail": text} for what, ok, text in findings])
    else:
        print_table(["Check", "Status", "Detail"], [(what, _VERDICTS[ok], text) for what, ok, text in findings])
    sys.exit(any(ok is False for _, ok, _ in findings))


def _dask() -> Finding:
    try:
        check_classes()
    except GpuflowError as error:
        return "Dask", False, str(error)
    return "Dask", True, f"{metadata.version('distributed')}, with gpuflow {gpuflow.__version__}"


def _budget() -> Finding:
    settings = Settings.load()
    if settings.capacity is None:
        share = f"{HOST_CAPACITY_SHARE:.0%} of a CPU worker's memory limit"
        return (
            "budget",
            True,
            f"a GPU's free memory less {format_size(settings.headroom_bytes)} of headroom, or {share}",
        )
    sizes = settings.capacity if isinstance(settings.capacity, Mapping) else {"each device": settings.capacity}
    return "budget", True, ", ".join(f"{format_size(size)} on {device}" for device, size in sizes.items())


def _store(folder: Path) -> Finding:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return "store", False, f"{nearest} is not a folder that you can write to"
    if nearest != folder or not any(folder.iterdir()):
        return "store", True, f"{folder} will be made by the first run"
    try:
        return "store", True, f"{folder} holds {read(folder, 'runs').num_rows:,} runs"
    except GpuflowError as error:
        return "store", False, str(error)


def _extra(package: str) -> Finding:
    try:
        return package, True, metadata.version(package)
    except metadata.PackageNotFoundError:
        return package, None, f"comes with the extra `{_EXTRAS[package]}`"
