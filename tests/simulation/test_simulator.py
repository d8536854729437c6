import itertools

import numpy as np
import pytest

from gpuflow.placement import Policy
from gpuflow.simulation import Exact, Informed, Learned, Machine, Phase, Simulator, Unmetered, Work, Workload
from gpuflow.simulation.workload import no_slowdown

MB = 10**6
_keys = itertools.count()


def work(size_mb=1, duration_s=10.0, kind="kind", **fields):
    return Work(f"task-{next(_keys)}", kind, duration_s, [(0.0, size_mb * MB)], **fields)


def simulate(works, predictor, threads=8, devices=1, slowdown=no_slowdown, policy=None):
    machines = [Machine(str(number), 200 * MB, threads) for number in range(devices)]
    return Simulator(Workload([Phase(works)], slowdown), machines, predictor, policy).run()


def test_exact_sizes_pack_and_stock_threads_overflow():
    works = [work(60) for _ in range(24)]
    exact, stock, serial = simulate(works, Exact()), simulate(works, Unmetered()), simulate(works, Unmetered(), 1)
    assert [each.makespan_s for each in (exact, stock, serial)] == pytest.approx([80, 30, 240], rel=0.01)
    assert (exact.peak_bytes, exact.overflows, serial.overflows) == (180 * MB, 0, 0)
    assert stock.peak_bytes == 480 * MB and stock.overflows >= 5


def test_tasks_slow_each_other_only_while_they_overlap():
    result = simulate([work(duration_s=10), work(duration_s=30)], Exact(), slowdown=lambda kind, crowd: crowd[kind])
    assert result.makespan_s == pytest.approx(40, rel=0.01)


def test_phases_wait_for_each_other_and_for_the_script():
    phases = [Phase([work(), work(submitted_s=5)]), Phase([work()], pause_s=7)]
    result = Simulator(Workload(phases), [Machine("0", 200 * MB, 8)], Exact()).run()
    assert result.makespan_s == pytest.approx(32, rel=0.01)


def test_results_are_spilled_for_room_and_freed_once_used():
    sources = [work(80, output_bytes=80 * MB) for _ in range(4)]
    users = [work(1, inputs=[source]) for source in sources]
    late = simulate([*sources, *(work(1, inputs=[source], submitted_s=100) for source in sources)], Exact())
    early = simulate([each for pair in zip(sources, users, strict=True) for each in pair], Exact())
    assert late.finished == early.finished == 8
    assert (late.spilled_bytes >= 160 * MB, early.spilled_bytes) == (True, 0)


@pytest.mark.parametrize("is_per_process", [False, True])
def test_a_task_that_does_not_fit_fails_with_its_dependents_and_the_rest_go_on(is_per_process):
    large = work(201, is_per_process=is_per_process)
    result = simulate([large, work(inputs=[large]), work()], Learned())
    assert (result.finished, result.skipped, list(result.errors)) == (1, 1, [large.key])
    assert "200 MB" in result.errors[large.key]


def test_sizes_that_nothing_predicts_never_overflow():
    random = np.random.default_rng(0)
    works = [work() for _ in range(100)]
    for each in works:
        each.usage = [(2.0 * step, int(size * MB)) for step, size in enumerate(random.choice([2, 20, 90, 150], 4))]
    result = simulate(works, Learned(), devices=3)
    assert result.finished == 100 and result.growths and not result.overflows and result.peak_bytes <= 200 * MB


def test_brief_peaks_finish_sooner_with_patterns_than_with_exact_sizes():
    works, learned = [work(duration_s=1.0) for _ in range(24)], Learned()
    for each in works:
        each.usage = [(0.0, 6 * MB), (0.45, 60 * MB), (0.55, 6 * MB)]
    simulate(works, learned)
    warm = simulate(works, learned)
    assert simulate(works, Exact()).makespan_s >= 1.3 * warm.makespan_s and not warm.restarts


@pytest.mark.parametrize(
    "slowdown",
    [lambda n: 1, lambda n: max(1, n / 2), lambda n: n**2, lambda n: max(1, (n / 6) ** 2)],
    ids=["waiting", "two cores", "thrashing", "best at six"],
)
def test_sixteen_threads_come_close_to_the_best_fixed_number_from_a_cold_start(slowdown):
    works = [work(duration_s=0.2 * noise) for noise in np.random.default_rng(0).lognormal(0, 0.05, 800)]

    def makespan_s(predictor, threads):
        return simulate(works, predictor, threads, slowdown=lambda kind, crowd: slowdown(crowd[kind])).makespan_s

    assert min(makespan_s(Unmetered(), threads) for threads in (1, 2, 6, 16)) >= 0.9 * makespan_s(Learned(), 16)


def test_kinds_that_complement_each_other_are_learned_and_paired():
    random = np.random.default_rng(0)
    works = [work(kind=kind, duration_s=random.normal(10, 0.3)) for kind in random.choice(list("abcd"), 400).tolist()]

    def slowdown(kind, crowd):
        return 1.0 if sum(crowd.values()) == 1 else 1.1 if set(crowd) in ({"a", "b"}, {"c", "d"}) else 2.0

    by_memory = simulate(works, Informed(), 2, 2, slowdown, Policy(learn_sharing=False))
    learned = simulate(works, Learned(), 2, 2, slowdown)
    assert learned.makespan_s < 0.8 * by_memory.makespan_s and learned.wait_reasons["interference"]
