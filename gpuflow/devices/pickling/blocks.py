"""The pieces of device memory in one pickle. Each is copied once, and arrays are rebuilt as views of it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuflow.devices.pickling.views import HostBytes, Read, View, gather, is_dense, shared_spans

#: What `__reduce__` returns.
Reduction: TypeAlias = Any


@dataclass(eq=False)
class Block:
    """Loads as whatever `upload` makes of its bytes."""

    upload: Callable[[HostBytes], object]
    content: HostBytes

    def __reduce__(self) -> Reduction:
        return self.upload, (self.content,)


class Place(NamedTuple):
    """Where an array lies in its block."""

    block: Block
    offset_bytes: int
    strides_bytes: tuple[int, ...]


class Blocks:
    def __init__(self, views: Iterable[View]) -> None:
        """Only these views can share a block with another."""
        self._shared_spans = shared_spans(views)
        self._blocks: dict[tuple[Hashable, range], Block] = {}
        self._gathered: dict[View, Place] = {}

    def place(self, view: View, read: Read, upload: Callable[[HostBytes], object]) -> Place:
        if not view.size_bytes:
            return Place(Block(upload, np.empty(0, np.uint8)), 0, view.strides_bytes)
        if view in self._shared_spans or is_dense([view]):
            span = self._shared_spans.get(view, view.span)
            if (key := (view.allocation, span)) not in self._blocks:
                self._blocks[key] = Block(upload, read(span.start, span.stop))
            return Place(self._blocks[key], view.offset_bytes - span.start, view.strides_bytes)
        if view not in self._gathered:
            content, strides_bytes = gather(view, read)
            self._gathered[view] = Place(Block(upload, content), 0, strides_bytes)
        return self._gathered[view]
