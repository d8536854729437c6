"""Makes CuPy's global random generator behave as on a worker that runs one task at a time.

Tasks draw from the one generator, so a seed carries on to later tasks. But a task that seeds it goes on with a
generator of its own, which its co-tenants neither draw from nor reseed, and which is the global one when it has ended.
This module holds all that gpuflow knows of CuPy's private `_random_states`.
"""

import threading
from collections.abc import Callable
from typing import Any

from cupy.random import _generator

from gpuflow.devices.contract import T


class _SeedingThread(threading.local):
    #: In a task's thread, the generators that the task has seeded or set, by device.
    own: dict[int, Any] | None = None


_thread = _SeedingThread()


class _Generators(dict[int, Any]):
    """By device, the generator that was seeded last, which the threads that a task starts draw from."""

    def __init__(self, existing: dict[int, Any]) -> None:
        super().__init__(existing)
        #: By device, the generator of the tasks that have seeded none.
        self.shared = dict(existing)

    def get(self, device: int, default: Any = None) -> Any:
        return _Global(self, device) if device in self else default

    def setdefault(self, device: int, generator: Any = None) -> Any:
        self.shared.setdefault(device, super().setdefault(device, generator))
        return self.get(device)

    def __setitem__(self, device: int, generator: Any) -> None:
        generator = generator._current() if type(generator) is _Global else generator
        super().__setitem__(device, generator)
        (self.shared if _thread.own is None else _thread.own)[device] = generator

    def current(self, device: int) -> Any:
        if (own := _thread.own) is None:
            return self[device]
        if device not in own and device not in self.shared:
            self.shared[device] = type(self[device])()
        return own.get(device) or self.shared[device]


class _Global:
    """What `get_random_state` returns: the calling thread's generator, until that thread sets another."""

    def __init__(self, generators: _Generators, device: int) -> None:
        self._generators, self._device, self._generator = generators, device, generators.current(device)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._generator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def _current(self) -> Any:
        return self._generator

    def seed(self, seed: Any = None) -> None:
        own = _thread.own
        if own is not None and own.get(self._device) is not self._generator:
            self._generator = self._generators[self._device] = type(self._generator)(seed, self._generator.method)
        else:
            self._generator.seed(seed)
            self._generators[self._device] = self._generator


class RandomGenerators:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        #: CuPy's own dictionary, while ours stands in for it.
        self._original: dict[int, Any] = {}

    def run(self, call: Callable[[], T]) -> T:
        with self._lock:
            # `cupy.random.reset_states` puts a new dictionary in place of ours.
            if not self._is_closed and type(existing := getattr(_generator, "_random_states", None)) is dict:
                self._original, _generator._random_states = existing, _Generators(existing)
        own = _thread.own = {}
        try:
            return call()
        finally:
            _thread.own = None
            for device, generator in own.items():
                _generator._random_states[device] = generator

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if isinstance(generators := getattr(_generator, "_random_states", None), _Generators):
                self._original.update(generators)
                _generator._random_states = self._original
