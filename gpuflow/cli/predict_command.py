"""`gpuflow predict`."""

from dataclasses import asdict

import click

from gpuflow.analysis.allocation import recommend_allocation
from gpuflow.analysis.prediction import Prediction, predict
from gpuflow.analysis.vocabulary import counted, memory_words, percent, shortened
from gpuflow.cli.options import json_option, run_option, store_option
from gpuflow.cli.output import print_json, print_line, print_table
from gpuflow.errors import InputError
from gpuflow.units import format_seconds, format_size


@click.command("predict")
@click.argument("kind", required=False)
@click.argument("features", metavar="[FEATURE=VALUE]...", nargs=-1)
@store_option
@run_option
@click.option("--backend", type=click.Choice(["cuda", "host"]), help="Whose history to use.  [default: cuda, if any]")
@click.option("--device", metavar="NAME", help="Give the time on this calibrated model of device.")
@json_option
def main(
    kind: str | None,
    features: tuple[str, ...],
    store: str,
    run: str | None,
    backend: str | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Predict a task's memory and time, or size the next run.

    \b
        gpuflow predict                 what to ask for to repeat a run
        gpuflow predict solve n=20000   one task of the kind `solve`

    KIND is a function's name, or a unique part of it. Features that are not given come from the nearest recorded task.
    """
    if kind is None:
        if backend or device:
            raise InputError("--backend and --device need a KIND; `gpuflow simulate` resizes a whole run")
        allocation = recommend_allocation(store, run)
        if as_json:
            print_json(asdict(allocation))
            return
        print_line(f"To repeat run {allocation.run_id} ({memory_words([allocation.backend])}):")
        print_table(["Ask for", ""], allocation.lines())
        return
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


def _print_prediction(prediction: Prediction) -> None:
    memory = memory_words([prediction.backend])
    print_line(f"{prediction.kind}: {memory}, from {counted(prediction.attempts, 'attempt')}.")
    rows = [("Likely peak", format_size(prediction.likely_bytes), prediction.memory_basis or "no peak was measured")]
    if prediction.upper_bytes is not None:
        rows.append(("Upper bound", format_size(prediction.upper_bytes), f"aims at {percent(prediction.risk)} too low"))
        basis = "the bound and the inputs" + (", with headroom" if prediction.backend == "cuda" else "")
        card = f" (card or slice of {prediction.card_gb} GB)" if prediction.card_gb else ""
        rows.append(("Device", format_size(prediction.device_bytes) + card, basis))
    if prediction.pattern:
        steps = ", ".join(f"{format_size(held)} from {format_seconds(t_s)}" for t_s, held in prediction.pattern)
        rows.append(("Over time", steps, "covers recent attempts"))
    basis = f"{prediction.time_way}: {prediction.time_basis}" if prediction.time_way else "no time was measured"
    rows.append(("Time", format_seconds(prediction.duration_s), basis))
    print_table(["One task", "Prediction", "Basis"], rows)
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
