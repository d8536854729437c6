"""What is public stays for good. Entries may be added here, but never changed or removed."""

import dataclasses
import functools
import inspect
import tomllib
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import click
import pytest
from snakemake_executor_plugin_gpuflow import ExecutorSettings

import gpuflow
from gpuflow.cli import main
from gpuflow.settings import Settings
from gpuflow.web.metrics import _FAMILIES
from tests.clusters import TIMEOUT_S, attached

ROOT = Path(__file__).parents[1]

NAMES = {
    "gpuflow": "DoesNotFit Run array_module attach command distribute enable_driver_meter local_cluster models "
    "planning read sweep task",
    "gpuflow.models": "CostModel InterferenceModel LinkModel MemoryModel",
    "gpuflow.planning": "Plan search time_energy_front",
}

#: An argument that may be left out ends in `=`. Those after `*` go by keyword.
ARGUMENTS = {
    "gpuflow.attach": "client store= * backend= capacity= mode= name=",
    "gpuflow.local_cluster": "n_workers= threads_per_worker= * backend= workers_per_device= mps=",
    "gpuflow.enable_driver_meter": "",
    "gpuflow.array_module": "",
    "gpuflow.task": "* kind= peak_bytes= features= exclusive= restartable=",
    "gpuflow.command": "argv * inputs= outputs= params= devices= threads= restartable=",
    "gpuflow.read": "store table= * run= columns=",
    "gpuflow.sweep": "fn space * max_runs objective= work= repeats= seed= watts= workers= client= store=",
    "gpuflow.distribute": "fn items * objective= deadline_s= watts= workers= client= store=",
    "gpuflow.models.MemoryModel": "risk=",
    "gpuflow.models.MemoryModel.observe": "kind features peak_bytes duration_s= usage= * version= is_lower_bound=",
    "gpuflow.models.MemoryModel.upper_bound": "kind features * version=",
    "gpuflow.models.MemoryModel.pattern": "kind features * version=",
    "gpuflow.models.CostModel": "method=",
    "gpuflow.models.CostModel.fit": "rows values",
    "gpuflow.models.CostModel.predict": "rows",
    "gpuflow.models.LinkModel": "",
    "gpuflow.models.LinkModel.fit": "nbytes seconds",
    "gpuflow.models.LinkModel.predict": "nbytes",
    "gpuflow.models.InterferenceModel": "",
    "gpuflow.models.InterferenceModel.fit": "pairs slowdowns profiles= * weights=",
    "gpuflow.models.InterferenceModel.predict": "pairs",
    "gpuflow.planning.search": "space measure * max_runs seed=",
    "gpuflow.planning.time_energy_front": "chunks devices",
    "gpuflow.planning.Plan": "counts time_s energy_j",
}

_BACKEND = "--backend=auto|cuda|host"
_SCRIPT = f"SCRIPT [ARGS] --store {_BACKEND} --capacity --mode=place|record --name --threads --workers-per-device --mps"
COMMANDS = {
    "run": f"{_SCRIPT} --devices --quiet",
    "launch": f"{_SCRIPT} --interface --protocol=tls|ucx --margin",
    "env": "",
    "doctor": "--store --json",
    "calibrate": f"--store {_BACKEND} --scheduler --device --fp32 --fp64 --memory-bandwidth --host-bandwidth "
    "--network-bandwidth --json",
    "runs": "--store --json",
    "show": "--store --run --json",
    "explain": "[TASK] --store --run --json",
    "lineage": "[RESULT] --store --run --json",
    "diff": "[BEFORE] [AFTER] --store --run --json",
    "kernels": "--store --run --json",
    "report": "--store --run -o --output",
    "predict": "[KIND] [FEATURES] --store --run --backend=cuda|host --device --scale --profile --json",
    "simulate": "--store --run --devices --capacity --threads --slices --device "
    "--policy=exact|gpuflow|one-per-device|threads|warm --json",
    "import": "FILES --store --backend=cuda|host --kind --json",
    "export": "--store --run --format=crate|csv|prov --table=attempts|devices|events|kernels|runs|samples -o --output",
    "compact": "--store --json",
}

