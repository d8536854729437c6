"""Kinds whose RAM no meter holds to a lease."""

from gpuflow.placement import Estimate
from tests.placement.world import MB, Script, World


def submitted(estimate, count):
    world = World()
    world.join("host")
    scripts = [world.submit(Script(f"t{number}", (MB,), estimate)) for number in range(count)]
    world.settle()
    return world, scripts


def test_a_sampled_kind_starts_at_its_upper_bound():
    world, scripts = submitted(Estimate(90 * MB, 40 * MB, 1.0, is_sampled=True), 4)
    assert world.running_keys() == {"t0", "t1"} and scripts[0].lease.size_bytes == 90 * MB
    world.finish()


def test_an_estimate_that_needs_a_probe_holds_the_siblings_back():
    world, scripts = submitted(Estimate(0, 0, 1.0, needs_probe=True), 4)
    assert world.running_keys() == {"t0"} and scripts[1].task.wait_reason == "probe"
    world.finish()
    assert {script.outcome for script in scripts} == {"ok"}
