import pytest

from gpuflow.analysis.allocation import recommend_allocation
from tests.analysis.stores import MB, answer, attempt, file, words, write_run


def on_host(*arguments, **columns):
    return attempt(*arguments, backend="host", **columns)


def needs_mb(store, scale=4):
    return recommend_allocation(store, scale=scale).least_device_bytes / 1.1 / MB


def test_tasks_of_one_size_grow_in_proportion_and_the_scripts_own_time_does_not(tmp_path):
    read = on_host("a", "read", 10, 20, 30, output_bytes=30 * MB)
    write_run(tmp_path, "r", [read, on_host("b", "blur", 20, 50, 50, input_bytes=30 * MB, dependencies=["a"])], end=60)
    same, larger = answer(tmp_path, "predict"), answer(tmp_path, "predict", "--scale", 4)
    assert list(same) == list(larger)
    assert larger["least_device_bytes"] == pytest.approx(4 * same["least_device_bytes"])
    assert (same["elapsed_s"], larger["elapsed_s"]) == (60, pytest.approx(180))
    assert larger["slurm_options"][-1] == "--time=00:07:00"
    assert "taken to grow in proportion: read and blur" in words(tmp_path, "predict", "--scale", 4)


@pytest.mark.parametrize("peak_of", [lambda mb: 200 + 3 * mb, lambda mb: mb * mb, lambda mb: 70])
def test_tasks_of_several_sizes_show_their_own_curve(tmp_path, peak_of):
    sizes_mb = (5, 10, 20, 30, 40)
    attempts = [on_host(f"a{mb}", peak=peak_of(mb), input_files=[file(f"/{mb}", mb * MB)]) for mb in sizes_mb]
    write_run(tmp_path, "r", attempts)
    assert needs_mb(tmp_path) == pytest.approx(peak_of(160), rel=0.01)
    assert needs_mb(tmp_path, 0.5) == pytest.approx(peak_of(20), rel=0.01)


def test_a_task_on_results_of_a_fixed_size_does_not_grow(tmp_path):
    counts = [on_host(f"c{mb}", "count", peak=mb, input_bytes=mb * MB, output_bytes=MB) for mb in (5, 10, 20)]
    fit = on_host("f", "fit", 1, 2, 500, input_bytes=3 * MB, dependencies=["c5", "c10", "c20"])
    write_run(tmp_path, "r", [*counts, fit])
    assert needs_mb(tmp_path) == pytest.approx(503, rel=0.01)


def test_a_number_stands_for_the_input_of_a_task_that_reads_none(tmp_path):
    attempts = [on_host(f"a{n}", "evolve", peak=n * n, features={"stars": n, "seed": n}) for n in (2, 3, 5, 8)]
    write_run(tmp_path, "r", attempts)
    assert needs_mb(tmp_path) == pytest.approx(32 * 32, rel=0.01)
    assert "4 times as large: stars of evolve" in words(tmp_path, "predict", "--scale", 4)


def test_a_kind_with_no_size_is_named_and_left_as_it_was(tmp_path):
    write_run(tmp_path, "r", [on_host("a", "mystery", features={"seed": 3}), {"status": "lost"}])
    assert "mystery" in answer(tmp_path, "predict", "--scale", 4)["unscaled_kinds"]
    assert needs_mb(tmp_path) == pytest.approx(10)


def test_a_task_that_gets_its_data_from_a_shuffle_grows(tmp_path):
    barrier = on_host("a", "barrier", peak=0, output_bytes=28)
    write_run(tmp_path, "r", [barrier, on_host("b", "unpack", 1, 2, 10, input_bytes=28, dependencies=["a"])])
    assert needs_mb(tmp_path) == pytest.approx(40)


def test_an_import_in_the_first_task_is_not_multiplied(tmp_path):
    spans = [(0, 21), (21, 22), (22, 23), (23, 24)]
    write_run(tmp_path, "r", [on_host(f"a{s}", "read", s, e, output_bytes=10 * MB) for s, e in spans], end=24)
    assert recommend_allocation(tmp_path, scale=4).elapsed_s == pytest.approx(20 + 4 * 4)


def test_the_resident_memory_that_only_the_first_task_took_is_not_multiplied(tmp_path):
    sampled = {"output_bytes": 5 * MB, "peak_method": "process_rss"}
    write_run(tmp_path, "r", [on_host(f"a{s}", "read", s, s + 1, mb, **sampled) for s, mb in enumerate((60, 10, 10))])
    assert needs_mb(tmp_path) == pytest.approx(50 + 4 * 10)


def test_the_ram_grows_with_the_data_and_not_with_the_libraries(tmp_path):
    samples = [{"device_id": "d0", "extra": {"peak_rss_bytes": gb * 10**9}} for gb in (6, 16)]
    write_run(tmp_path, "r", [on_host("a", peak=10_000, output_bytes=10**10)], samples=samples)
    assert recommend_allocation(tmp_path, scale=4).ram_bytes == pytest.approx(1.25 * 46e9 + 1e9, abs=1e9)
