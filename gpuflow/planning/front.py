"""The exact trade-off between time and energy for equal chunks of work on unequal devices.

A plan's energy is (all idle watts x the plan's time) + each chunk's *extra* joules, those above what its device would
have drawn idling. So the best plan within a deadline fills the devices in order of extra joules, each up to the
deadline. As the deadline grows, every new slot on a cheaper device takes one chunk from the dearest device in use.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import NamedTuple

from gpuflow.errors import InputError

#: A front can hold several plans for each chunk, and each plan has a count for each device.
MAX_CHUNKS_TIMES_DEVICES = 20_000_000

#: Figures within this ratio are equal: three chunks of 0.1 s end with one of 0.3 s, whatever rounding says.
_TIE = 1 + 1e-12

_TIME_WEIGHT_OF = {"time": 1.0, "balanced": 0.5, "energy": 0.0}
#: For plans from measured costs: halving the time is worth 0.7% of the energy, so noise alone does not idle a device.
LEAST_TIME_WEIGHT = 0.01


class Plan(NamedTuple):
    """The chunks for each device, when the last one ends, and the joules of all devices until then."""

    counts: tuple[int, ...]
    time_s: float
    energy_j: float


class _DeviceCosts(NamedTuple):
    chunk_s: float
    chunk_j: float
    idle_w: float
    busy_until_s: float


def time_energy_front(
    chunks: int, devices: Iterable[Sequence[float]], *, busy_until_s: Sequence[float] | None = None
) -> list[Plan]:
    """Every plan that no other beats in both time and energy, from the fastest to the most frugal.

    `devices` holds (seconds per chunk, joules per chunk, idle watts). A device idles until the last chunk ends, even
    if it is given none.

    To plan again in mid-run, give `busy_until_s`: the seconds from now that each device needs for the work that it
    has begun. No plan ends before that work does. Its joules are the same in every plan, and are left out.
    """
    chunks = whole_number(chunks, "chunks", least=0)
    checked = _checked_devices(list(devices), busy_until_s)
    if chunks * len(checked) > MAX_CHUNKS_TIMES_DEVICES:
        raise InputError(
            f"{chunks:,} chunks on {len(checked):,} devices are too many to plan: "
            f"use at most {MAX_CHUNKS_TIMES_DEVICES // len(checked):,} larger chunks"
        )
    front: list[Plan] = []
    try:
        for counts, time_s, energy_j in _cheapest_by_deadline(chunks, checked):
            if front and energy_j * _TIE >= front[-1].energy_j:
                continue
            if front and time_s <= front[-1].time_s * _TIE:
                front.pop()
            front.append(Plan(tuple(counts), time_s, energy_j))
    except OverflowError:
        raise InputError("the devices' costs are too large: a plan's time or energy overflows") from None
    return front


def choose_plan(front: Sequence[Plan], objective: str | float, deadline_s: float | None = None) -> Plan:
    """The best plan of a front among those that end by the deadline.

    `objective` is "time", "energy", "balanced", or the weight w of time, from 0 (energy) to 1 (time). The plan has the
    least time^w x energy^(1-w), which no choice of units changes; "balanced" is the least energy-delay product.
    """
    weight = time_weight(objective)
    if deadline_s is not None:
        limit_s = math.inf if deadline_s == math.inf else _quantity(deadline_s, "deadline_s") * _TIE
        if front[0].time_s > limit_s:
            raise InputError(
                f"no plan meets a deadline of {deadline_s} s: the least possible time is {front[0].time_s:.13g} s"
            )
        front = [plan for plan in front if plan.time_s <= limit_s]
    return min(front, key=lambda plan: plan.time_s**weight * plan.energy_j ** (1 - weight))


def time_weight(objective: object) -> float:
    if isinstance(objective, str) and objective in _TIME_WEIGHT_OF:
        return _TIME_WEIGHT_OF[objective]
    if isinstance(objective, Real) and not isinstance(objective, bool) and 0 <= float(objective) <= 1:
        return float(objective)
    raise InputError(
        f"objective must be 'time', 'energy', 'balanced' or a weight from 0 (energy) to 1 (time), not {objective!r}"
    )


def whole_number(value: object, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _quantity(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number, 0 or more, not {value!r}")
    return float(value)


def _checked_devices(devices: Sequence[Sequence[float]], busy_until_s: Sequence[float] | None) -> list[_DeviceCosts]:
    if not devices:
        raise InputError("there are no devices to plan for")
    if busy_until_s is None:
        busy_until_s = [0.0] * len(devices)
    if len(busy_until_s) != len(devices):
        raise InputError(f"busy_until_s has {len(busy_until_s)} entries for {len(devices)} devices")
    checked = []
    for index, (costs, busy_s) in enumerate(zip(devices, busy_until_s, strict=True)):
        try:
            chunk_s, chunk_j, idle_w = costs
        except (TypeError, ValueError):
            raise InputError(
                f"device {index} must be (seconds per chunk, joules per chunk, idle watts), not {costs!r}"
            ) from None
        device = _DeviceCosts(
            _quantity(chunk_s, f"device {index}'s seconds per chunk"),
            _quantity(chunk_j, f"device {index}'s joules per chunk"),
            _quantity(idle_w, f"device {index}'s idle watts"),
            _quantity(busy_s, f"device {index}'s busy_until_s"),
        )
        if device.chunk_s == 0:
            raise InputError(f"device {index}'s seconds per chunk must be above 0")
        checked.append(device)
    return checked


def _cheapest_by_deadline(chunks: int, devices: Sequence[_DeviceCosts]) -> Iterator[tuple[list[int], float, float]]:
    """Yield (counts, seconds, joules) each time that a later deadline changes the plan. The list is reused."""
    # Floats are fractions over powers of two, so in a small enough unit every sum is an exact integer.
    ratios = [[figure.as_integer_ratio() for figure in device] for device in devices]
    second = max(denominator for device in ratios for _, denominator in device)
    joule = second * second
    period, work, watts, busy = zip(*([n * (second // d) for n, d in device] for device in ratios), strict=True)
    extra = [j * second - w * t for t, j, w in zip(period, work, watts, strict=True)]
    by_price = sorted(range(len(devices)), key=lambda device: (extra[device], period[device]))

    counts = [0] * len(devices)
    slots = sorted((busy[device] + period[device], rank) for rank, device in enumerate(by_price))
    all_watts, end = sum(watts), max(busy)
    energy_less_idling = -sum(w * t for w, t in zip(watts, busy, strict=True))
    unplaced, dearest = chunks, len(devices) - 1
    if not chunks:
        yield counts, end / second, (energy_less_idling + all_watts * end) / joule
        return

    while slots:
        slot_end, rank = slots[0]
        if unplaced:
            unplaced -= 1
        else:
            while not counts[by_price[dearest]]:
                dearest -= 1
            if rank >= dearest:
                heapq.heappop(slots)  # the dearest device in use only gets cheaper, so this one never gains again
                continue
            counts[by_price[dearest]] -= 1
            energy_less_idling -= extra[by_price[dearest]]
        device = by_price[rank]
        counts[device] += 1
        energy_less_idling += extra[device]
        heapq.heapreplace(slots, (slot_end + period[device], rank))
        if not unplaced:
            end = max(end, slot_end)
            yield counts, end / second, (energy_less_idling + all_watts * end) / joule
