"""`gpuflow predict`."""

from dataclasses import asdict

import click

from gpuflow.analysis.allocation import Allocation, recommend_allocation
from gpuflow.analysis.prediction import Prediction, predict
from gpuflow.analysis.vocabulary import basis_words, counted, memory_words, percent, shortened
from gpuflow.cli.options import json_option, run_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.errors import InputError
from gpuflow.units import format_seconds, format_size


@click.command("predict")
@click.argument("kind", required=False)
@click.argument("features", metavar="[FEATURE=VALUE]...", nargs=-1)
@store_option
@run_option
@click.option("--backend", type=click.Choice(["cuda", "host"]), help="Use GPU or CPU runs.  [default: cuda, if any]")
@click.option("--device", metavar="NAME", help="Give the time on this device, known from `calibrate`.")
@click.option("--scale", type=float, metavar="N", help="Size the run for inputs of N times the bytes.")
@click.option("--profile", is_flag=True, help="Print only each rule's resources, as a Snakemake profile.")
@json_option
def main(
    kind: str | None,
    features: tuple[str, ...],
    store: str,
    run: str | None,
    backend: str | None,
    device: str | None,
    scale: float | None,
    profile: bool,
    as_json: bool,
) -> None:
    """Say what the next job should ask for, or what one task will need.

    \b
        gpuflow predict                 # to repeat the latest run
        gpuflow predict --scale 4       # with four times the data
        gpuflow predict solve n=20000   # one call of `solve`

    KIND is a function's name, or a unique part of it. A FEATURE is an argument, or a size such as `a.shape.0` or
    `input_bytes`. Those that you leave out come from the most similar recorded task.
    """
    if kind is None:
        if backend or device:
            raise InputError("--backend and --device need a KIND; `gpuflow simulate` resizes a whole run")
        if profile and as_json:
            raise InputError("--profile does not go with --json, which has the same figures under `rules`")
        allocation = recommend_allocation(store, run, 1.0 if scale is None else scale)
        if as_json:
            print_json(asdict(allocation))
        elif profile:
            if not allocation.rules:
                raise InputError(f"run {allocation.run_id} has no measured Snakemake jobs to make a profile from")
            click.echo("\n".join(allocation.profile()))
        else:
            _print_allocation(allocation)
        return
    if scale is not None or profile:
        raise InputError("--scale and --profile are for a whole run; leave out KIND, or give it FEATURE=VALUE instead")
    if run is not None:
        raise InputError("a kind is predicted from every run; leave out --run, and see gpuflow.ignore-runs")
    prediction = predict(store, kind, _pairs(features), backend=backend, device=device)
    if as_json:
        print_json(asdict(prediction))
    else:
        _print_prediction(prediction)


def _pairs(arguments: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in arguments:
        name, equals, value = (part.strip() for part in argument.partition("="))
        if not (name and equals and value):
            raise InputError(f"a feature is written NAME=VALUE, such as n=4096, not {argument!r}")
        if pairs.setdefault(name, value) != value:
            raise InputError(f"the feature {name} is given twice")
    return pairs


def _print_allocation(allocation: Allocation) -> None:
    inputs = "" if allocation.scale == 1 else f" with {allocation.scale:g} times the input bytes, as an estimate"
    print_line(f"To repeat run {allocation.run_id}{inputs} ({memory_words([allocation.backend])}):")
    print_table(["Ask for", ""], allocation.lines())
    if allocation.rules:
        print_line("For Snakemake, as profiles/default/config.yaml (--profile prints only this):\n")
        click.echo("\n".join(allocation.profile()))


def _print_prediction(prediction: Prediction) -> None:
    memory = memory_words([prediction.backend])
    print_line(f"{prediction.kind}: {memory}, from {counted(prediction.attempts, 'attempt')}.")
    rows = [("Likely peak", format_size(prediction.likely_bytes), basis_words(prediction.memory_basis))]
    if prediction.peak_range_bytes:
        rows.append(("Likely range", " to ".join(map(format_size, prediction.peak_range_bytes)), ""))
    if prediction.upper_bytes is not None:
        aim = f"set so that about {percent(prediction.risk)} of tasks need more"
        rows.append(("Upper bound", format_size(prediction.upper_bytes), aim))
        basis = "the upper bound plus its inputs" + (", with headroom" if prediction.backend == "cuda" else "")
        card = f" (card or slice of {prediction.card_gb} GB)" if prediction.card_gb else ""
        rows.append(("Smallest device", format_size(prediction.device_bytes) + card, basis))
    if prediction.pattern:
        steps = ", ".join(f"{format_size(held)} from {format_seconds(t_s)}" for t_s, held in prediction.pattern)
        rows.append(("Memory over time", steps, "enough for its recent attempts"))
    basis = prediction.time_basis or "no time was measured"
    rows.append(("Time", format_seconds(prediction.duration_s), basis))
    if prediction.duration_range_s:
        rows.append(("Likely range", " to ".join(map(format_seconds, prediction.duration_range_s)), ""))
    print_table(["One task", "Prediction", "Basis"], rows)
    print_line(f"How far to trust it. {prediction.trust}")
    if prediction.features:
        print_table(
            ["Feature", "Value", "Source"],
            (
                (name, _shown(value), prediction.assumed.get(name, "given"))
                for name, value in sorted(prediction.features.items())
            ),
        )


def _shown(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else shortened(str(value), 60)
