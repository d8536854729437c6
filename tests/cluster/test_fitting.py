"""When models are fitted, on a clock that the test turns."""

from collections import Counter

import pytest

from gpuflow.cluster.fitting import FitSchedule, Urgency


def fit_on_constant_news(costs_s, duration_s):
    """Each model always has news. Returns the time that went to each."""
    schedule, now_s, spent_s = FitSchedule(), 0.0, Counter()
    while now_s < duration_s:
        for model in costs_s:
            schedule.add(model, Urgency.NEWS)
        if not isinstance(due := schedule.take(now_s), tuple):
            now_s = due
            continue
        model, urgency = due
        now_s += costs_s[model]
        spent_s[model] += costs_s[model]
        schedule.note_fit(model, urgency, costs_s[model], now_s)
    return spent_s


@pytest.mark.parametrize(("model_count", "cost_s"), [(1, 0.002), (1, 0.2), (40, 0.003)])
def test_news_takes_a_twentieth_of_the_time_however_many_models_have_it(model_count, cost_s):
    spent_s = fit_on_constant_news(dict.fromkeys(range(model_count), cost_s), 100)
    assert spent_s.total() == pytest.approx(5, rel=0.15)


def test_a_kinds_first_fits_wait_neither_for_each_other_nor_for_a_slow_model():
    schedule = FitSchedule()
    schedule.note_fit("slow", Urgency.NEWS, 0.3, 0.0)
    schedule.add("slow", Urgency.NEWS)
    for _ in range(5):
        schedule.add("new", Urgency.NEWS)
        assert schedule.take(0.0) == ("new", Urgency.NEWS)
        schedule.note_fit("new", Urgency.NEWS, 0.002, 0.0)
    assert schedule.take(0.0) == pytest.approx(5.5)


def test_a_fit_that_tasks_wait_for_is_never_put_off():
    schedule = FitSchedule()
    schedule.note_fit("slow", Urgency.NEWS, 0.3, 0.0)
    schedule.add("slow", Urgency.AWAITED)
    assert schedule.take(0.0) == ("slow", Urgency.AWAITED)
