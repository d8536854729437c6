"""Which ready task starts where, and what is done to make room for it."""

from gpuflow.placement import Activity, Estimate, Grant, Revoke, Spill
from tests.placement.world import MB, Script, World, script


def store(world, node, **sizes_mb):
    node.stored.update({key: size * MB for key, size in sizes_mb.items()})
    world.report(node)
    world.settle()


def test_as_many_start_as_fit_in_order_of_priority(world):
    for number in range(5):
        world.submit(script(f"t{number}", 60, terms={"priority": (-number,)}))
    world.settle()
    assert world.running_keys() == {"t4", "t3", "t2"}
    assert world.scripts["t1"].task.wait_reason == "memory"


def test_a_large_task_does_not_starve_among_an_endless_stream_of_small_ones(world):
    for number in range(8):
        world.submit(script(f"small-{number}", 20))
        world.wait(0.1)
    large = world.submit(script("large", 190))
    for number in range(8, 200):
        world.submit(script(f"small-{number}", 20))
        oldest = min(world.placement.ledger.leases.values(), key=lambda lease: lease.id).task.key
        world.wait(0.125)
        world.step(oldest)
        world.step(oldest)
        if large.outcome:
            break
    assert large.outcome == "ok" and number < 25


def test_a_short_task_fills_the_gap_before_a_large_one_and_a_long_task_does_not(world):
    world.submit(script("running", 100, duration_s=10))
    world.settle()
    world.submit(script("large", 190))
    long = world.submit(script("long", 50, duration_s=60))
    world.submit(script("short", 50, duration_s=2))
    world.settle()
    assert world.running_keys() == {"running", "short"} and long.task.wait_reason == "larger_task"


def test_new_results_do_not_slip_past_a_task_that_would_use_up_stored_ones(world):
    store(world, *world.nodes.values(), block=20)
    world.submit(script("running", 100, duration_s=10))
    world.submit(script("consumer", 170, terms={"inputs": {"block": 20 * MB}}))
    world.submit(script("reader", 50, duration_s=0.1))
    world.settle()
    assert world.running_keys() == {"running"}


def test_stored_results_are_spilled_for_a_task_but_not_its_inputs(world):
    (node,) = world.nodes.values()
    store(world, node, needed=60, other=60, newer=10)
    world.submit(script("task", 100, terms={"inputs": {"needed": 60 * MB}}))
    world.settle()
    assert world.running_keys() == {"task"} and node.stored.keys() == {"needed", "newer"}


def test_a_copy_of_an_input_in_another_process_on_the_device_can_be_spilled(world):
    first, second = *world.nodes.values(), world.join()
    for node in (first, second):
        store(world, node, block=80)
    task = world.submit(script("task", 100, terms={"inputs": {"block": 80 * MB}}))
    world.finish()
    assert task.outcome == "ok"


def test_inputs_that_must_be_fetched_are_reserved_once(world):
    for key in ("a", "b"):
        world.submit(script(key, 40, terms={"inputs": {"shared": 100 * MB}}))
    world.submit(script("c", 1, terms={"inputs": {"own": 100 * MB}}))
    assert [decision.lease.task.key for decision in world.decide() if isinstance(decision, Grant)] == ["a", "b"]


def test_nothing_is_admitted_while_a_spill_is_under_way(world):
    store(world, *world.nodes.values(), result=150)
    world.submit(script("large", 100))
    assert [type(decision) for decision in world.decide()] == [Spill]
    world.submit(script("small", 1, terms={"priority": (-1,)}))
    assert not world.decide()


def test_a_result_is_spilled_at_once_if_its_user_ended_while_a_spill_found_it_in_use(world):
    (node,) = world.nodes.values()
    store(world, node, big=90)
    world.submit(script("user", 0, terms={"inputs": {"big": 90 * MB}}))
    grower = world.submit(script("grower", 120, expected_mb=1))
    world.step("user")
    (user_run, grower_run) = node.running
    world.placement.observed(user_run.lease, Activity.WAITING, None, world.now_s)
    world.advance(node, grower_run)
    world.hear(node)
    world.decide()
    world.obey(node)  # a trim, which frees nothing
    world.hear(node)
    assert any(isinstance(decision, Spill) and decision.thorough for decision in world.decide())
    while node.orders:
        world.obey(node)
    world.advance(node, user_run)
    node.reports.rotate()  # the task's end passes the spill's answer
    world.settle()
    assert grower.lease.size_bytes >= 120 * MB and not node.stored


