"""Fit, exclusivity and progress under any order of events. `GPUFLOW_TEST_STEPS=1000000` makes the run long."""

import itertools
import os

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from gpuflow.errors import ClusterError, DoesNotFit, Stalled
from gpuflow.placement import Activity, Estimate, Grant, Grow, Node, Policy, Promote
from gpuflow.placement.sharing import CpuUse
from gpuflow.records import MemoryScope
from tests.placement.world import MB, Script, World

STEPS = int(os.environ.get("GPUFLOW_TEST_STEPS", 3000))
CAPACITIES = {"small": 100 * MB, "large": 200 * MB, "twin": 200 * MB, "slice": 200 * MB}
CORES, RAM_BYTES = 4, 1000 * MB
KINDS = ("a", "b", "c")

any_index = st.integers(0, 63)
sizes = st.sampled_from([0, 1, 10, 30, 45, 60, 90, 130, 190, 210]).map(lambda size: size * MB)
knowledge = st.sampled_from(
    ["exact", "low", "empty", "high", "unknown", "pattern", "wrong pattern", "per process", "per process low"]
)
quirks = st.sampled_from(
    [None] * 6 + ["declared", "exclusive", "restartable", "external", "no device", "two devices", "urgent", "pinned"]
)
claims = st.sampled_from([(0, 0)] * 4 + [(1, 0), (3, 100), (9, 0), (0, 400), (1, 700), (0, 2000)])
waits = st.sampled_from([None] * 6 + ["event", "secede", "sleep", "spin"])


