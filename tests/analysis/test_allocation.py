import pytest
import yaml

from gpuflow.analysis.allocation import recommend_allocation
from gpuflow.errors import InputError
from gpuflow.store import write_sealed

GB = 10**9
HEADROOM = 512 * 2**20


def attempt(key, start_s, end_s, peak_bytes, device="g0", **columns):
    times = {"started_at": 1e9 + start_s, "ended_at": 1e9 + end_s, "duration_s": end_s - start_s}
    who = {"key": key, "function": key[0], "backend": "cuda", "device_id": device}
    return {**who, **times, "status": "ok", "peak_bytes": peak_bytes, **columns}


def ending(at_s, outcome="ok"):
    return {"event": "run_ended", "time": 1e9 + at_s, "extra": {"outcome": outcome}}


def recommend(store, attempts, **tables):
    tables = {"runs": [{"started_at": 1e9}], "attempts": attempts, "events": [ending(1)], **tables}
    write_sealed(store, "r", {name: [{"run_id": "r", **row} for row in rows] for name, rows in tables.items()})
    return recommend_allocation(store)


def gpus(count, per_node):
    return [{"device_id": f"g{i}", "backend": "cuda", "host": f"node{i // per_node}"} for i in range(count)]


def test_the_largest_task_sets_the_least_card_and_the_fullest_moment_the_better_one(tmp_path):
    attempts = [
        attempt("a1", 0, 600, 10 * GB, input_bytes=3 * GB, host_peak_bytes=GB),
        attempt("b1", 0, 300, 8 * GB, host_peak_bytes=GB),
        attempt("b2", 300, 1200, 8 * GB, host_peak_bytes=GB),
    ]
    advice = recommend(tmp_path, attempts, devices=gpus(1, 1))
    assert advice.largest_kind == "a"
    assert advice.least_device_bytes == pytest.approx(13 * GB * 1.1 + HEADROOM)
    assert (advice.least_card_gb, advice.card_gb) == (16, 24)
    assert dict(advice.lines())["Slurm"] == (
        "sbatch --nodes=1 --gpus-per-node=1 --ntasks-per-node=1 --cpus-per-task=2 --mem=6G --time=00:32:00"
    )
    assert advice.notes == []


def test_the_walltime_covers_the_script_after_its_last_task(tmp_path):
    advice = recommend(tmp_path, [attempt("a", 100, 200, GB)], events=[ending(1200)])
    assert (advice.elapsed_s, advice.walltime_s) == (1200, 32 * 60)


def test_stored_results_count(tmp_path):
    advice = recommend(tmp_path, [attempt("a", 0, 1, GB)], samples=[{"device_id": "g0", "used_bytes": 30 * GB}])
    assert (advice.least_card_gb, advice.card_gb) == (5, 40)


def test_the_ram_covers_what_the_workers_were_measured_to_hold(tmp_path):
    samples = [{"device_id": "g0", "extra": {"peak_rss_bytes": size}} for size in (GB, 20 * GB, "odd", None)]
    advice = recommend(tmp_path, [attempt("a", 0, 1, GB, host_peak_bytes=0)], samples=samples, devices=gpus(1, 1))
    assert advice.ram_bytes == pytest.approx(20 * GB * 1.25 + GB, abs=GB)


def test_devices_that_were_busy_together_are_kept(tmp_path):
    advice = recommend(tmp_path, [attempt(f"a{i}", 0, 90_000, GB, f"g{i}") for i in range(4)], devices=gpus(4, 2))
    assert (advice.nodes, advice.devices_per_node) == (2, 2)
    assert advice.slurm_options[-1] == "--time=1-13:32:00"


def test_devices_that_took_turns_are_given_up(tmp_path):
    advice = recommend(tmp_path, [attempt(f"a{i}", i, i + 1, GB, f"g{i}") for i in range(4)], devices=gpus(4, 2))
    assert (advice.nodes, advice.devices_per_node) == (1, 1)
    assert "used 4 devices" in advice.notes[0]


def test_a_program_on_several_devices_gets_them_all_on_one_node_however_brief_it_is(tmp_path):
    program = attempt("b", 1000, 1001, GB, extra={"devices": ["g0", "g1", "g2"]})
    advice = recommend(tmp_path, [attempt("a", 0, 1000, GB, "g5"), program], devices=gpus(8, 4))
    assert (advice.nodes, advice.devices_per_node) == (1, 3)


@pytest.mark.parametrize("was_refused", [False, True])
def test_a_device_holds_what_a_task_declares(tmp_path, was_refused):
    declared = {"extra": {"declared_bytes": 30 * GB}}
    large = {"function": "b", "status": "oom"} if was_refused else attempt("b", 1, 2, GB)
    advice = recommend(tmp_path, [attempt("a", 0, 1, 2 * GB), large | declared])
    assert (advice.largest_kind, advice.least_card_gb) == ("b", 40)


