"""Which bytes of an allocation to copy for the strided arrays that lie in it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

HostBytes: TypeAlias = np.ndarray[Any, Any]
#: Copies the bytes between two offsets of one allocation to the host.
Read: TypeAlias = Callable[[int, int], HostBytes]

#: The most RAM that gathering a view takes beyond the view's own size.
_STAGING_BYTES = 2**25
#: That of the widest number. Views of different types stay aligned in a span that starts on it.
_ALIGNMENT_BYTES = 16
#: Bounds NumPy's exact test for overlap, which can take exponential time.
_MAX_OVERLAP_WORK = 10_000


class View(NamedTuple):
    """Where an array's elements lie."""

    allocation: Hashable
    offset_bytes: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    item_bytes: int

    @property
    def distinct_shape(self) -> tuple[int, ...]:
        """With each broadcast axis cut to one element."""
        return tuple(n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides_bytes, strict=True))

    @property
    def size_bytes(self) -> int:
        return self.item_bytes * math.prod(self.distinct_shape)

    @property
    def reaches_bytes(self) -> list[int]:
        """Along each axis, from the first element to the last."""
        return [(n - 1) * stride for n, stride in zip(self.shape, self.strides_bytes, strict=True)]

    @property
    def span(self) -> range:
        if not self.size_bytes:
            return range(self.offset_bytes, self.offset_bytes)
        reaches = self.reaches_bytes
        start = self.offset_bytes + sum(reach for reach in reaches if reach < 0)
        return range(start, start + sum(map(abs, reaches)) + self.item_bytes)


def shared_spans(views: Iterable[View]) -> dict[View, range]:
    """The span that each view is copied in, together with others. A view that is left out is copied alone.

    Views share a span if that takes no more room than copying each, or if a write to one would show in another.
    """
    by_allocation: defaultdict[Hashable, set[View]] = defaultdict(set)
    for view in views:
        if view.size_bytes:
            by_allocation[view.allocation].add(view)
    spans: dict[View, range] = {}
    for together in (list(each) for each in by_allocation.values() if len(each) > 1):
        for group in [together] if is_dense(together) else _overlapping(together):
            if len(group) > 1 and (is_dense(group) or _any_alias(group)):
                span = _span_of(group)
                spans.update(dict.fromkeys(group, range(span.start - span.start % _ALIGNMENT_BYTES, span.stop)))
    return spans


def is_dense(views: Sequence[View]) -> bool:
    return len(_span_of(views)) <= sum(view.size_bytes for view in views)


def gather(view: View, read: Read) -> tuple[HostBytes, tuple[int, ...]]:
    """A view's elements without the gaps between them, and their new strides."""
    gathered = np.empty(view.distinct_shape, f"V{view.item_bytes}")
    _fill(gathered, view._replace(shape=gathered.shape), read)
    strides = tuple(new if old else 0 for old, new in zip(view.strides_bytes, gathered.strides, strict=True))
    return gathered.reshape(-1).view(np.uint8), strides


def _fill(out: HostBytes, view: View, read: Read) -> None:
    span = view.span
    if len(span) <= _STAGING_BYTES or out.size == 1:
        staged = read(span.start, span.stop)
        out[...] = np.ndarray(out.shape, out.dtype, staged, view.offset_bytes - span.start, view.strides_bytes)
        return
    axis = int(np.argmax(np.abs(view.reaches_bytes)))
    offset_bytes = view.offset_bytes
    for half in np.array_split(out, 2, axis):
        _fill(half, view._replace(offset_bytes=offset_bytes, shape=half.shape), read)
        offset_bytes += half.shape[axis] * view.strides_bytes[axis]


def _span_of(views: Sequence[View]) -> range:
    spans = [view.span for view in views]
    return range(min(span.start for span in spans), max(span.stop for span in spans))


def _overlapping(views: Iterable[View]) -> Iterator[list[View]]:
    group: list[View] = []
    stop = 0
    for view in sorted(views, key=lambda view: view.span.start):
        if group and view.span.start >= stop:
            yield group
            group = []
        group.append(view)
        stop = max(stop, view.span.stop)
    yield group


def _any_alias(views: Iterable[View]) -> bool:
    """Two columns of a matrix interleave, but share no element."""
    try:
        pairs = combinations(map(_outline, views), 2)
        return any(np.shares_memory(*pair, max_work=_MAX_OVERLAP_WORK) for pair in pairs)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _outline(view: View) -> HostBytes:
    """An array with the view's layout and no memory behind it. It must never be read."""
    address = _ALIGNMENT_BYTES + view.offset_bytes  # NumPy takes no null pointer
    interface = {"shape": view.shape, "strides": view.strides_bytes, "typestr": f"|V{view.item_bytes}"}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (address, True), "version": 3}))
