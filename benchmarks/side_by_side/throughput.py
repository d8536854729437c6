"""gpuflow's throughput on one GPU, over that of dask-cuda with its default of one task at a time.

    python -m benchmarks.side_by_side.throughput [CASE]...

The cases are the scripts of those names in workflows/, and `products` and `chain`, in which sharing cannot help. A case
is left out if its packages or its model cannot be had. Each policy has a process and a cluster of its own, with default
settings and an empty store.
"""

import json
import os
import pickle
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import cloudpickle
from distributed import Client

import gpuflow
from benchmarks.gpu import ROOT, running
from benchmarks.harness import output_option, write_results
from benchmarks.side_by_side import cases
from benchmarks.side_by_side.rig import check_still_attached, close_cluster, timed_run
from gpuflow.cli.output import print_table
from gpuflow.devices import visible_gpus
from gpuflow.errors import DeviceError
from gpuflow.launch.local import LOOPBACK, import_dask_cuda
from gpuflow.units import UNKNOWN


class Trial(NamedTuple):
    scale: float
    #: The throughput that gpuflow aims at, as a multiple of dask-cuda's.
    goal: float


#: CuPy's cases come first, so that the workers which are added for other libraries are in none of their figures.
TRIALS = {
    "nbody": Trial(10.0, 3.0),
    "climatology": Trial(4.0, 1.0),
    "products": Trial(12.0, 1 / 1.05),
    "chain": Trial(12.0, 1 / 1.05),
    "molecular_dynamics": Trial(15.0, 1.8),
    "inference": Trial(4.0, 1.0),
    "training": Trial(12.0, 2.0),
}


class Policy(NamedTuple):
    has_gpuflow: bool = True
    has_mps: bool = False
    #: Each of CuPy's threads has a stream of its own, so that their kernels overlap.
    has_streams: bool = False

    def runs(self, case: str) -> bool:
        return not self.has_streams or case == "nbody"


BASELINE = "dask-cuda"
POLICIES = {
    BASELINE: Policy(has_gpuflow=False),
    "gpuflow": Policy(),
    "gpuflow, streams": Policy(has_streams=True),
    "gpuflow, MPS": Policy(has_mps=True),
    "gpuflow, MPS, streams": Policy(has_mps=True, has_streams=True),
}

_WARM_UP_SCALE = 0.05
#: The part of a policy's time in which it may begin another repeat.
_REPEATING_SHARE = 0.75
_POSITIVE = click.FloatRange(0, 1e6, min_open=True)

#: By case, each run's `Outcome` as a dict.
Runs = dict[str, list[dict[str, Any]]]


def measure(policy_name: str, folder: Path, repeats: int, seconds: float) -> None:
    """In the policy's own process, since the streams and the driver meter are chosen by its environment.

    It writes the runs as it goes. Each case gets a first run and one more, and then more as far as time allows.
    """
    policy, end_s = POLICIES[policy_name], time.monotonic() + _REPEATING_SHARE * seconds
    graphs = {name: pair for name, pair in pickle.loads((folder / "graphs").read_bytes()).items() if policy.runs(name)}
    uuid, runs = visible_gpus()[0], Runs()
    with _client(policy, folder / f"{policy_name}.store") as client:
        for name, (small, graph) in graphs.items():
            case = cases.load(name)
            timed_run(case, small.tasks, small.output, client, uuid)  # imports the libraries and compiles the kernels
            runs[name] = []
            while len(runs[name]) < 2 or (len(runs[name]) <= repeats and time.monotonic() < end_s):
                outcome = timed_run(case, graph.tasks, graph.output, client, uuid)
                runs[name].append({**asdict(outcome), "workers": len(client.nthreads())})
                click.echo(f"{policy_name}, {name}: {outcome.makespan_s:.2f} s {outcome.failure or ''}", err=True)
                (folder / "runs.new").write_text(json.dumps(runs))
                (folder / "runs.new").replace(folder / f"{policy_name}.json")


@contextmanager
def _client(policy: Policy, store: Path) -> Iterator[Client]:
    with ExitStack() as stack:
        if policy.has_gpuflow:
            cluster = gpuflow.local_cluster(1, backend="cuda", mps=policy.has_mps, dashboard_address=None)
        else:
            local = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0", "worker_dashboard_address": None}
            cluster = import_dask_cuda().LocalCUDACluster(n_workers=1, **local)
        stack.callback(close_cluster, cluster)
        client = stack.enter_context(Client(cluster))
        if not policy.has_gpuflow:
            yield client
            return
        with gpuflow.attach(client, store, backend="cuda") as run:
            yield client
        check_still_attached(store, run.id)


