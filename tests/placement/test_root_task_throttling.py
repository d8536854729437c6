"""Reads leave room for the tasks that they feed, and never stop a graph."""

import pytest

from gpuflow.placement import Activity, Estimate
from tests.placement.world import MB, Script, script


def submit_reads(world, count, size_mb=20, *, has_dependents=True, **fields):
    size_bytes = int(size_mb * MB)
    estimate = Estimate(size_bytes, size_bytes, 1.0, output_bytes=size_bytes)
    terms = {"has_dependents": has_dependents}
    return [
        world.submit(Script(f"read{number}", (size_bytes,), estimate, "read", size_bytes, terms=dict(terms), **fields))
        for number in range(count)
    ]


@pytest.mark.parametrize(
    ("size_mb", "has_dependents", "running"),
    [(20, True, 3), (20, False, 8), (5, True, 8), (150, True, 1)],
    ids=["large reads", "results that are only kept", "small reads", "a read of most of the device"],
)
def test_reads_under_way_leave_twice_their_size_free(world, size_mb, has_dependents, running):
    last = submit_reads(world, 8, size_mb, has_dependents=has_dependents)[-1]
    world.settle()
    assert len(world.running_keys()) == running
    world.finish()
    assert last.outcome == "ok"


@pytest.mark.parametrize(("busy_mb", "reads"), [(80, False), (10, True)])
def test_a_filling_device_reads_no_more_while_what_was_read_waits(world, busy_mb, reads):
    (node,) = world.nodes.values()
    world.placement.sharing.set_limit(("host", None), "kind", 1)
    world.submit(script("busy", busy_mb))
    world.submit(script("waiting", 1, terms={"inputs": {"block": MB}, "nearby_bytes": {node.worker.id: MB}}))
    (read,) = submit_reads(world, 1)
    world.settle()
    assert ("read0" in world.running_keys()) == reads
    assert read.task.wait_reason == (None if reads else "read_ahead")


@pytest.mark.parametrize("activity", list(Activity))
def test_reads_that_wait_for_each_other_all_get_to_run(world, activity):
    reads = submit_reads(world, 8, awaits="read7", waits_as=activity)
    reads[-1].awaits = None
    world.finish()
    assert [read.outcome for read in reads] == ["ok"] * 8


@pytest.mark.parametrize(("works_mb", "reads"), [(0, False), (5, True)])
def test_a_filling_device_reads_no_more_while_what_was_read_is_only_passed_on(world, works_mb, reads):
    (node,) = world.nodes.values()
    node.stored["block"] = 60 * MB
    world.report(node)
    world.submit(script("next", works_mb, terms={"inputs": {"block": 60 * MB}, "has_dependents": True}))
    world.settle()
    submit_reads(world, 1)
    world.settle()
    assert ("read0" in world.running_keys()) == reads
