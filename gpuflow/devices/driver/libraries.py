"""What libraries that keep freed memory need in order to share a card. None is imported or started from here."""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

#: Each keeps a cache, a seed or threads for the whole process, and may be loaded long before it first allocates.
_PER_PROCESS = ("torch", "jax", "tensorflow", "numba.cuda")
#: The first that is set counts. PyTorch has read the second since 2.10.
_TORCH_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_RELEASE_LOCK = "release_lock_on_cudamalloc"
#: Freeing waits for the kernels that are queued. After this long it is taken to wait for a blocked allocation.
_EMPTYING_TIMEOUT_S = 2.0
#: As in cuda.h.
_CAPTURE_MODE_RELAXED = 2
#: PyTorch begins with 64 random bits, and people choose small seeds.
_LEAST_RANDOM_SEED = 2**32


def library_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Variables to add to this environment. What the user has set stands."""
    # JAX would take three quarters of the card, and its own pool never gives anything back.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
    settings = {name: environment.get(name, value) for name, value in settings.items()}
    name, options = _torch_options(environment)
    if _RELEASE_LOCK not in options and "backend:cudaMallocAsync" not in options:
        # Otherwise nothing can be freed while one of its allocations waits.
        settings[name] = ",".join(filter(None, [environment.get(name), f"{_RELEASE_LOCK}:True"]))
    return settings


def is_any_loaded() -> bool:
    return any(name in sys.modules for name in _PER_PROCESS)


def wait_for_results(value: object) -> None:
    """JAX goes on computing and allocating in threads of its own after its calls have returned."""
    if hasattr(jax := sys.modules.get("jax"), "block_until_ready"):
        with suppress(Exception):  # a failed computation raises again where its result is used, as without gpuflow
            jax.block_until_ready(value)  # type: ignore[union-attr]


def spare_graph_captures() -> None:
    """By default, allocating or waiting in this thread would fail, and spoil a CUDA graph that another is capturing."""
    _exchange_capture_mode()(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


@cache
def _exchange_capture_mode() -> Any:
    return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode  # too quick to give up the GIL for


def random_state() -> list[bytes] | None:
    """That of PyTorch's global generators, the CPU's first. None where it is not loaded."""
    with suppress(AttributeError, KeyError, RuntimeError):  # it is absent, halfway through its import, or poisoned
        torch = sys.modules["torch"]
        generators = torch.default_generator, *torch.cuda.default_generators
        return [each.get_state().numpy().tobytes() for each in generators]
    return None


def has_drawn_or_seeded(state_before: list[bytes] | None) -> bool:
    """A task that has needs the process to itself, even if it took no memory: its co-tenants would reseed it."""
    if (state := random_state()) is None:
        return False
    if state_before is None:
        return bool(sys.modules["torch"].initial_seed() < _LEAST_RANDOM_SEED)
    return state[: len(state_before)] != state_before


def blocks_under_a_lock() -> bool:
    """Whether freeing a tensor has to wait while one of PyTorch's allocations does."""
    options = _torch_options(os.environ)[1]
    return bool(_started_torch()) and (f"{_RELEASE_LOCK}:True" not in options or "expandable_segments:True" in options)


def empty_caches(*, is_torch_locked: bool, waits: bool = True) -> None:
    """Give the device what PyTorch has cached and what Numba has yet to free.

    It is done in a thread of its own, since it needs PyTorch's lock, which a blocked allocation may hold.
    """
    torch = None if is_torch_locked else _started_torch()
    if torch or _numba_contexts():
        done, requests = threading.Event(), _requests(os.getpid())
        if waits or requests.empty():
            requests.put((torch, done))
        if waits:
            done.wait(_EMPTYING_TIMEOUT_S)


def _torch_options(environment: Mapping[str, str]) -> tuple[str, str]:
    name = next((name for name in _TORCH_VARIABLES if name in environment), None) or _torch_variable()
    return name, environment.get(name, "").replace(" ", "")


@cache
def _torch_variable() -> str:
    with suppress(metadata.PackageNotFoundError, ValueError):
        if tuple(map(int, metadata.version("torch").split(".")[:2])) < (2, 10):
            return _TORCH_VARIABLES[0]
    return _TORCH_VARIABLES[1]


def _started_torch() -> Any:
    # Another thread may be halfway through importing it.
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and hasattr(cuda, "empty_cache") and cuda.is_initialized() else None


def _numba_contexts() -> list[Any]:
    driver = getattr(sys.modules.get("numba.cuda.cudadrv.driver"), "driver", None)
    devices = vars(driver).get("devices", {}) if driver else {}
    return [device.primary_context for device in list(devices.values()) if device.primary_context is not None]


@cache
def _requests(_pid: int) -> "queue.SimpleQueue[tuple[Any, threading.Event]]":
    requests: queue.SimpleQueue[tuple[Any, threading.Event]] = queue.SimpleQueue()

    def serve() -> None:
        spare_graph_captures()
        while True:
            torch, done = requests.get()
            # A poisoned process can free nothing, and a cache that stays is still counted.
            with suppress(Exception):
                if torch:
                    torch.empty_cache()
            with suppress(Exception):
                for context in _numba_contexts():
                    _free_deferred(context)
            done.set()

    threading.Thread(target=serve, name="gpuflow-caches", daemon=True).start()
    return requests


def _free_deferred(context: Any) -> None:
    context.push()
    try:
        context.memory_manager.deallocations.clear()
    finally:
        context.pop()
