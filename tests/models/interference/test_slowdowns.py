import numpy as np
import pytest

from gpuflow.models.interference import InterferenceModel, kind_profile, observed_slowdowns


def attempt(duration_s, overlap_s=None, **features):
    concurrency = 1 + sum((overlap_s or {}).values()) / duration_s
    extra = {"overlap_s": overlap_s} if overlap_s else {}
    return {"kind": "a", "features": features, "duration_s": duration_s, "concurrency": concurrency, "extra": extra}


def learned(attempts, *neighbours):
    pairs, slowdowns, weights = observed_slowdowns(attempts)
    return InterferenceModel().fit(pairs, slowdowns, weights=weights).predict([("a", other) for other in neighbours])


def test_a_full_overlap_is_the_ratio_of_the_times():
    pairs, slowdowns, _ = observed_slowdowns([attempt(2), attempt(3, {"b": 3})])
    assert (pairs, slowdowns) == ([("a", "b")], pytest.approx([1.5]))


def test_a_partial_overlap_blames_only_the_shared_time_and_counts_for_less():
    # One second alone and two at half speed make two seconds of work.
    _, slowdowns, weights = observed_slowdowns([attempt(2), attempt(3, {"b": 2}), attempt(4, {"b": 4})])
    assert slowdowns == pytest.approx([2, 2])
    assert weights[0] < weights[1]


def test_a_slowdown_is_divided_among_the_co_tenants():
    assert observed_slowdowns([attempt(1), attempt(4, {"a": 12})]).slowdowns == pytest.approx([2])


def test_mixed_co_tenants_are_told_apart():
    # A neighbour of kind b adds nothing, and one of kind c adds the time alone.
    mixed = [attempt(1 + c, {"b": b * (1 + c), "c": c * (1 + c)}) for b, c in [(1, 1), (2, 1), (1, 2), (3, 1)] * 5]
    assert learned([attempt(1), *mixed], "b", "c") == pytest.approx([1, 2], rel=0.05)


def test_size_is_not_mistaken_for_interference():
    random = np.random.default_rng(0)

    def timed(size, slowdown):
        return 1e-6 * size**2 * slowdown * random.lognormal(0, 0.03)

    alone = [attempt(timed(size, 1), size=size, seed=size % 7) for size in (100, 130, 170)]
    shared = [(timed(size, 1.3), size) for size in range(200, 2000, 30)]
    attempts = alone + [attempt(seconds, {"b": seconds}, size=size, seed=size % 7) for seconds, size in shared]
    assert learned(attempts, "b") == pytest.approx([1.3], rel=0.07)


def test_a_slow_first_attempt_does_not_hide_a_slowdown():
    attempts = [attempt(9), attempt(1), attempt(1), attempt(2, {"a": 2})]
    assert observed_slowdowns(attempts).slowdowns == pytest.approx([2])


@pytest.mark.parametrize(
    "attempts",
    [
        [],
        [attempt(1), attempt(1)],
        [attempt(2, {"b": 2})] * 3,
        [attempt(1, size=10)] * 3 + [attempt(9, {"b": 9}, size=90)] * 3,
        [attempt(1), attempt(2, {"b": 2}) | {"status": "restarted"}],
        [attempt(1) | {"concurrency": None}, attempt(1) | {"duration_s": None}, attempt(2, {"b": 2})],
        [attempt(1), attempt(2, {"b": 2}) | {"extra": None, "features": None}],
    ],
    ids=["none", "never shared", "never alone", "size and sharing confounded", "unfinished", "unknown", "no overlaps"],
)
def test_what_shows_no_slowdown_gives_no_observation(attempts):
    assert observed_slowdowns(attempts) == ([], [], [])


def test_a_profile_weights_kernels_by_time_and_leaves_out_the_unknown():
    long = {"duration_s": 3.0, "launches": 3, "grid": [10, 10, 1], "counters": {"dram_utilisation": 0.8, "cycles": 9}}
    short = {"duration_s": 1.0, "launches": 1, "grid": [20], "registers": 32, "counters": None}
    expected = {"launch_s": 1, "blocks": 80, "registers": 32, "dram_utilisation": 0.8}
    assert kind_profile([long, short]) == pytest.approx(expected)
    assert kind_profile([{"registers": 10}, {"registers": 20}]) == {"registers": 15}
    assert kind_profile([]) == {}