#: With values that each must go on taking.
CONFIG_KEYS = {
    "store": ["folder", Path("folder")],
    "backend": ["auto", "cuda", "host"],
    "capacity": [10**9, "1GB", {"device": "1GB"}],
    "mode": ["place", "record"],
    "headroom": [0, "1GiB"],
    "risk": [0.05],
    "history": [True, False],
    "ignore-runs": [["a", "b"], "a,b"],
    "sharing": ["learned", "memory"],
    "objective": ["time", "energy", "balanced"],
    "watts": [{"a": 90, "b": [45, 10]}],
    "kernels": [True, False],
    "driver-meter": [True, False],
    "wait-for-capacity": [True, False],
    "probe-patience": [2, "2s"],
    "stall-timeout": [600, "10min"],
    "sample-interval": [0.1, "100ms"],
}

ROUTES = {"/gpuflow": "<html", "/metrics": "dask_gpuflow_tasks_running"}
METRICS = """
    tasks_waiting tasks_running tasks_held_back attempts_total lease_growths_total spilled_bytes_total
    device_capacity_bytes device_used_bytes device_leased_bytes device_resident_bytes device_tasks_running
    device_power_watts device_energy_joules_total function_attempts_total function_seconds_total
    function_max_peak_bytes function_predictions_total function_low_predictions_total
"""
SNAKEMAKE_FLAGS = "mps store scheduler capacity mode"
EXTRAS = "cu12 cu13 snakemake kernels metrics workflows climatology inference molecular-dynamics"


def named(path):
    return functools.reduce(getattr, path.split(".")[1:], gpuflow)


@pytest.mark.parametrize("module", NAMES)
def test_names(module):
    assert sorted(named(module).__all__) == NAMES[module].split()
    assert all(named(f"{module}.{name}") for name in NAMES[module].split())


def test_a_run_and_the_error():
    assert {name for name in vars(gpuflow.Run) if not name.startswith("_")} == {"id", "flush", "close"}
    assert issubclass(gpuflow.DoesNotFit, MemoryError)


@pytest.mark.parametrize("path", ARGUMENTS)
def test_arguments(path):
    """A function may also have private arguments, if they can be left out."""
    parameters = [each for each in inspect.signature(named(path)).parameters.values() if each.name != "self"]

    def spelt(kind):
        return [each.name + "=" * (each.default is not each.empty) for each in parameters if each.kind is kind]

    by_place, _, by_keyword = (part.split() for part in ARGUMENTS[path].partition("*"))
    assert spelt(inspect.Parameter.POSITIONAL_OR_KEYWORD) == by_place
    keywords = spelt(inspect.Parameter.KEYWORD_ONLY)
    assert {word for word in keywords if word in by_keyword or not word.endswith("=")} == set(by_keyword)


def test_commands_and_flags():
    def spelt(parameter):
        if isinstance(parameter, click.Argument):
            return [parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]"]
        choices = "|".join(sorted(getattr(parameter.type, "choices", ())))
        return [f"{flag}={choices}" if choices else flag for flag in parameter.opts]

    found = {
        name: {word for parameter in main.get_command(None, name).params for word in spelt(parameter)}
        for name in main.list_commands(None)
    }
    assert found == {name: set(words.split()) for name, words in COMMANDS.items()}


def test_config_keys():
    assert len(CONFIG_KEYS) == len(dataclasses.fields(Settings))
    assert all(Settings.load(**{key: value}) for key, values in CONFIG_KEYS.items() for value in values)


def test_routes_and_metrics(client, store):
    with attached(client, store):
        for route, text in ROUTES.items():
            url = client.dashboard_link.replace("/status", route)
            with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_S) as reply:
                assert text in reply.read().decode()
    assert {family.name for family in _FAMILIES} == set(METRICS.split())


def test_snakemakes_flags_and_the_extras():
    assert {field.name for field in dataclasses.fields(ExecutorSettings)} == set(SNAKEMAKE_FLAGS.split())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() - {"test", "lint"} == set(EXTRAS.split())


def test_the_reference_lists_all_of_it():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    calls = [f"`{path}(" if path.count(".") < 3 else f"`.{path.rpartition('.')[2]}(" for path in ARGUMENTS]
    flags = {word.partition("=")[0] for words in COMMANDS.values() for word in words.split() if word[0] == "-"}
    names = [f"`{name}`" for name in (*CONFIG_KEYS, *ROUTES, *METRICS.split(), *EXTRAS.split())]
    assert [text for text in (*calls, *flags, *names) if text not in pages] == []