@pytest.mark.parametrize(("events", "state"), [([], "cut short"), ([ending(9, "interrupted")], "interrupted")])
def test_the_time_of_a_run_that_stopped_early_is_not_passed_off_as_that_of_its_work(tmp_path, events, state):
    (note,) = recommend(tmp_path, [attempt("a", 0, 1, GB)], events=events).notes
    assert state in note and "may take longer" in note


@pytest.mark.parametrize(("retry", "card_gb"), [([], 24), ([attempt("a", 1, 2, 11 * GB)], 16)])
def test_running_out_of_memory_asks_for_more_unless_a_retry_showed_the_need(tmp_path, retry, card_gb):
    advice = recommend(tmp_path, [attempt("a", 0, 1, 10 * GB, status="oom"), *retry])
    assert advice.least_card_gb == card_gb
    assert bool(advice.notes) != bool(retry)


def test_host_memory_never_sizes_a_card(tmp_path):
    ram_task = attempt("b", 0, 1, 100 * GB, None, backend="host")
    assert recommend(tmp_path / "mixed", [attempt("a", 0, 1, GB), ram_task]).card_gb == 5
    on_host = recommend(tmp_path / "host", [ram_task])
    assert (on_host.backend, on_host.card_gb, on_host.ram_bytes) == ("host", None, 127 * GB)
    assert not any("gpu" in option for option in on_host.slurm_options)


def test_what_was_not_measured_stays_unknown(tmp_path):
    advice = recommend(tmp_path / "bare", [{"status": "ok", "backend": "host"}])
    assert (advice.device_bytes, advice.ram_bytes, advice.walltime_s) == (None, None, None)
    assert "unknown" in advice.lines()[-1][1]
    untimed = recommend(tmp_path / "untimed", [{"status": "ok", "backend": "host", "duration_s": 600.0}] * 2)
    assert untimed.walltime_s == 32 * 60


def test_a_run_without_attempts_is_refused(tmp_path):
    with pytest.raises(InputError, match="no attempts"):
        recommend(tmp_path, [])


def test_cpus_are_the_threads_that_tasks_declared_at_once_those_without_a_gpu_included(tmp_path):
    aside = attempt("b", 0, 5, GB, None, backend="host", extra={"threads": 6})
    attempts = [attempt("a1", 0, 9, GB, extra={"threads": 4}), attempt("a2", 0, 9, GB), aside]
    assert recommend(tmp_path, attempts).cpus == 11


def test_a_task_that_was_refused_for_its_inputs_gets_room_for_them_and_a_result(tmp_path):
    advice = recommend(tmp_path, [attempt("a", 0, 1, GB), {"function": "b", "status": "oom", "input_bytes": 8 * GB}])
    assert (advice.largest_kind, advice.least_card_gb) == ("b", 20)


@pytest.mark.parametrize(("last_gb", "need_gb"), [(5, 13), (0, 8)])
def test_what_an_earlier_task_left_for_good_must_fit_beside_the_largest(tmp_path, last_gb, need_gb):
    loads = attempt("a", 0, 1, 5 * GB, output_bytes=0, usage=[{"t_s": 0.0, "bytes": 5 * GB}])
    samples = [{"device_id": "g0", "time": 1e9 + s, "resident_bytes": gb * GB} for s, gb in ((1.5, 5), (3.5, last_gb))]
    advice = recommend(tmp_path, [loads, attempt("b", 2, 3, 8 * GB)], samples=samples)
    assert advice.least_device_bytes == pytest.approx(need_gb * GB * 1.1 + HEADROOM)


def test_snakemake_rules_get_a_profile_and_only_those_on_a_gpu_ask_for_one(tmp_path):
    job = {"snakemake_attempt": 1}
    attempts = [
        attempt("a", 0, 600, 4 * GB, function="on", host_peak_bytes=GB, extra=job | {"unmetered_bytes": GB}),
        attempt("b", 0, 20, 2 * GB, None, backend="host", extra=job),
        attempt("c", 0, 20, GB),
    ]
    assert yaml.safe_load("\n".join(recommend(tmp_path, attempts).profile())) == {
        "set-resources": {
            "on": {"mem_mb": 1450, "gpu_mem_mb": pytest.approx(5500, abs=1), "runtime": 17},
            "b": {"mem_mb": 2700, "runtime": 3},
        }
    }


@pytest.mark.parametrize(("concurrency", "need_gb"), [(1.0, 13), (2.0, 8)])
def test_a_task_that_overflowed_alone_gets_a_device_larger_by_that_much(tmp_path, concurrency, need_gb):
    slowed = attempt("a", 0, 1, 8 * GB, concurrency=concurrency, extra={"overflow_bytes": 3 * GB})
    advice = recommend(tmp_path, [slowed], devices=[{**gpus(1, 1)[0], "capacity_bytes": 10 * GB}])
    assert advice.least_device_bytes == pytest.approx(need_gb * GB * 1.1 + HEADROOM)
