import re
from dataclasses import fields
from pathlib import Path

import dask
import pytest

from gpuflow.errors import InputError
from gpuflow.settings import Settings


def test_arguments_override_the_config_in_either_spelling():
    environment = dask.config.collect_env({"DASK_GPUFLOW__STALL_TIMEOUT": "2min", "DASK_GPUFLOW__CAPACITY": "1GB"})
    with dask.config.set(environment):
        settings = Settings.load(capacity={0: "200MB"}, mode=None)
    assert (settings.stall_timeout_s, settings.mode) == (120, "place")
    assert (settings.capacity_of("0"), settings.capacity_of("1")) == (200_000_000, None)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("capcity", 1, "did you mean gpuflow.capacity"),
        *(("capacity", value, "gpuflow.capacity must be") for value in ("MB", -1, 0, True, float("nan"), "5 parsecs")),
        ("backend", "gpu", "one of auto, cuda, host"),
        ("store", "s3://bucket", "folder"),
        ("risk", 1.5, "at most 0.5"),
        ("history", "perhaps", "true or false"),
        ("stall-timeout", "soon", "positive time"),
        ("watts", {"a": [10, 20]}, "busy, idle"),
        ("ignore-runs", 3, "run ids"),
    ],
)
def test_a_bad_setting_is_named(key, value, cause):
    with dask.config.set({f"gpuflow.{key}": value}), pytest.raises(InputError, match=cause):
        Settings.load()


def test_the_manual_lists_every_key_and_no_other():
    documented = re.findall(
        r"^\| `([a-z][a-z-]*)` \|", (Path(__file__).parents[1] / "docs/settings.md").read_text(), re.M
    )
    assert len(documented) == len(fields(Settings))
    assert Settings.load(**dict.fromkeys(documented)) == Settings()
