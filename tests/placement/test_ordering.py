"""Which of several tasks that cannot run together starts first, and with how large a lease."""

import pytest

from gpuflow.placement import Estimate
from tests.placement.world import MB, Script, World


def submit(world, key, duration_s, *, output_bytes=8, priority=(0, 1)):
    estimate = Estimate(150 * MB, 150 * MB, duration_s, output_bytes=output_bytes)
    world.submit(Script(key, (150 * MB,), estimate, terms={"priority": (*priority, len(world.scripts))}))


@pytest.mark.parametrize(
    ("terms", "first"),
    [
        ({}, "long"),
        ({"output_bytes": MB}, "short"),
        ({"output_bytes": None}, "short"),
        ({"priority": (1, 1)}, "short"),
        ({"priority": (0, 2)}, "short"),
    ],
    ids=["its equal", "a large result", "an unknown result", "a lower priority", "a later submission"],
)
def test_a_long_task_passes_only_its_equals_and_only_if_it_leaves_little(world, terms, first):
    submit(world, "short", 1.0)
    submit(world, "long", 10.0, **terms)
    world.settle()
    assert world.running_keys() == {first}


@pytest.mark.parametrize(("peak_mb", "peak_from_s", "first_lease_mb"), [(20, 0.5, 20), (120, 0.5, 1), (120, 0.2, 120)])
def test_a_pattern_is_followed_only_where_memory_is_short_and_it_saves_much(
    world, peak_mb, peak_from_s, first_lease_mb
):
    estimate = Estimate(peak_mb * MB, peak_mb * MB, 1.0, ((0.0, MB), (peak_from_s, peak_mb * MB)))
    script = world.submit(Script("task", (MB, peak_mb * MB), estimate))
    world.settle()
    assert script.lease.first_bytes == first_lease_mb * MB


def test_a_task_on_two_devices_starts_from_a_worker_that_has_a_free_thread():
    world = World()
    world.join("large", threads=1)
    world.submit(Script("waiter", (0,), Estimate(0, 0, 0.01), awaits="both"))
    world.settle()
    world.join("small", 100 * MB)
    both = world.submit(Script("both", (0,), Estimate(0, 0, 0.3), terms={"devices": 2, "external": True}))
    world.finish()
    assert both.outcome == "ok"
