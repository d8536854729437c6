"""A worker's stored results, in whichever of Dask's or dask-cuda's buffers they are kept."""

import contextvars
import math
import mmap
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import msgpack
import zict
from distributed import Worker
from distributed.protocol import Serialized, decompress, deserialize, deserialize_bytes
from distributed.protocol.utils import unpack_frames
from distributed.sizeof import safe_sizeof
from distributed.spill import SpillBuffer

from gpuflow.cluster.compat import missing_from, override, require
from gpuflow.cluster.compat.by_reference import computes_by_reference
from gpuflow.cluster.compat.serializing import off_device, sending_gpu_values
from gpuflow.devices.walking import holds_gpu_memory

_SPILL_FILES = ("_slow_uncached.dump", "_slow_uncached.d.directory", "_slow_uncached.d.filenames")
_DASK_CUDA_BUFFERS = ("device_func", "device_keys", "device_buffer", "host_func", "host_buffer", "others")
#: The comm on which the current coroutine is sending stored results, if it is.
_serving: contextvars.ContextVar[Any] = contextvars.ContextVar("gpuflow_serving", default=None)
#: Whether the current coroutine starts a task whose inputs stay off the device.
_inputs_overflow = contextvars.ContextVar("gpuflow_inputs_overflow", default=False)


class _StillSpilled(NamedTuple):
    value: Serialized


def loaded(value: object) -> object:
    """A task's input, from what it was given under `inputs_left_spilled`."""
    if not isinstance(value, _StillSpilled):
        return value
    return deserialize(value.value.header, value.value.frames)


@contextmanager
def inputs_left_spilled() -> Iterator[None]:
    token = _inputs_overflow.set(True)
    try:
        yield
    finally:
        _inputs_overflow.reset(token)


