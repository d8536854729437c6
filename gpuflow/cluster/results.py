"""A worker's stored results: which are on the device, and moving them off it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable

import numpy as np
from distributed import Worker

from gpuflow.cluster.compat.by_reference import forget_result, is_scripts_own
from gpuflow.cluster.compat.spill import SpillHook
from gpuflow.devices import Backend, Effort, Entry
from gpuflow.devices.walking import arrays_in
from gpuflow.placement import Spillable

#: Dask does not say when a shuffle has let go of a part.
_SEND_POLL_S = 0.02


class StoredResults:
    def __init__(
        self,
        worker: Worker,
        backend: Backend,
        *,
        must_spill: bool,
        on_change: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self._worker, self._backend, self._on_change, self._warn = worker, backend, on_change, warn
        self._on_device: dict[Hashable, Entry] = {}
        #: Results that seem to hold device memory that cannot be found in them, with the part that no meter counts.
        self._guessed: dict[Hashable, int] = {}
        #: Since the last report: whether each key is now on the device.
        self._moves: dict[Hashable, bool] = {}
        self._hook = SpillHook(
            worker,
            on_device=backend.device.backend == "cuda",
            must_spill=must_spill,
            on_spill=lambda key, value: self._note_left(key),
            on_unspill=lambda key, value: self._note_unspilled(key, value),
            on_served=on_change,
        )
        for key in list(self._hook.resident):
            self.note_received(key)

    def close(self) -> None:
        self._hook.remove()

    def note_result(self, key: Hashable, value: object, retained_bytes: int, hidden_bytes: int) -> tuple[int, bool]:
        """Returns the result's device bytes, and whether they are a guess.

        What the task left allocated stands in for an object that hides them: in a meter's blocks, and outside.
        """
        if is_scripts_own(self._worker, key):  # it is not the worker's to count or to spill
            return 0, False
        size_bytes = self._backend.adopt(value, entry := Entry(hidden_bytes))
        if is_guess := bool(hidden_bytes or (retained_bytes and not size_bytes and _can_hide_arrays(value))):
            size_bytes = size_bytes or retained_bytes
            self._guessed[key] = hidden_bytes
        if size_bytes:
            self._note_arrived(key, entry)
        return size_bytes, is_guess

    def note_received(self, key: Hashable) -> None:
        if is_scripts_own(self._worker, key):
            return
        is_new = key not in self._on_device and key in self._hook.resident
        if is_new and self._backend.adopt(self._hook.resident[key], entry := Entry()):
            self._note_arrived(key, entry)
            self._on_change()

    def note_gone(self, key: Hashable) -> None:
        self._guessed.pop(key, None)
        forget_result(self._worker, key)
        self._note_left(key)

    def _note_left(self, key: Hashable) -> None:
        if key in self._on_device:
            del self._on_device[key]
            self._moves[key] = False
            self._on_change()

    def take_moves(self) -> tuple[list[Hashable], list[Hashable]]:
        """The keys that have arrived and those that have left."""
        moves, self._moves = self._moves, {}
        return [key for key, here in moves.items() if here], [key for key, here in moves.items() if not here]

    @property
    def has_moves(self) -> bool:
        return bool(self._moves)

    async def spill(
        self,
        target_bytes: int,
        keep: Iterable[Hashable],
        resident_bytes: Callable[[Effort], Awaitable[int]],
        *,
        thorough: bool,
    ) -> Spillable:
        """Evict the least recently used until no more than the target is resident.

        Evicting a view or an alias frees nothing, so progress is read from `resident_bytes`, which releases caches.
        """
        keep = set(keep)
        if await resident_bytes(Effort.POOLS) <= target_bytes:
            return Spillable.MAYBE
        for key in self._hook.least_recently_used():
            may_go = key not in keep or (thorough and _pins_far_more(self._hook.resident.get(key)))
            was_evicted = may_go and not self._hook.is_needed(key) and self.evict(key)
            if was_evicted and await resident_bytes(Effort.POOLS) <= target_bytes:
                return Spillable.MAYBE
        if thorough and await resident_bytes(Effort.EVERYTHING) <= target_bytes:
            return Spillable.MAYBE
        if self._hook.is_sending():  # what is being sent is let go afterwards
            await asyncio.sleep(_SEND_POLL_S)
            return Spillable.MAYBE
        return Spillable.NOTHING if thorough else Spillable.NO_RESULTS

    def evict(self, key: Hashable) -> bool:
        """Returns whether it was there to be evicted."""
        if key not in self._on_device or key not in self._hook.resident or _would_change(self._hook.resident[key]):
            return False
        try:
            self._hook.evict(key)
        except Exception as error:  # an object that cannot be pickled, or a full disk
            self._warn(f"a result could not be spilled, so it stays on the device: {type(error).__name__}")
        return True

    def _note_unspilled(self, key: Hashable, value: object) -> None:
        # Dask leaves a value above its own threshold spilled, and lends out a copy.
        entry = Entry(self._guessed.get(key, 0))
        if (self._backend.adopt(value, entry) or key in self._guessed) and key in self._hook.resident:
            self._note_arrived(key, entry)
        self._on_change()

    def _note_arrived(self, key: Hashable, entry: Entry) -> None:
        self._on_device[key] = entry
        self._moves[key] = True


def _would_change(value: object) -> bool:
    """By being copied: writes would no longer reach a mapped file, and a tensor would lose how it was computed."""
    return any(
        array.filename if isinstance(array, np.memmap) else getattr(array, "grad_fn", None) is not None
        for array in arrays_in(value)
    )


def _pins_far_more(value: object) -> bool:
    """A small view keeps its whole array, and comes back from a spill as a copy of its own size."""
    return any(
        getattr(getattr(array, "base", None), "nbytes", 0) > 2 * array.nbytes
        for array in arrays_in(value)
        if hasattr(array, "nbytes")
    )


def _can_hide_arrays(value: object) -> bool:
    return hasattr(value, "__dict__") or bool(getattr(value, "__slots__", ()))
