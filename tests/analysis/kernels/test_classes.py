import pytest

from gpuflow.analysis.kernel_classes import classify


def classes(theoretical_occupancy=None, **counters):
    return classify({"counters": counters, "theoretical_occupancy": theoretical_occupancy})


def instructions(**counts):
    return {f"{name}_instructions": count for name, count in counts.items()}


def utilisation(**shares):
    return {f"{name}_utilisation": share for name, share in shares.items()}


@pytest.mark.parametrize(
    ("criterion", "counters", "label", "basis"),
    [
        ("computation", instructions(integer=30, fp32=70), "fp32", "instructions: integer 30%, fp32 70%"),
        ("computation", instructions(integer=40, fp32=5, fp64=55), "fp64", "fp64 55%"),
        ("computation", instructions(integer=70, fp32=30, fp64=0), "mixed", "integer 70%"),
        ("computation", instructions(integer=95, fp32=5, fp64=0), "integer", "integer 95%"),
        ("computation", instructions(integer=95, fp32=0), None, "needs"),
        ("computation", instructions(integer=9, fp32=1) | utilisation(tensor=0.7, fp32=0.1), "tensor", "tensor 70%"),
        ("computation", utilisation(integer=0.02, fp32=0.01, fp64=0.86), "fp64", "pipeline utilisation"),
        ("computation", {"fp32_operations": 5}, "fp32", "other arithmetic was not measured"),
        ("computation", {"fp32_operations": 0, "fp64_operations": 0}, "integer", "no fp32 or fp64"),
        ("memory", {"dram_bytes": 90, "l2_bytes": 100}, "DRAM", "DRAM 90%, L2 10%; L1 and shared not measured"),
        ("memory", {"dram_bytes": 10, "l2_bytes": 20, "l1_bytes": 100}, "L1", "L1 80%"),
        ("memory", {"dram_bytes": 10, "l2_bytes": 20, "shared_transactions": 5}, "shared", "shared 97%"),
        ("memory", {"dram_bytes": 0, "l2_bytes": 0}, "none", "no bytes"),
        ("memory", instructions(shared=9) | {"global_instructions": 1}, "shared", "shared 90%"),
        ("memory", {"l1_hit_rate": 0.2, "l2_hit_rate": 0.9}, "L2", "hit rates"),
        ("memory", utilisation(dram=0.7, l2=0.2), "DRAM", "utilisation"),
        ("memory", utilisation(dram=0.01), None, "needs"),
        ("efficiency", {"sm_activity": 0.95, "warp_efficiency": 1}, "high", "multiprocessors active 95%"),
        ("efficiency", {"sm_activity": 0.9, "warp_efficiency": 0.5}, "low", "threads active in a warp 50%"),
        ("efficiency", utilisation(sm=0.2, memory=0.4), "medium", "share of peak"),
        ("occupancy", {"achieved_occupancy": 0.2, "theoretical_occupancy": 1}, "low", "achieved 20%"),
        ("occupancy", {"theoretical_occupancy": 0.75}, "high", "at most the theoretical 75%"),
        ("occupancy", {"theoretical_occupancy": 0.75, "waves": 0.1}, "low", "blocks for 10% of that"),
    ],
)
def test_a_class_follows_from_the_counters_and_names_them(criterion, counters, label, basis):
    verdict = classes(**counters).by_criterion[criterion]
    assert verdict.label == label
    assert basis in verdict.basis


def test_without_counters_every_class_is_unknown_and_says_what_it_needs():
    assert [(each.label, each.basis[:5]) for each in classes().by_criterion.values()] == [(None, "needs")] * 4
