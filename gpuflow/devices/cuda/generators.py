"""Lends CuPy's random generator, which all the threads of a device share, to one task at a time.

Its state is in device memory. Two streams that drew from it at once would both start from that state, and get the same
numbers. So a task's neighbours draw from spares, which also keeps `cupy.random.seed` to the task that calls it. With
one thread nothing differs from CuPy. This module holds all that gpuflow knows of CuPy's private `_random_states`.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from cupy.random import _generator

from gpuflow.devices.contract import T

#: For the thread of each running task, the generators that it holds by device.
_held: dict[int, dict[int, Any]] = {}
#: By device. They are reused, since destroying one calls `cudaFree`.
_spares: defaultdict[int, list["_Spare"]] = defaultdict(list)
_lock = threading.Lock()


class _Spare(_generator.RandomState):  # type: ignore[misc]
    def seed(self, seed: Any = None) -> None:
        self.is_seeded = seed is not None
        super().seed(seed)


class _SharedGenerators(dict[int, Any]):
    """By device. Threads that run no task get them as ever: the legacy stream never overlaps a task's."""

    def get(self, device: int, default: Any = None) -> Any:
        if (own := _held.get(threading.get_ident())) is None or device not in self:
            return super().get(device, default)
        if device not in own:
            with _lock:
                own[device] = _unheld(device, self[device])
        return own[device]

    def setdefault(self, device: int, generator: Any = None) -> Any:
        super().setdefault(device, generator)
        return self.get(device)

    def __setitem__(self, device: int, generator: Any) -> None:
        with _lock:
            super().__setitem__(device, generator)
            if (own := _held.get(threading.get_ident())) is not None:
                own[device] = generator


def _unheld(device: int, shared: Any) -> Any:
    held = [own.get(device) for own in list(_held.values())]
    if shared not in held:
        return shared
    if (spare := next((each for each in _spares[device] if each not in held), None)) is None:
        _spares[device].append(spare := _Spare())
    elif spare.is_seeded:
        spare.seed()  # spares that were all given one seed would go on in step
    return spare


def run_with_own_generator(call: Callable[[], T]) -> T:
    """`call` must leave no kernel running."""
    if type(shared := getattr(_generator, "_random_states", None)) is dict:
        _generator._random_states = _SharedGenerators(shared)
    thread = threading.get_ident()
    _held[thread] = {}
    try:
        return call()
    finally:
        del _held[thread]
