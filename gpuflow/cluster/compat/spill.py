"""A worker's stored results, in whichever of Dask's or dask-cuda's buffers they are kept."""

import contextvars
import math
import mmap
import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import Any

import msgpack
import zict
from distributed import Worker
from distributed.protocol import Serialized, decompress, deserialize_bytes
from distributed.protocol.utils import unpack_frames
from distributed.sizeof import safe_sizeof
from distributed.spill import SpillBuffer

from gpuflow.cluster.compat.overriding import override

#: The comm on which the current coroutine is sending stored results, if it is.
_serving: contextvars.ContextVar[Any] = contextvars.ContextVar("gpuflow_serving", default=None)


class DataTap:
    """A worker's stored results, in Dask's spill-to-disk buffer, dask-cuda's device-to-host buffer, or a dict."""

    def __init__(
        self,
        worker: Worker,
        *,
        on_device: bool,
        must_spill: bool,
        on_spill: Callable[[Any, Any], None],
        on_unspill: Callable[[Any, Any], None],
        on_served: Callable[[], None],
    ) -> None:
        self._worker: Any = worker
        self._on_device = on_device
        self._undo = undo = ExitStack()
        if must_spill:
            self._enable_spilling()
        buffer: Any = getattr(worker.data, "device_buffer", worker.data)
        self._buffer: Any = buffer if isinstance(buffer, zict.Buffer) else None
        self.resident: Mapping[Any, Any] = buffer if self._buffer is None else self._buffer.fast.d
        get_data = worker.handlers["get_data"]

        async def serve(comm: Any, **message: Any) -> Any:
            token = _serving.set(comm)
            try:
                return await get_data(comm, **message)
            finally:
                _serving.reset(token)
                on_served()

        worker.handlers["get_data"] = serve
        undo.callback(worker.handlers.__setitem__, "get_data", get_data)
        if self._buffer is not None:
            for callbacks, ours in (
                (buffer.fast_to_slow_callbacks, on_spill),
                (buffer.slow_to_fast_callbacks, on_unspill),
            ):
                callbacks.append(ours)
                undo.callback(callbacks.remove, ours)
            unspill = buffer.slow_to_fast
            override(undo, buffer, "slow_to_fast", lambda key: self._read_spilled(key, unspill))

    def remove(self) -> None:
        self._undo.close()

    def least_recently_used(self) -> list[Hashable]:
        return [] if self._buffer is None else list(self._buffer.fast.order)

    def evict(self, key: Hashable) -> None:
        self._buffer.fast.evict(key)

    def is_sending(self) -> bool:
        """Results to a peer or a client, or the parts of a P2P shuffle to a peer or to disk."""
        shuffles = getattr(getattr(self._worker.plugins.get("shuffle"), "shuffle_runs", None), "_runs", ())
        beats = (shuffle.heartbeat() for shuffle in shuffles)
        return bool(self._worker.transfer_outgoing_count) or any(
            beat["comm"]["memory"] or beat["disk"]["memory"] for beat in beats
        )

    def _enable_spilling(self) -> None:
        """A worker without a memory limit has no buffer. It gets one that spills only when told to."""
        worker, data = self._worker, self._worker.data
        if type(data) is dict:
            buffer = SpillBuffer(os.path.join(worker.local_directory, "storage"), target=2**62)
            buffer.update(data)
            data.clear()
            worker.state.data = worker.memory_manager.data = buffer
        elif type(getattr(data, "device_buffer", None)) is dict:
            data.device_buffer = zict.Buffer(
                data.device_func, data.device_host_func, math.inf, weight=lambda key, value: safe_sizeof(value)
            )

    def _read_spilled(self, key: Hashable, unspill: Callable[[Hashable], Any]) -> Any:
        """A result that is only being sent stays off the device, however many are asked for at once."""
        comm, data = _serving.get(), self._worker.data
        if comm is None or (self._on_device and comm.peer_address.startswith("inproc")):
            return unspill(key)
        if hasattr(data, "host_buffer"):
            spilled = data.host_buffer[key]
            return Serialized(dict(spilled.header), list(spilled.frames))
        if not isinstance(data, SpillBuffer):
            return unspill(key)
        files: Any = data._slow_uncached.d
        with open(os.path.join(files.directory, files.filenames[key]), "rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return _still_serialized(mapped) if self._on_device else deserialize_bytes(mapped)


def _still_serialized(spill_file: memoryview) -> Serialized:
    packed_header, *frames = unpack_frames(spill_file)
    header = msgpack.loads(packed_header, raw=False, use_list=False)
    parts: Any = decompress(header, frames)
    header.pop("compression", None)
    splits = zip(header.pop("split-offsets"), header.pop("split-num-sub-frames"), strict=True)
    return Serialized(header, [parts[at] if n == 1 else b"".join(parts[at : at + n]) for at, n in splits])