class SpillHook:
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
        with ExitStack() as self._undo:  # a name that is missing leaves nothing half hooked
            self._hook(must_spill, on_spill, on_unspill, on_served)
            self._undo = self._undo.pop_all()

    def _hook(
        self,
        must_spill: bool,
        on_spill: Callable[[Any, Any], None],
        on_unspill: Callable[[Any, Any], None],
        on_served: Callable[[], None],
    ) -> None:
        worker, undo = self._worker, self._undo
        undo.enter_context(sending_gpu_values())
        if must_spill:
            self._enable_spilling()
        buffer: Any = getattr(worker.data, "device_buffer", worker.data)
        self._buffer: Any = buffer if isinstance(buffer, zict.Buffer) else None
        self.resident: Mapping[Any, Any] = buffer if self._buffer is None else self._buffer.fast.d
        if isinstance(worker.data, SpillBuffer):
            require(missing_from(worker.data, _SPILL_FILES))
            self._hook_dump(worker.data._slow_uncached)
        elif hasattr(worker.data, "device_host_func"):
            require(missing_from(worker.data, _DASK_CUDA_BUFFERS))
            self._hook_dump(worker.data.device_host_func)
            self._sort_by_content(worker.data)
            override(undo, type(worker.data), "__contains__", _has_key)
            self.resident = _Unserialized(worker.data)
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
        if self._buffer is None:
            return []
        order = self._buffer.fast.order
        return [*order, *(key for key in self.resident if key not in order)]

    def evict(self, key: Hashable) -> None:
        if key not in self._buffer.fast and key in self.resident:  # dask-cuda took it for a host object
            self._buffer.set_noevict(key, self.resident[key])
            self._worker.data.device_keys.add(key)
        self._buffer.fast.evict(key)

    def is_needed(self, key: Hashable) -> bool:
        """By a task of this worker's that has yet to end."""
        ts = self._worker.state.tasks.get(key)
        return ts is not None and any(
            each.state not in ("memory", "released", "error", "forgotten") for each in ts.dependents
        )

    def is_sending(self) -> bool:
        """Results to a peer or a client, or the parts of a P2P shuffle to a peer or to disk."""
        shuffles = getattr(getattr(self._worker.plugins.get("shuffle"), "shuffle_runs", None), "_runs", ())
        beats = (shuffle.heartbeat() for shuffle in shuffles)
        return bool(self._worker.transfer_outgoing_count) or any(
            beat["comm"]["memory"] or beat["disk"]["memory"] for beat in beats
        )

    def _enable_spilling(self) -> None:
        """A worker without a memory limit has no buffer. It gets one that spills only when told to.

        The buffer outlasts gpuflow if it then holds spilled results, which may not fit on the device.
        """
        worker, data = self._worker, self._worker.data
        if type(data) is dict:
            buffer = SpillBuffer(os.path.join(worker.local_directory, "storage"), target=2**62)
            buffer.update(data)
            data.clear()
            worker.state.data = worker.memory_manager.data = buffer

            @self._undo.callback
            def restore_dict() -> None:
                if not buffer.slow:
                    data.update(buffer.fast.d)
                    worker.state.data = worker.memory_manager.data = data

        elif type(getattr(data, "device_buffer", None)) is dict:
            data.device_buffer = zict.Buffer(
                data.device_func, data.device_host_func, math.inf, weight=lambda key, value: safe_sizeof(value)
            )

            @self._undo.callback
            def restore_device_dict() -> None:
                if data.device_keys <= data.device_func.keys():
                    data.device_buffer.slow = {}  # a buffer that is collected closes what lies behind it
                    data.device_buffer = data.device_func

    def _hook_dump(self, slow: Any) -> None:
        dump = slow.dump

        def dump_off_device(value: object) -> Any:
            return dump(off_device(value, stays_in_process=computes_by_reference(self._worker)))

        override(self._undo, slow, "dump", dump_off_device)

    def _sort_by_content(self, data: Any) -> None:
        """dask-cuda knows bare arrays and lists of them. It keeps any other value among the host's, as it is."""
        module: Any = sys.modules["dask_cuda.device_host_file"]
        is_device_object = module.is_device_object

        def sort_again() -> None:
            for key, value in list(_Unserialized(data).items()):
                # Its own test raises on a tensor that requires a gradient. Its limit may evict what cannot be pickled.
                with suppress(Exception):
                    if module.is_device_object(value) != (key in data.device_keys):
                        del data[key]
                        data[key] = value

        self._undo.callback(sort_again)
        override(self._undo, module, "is_device_object", lambda v: holds_gpu_memory(v) or is_device_object(v))
        sort_again()

    def _read_spilled(self, key: Hashable, unspill: Callable[[Hashable], Any]) -> Any:
        """A result that is only being sent stays off the device, however many are asked for at once."""
        if _inputs_overflow.get():
            value = self._read_off_device(key, unspill)
            return _StillSpilled(value) if isinstance(value, Serialized) else value
        if (comm := _serving.get()) is None or (self._on_device and comm.peer_address.startswith("inproc")):
            return unspill(key)
        return self._read_off_device(key, unspill)

    def _read_off_device(self, key: Hashable, unspill: Callable[[Hashable], Any]) -> Any:
        data = self._worker.data
        if hasattr(data, "host_buffer"):
            spilled = data.host_buffer[key]
            return Serialized(dict(spilled.header), list(spilled.frames))
        if not isinstance(data, SpillBuffer):
            return unspill(key)
        files: Any = data._slow_uncached.d
        with open(os.path.join(files.directory, files.filenames[key]), "rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return _still_serialized(mapped) if self._on_device else deserialize_bytes(mapped)


class _Unserialized(Mapping[Any, Any]):
    """The live objects in dask-cuda's buffer. One among the host's may hide device memory, as a compiled class can."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __getitem__(self, key: Any) -> Any:
        return (self._data.device_func if key in self._data.device_keys else self._data.host_func)[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self._data.device_func
        yield from (key for key in self._data.host_func if key not in self._data.device_keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _has_key(data: Any, key: Hashable) -> bool:
    """dask-cuda's buffer answers by reading the value, so merely releasing a spilled result would bring it back."""
    return key in data.device_keys or key in data.host_buffer or key in data.others


def _still_serialized(spill_file: memoryview) -> Serialized:
    packed_header, *frames = unpack_frames(spill_file)
    header = msgpack.loads(packed_header, raw=False, use_list=False)
    parts: Any = decompress(header, frames)
    header.pop("compression", None)
    splits = zip(header.pop("split-offsets"), header.pop("split-num-sub-frames"), strict=True)
    return Serialized(header, [parts[at] if n == 1 else b"".join(parts[at : at + n]) for at, n in splits])
