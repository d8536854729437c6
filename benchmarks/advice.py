"""Follow `gpuflow predict` on every example workflow: on the smallest device it names, and with four times the data.

python -m benchmarks.advice [WORKFLOW]...
"""

import os
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import dask
import numpy as np

from benchmarks.harness import output_option, write_results
from gpuflow.analysis import scaling
from gpuflow.analysis.allocation import recommend_allocation
from gpuflow.analysis.demand import Demand
from gpuflow.analysis.loader import RecordedRun
from gpuflow.cli.output import print_table
from gpuflow.units import format_size

ROOT = Path(__file__).absolute().parent.parent
SCALE = 4
#: Each workflow's own `scale` for the first run, and for inputs of `SCALE` times the bytes if it has a size.
SIZES = {
    "climatology": (1, 4),
    "svd": (1, 4),
    "nbody": (0.25, 1),
    "denoise": (1, 2),
    "shuffle": (1, 4),
    "rechunk": (1, 4),
    "training": (1, None),
    "nbody_sweep": (1, None),
    "particles": (1, None),
}
_TIMEOUT_S = 900


def compute(name: str, size: float, folder: Path) -> None:
    """Under `gpuflow run`."""
    random = np.random.default_rng(0)
    if name == "denoise":
        from PIL import Image

        paths = [folder / f"{side}.png" for side in range(300, 700, 50)]
        for path in paths:
            Image.fromarray(random.integers(0, 256, (int(int(path.stem) * size),) * 2, np.uint8)).save(path)
        import_module("workflows.denoise").denoise(paths, 30)
    elif name == "shuffle":
        import dask.dataframe as dd

        frame = dd.from_map(_table, range(4), rows=int(200_000 * size), meta=_table(0, 0))
        frame.shuffle("key", force=True).map_partitions(len).compute()
    elif name == "rechunk":
        import dask.array as da

        rows = int(500 * size)
        array = da.random.default_rng(0).random((8 * rows, 2000), chunks=(rows, 2000))
        array.rechunk((-1, 250), method="p2p").sum().compute()
    else:
        workflow = import_module(f"workflows.{name}")
        workflow.check(dask.compute(*workflow.build(size, 0, folder)))


def _table(seed: int, rows: int) -> Any:
    import pandas as pd

    random = np.random.default_rng(seed)
    return pd.DataFrame({"key": random.integers(0, 50, rows), "x": random.random(rows), "y": random.random(rows)})


def record(name: str, size: float, store: Path, capacity_bytes: int | None = None) -> RecordedRun:
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "DASK_GPUFLOW__STORE": str(store)}
    if capacity_bytes:
        env["DASK_GPUFLOW__CAPACITY"] = str(capacity_bytes)
    with TemporaryDirectory() as folder:
        command = ["gpuflow", "run", "--quiet", str(ROOT / "workflows" / "nbody_sweep.py")]
        if name == "particles":
            command = ["snakemake", "-s", str(ROOT / "workflows/particles/Snakefile"), "--executor", "gpuflow", "-j8"]
            if capacity_bytes:
                Path(folder, "config.yaml").write_text("\n".join(recommend_allocation(store).profile()))
                command += ["--workflow-profile", folder]
        elif name != "nbody_sweep":
            call = f"compute({name!r}, {size}, Path({folder!r}))"
            imports = "from pathlib import Path\nfrom benchmarks.advice import compute\n"
            (script := Path(folder, "script.py")).write_text(f"{imports}if __name__ == '__main__':\n    {call}\n")
            command[-1] = str(script)
        ended = subprocess.run(
            [sys.executable, "-m", *command], cwd=folder, env=env, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
    if ended.returncode:
        raise click.ClickException(f"{name} failed with a capacity of {capacity_bytes}:\n{ended.stderr[-2000:]}")
    return RecordedRun.find(store, also=("key", "host_peak_bytes", *scaling.COLUMNS))


def follow(name: str, folder: Path) -> dict[str, Any]:
    size, larger_size = SIZES[name]
    first = record(name, size, store := folder / name)
    advice, scaled = recommend_allocation(store), recommend_allocation(store, scale=SCALE)
    again = record(name, size, store, advice.least_device_bytes)
    figures = {
        "device_bytes": advice.least_device_bytes,
        "failed": int(again.attempts.has_failed.sum()),
        "overflowed": int((again.attempts.overflow_bytes > 0).sum()),
    }
    if larger_size is None:
        return figures
    larger = record(name, larger_size, folder / f"{name}-larger", scaled.device_bytes)
    truth = Demand(larger, scaling.Growth.none(len(larger.attempts)))
    need_bytes, rss_bytes = truth.largest_task()[1], truth.rss_bytes()
    assert scaled.least_device_bytes and scaled.elapsed_s and scaled.ram_bytes
    assert need_bytes and rss_bytes and truth.elapsed_s
    expected_cpu_s = _cpu_s(first) @ scaling.scaled(first, SCALE).time
    return figures | {
        "device_ratio": scaled.least_device_bytes / need_bytes,
        "ram_ratio": scaled.ram_bytes / rss_bytes[1],
        "time_ratio": scaled.elapsed_s / truth.elapsed_s,
        "cpu_ratio": float(expected_cpu_s / _cpu_s(larger).sum()),
    }


def _cpu_s(run: RecordedRun) -> Any:
    """It is recorded for all but the shortest tasks, whose run time stands in."""
    return np.where(np.isnan(run.attempts.cpu_s), run.attempts.duration_s, run.attempts.cpu_s)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SIZES)))
@output_option
def main(names: tuple[str, ...], output: Path | None) -> None:
    can_run = {"training": find_spec("torch"), "particles": find_spec("snakemake") and shutil.which("c++")}
    figures = {}
    with TemporaryDirectory() as folder:
        for name in names or [name for name in SIZES if can_run.get(name, True)]:
            figures[name] = follow(name, Path(folder))
            click.echo(f"{name}: {figures[name]}", err=True)
    ratios = ("device_ratio", "ram_ratio", "time_ratio", "cpu_ratio")
    print_table(
        ["Workflow", "Smallest device", "Failed", "Overflowed", "Device", "RAM", "Time", "Processor time"],
        [
            [name, format_size(each["device_bytes"]), each["failed"], each["overflowed"]]
            + [f"{each[ratio]:.2f}" if ratio in each else None for ratio in ratios]
            for name, each in figures.items()
        ],
        title=f"The last four are the advice for {SCALE} times the data, over what that run then needed",
    )
    write_results(output, figures)


if __name__ == "__main__":
    main()
