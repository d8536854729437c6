"""Graphs whose tasks do all that a second run would repeat, and all that a wait for memory could turn into a deadlock.

A graph is a few chains of tasks. Its outcome does not depend on the order in which they run, and it cannot deadlock on
stock Dask: a task waits only outside locks, and only for tasks of its own depth, in an order without circles.
"""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, Event, Future, Lock, wait

CAPACITY_BYTES = 8_000_000
TIMEOUT_S = 120
MOST_CHAINS = 4

_MARK_BYTES = 64
_THREAD_LOCK = threading.Lock()

Step = tuple[str, Any]


@dataclass
class Plan:
    """gpuflow sees no sizes in it, so that its predictions are poor."""

    name: str
    folder: Path
    library: str
    steps: list[Step]


def random_steps(seed: int) -> list[list[list[Step]]]:
    """By chain and depth."""
    rng = random.Random(seed)
    count, depth_count = rng.randint(2, MOST_CHAINS), rng.randint(1, 2)
    chains: list[list[list[Step]]] = [[] for _ in range(count)]
    for depth in range(depth_count):
        order = rng.sample(range(count), count)
        meeting = order[: rng.choice([0, 2, count])]
        for place, chain in enumerate(order):
            how = rng.choices(["event", "sleep", "spin"], [5, 4, 1])[0]
            first, second = (int(rng.uniform(0.2, most) * CAPACITY_BYTES) for most in (0.4, 0.3))
            steps: list[Step] = [("hold", first), ("signal", f"{chain}-{depth}-holds")]
            steps += [(how, f"{other}-{depth}-holds") for other in meeting if chain in meeting]
            rest: list[Step] = [(rng.choice(["hold", "thread lock", "dask lock"]), second), ("free", None)]
            rest = rest[: rng.randint(1, 2)]
            if place and rng.random() < 0.4:
                rest.append((how, f"{rng.choice(order[:place])}-{depth}-ends"))
            rng.shuffle(rest)
            steps += rest
            for effect in ("change", "draw", "append"):
                steps.insert(rng.randint(0, len(steps)), (effect, rng.randint(1, 9)))
            chains[chain].append([*steps, ("signal", f"{chain}-{depth}-ends")])
    return chains


def run(client: Client, seed: int, folder: Path, library: str) -> dict[str, Any]:
    """The graph's results, and what it wrote. It raises `TimeoutError` if it hangs."""
    folder.mkdir(parents=True)
    ends: list[Future[Any]] = []
    for chain, tasks in enumerate(random_steps(seed)):
        state = client.submit(begin, seed + chain, library, pure=False)
        for depth, steps in enumerate(tasks):
            state = client.submit(follow, state, Plan(f"{chain}-{depth}", folder, library, steps), [], pure=False)
        ends.append(client.submit(describe, state, pure=False))
    wait(ends, timeout=TIMEOUT_S)
    logs = {path.name: sorted(path.read_text().splitlines()) for path in folder.glob("*.log")}
    return {"results": client.gather(ends), "logs": logs}


def begin(seed: int, library: str) -> dict[str, Any]:
    size_bytes = int(random.Random(seed).choice([0.001, 0.1, 0.25]) * CAPACITY_BYTES)
    return {"array": _marked(library, size_bytes, 1), "generator": np.random.default_rng(seed), "seen": []}


def follow(state: dict[str, Any], plan: Plan, literal: list[int]) -> dict[str, Any]:
    held: list[Any] = []

    def hold(size_bytes: int) -> None:
        held.append(_marked(plan.library, size_bytes, size_bytes % 251))

    for action, argument in plan.steps:
        match action:
            case "hold":
                hold(argument)
            case "free" if held:
                state["seen"].append(_mark_of(held.pop(0)))
            case "thread lock" | "dask lock":
                lock = _THREAD_LOCK if action == "thread lock" else Lock(str(plan.folder))
                if not lock.acquire(timeout=TIMEOUT_S):
                    raise TimeoutError(action)
                hold(argument)
                _append(plan.folder / "shared.log", plan.name)
                lock.release()
            case "change":
                _set_mark(state["array"], (_mark_of(state["array"]) * 3 + argument) % 251)
                literal.append(argument)
            case "draw":
                state["seen"] += state["generator"].integers(1000, size=argument).tolist()
            case "append":
                _append(plan.folder / f"{plan.name}.log", argument)
            case "signal":
                (plan.folder / argument).touch()
                Event(str(plan.folder / argument)).set()
            case "event":
                if not Event(str(plan.folder / argument)).wait(TIMEOUT_S):
                    raise TimeoutError(argument)
            case "sleep" | "spin":
                _poll((plan.folder / argument).exists, 0.01 if action == "sleep" else 0)
    state["seen"] += [*map(_mark_of, held), *literal]
    return state


def describe(state: dict[str, Any]) -> tuple[int, list[int], float]:
    return _mark_of(state["array"]), state["seen"], state["generator"].random()


def _poll(condition: Callable[[], bool], pause_s: float) -> None:
    deadline_s = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(condition)
        if pause_s:
            time.sleep(pause_s)


def _append(path: Path, line: object) -> None:
    with path.open("a") as file:
        file.write(f"{line}\n")


# Arrays are only copied to and from, since a fake GPU computes nothing.


def _marked(library: str, size_bytes: int, mark: int) -> Any:
    array = import_module(library).empty(size_bytes, "u1")
    _set_mark(array, mark)
    return array


def _set_mark(array: Any, mark: int) -> None:
    if isinstance(array, np.ndarray):
        array[-_MARK_BYTES:] = mark
    else:
        array[-_MARK_BYTES:].set(np.full(_MARK_BYTES, mark, "u1"))


def _mark_of(array: Any) -> int:
    return int(array[-1:].item())
