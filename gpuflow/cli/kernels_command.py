"""`gpuflow kernels`."""

from dataclasses import asdict

import click

from gpuflow.analysis.kernel_pairs import SharingPair, short_name
from gpuflow.analysis.kernels import Characterisation, characterise, run_with_kernels
from gpuflow.analysis.vocabulary import counted, percent
from gpuflow.cli.options import json_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.units import format_seconds

#: About a screen for each table. --json has the rest.
_KERNELS_SHOWN = 20
_KERNELS_EXPLAINED = 5
_PAIRS_SHOWN = 16


@click.command("kernels")
@store_option
@click.option("--run", metavar="ID", help="A run's id, or the start of it.  [default: the latest with kernels]")
@json_option
def main(store: str, run: str | None, as_json: bool) -> None:
    """Classify GPU kernels, and say which pairs gain from sharing a GPU.

    \b
        ncu --set full --page raw --csv --log-file profile.csv ./program
        gpuflow import profile.csv
        gpuflow kernels

    Kernels come from an imported profile, or from a run with the setting `gpuflow.kernels` on. A dash means that the
    counters for a class were not measured. `--json` has 200 kernels, with their whole names.
    """
    found = characterise(run_with_kernels(store, run))
    if not found.kernels:
        subject = f"The store {store}" if run is None else f"Run {found.run_id}"
        print_line(
            f"{subject} has no kernels. Add an export of ncu or nvprof with `gpuflow import FILE`, "
            "or record a run on a GPU with the setting gpuflow.kernels on.",
            stderr=as_json,
        )
    if as_json:
        print_json(asdict(found))
        return
    if found.kernels:
        _print_kernels(found)
        _print_bases(found)
        _print_groups(found)
    if found.kernels or found.pairs:
        _print_pairs(found)


def _print_kernels(found: Characterisation) -> None:
    shown = found.kernels[:_KERNELS_SHOWN]
    sources = ", ".join(sorted({" on ".join(filter(None, (kernel.method, kernel.device))) for kernel in found.kernels}))
    cut = f"; the {len(shown)} longest-running are shown" if found.kernel_count > len(shown) else ""
    print_line(f"Run {found.run_id}: {counted(found.kernel_count, 'kernel')} from {sources}{cut}.")
    print_table(
        ["#", "Kernel", "Launches", "Time", "Compute", "Memory", "Efficiency", "Occupancy", "Group"],
        (
            [
                kernel.number,
                short_name(kernel.name) + _launch_shape(kernel.grid, kernel.block),
                kernel.launches,
                format_seconds(kernel.duration_s),
                *(verdict.label for verdict in kernel.classes.by_criterion.values()),
                kernel.group,
            ]
            for kernel in shown
        ),
    )


def _launch_shape(grid: list[int] | None, block: list[int] | None) -> str:
    if not grid or not block:
        return ""
    return " " + "/".join("x".join(map(str, shape)).removesuffix("x1").removesuffix("x1") for shape in (grid, block))


def _print_bases(found: Characterisation) -> None:
    print_line("What the classes rest on" + (" (--json has more)" if found.kernel_count > _KERNELS_EXPLAINED else ""))
    for kernel in found.kernels[:_KERNELS_EXPLAINED]:
        print_line(f"  #{kernel.number} {short_name(kernel.name)}")
        for criterion, verdict in kernel.classes.by_criterion.items():
            print_line(f"    {criterion:12} {verdict.basis}")
    print_line()


def _print_groups(found: Characterisation) -> None:
    rows = []
    for group in found.groups:
        numbers = ", ".join(f"#{number}" for number in group.leading_kernels)
        others = group.kernel_count - len(group.leading_kernels)
        members = f"{numbers} and {others:,} more" if others else numbers
        rows.append([group.number, group.description, percent(group.time_share), members])
    if rows:
        print_table(["Group", "Classes", "Time", "Kernels"], rows, title="Groups of similar kernels")


def _print_pairs(found: Characterisation) -> None:
    pairs = found.pairs
    print_line(f"Sharing a device, in run {found.run_id}. {found.pairs_basis}")
    if len(pairs) > _PAIRS_SHOWN:
        gaining = sum(pair.gains for pair in pairs)
        print_line(f"{gaining} of {len(pairs)} pairs are expected to gain; the best and the worst are shown.")
        pairs = pairs[: _PAIRS_SHOWN // 2] + pairs[-_PAIRS_SHOWN // 2 :]
    if pairs:
        print_table(["First", "Second", "Gains", "Basis"], map(_pair_cells, pairs))


def _pair_cells(pair: SharingPair) -> list[str]:
    gains = "yes" if pair.gains else "no"
    if pair.throughput is not None:
        gains += f": {pair.throughput:.2f} times the throughput"
    return [pair.first, pair.second, gains, f"{pair.basis}: {pair.reason}"]