def test_garbage_is_collected_before_a_task_overflows(world):
    (node,) = world.nodes.values()
    store(world, node, cache=150)
    node.unspillable.add("cache")
    task = world.submit(script("task", 100))
    world.finish()
    assert any(isinstance(decision, Spill) and decision.thorough for decision in world.decisions)
    assert task.outcome == "ok" and task.most_overflow_bytes == 100 * MB


def test_scattered_data_past_the_capacity_is_spilled_unasked(world):
    (node,) = world.nodes.values()
    store(world, node, a=150, b=150)
    assert node.held_bytes == 150 * MB


def test_many_devices_full_of_results_all_get_work():
    world = World()
    for number in range(20):
        store(world, world.join(f"gpu-{number}"), **{f"result-{number}": 190})
    for number in range(60):
        world.submit(script(f"t{number}", 150))
    world.settle()
    assert len(world.running_keys()) == 20


def test_a_probe_holds_its_kind_back_only_for_the_patience(world):
    for key in ("probe", "second"):
        world.submit(script(key, 1, expected_mb=None))
    world.wait(0.9)
    assert world.running_keys() == {"probe"}
    world.wait(0.4)
    assert world.running_keys() == {"probe", "second"}


def test_a_task_that_uses_no_device_is_not_held_back_by_one(world):
    world.submit(script("exclusive", 200, terms={"exclusive": True}))
    world.submit(script("waiting", 1))
    world.submit(script("plain", 0, kind="plain"))
    world.settle()
    assert world.running_keys() == {"exclusive", "plain"}


def test_short_tasks_queue_behind_threads_and_move_when_those_turn_out_long():
    world = World()
    world.join("first", threads=1)
    for number in range(4):
        world.submit(script(f"t{number}", 1, duration_s=0.001))
    world.settle()
    assert len(world.placement.ledger.leases) == 4
    world.join("second", threads=4)
    world.wait(1)
    assert len(world.running_keys()) == 4 and sum(isinstance(each, Revoke) for each in world.decisions) == 3


def test_tasks_whose_peaks_take_turns_share_a_device(world):
    pattern = ((0.0, 10 * MB), (0.4, 120 * MB), (0.6, 10 * MB))
    for number in range(6):
        world.submit(Script(f"t{number}", (10 * MB, 120 * MB, 10 * MB), Estimate(120 * MB, 120 * MB, 1.0, pattern)))
    world.settle()
    assert len(world.running_keys()) == 6
    world.finish()
    assert all(each.outcome == "ok" and not each.restarts for each in world.scripts.values())


def test_a_program_takes_whole_devices_of_one_host_once_they_are_empty(world):
    world.join("second")
    world.submit(script("first", 1))
    program = world.submit(script("program", 1, terms={"devices": 2, "external": True}))
    world.submit(script("later", 1))
    world.settle()
    assert world.running_keys() == {"first"}
    world.step()
    world.step()
    assert world.running_keys() == {"program"} and len(program.lease.other_devices) == 1


def test_tasks_with_amounts_of_resources_of_their_own_share_queues_and_a_smaller_one_still_starts(world):
    (node,) = world.nodes.values()
    node.worker.resources = {"MEM": 1000}
    for number in range(20):
        world.submit(script(f"t{number}", 1, terms={"resources": {"MEM": 509 - number}}))
    world.settle()
    assert world.running_keys() == {"t0", "t18"} and len(list(world.placement.pending.heads())) == 1


def test_the_cost_of_a_round_does_not_grow_with_the_queue_or_the_cluster():
    def estimates_in_a_round(workers, tasks):
        world, asked = World(), []
        for number in range(workers):
            world.join(f"gpu-{number}")
        for number in range(tasks):
            world.submit(script(f"t{number}", 120))
        world.decide()
        estimate = world.estimate
        world.estimate = lambda task, device: asked.append(task) or estimate(task, device)
        world.decide()
        return len(asked)

    assert 0 < estimates_in_a_round(1000, 10_000) <= estimates_in_a_round(20, 200) + 10