def estimate_of(steps, knows, duration_s):
    peak = max(steps)
    if knows == "unknown":
        return None
    size = {"low": peak // 9, "empty": 0, "per process low": peak // 3, "high": 3 * peak}.get(knows, peak)
    levels = {"pattern": steps, "wrong pattern": steps[::-1]}.get(knows)
    pattern = levels and tuple((0.1 * index, level) for index, level in enumerate(levels))
    return Estimate(
        size, size, duration_s, pattern, is_per_process=knows.startswith("per process"), output_bytes=steps[-1] // 2
    )


def names(lease):
    """Those of its devices, which outlast their workers."""
    return {device.id for device in lease.devices}


def pick(items, index):
    items = list(items)
    return items[index % len(items)] if items else None


class Cluster(RuleBasedStateMachine):
    steps_taken = 0

    def __init__(self):
        super().__init__()
        self.world = World(Policy(stall_timeout_s=20, stands_by=True))
        self.world.machine = Node("node", CORES, RAM_BYTES)
        self.world.decide = self.checked(self.world.decide)
        #: Devices that took memory which nobody could refuse, or that other processes took memory from.
        self.disturbed = set()
        self.least_reach_bytes = max(CAPACITIES.values())
        #: The pairs of leases that came together while one of them might have been waiting for the other.
        self.excused = set()

    def checked(self, decide):
        def decide_and_check_fit():
            workers = self.world.placement.ledger.workers.values()
            before = {worker: worker.committed_bytes for worker in workers}
            decisions = decide()
            for lease in (each.lease for each in decisions if isinstance(each, Grant | Grow | Promote)):
                if lease.worker.committed_bytes > before[lease.worker] and not lease.worker.device.soft:
                    assert lease.worker.room_bytes >= 0 and not lease.overdrawn_bytes
            for lease in (each.lease for each in decisions if isinstance(each, Grant)):
                self.check_slot(lease)
                self.check_node(lease)
                if lease.other_devices:
                    assert lease.worker.allocation in {worker.allocation for worker in lease.other_devices[0].workers}
            for lease in (each.lease for each in decisions if isinstance(each, Grant | Grow)):
                self.excuse(lease)
            return decisions

        return decide_and_check_fit

    def check_slot(self, lease):
        for other in lease.worker.leases.values():
            if lease.has_slot and other.has_slot and other.id < lease.id and other.scope is MemoryScope.PROCESS:
                is_overdue = other.may_be_polling(self.world.placement.policy.stall_timeout_s, self.world.now_s)
                assert other.has_seceded or other.activity is not Activity.BUSY or is_overdue

    def check_node(self, newcomer):
        """By what the tasks themselves declare. Only those that may be waiting for it are left out."""
        world = self.world
        tasks = [newcomer.task] + [
            lease.task
            for lease in world.placement.ledger.leases.values()
            if lease.id < newcomer.id
            and lease.activity is Activity.BUSY
            and not lease.has_seceded
            and (lease.started_s is not None or lease.is_progressing(world.now_s))
        ]
        assert not newcomer.task.threads or sum(min(task.threads, CORES) for task in tasks) <= CORES
        sizes = [task.ram_bytes for task in tasks if task.ram_bytes]
        assert not newcomer.task.ram_bytes or len(sizes) == 1 or sum(sizes) <= RAM_BYTES

    def is_sampled(self, script):
        is_per_process = script.terms.get("external") or (script.estimate and script.estimate.is_per_process)
        return is_per_process and not self.traits.get("meters_tasks")

    def excuse(self, newcomer):
        """The documented ways in which a task comes to share a device with an exclusive one."""
        for other in self.world.placement.ledger.leases.values():
            if other.started_s is None or other is newcomer:
                continue
            may_wait = other.activity is Activity.WAITING or (other.is_exclusive and other.has_seceded)
            is_slow_probe = other.is_exclusive and other.is_probe and self.world.now_s - other.started_s > 1
            if may_wait or (not other.task.owns_device and (other.activity is Activity.IDLE or is_slow_probe)):
                self.excused.add(frozenset([newcomer, other]))

    def check_exclusivity(self):
        leases = list(self.world.placement.ledger.leases.values())
        runs = [run for node in self.world.nodes.values() for run in node.running]
        users = {ls for ls in leases if ls.size_bytes or ls.is_exclusive} | {
            run.lease for run in runs if run.held_bytes
        }
        for lease in leases:
            if lease.task.exclusive or lease.task.devices:
                assert lease.is_exclusive and len(names(lease)) == (lease.task.devices or 1)
                assert not lease.other_devices or "slice" not in names(lease)
            for other in users - {lease} if lease.is_exclusive else ():
                assert not names(lease) & names(other) or frozenset([lease, other]) in self.excused

    def check_physical_fit(self, device):
        """Nothing holds a sampled task to its lease, so fit is promised again once its overdraft has been absorbed."""
        nodes = [self.world.nodes[worker.id] for worker in device.workers]
        is_over = any(run.held_bytes > run.lease.size_bytes for node in nodes for run in node.running)
        if not (is_over or any(node.reports for node in nodes) or device.committed_bytes > device.capacity_bytes):
            self.world.overdrawn.discard(device.id)
        if not (device.soft or device.id in self.world.overdrawn or device.id in self.disturbed):
            assert self.world.held_bytes(device) <= device.capacity_bytes

    @initialize(
        backend=st.sampled_from(["host", "cuda", "metered", "soft"]),
        threads=st.sampled_from([8, 2, 1]),
        has_twin=st.booleans(),
    )
    def begin(self, backend, threads, has_twin):
        metered = {"backend": "cuda", "meters_tasks": True, "meters_programs": True}
        special = {"soft": {"backend": "host", "soft": True}, "metered": metered}
        self.traits = special.get(backend, {"backend": backend})
        self.join("large", threads, None)
        if has_twin:
            self.join("twin", threads, None)

    @rule(
        device=st.sampled_from(list(CAPACITIES)),
        threads=st.sampled_from([8, 2, 1]),
        pool_bytes=st.sampled_from([None, None, None, 80 * MB]),
        allocation=st.sampled_from(["", "", "another job"]),
    )
    def join(self, device, threads, pool_bytes, allocation=""):
        if len(self.world.nodes) < 4:
            pool_bytes = pool_bytes if self.traits["backend"] == "cuda" else None
            traits = {**self.traits, "is_mig_instance": device == "slice"}
            node = self.world.join(device, CAPACITIES[device], threads, pool_bytes, allocation, **traits)
            self.least_reach_bytes = min(self.least_reach_bytes, node.worker.reach_bytes)

    @rule(index=any_index)
    def restart_beside_a_program(self, index):
        leases = self.world.placement.ledger.leases.values()
        if worker := pick((w for lease in leases for device in lease.other_devices for w in device.workers), index):
            self.world.lose(self.world.nodes[worker.id])
            self.join(worker.device.id, worker.threads, worker.limit_bytes, worker.allocation)

    @rule(
        steps=st.lists(sizes, min_size=1, max_size=3).map(tuple),
        knows=knowledge,
        duration_s=st.sampled_from([0.3, 0.1, 0.01, 5.0, None]),
        quirk=quirks,
        wait=waits,
        copies=st.sampled_from([1, 1, 2, 5]),
        index=any_index,
        claim=claims,
    )
    def arrive(self, steps, knows, duration_s, quirk, wait, copies, index, claim=(0, 0)):
        world = self.world
        steps = (0,) if quirk == "no device" else steps
        terms = {
            "declared": {"declared_bytes": max(steps)},
            "exclusive": {"exclusive": True},
            "restartable": {"restartable": True},
            "external": {"external": True},
            "no device": {"devices": 0},
            "two devices": {"devices": 2, "external": True},
            "urgent": {"priority": (-1, 0)},
            "pinned": {"allowed": frozenset([pick(world.nodes, index)])},
        }.get(quirk, {})
        if index % 2 and world.results and quirk != "no device":
            terms["inputs"] = dict([pick(world.results.items(), index // 2)])
            terms["nearby_bytes"] = {pick(world.nodes, index // 4): sum(terms["inputs"].values())}
        terms["threads"], terms["ram_bytes"] = claim[0], claim[1] * MB
        terms["has_dependents"] = index % 5 > 1
        for _ in range(copies):
            script = Script(f"t{len(world.scripts)}", steps, estimate_of(steps, knows, duration_s), terms=dict(terms))
            script.kind, script.output_bytes = pick(KINDS, index), steps[-1] // 2 if index % 3 else 0
            world.submit(script)
        # On stock Dask too, a task that waits needs a thread for the one that it waits for.
        waiters = sum(each.awaits is not None and not each.secedes for each in world.scripts.values())
        may_wait = quirk in (None, "restartable", "declared") or (quirk == "exclusive" and wait in ("event", "secede"))
        if wait and may_wait and (wait == "secede" or waiters < 3):
            script.awaits, script.secedes = f"t{len(world.scripts)}", wait == "secede"
            script.waits_as = {"sleep": Activity.IDLE}.get(wait, Activity.WAITING)
            if wait == "spin" and not knows.startswith("per process"):
                script.waits_as = Activity.BUSY

    @rule(quirk=st.sampled_from(["exclusive", "two devices"]), wait=waits, index=any_index)
    def empty_lease_meets_exclusive_task(self, quirk, wait, index):
        """Chance alone seldom brings these together."""
        self.arrive((10 * MB,), "exact", 0.3, quirk, wait, 1, index)
        self.arrive((30 * MB,), "empty", 0.01, None, None, 1, 2 * index)

    @rule(size=sizes, knows=st.sampled_from(["exact", "low", "high"]), wait=waits, index=any_index)
    def short_tasks_follow_each_other(self, size, knows, wait, index):
        """Such tasks stand by."""
        self.arrive((size,), knows, 0.1, None, wait, 5, index)

    @rule(index=any_index, moves=st.lists(st.sampled_from(["obey", "start", "advance", "hear"]), max_size=6))
    def race(self, index, moves):
        world, node = self.world, pick(self.world.nodes.values(), index)
        for move in moves:
            if move == "obey" and node.orders:
                world.obey(node)
            elif move == "start":
                world.start_next(node)
            elif move == "advance" and node.running:
                world.advance(node, pick(node.running, index // 4))
            elif move == "hear" and node.reports:
                world.hear(node)
            world.decide()

    @rule(index=any_index)
    def one_steps(self, index):
        self.world.step(pick(sorted(self.world.running_keys()), index))

    @rule()
    def all_step(self):
        self.world.step()

    @rule(seconds=st.sampled_from([0.05, 0.5, 2.0, 12.0]))
    def time_passes(self, seconds):
        self.world.now_s += seconds

    @rule(limit=st.sampled_from([1, 2, 4]), slowdown=st.sampled_from([1.0, 1.5, 5.0]), own=st.sampled_from([1.0, 5.0]))
    def advise(self, limit, slowdown, own):
        sharing, hardware = self.world.placement.sharing, (self.traits["backend"], None)
        sharing.set_limit(hardware, KINDS[limit % 3], limit)
        sharing.set_cpu_use(KINDS[limit % 3], CpuUse(1 / slowdown, 1 / slowdown, own))
        pairs = itertools.product(KINDS, KINDS)
        sharing.set_slowdowns(
            hardware, {(a, b): own if a == b else slowdown if "a" in (a, b) else 1.1 for a, b in pairs}
        )

    @rule(index=any_index, used_mb=st.sampled_from([0, 200]))
    def measure_ram(self, index, used_mb):
        self.world.placement.set_used_ram(pick(self.world.nodes.values(), index).worker, used_mb * MB)

    @rule(index=any_index)
    def cancel(self, index):
        if script := pick((each for each in self.world.scripts.values() if each.outcome is None), index):
            self.world.cancel(script)

    @rule(index=any_index, event=st.sampled_from(["pause", "resume", "lose", "scatter", "release", "shrink", "regain"]))
    def disturb(self, index, event):
        world, node = self.world, pick(self.world.nodes.values(), index)
        device = node.worker.device
        if event in ("pause", "resume"):
            world.placement.set_accepting(node.worker, event == "resume")
        elif event == "lose" and len(world.nodes) > 1:
            world.lose(node)
        elif event == "scatter":
            key = f"s{len(world.results)}"
            node.stored[key] = world.results[key] = 40 * MB
            self.disturbed.add(device.id)
            world.report(node)
        elif event == "release":
            needed = {key for run in node.running for key in run.lease.task.inputs}
            if key := pick((key for key in node.stored if key not in needed), index):
                world.release(node, key)
        elif event in ("shrink", "regain"):
            world.placement.set_capacity(device, CAPACITIES[device.id] // (2 if event == "shrink" else 1))
            self.disturbed.add(device.id)

    @invariant()
    def fits_and_moves(self):
        Cluster.steps_taken += 1
        world, ledger = self.world, self.world.placement.ledger
        world.decide()
        ledger.validate()
        for node in world.nodes.values():
            for run in node.running:
                # Until the scheduler hears of a promotion, the ledger counts that room for those who freed it.
                unheard_bytes = run.lease.standby.lacks_bytes if run.lease.standby else 0
                assert run.lease.is_sampled or run.held_bytes <= run.limit_bytes <= run.lease.size_bytes + unheard_bytes
        self.check_exclusivity()
        for device in ledger.devices.values():
            self.check_physical_fit(device)
        waiting = [s for s in world.scripts.values() if s.outcome is None and s.lease is None]
        assert len(waiting) == len(world.placement.pending)
        assert world.placement.next_decision_s is not None or not waiting
        if not any(each.leases or each.resident_bytes or not each.accepting for each in ledger.workers.values()):
            reach_bytes = min((min(w.room_bytes, w.reach_bytes) for w in ledger.workers.values()), default=0)
            could_run = [s.key for s in waiting if not s.terms.get("allowed") and self.need_bytes(s) <= reach_bytes]
            is_spilling = any(each.is_spilling for each in ledger.workers.values())
            assert is_spilling or not could_run or self.disturbed, "every device idles"

    def teardown(self):
        world = self.world
        if not world.nodes:
            return
        if any(script.awaits == f"t{len(world.scripts)}" for script in world.scripts.values()):
            world.submit(Script(f"t{len(world.scripts)}", (MB,)))
        if any(script.outcome is None and self.needs_a_still_device(script) for script in world.scripts.values()):
            # A task that spins looks like one that works, and is waited for by those that cannot overflow.
            for script in world.scripts.values():
                script.awaits = None if script.waits_as is Activity.BUSY else script.awaits
        has_waiters = any(script.awaits for script in world.scripts.values())
        for node in world.nodes.values():
            world.placement.set_accepting(node.worker, True)
        for script in world.scripts.values():
            is_stranded = "allowed" in script.terms and (
                has_waiters or not script.terms["allowed"] & world.nodes.keys()
            )
            if script.outcome is None and is_stranded:
                world.cancel(script)  # stock Dask might keep it waiting too
        if has_waiters:
            world.join("small", CAPACITIES["small"], 8, **self.traits)
            world.join("large", CAPACITIES["large"], 8, **self.traits)
            self.least_reach_bytes = min(self.least_reach_bytes, CAPACITIES["small"])
        world.finish(patience_s=6000)
        for script in world.scripts.values():
            assert script.outcome in ("ok", "cancelled") or self.deserves(script, script.outcome), script
        assert all(w.committed_bytes == w.resident_bytes for w in world.placement.ledger.workers.values())

    def need_bytes(self, script):
        return max(script.steps) + sum(script.terms.get("inputs", {}).values())

    def needs_a_still_device(self, script):
        return self.is_sampled(script) or any(map(script.terms.get, ("exclusive", "devices", "threads", "ram_bytes")))

    def deserves(self, script, error):
        if isinstance(error, ClusterError):
            return script.terms.get("devices") == 2
        if isinstance(error, Stalled):
            cannot_overflow = self.is_sampled(script) or script.terms.get("external") or "RAM" in str(error)
            is_held = self.disturbed or "RAM" in str(error) or any(each.awaits for each in self.world.scripts.values())
            return cannot_overflow and is_held
        too_large = self.need_bytes(script) > self.least_reach_bytes
        return isinstance(error, DoesNotFit) and (too_large or (self.is_sampled(script) and self.disturbed))


@pytest.mark.timeout(max(180, STEPS // 50))
def test_placement_fits_and_progresses_under_any_order_of_events():
    batch = settings(
        max_examples=25,
        stateful_step_count=60,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    for number in itertools.count(int(os.environ.get("GPUFLOW_TEST_SEED", 0))):
        run_state_machine_as_test(seed(number)(lambda: Cluster()), settings=batch)
        if Cluster.steps_taken >= STEPS:
            break
