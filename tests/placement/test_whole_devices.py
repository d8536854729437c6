"""Programs that take several whole devices."""

import pytest

from gpuflow.errors import ClusterError
from tests.placement.world import MB, World, script


def submit_program(world, size_mb=1):
    program = world.submit(script("program", size_mb, terms={"devices": 2, "external": True}))
    world.settle()
    return program


def devices_of(program):
    return {device.id for device in (program.lease.worker.device, *program.lease.other_devices)}


def test_a_mig_instance_is_never_one_of_several_devices():
    world = World()
    for name in ("slice", "first", "second"):
        world.join(name, is_mig_instance=name == "slice")
    assert devices_of(submit_program(world)) == {"first", "second"}


def test_the_devices_belong_to_the_allocation_of_the_worker_that_starts_the_program():
    world = World()
    for name, allocation in (("first", "job 1"), ("second", "job 2"), ("first", "job 3"), ("third", "job 3")):
        world.join(name, allocation=allocation)
    program = submit_program(world)
    assert devices_of(program) == {"first", "third"} and program.lease.worker.allocation == "job 3"


@pytest.mark.parametrize(
    ("traits", "cause"), [({"is_mig_instance": True}, "MIG instances"), ({"allocation": "job 2"}, "separate jobs")]
)
def test_devices_that_cannot_be_combined_are_refused_with_the_cause(world, traits, cause):
    world.join("second", **traits)
    error = submit_program(world).outcome
    assert isinstance(error, ClusterError) and "the most is 1" in str(error) and cause in str(error)


def test_a_device_stays_leased_while_its_worker_restarts(world):
    world.join("second")
    (companion,) = submit_program(world).lease.other_devices
    world.lose(world.nodes[companion.workers[0].id])
    world.join(companion.id)
    other = world.submit(script("other", 1))
    world.wait(5)
    assert world.running_keys() == {"program"} and other.task.wait_reason == "exclusive"

    world.finish()
    assert other.outcome == world.scripts["program"].outcome == "ok"


def test_a_device_whose_worker_returns_after_the_program_has_ended_is_free(world):
    world.join("second")
    (companion,) = submit_program(world).lease.other_devices
    world.lose(world.nodes[companion.workers[0].id])
    world.finish()
    node = world.join(companion.id)
    world.submit(script("other", 1, terms={"allowed": frozenset([node.worker.id])}))
    world.settle()
    assert world.running_keys() == {"other"}


def test_stored_results_make_room_on_every_device(world):
    world.join("second")
    for node in world.nodes.values():
        node.stored[f"result of {node.worker.id}"] = 100 * MB
        world.report(node)
    world.settle()
    submit_program(world, 150)
    assert world.running_keys() == {"program"} and not any(node.stored for node in world.nodes.values())


def test_spills_that_are_tried_again_on_its_devices_do_not_put_off_a_programs_start(world):
    world.join("second")
    for node in world.nodes.values():
        node.stored["cache"] = 40 * MB
        node.unspillable.add("cache")
        world.placement.set_capacity(node.worker.device, 100 * MB)
        world.report(node)
    world.settle()
    program = world.submit(script("program", 150, terms={"devices": 2, "external": True, "declared_bytes": 150 * MB}))
    world.wait(60)
    assert program.lease.size_bytes == 60 * MB