def compare(runs: Mapping[str, Runs]) -> list[dict[str, Any]]:
    """A row for each case under each policy. Where either side gave a wrong result, there is no ratio."""

    def times_s(policy: str, case: str) -> tuple[float | None, float | None]:
        own = runs.get(policy, {}).get(case, [])
        if not own or any(run["failure"] for run in own):
            return None, None
        return own[0]["makespan_s"], statistics.median(run["makespan_s"] for run in own[1:]) if own[1:] else None

    rows = []
    for case, trial in TRIALS.items():
        for policy in (policy for policy in runs if case in runs[policy]):
            ours_s, theirs_s = times_s(policy, case), times_s(BASELINE, case)
            first, later = (theirs and ours and theirs / ours for theirs, ours in zip(theirs_s, ours_s, strict=True))
            row = {"case": case, "policy": policy, "first_s": ours_s[0], "later_s": ours_s[1]}
            rows.append(row | {"first_throughput": first, "later_throughput": later, "goal": round(trial.goal, 3)})
    return rows


def _run_policies(
    policies: Sequence[str], names: Sequence[str], folder: Path, repeats: int, end_s: float
) -> Iterator[tuple[str, str, Runs]]:
    """Each policy's outcome and runs. The time that is left is shared out by their numbers of cases."""
    counts = {name: count for name in policies if (count := sum(map(POLICIES[name].runs, names)))}
    for name in list(counts):
        seconds = (end_s - time.monotonic()) * counts[name] / sum(counts.values()) - running.DUMPS_S
        del counts[name]
        call = f"from {__spec__.name} import *; measure({name!r}, Path({str(folder)!r}), {repeats}, {seconds})"
        environment = {**os.environ, "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": str(int(POLICIES[name].has_streams))}
        outcome = running.run([sys.executable, "-c", call], seconds, _show, environment=environment, cwd=ROOT)
        written = folder / f"{name}.json"
        yield name, outcome, json.loads(written.read_text()) if written.exists() else {}


def _show(printed: bytes) -> None:
    click.echo(printed, nl=False, err=True)


def _print(rows: Sequence[Mapping[str, Any]]) -> None:
    headings = ["Case", "Policy", "First run, s", "Later runs, s", "First throughput", "Later throughput", "Goal"]
    cells = [[UNKNOWN if v is None else v if isinstance(v, str) else f"{v:.2f}" for v in row.values()] for row in rows]
    print_table(headings, cells)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(TRIALS)))
@click.option("--policy", "policies", type=click.Choice(list(POLICIES)), multiple=True, help="[default: all]")
@click.option("--scale", default=1.0, type=_POSITIVE, help="Multiplies every case's size.")
@click.option("--repeats", default=3, type=click.IntRange(1), show_default=True, help="Runs after the first.")
@click.option("--time-limit", default=900.0, type=_POSITIVE, show_default=True, help="Seconds for all policies.")
@output_option
def main(
    names: tuple[str, ...],
    policies: tuple[str, ...],
    scale: float,
    repeats: int,
    time_limit: float,
    output: Path | None,
) -> None:
    end_s = time.monotonic() + time_limit
    try:
        if not visible_gpus():
            raise DeviceError("this benchmark measures a GPU, and none is visible")
    except DeviceError as error:
        raise click.ClickException(str(error)) from None
    chosen = cases.runnable((name for name in TRIALS if name in names or not names), on_gpu=True)
    scales = {name: scale * TRIALS[name].scale for name in chosen}
    outcomes: dict[str, str] = {}
    runs: dict[str, Runs] = {}
    with TemporaryDirectory() as scratch:
        folder, graphs = Path(scratch), {}
        for name, own_scale in scales.items():
            case = cases.load(name)
            small = case.graph(min(own_scale, _WARM_UP_SCALE), 0, folder / name / "small")
            graphs[name] = small, case.graph(own_scale, 1, folder / name / "timed")
        (folder / "graphs").write_bytes(cloudpickle.dumps(graphs))
        for policy, outcome, own in _run_policies(policies or list(POLICIES), list(scales), folder, repeats, end_s):
            outcomes[policy], runs[policy] = outcome, own
            write_results(output, {"scales": scales, "outcomes": outcomes, "summary": compare(runs), "runs": runs})
    _print(compare(runs))
    failures = [f"{policy} {outcome}" for policy, outcome in outcomes.items() if outcome != "ok"]
    failures += [f"{row['case']} failed under {row['policy']}" for row in compare(runs) if row["first_s"] is None]
    if failures:
        raise click.ClickException("; ".join(failures))


if __name__ == "__main__":
    main()
