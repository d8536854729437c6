"""What is run on a card, in parts that each suit one short loan of a machine, the most valuable first."""

from typing import NamedTuple

#: For installing the wheels, building the C parts and naming the card.
PREPARATION_S = 40
#: For stopping a step that has overrun, and for packing up.
CLOSING_S = 10


class Step(NamedTuple):
    #: What follows `python -m`. FIGURES stands for the file that it writes its JSON to; `--json` prints it instead.
    #: SECONDS stands for the time that it has.
    command: str
    #: It also gets what the steps before it in its part have left unused.
    limit_s: int


def gpu_tests(selection: str) -> str:
    return (
        "pytest -p benchmarks.gpu.pytest_reports --figures FIGURES -p no:cacheprovider -m gpu -q --timeout 75 "
        f"--continue-on-collection-errors {selection}"
    )


_METER, _OVERFLOW, _LIBRARIES, _PARTICLES = _TESTED_FIRST = (
    "tests/devices/test_driver_meter.py",
    "tests/devices/test_cuda_overflow.py",
    "tests/cuda_libraries",
    "tests/plugins/test_examples.py",
)

_THROUGHPUT = "benchmarks.side_by_side.throughput --time-limit SECONDS -o FIGURES"

PARTS = {
    "meter": {
        "doctor": Step("gpuflow doctor --json", 35),
        "driver-meter": Step(gpu_tests(_METER), 55),
        "overflow": Step(gpu_tests(_OVERFLOW), 25),
        "libraries": Step(gpu_tests(_LIBRARIES), 210),
        "denoise": Step("gpuflow run --backend cuda --name denoise workflows/denoise.py --check", 45),
        "training": Step("gpuflow run --backend cuda --devices 1 --name training workflows/training.py", 40),
        "particles": Step(gpu_tests(_PARTICLES), 55),
    },
    "tests": {
        "meter-cost": Step("benchmarks.driver_meter_cost -o FIGURES", 25),
        "overflow-cost": Step("benchmarks.overflow_cost -o FIGURES", 15),
        "facts": Step("benchmarks.cuda_facts -o FIGURES", 35),
        "other-tests": Step(gpu_tests(" ".join(["tests", *(f"--ignore={path}" for path in _TESTED_FIRST)])), 195),
    },
    "throughput": {
        "science": Step(f"{_THROUGHPUT} climatology molecular_dynamics inference", 160),
        "throughput": Step(f"{_THROUGHPUT} nbody products chain training", 200),
    },
    "models": {
        "calibrate": Step("gpuflow calibrate --json", 35),
        "sweep": Step("gpuflow run --name sweep workflows/nbody_sweep.py --objective energy --max-runs 12", 35),
        # On one stream, the kernels of a pair would only take turns.
        "pairs": Step("benchmarks.pair_slowdowns -o FIGURES", 40),
        "stencil": Step("benchmarks.stencil_prediction --side 8192 --repeats 3 -o FIGURES", 35),
    },
}


def limit_s(part: str) -> int:
    """The longest that a command for this part can take."""
    return PREPARATION_S + sum(step.limit_s for step in PARTS[part].values()) + CLOSING_S
