"""Advice on sharing delays tasks where that pays, and never stops a graph."""

import pytest

from gpuflow.placement import Activity, Policy
from gpuflow.placement.sharing import CpuUse
from tests.placement.world import World, script

HOST = ("host", None)
CLASHING = {("a", "b"): 3.0, ("b", "a"): 3.0}


def submit(world, kind, count, **fields):
    return [world.submit(script(f"{kind}{number}", 1, kind=kind, **fields)) for number in range(count)]


def test_a_kind_runs_up_to_its_limit_and_other_kinds_take_the_other_threads(world):
    world.placement.sharing.set_limit(HOST, "a", 2)
    held = submit(world, "a", 4)[2]
    submit(world, "b", 3)
    world.settle()
    assert world.running_keys() == {"a0", "a1", "b0", "b1", "b2"} and held.task.wait_reason == "interference"


@pytest.mark.parametrize(
    ("policy", "hardware", "duration_s"),
    [(Policy(learn_sharing=False), HOST, 1.0), (Policy(), ("cuda", "A100"), 1.0), (Policy(), HOST, 0.001)],
    ids=["turned off", "other hardware", "short tasks"],
)
def test_where_a_limit_does_not_apply(policy, hardware, duration_s):
    world = World(policy)
    world.join()
    world.placement.sharing.set_limit(hardware, "a", 1)
    submit(world, "a", 4, duration_s=duration_s)
    world.settle()
    assert len(world.running_keys()) == 4


@pytest.mark.parametrize(("activity", "within_s"), [(Activity.WAITING, 1), (Activity.IDLE, 3), (Activity.BUSY, 45)])
def test_tasks_that_wait_for_each_other_all_get_to_run(world, activity, within_s):
    world.placement.sharing.set_limit(HOST, "a", 1)
    submit(world, "a", 8, awaits="a7", waits_as=activity)
    world.step()
    world.step()
    world.wait(within_s)
    assert len(world.running_keys()) == 8


def test_kinds_that_clash_are_kept_apart(world):
    world.placement.sharing.set_slowdowns(HOST, CLASHING)
    submit(world, "a", 1)
    (held,) = submit(world, "b", 1)
    world.settle()
    assert world.running_keys() == {"a0"} and held.task.wait_reason == "interference"
    world.finish()
    assert held.outcome == "ok"


def test_a_clash_does_not_hold_back_a_task_that_the_user_put_first(world):
    world.placement.sharing.set_slowdowns(HOST, CLASHING)
    submit(world, "a", 1)
    world.settle()
    submit(world, "b", 1, terms={"priority": (-1, 0)})
    world.settle()
    assert world.running_keys() == {"a0", "b0"}


def test_a_kind_that_clashes_with_a_long_task_is_not_held_for_ever(world):
    world.placement.sharing.set_slowdowns(HOST, CLASHING)
    submit(world, "a", 1, duration_s=10_000)
    submit(world, "b", 1)
    world.wait(25)
    assert world.running_keys() == {"a0", "b0"}


@pytest.mark.parametrize(("copy_mb", "chosen"), [(1, "copy"), (200, "fft")])
def test_the_last_place_goes_to_the_best_neighbour_that_fits(copy_mb, chosen):
    world = World()
    world.join(threads=2)
    slowdowns = {("fft", "fft"): 1.9, ("copy", "copy"): 1.9, ("fft", "copy"): 1.1, ("copy", "fft"): 1.1}
    world.placement.sharing.set_slowdowns(HOST, slowdowns)
    world.submit(script("running", 1, kind="fft"))
    world.submit(script("fft", 1, kind="fft"))
    world.submit(script("copy", copy_mb, kind="copy"))
    world.settle()
    assert world.running_keys() == {"running", chosen}


def test_a_task_goes_to_the_device_whose_tasks_suit_it(world):
    world.join("second")
    world.placement.sharing.set_slowdowns(HOST, {("a", "c"): 1.8, ("c", "a"): 1.8})
    _, harmless, newcomer = (submit(world, kind, 1)[0] for kind in "abc")
    world.settle()
    assert newcomer.lease.worker is harmless.lease.worker


@pytest.mark.parametrize(
    ("use", "running"),
    [((1.0, 0.4, 1.9), 2), ((0.5, 0.5, 1.9), 5), ((1.0, 0.05, 0.2), 6), ((1.0, 1.0, 1.0), 2), ((0.0, 0.0, 0.0), 6)],
    ids=["behind a lock", "half busy", "mostly waiting", "busy, and so far alone", "only waiting"],
)
def test_host_tasks_are_limited_to_what_keeps_the_processors_busy(use, running):
    world = World()
    world.join(cores=2)
    world.placement.sharing.set_limit(HOST, "a", 6)
    world.placement.sharing.set_cpu_use("a", CpuUse(*use))
    submit(world, "a", 8)
    world.settle()
    assert len(world.running_keys()) == running


@pytest.mark.parametrize(("backend", "share", "running"), [("host", 1.0, 2), ("host", 0.1, 8), ("cuda", 1.0, 8)])
def test_tasks_without_arrays_compete_only_for_a_host_devices_processors(backend, share, running):
    world = World()
    world.join(cores=2, backend=backend)
    world.placement.sharing.set_limit((backend, None), "a", 2)
    world.placement.sharing.set_cpu_use("a", CpuUse(share, share, share))
    for number in range(8):
        world.submit(script(f"a{number}", 0, kind="a"))
    world.settle()
    assert len(world.running_keys()) == running


def test_queued_tasks_are_held_back_once_their_kind_turns_out_slower_in_company(world):
    tasks = submit(world, "a", 30, duration_s=0.01)
    world.settle()
    assert all(task.lease for task in tasks)
    world.placement.sharing.set_limit(HOST, "a", 1)
    world.wait(0.1)
    world.step("a0")
    world.step("a0")
    world.wait(0.3)
    assert sum(task.lease is not None for task in tasks) == len(world.running_keys()) == 8
    world.step()
    world.step()
    assert len(world.running_keys()) == 1 and tasks[10].task.wait_reason == "interference"
