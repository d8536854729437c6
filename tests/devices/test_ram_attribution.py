"""Who is charged for a change of the process's unmetered RAM."""

import mmap

import pytest

from gpuflow.devices.ram.attribution import Attribution, Change, Holder, Work

MIB = 2**20
FAULTS_PER_MIB = MIB // mmap.PAGESIZE
LOOP = 99


@pytest.fixture
def process():
    attribution = Attribution()
    attribution.tasks = {1: Holder(), 2: Holder()}
    return attribution


def writes(thread_id, mib, metered_mib=0):
    return Work(thread_id, mib * FAULTS_PER_MIB, metered_mib * MIB, cpu_s=0.002)


def runs(thread_id):
    return Work(thread_id, 0, cpu_s=0.002)


def held_mib(process):
    return [round(task.held_bytes / MIB) for task in process.tasks.values()]


def test_a_rise_is_shared_by_the_faults_that_numpy_does_not_explain(process):
    process.note(Change(0, 40 * MIB, work=[writes(1, 30), writes(2, 25, metered_mib=20), writes(LOOP, 5)]))
    assert (held_mib(process), process.worker.held_bytes) == ([30, 5], 5 * MIB)


def test_a_rise_without_faults_or_during_an_import_is_nobodys(process):
    process.note(Change(0, 40 * MIB, work=[runs(1), runs(2)]))
    process.tasks[1].is_importing = True
    process.note(Change(1, 40 * MIB, work=[writes(1, 40)]))
    assert held_mib(process) == [0, 0]


def test_small_arrays_that_malloc_keeps_are_no_tasks_gain(process):
    process.note(Change(0, 20 * MIB, freed_bytes=20 * MIB, work=[Work(1, 12, cpu_s=0.002)]))
    assert held_mib(process) == [0, 0]


@pytest.mark.parametrize("bystander", [Work(2, 0, is_asleep=True), writes(2, 3, metered_mib=30), runs(2)])
def test_the_huge_pages_of_helper_threads_go_to_the_task_that_waits_for_them(process, bystander):
    process.note(Change(0, 40 * MIB, helper_faults=20, work=[Work(1, 0), bystander]))
    assert held_mib(process) == [40, 0]


def test_helpers_work_is_split_among_equal_suspects_but_spares_a_trusted_kind(process):
    waiting = [Work(1, 0), Work(2, 0)]
    process.note(Change(0, 40 * MIB, helper_faults=40 * FAULTS_PER_MIB, work=waiting))
    process.tasks[2].is_trusted = True
    process.note(Change(1, 10 * MIB, helper_faults=10 * FAULTS_PER_MIB, work=waiting))
    assert held_mib(process) == [30, 20]


def test_a_spike_between_two_samples_counts_towards_the_peak_only(process):
    process.note(Change(0, 0, spike_bytes=30 * MIB, work=[writes(1, 50), runs(2)]))
    assert (held_mib(process), process.tasks[1].recent_peak_bytes) == ([0, 0], 30 * MIB)


def test_a_task_that_churns_is_not_charged_for_its_steady_neighbour(process):
    process.note(Change(0, 50 * MIB, work=[writes(2, 50)]))
    for at_s in range(1, 20, 2):
        process.note(Change(at_s, 10 * MIB, work=[writes(1, 10), runs(2)]))
        process.note(Change(at_s + 1, -10 * MIB, work=[runs(1), runs(2)]))
    assert (held_mib(process), process.tasks[1].recent_peak_bytes) == ([0, 50], 10 * MIB)


@pytest.mark.parametrize(("result_mib", "expected"), [(0, [0, 20]), (20, [20, 0])])
def test_a_rise_that_an_ending_tasks_fall_hid_is_made_good(process, result_mib, expected):
    process.note(Change(0, 50 * MIB, work=[writes(1, 50)]))
    process.note(Change(1, -30 * MIB, work=[runs(1), writes(2, 20)]))
    process.settle(process.tasks[1], 1.001, result_mib * MIB)
    assert held_mib(process) == expected


def test_a_fall_at_a_tasks_end_or_a_results_death_is_not_its_neighbours(process):
    process.note(Change(0, 50 * MIB, work=[writes(1, 50)]))
    process.note(Change(1, 30 * MIB, work=[writes(2, 30)]))
    process.dying_bytes = 70 * MIB
    process.note(Change(2, -70 * MIB, work=[runs(1), runs(2), runs(LOOP)]))
    assert held_mib(process) == [50, 30]
    process.note(Change(3, -50 * MIB, work=[runs(1), runs(2)]))
    process.settle(process.tasks[1], 3.001)
    assert held_mib(process) == [0, 30]
