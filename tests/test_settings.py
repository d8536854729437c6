from dataclasses import fields

import dask
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
        *(("stall-timeout", value, "positive time") for value in ("1e400", float("inf"), 10**400, 1e300, [], "")),
        ("sample-interval", "1ns", "at least 1ms"),
        *(("store", value, "folder") for value in ("a\0b", "\ud800", "")),
        ("watts", {"a": 10**400}, "busy, idle"),
        ("watts", {"a": [10, 20]}, "busy, idle"),
        ("ignore-runs", 3, "run ids"),
    ],
)
def test_a_bad_setting_is_named(key, value, cause):
    with dask.config.set({f"gpuflow.{key}": value}), pytest.raises(InputError, match=cause):
        Settings.load()


def test_watts_may_be_given_as_text():
    assert Settings.load(watts={"a": "90"}).watts == {"a": (90, 0)}


_SCALARS = st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.text("019e.-+ smnBk", max_size=7)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner), max_leaves=4)
)
def test_any_value_is_taken_or_refused_in_one_line(value):
    for field in fields(Settings):
        key = field.name.removesuffix("_bytes").removesuffix("_s")
        try:
            Settings.load(**{key: value})
        except InputError as error:
            assert key.replace("_", "-") in str(error) and "\n" not in str(error)
