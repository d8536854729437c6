import numpy as np
import pytest

from gpuflow.analysis.loader import MEMORY_SAMPLES
from gpuflow.web.charts import MemoryTrace, memory_columns
from gpuflow.web.report_charts import free_lanes, mean_running

STARTS_S, ENDS_S = np.array([1.0, 0, 2, 3.5]), np.array([3.0, 2, 4, 4])


@pytest.mark.parametrize(("used_bytes", "is_drawn"), [(0, True), (5, False), (50, True)])
def test_a_capacity_far_above_the_use_does_not_flatten_the_chart(used_bytes, is_drawn):
    used, zero = np.full(1, float(used_bytes)), np.zeros(1)
    columns = memory_columns(MemoryTrace(zero, used, used, zero, np.full(1, 100.0)), 100)
    assert (columns["capacity"][0], np.isfinite(columns["line"][0])) == (100, is_drawn)


def trace(times_s, used, most_points):
    columns = dict.fromkeys(MEMORY_SAMPLES, np.array(used, dtype=float))
    return MemoryTrace.from_samples(np.array(times_s, dtype=float), columns, most_points=most_points)


def test_a_sample_holds_across_an_idle_gap():
    drawn = trace([0, 1, 2, 60, 61], [5, 5, 0, 9, 9], most_points=100)
    assert (drawn.times_s.tolist(), drawn.used_bytes.tolist()) == ([0, 1, 2, 59, 60, 61], [5, 5, 0, 0, 9, 9])


def test_merging_samples_keeps_the_peak():
    drawn = trace(range(1000), [99 if tick == 123 else 1 for tick in range(1000)], most_points=10)
    assert len(drawn.times_s) == 10 and drawn.used_bytes.max() == 99


def test_a_span_takes_the_lowest_free_lane():
    assert free_lanes(STARTS_S, ENDS_S).tolist() == [1, 0, 0, 1]


def test_the_mean_number_running():
    assert mean_running(STARTS_S, ENDS_S, np.array([0.0, 2, 4, 6])).tolist() == [1.5, 1.75, 0]
