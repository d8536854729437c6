"""Numbering the attempts of each key, in memory that does not grow with the run."""

from array import array

_SLOT_BITS = 18
#: Attempts are numbered for at least this many recent keys, whether or not Dask still knows them.
KEYS_REMEMBERED = 100_000
#: A slot holds a count in these bits, and above them those of its key's hash that did not choose the slot.
_MASK = (1 << _SLOT_BITS) - 1


class AttemptNumbers:
    """Two hash tables with open addressing. When the newer is full, it replaces the older."""

    def __init__(self) -> None:
        self._newer, self._older = _empty_table(), _empty_table()
        self._key_count = 0

    def next(self, key: str) -> int:
        """From 1."""
        hashed = hash(key)
        slot = _slot_of(self._newer, hashed)
        if not (entry := self._newer[slot]):
            entry = self._older[_slot_of(self._older, hashed)]
            self._key_count += 1
        number = min((entry & _MASK) + 1, _MASK)
        self._newer[slot] = hashed & ~_MASK | number
        if self._key_count > KEYS_REMEMBERED:
            self._newer, self._older, self._key_count = _empty_table(), self._newer, 0
        return number


def _empty_table() -> "array[int]":
    return array("q", [0]) * (1 << _SLOT_BITS)


def _slot_of(table: "array[int]", hashed: int) -> int:
    """The key's own, or else the empty one that it would get."""
    slot = hashed & _MASK
    while table[slot] and (table[slot] ^ hashed) & ~_MASK:
        slot = (slot + 1) & _MASK
    return slot
