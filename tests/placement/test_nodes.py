"""The cores and the RAM that all of a node's devices share."""

import pytest

from gpuflow.errors import Stalled
from gpuflow.placement import Activity, Estimate, Node
from gpuflow.placement.ledger import InvalidLeaseTransition
from gpuflow.placement.state import Lease, Task
from tests.placement.world import MB, Script, World, script


@pytest.fixture
def world():
    """Two GPUs on a node with 4 cores and 1000 MB."""
    world = World()
    world.machine = Node("node", 4, 1000 * MB)
    for name in ("first", "second"):
        world.join(name, backend="cuda", meters_tasks=True, meters_programs=True)
    return world


def worker_of(world):
    return next(iter(world.nodes.values())).worker


def job(world, key, threads=0, ram_mb=0, duration_s=1.0):
    terms = {"threads": threads, "ram_bytes": ram_mb * MB, "devices": 0, "external": True}
    return world.submit(script(key, 0, kind=key, duration_s=duration_s, terms=terms))


def with_ram(world, key, ram_mb):
    return world.submit(Script(key, (MB,), Estimate(MB, MB, 1.0, host_bytes=ram_mb * MB)))


def test_predicted_ram_is_shared_by_the_nodes_devices(world):
    tasks = [with_ram(world, f"t{number}", 400) for number in range(4)]
    world.settle()
    assert len(world.running_keys()) == 2 and tasks[2].task.wait_reason == "host_memory"
    world.finish()


def test_ram_that_a_task_holds_counts_once_and_that_of_results_counts_too(world):
    first = with_ram(world, "first", 400)
    world.settle()
    world.placement.holds_ram(first.lease, 400 * MB)
    world.placement.set_used_ram(worker_of(world), 700 * MB)
    with_ram(world, "second", 400)
    world.settle()
    assert world.running_keys() == {"first"}
    world.placement.set_used_ram(worker_of(world), 500 * MB)
    world.settle()
    assert world.running_keys() == {"first", "second"}


def test_declared_cores_are_honoured_and_cut_to_the_nodes(world):
    jobs = [job(world, "a", 2), job(world, "b", 2), job(world, "c", 2), job(world, "all", 64, ram_mb=9000)]
    world.settle()
    assert world.running_keys() == {"a", "b"} and jobs[2].task.wait_reason == "cores"
    world.finish()
    assert {each.outcome for each in jobs} == {"ok"}


def test_only_jobs_that_will_not_delay_a_wide_one_pass_it(world):
    job(world, "running", 1, duration_s=10)
    world.settle()
    job(world, "wide", 4)
    job(world, "long", 1, duration_s=60)
    job(world, "short", 1, duration_s=2)
    world.settle()
    assert world.running_keys() == {"running", "short"}


def test_a_wide_job_stops_keeping_a_node_whose_job_may_wait_for_a_narrow_one(world):
    waiter = job(world, "waiter", 1)
    waiter.awaits, waiter.waits_as = "setter", Activity.BUSY
    world.settle()
    jobs = [job(world, "wide", 4), job(world, "setter", 1, duration_s=None)]
    world.finish()
    assert {each.outcome for each in jobs} == {"ok"}


def test_the_ledger_itself_refuses_to_oversubscribe(world):
    job(world, "running", 3)
    world.settle()
    with pytest.raises(InvalidLeaseTransition, match="cores"):
        world.placement.ledger.grant(Lease(Task("late", "late"), worker_of(world), 0, None, cores=2), 0, world.now_s)


def test_an_overflow_never_takes_the_node_past_its_ram(world):
    terms = {"allowed": frozenset([worker_of(world).id])}
    world.submit(script("waiter", 120, awaits="setter", terms=dict(terms)))
    setter = world.submit(script("setter", 100, terms=dict(terms)))
    world.placement.set_used_ram(worker_of(world), 950 * MB)
    world.finish()
    assert isinstance(setter.outcome, Stalled) and "RAM" in str(setter.outcome)


def test_a_program_that_names_no_device_starts_on_an_empty_lease_beside_a_full_one(world):
    for name in ("first", "second"):
        world.submit(script(name, 200))
    terms = {"external": True, "may_need_no_device": True}
    program = world.submit(script("program", 0, 50, expected_mb=None, kind="rule", terms=terms))
    world.step("program")
    assert (program.lease.size_bytes, program.lease.uses_device) == (0, False)
    world.finish()
    assert program.outcome == "ok" and not program.most_overflow_bytes
