"""What a nanny of gpuflow's needs of Dask's and dask-cuda's insides."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing import spawn
from typing import Any

from distributed import Nanny

from gpuflow.cluster.compat import override

#: The driver takes back the memory of a killed process before it lets it end.
_EXIT_TIMEOUT_S = 60


@contextmanager
def nannies_of_class(nanny_class: type[Nanny]) -> Iterator[None]:
    """`CUDAWorker` has no argument for it."""
    with ExitStack() as undo:
        override(undo, import_module("dask_cuda.cuda_worker"), "Nanny", nanny_class)
        yield


def before_signals(nanny: Nanny, prepare: Callable[[int], None]) -> None:
    """Call `prepare(pid)` in a thread before the nanny signals its present worker: for memory, or as it is slow."""
    process: Any = nanny.process and nanny.process.process
    if process is None:
        return

    async def send_later(send: Callable[[], Any], *, is_fatal: bool) -> None:
        with suppress(ValueError):  # it has ended meanwhile
            await asyncio.to_thread(prepare, process.pid)
            await send()
            if is_fatal:  # `prepare` may have used up the time that the nanny allows for this
                await process.join(_EXIT_TIMEOUT_S)

    sending: set[asyncio.Task[None]] = set()

    def guarded(send: Callable[[], Any], *, is_fatal: bool) -> asyncio.Task[None]:
        task = asyncio.create_task(send_later(send, is_fatal=is_fatal))
        sending.add(task)
        task.add_done_callback(sending.discard)
        return task

    process.terminate = partial(guarded, process.terminate, is_fatal=False)
    process.kill = partial(guarded, process.kill, is_fatal=True)


async def wait_for_exit(nanny: Nanny) -> None:
    """Of a worker that has been killed."""
    if nanny.process:
        await asyncio.wait_for(nanny.process.stopped.wait(), _EXIT_TIMEOUT_S)


def memory_limit_bytes(server: Any) -> int | None:
    """Of a nanny or a worker."""
    return server.memory_manager.memory_limit or None


def set_memory_limit(server: Any, limit_bytes: int) -> None:
    """Their monitors read it anew at each look."""
    server.memory_manager.memory_limit = limit_bytes


def keep_script_out_of_workers() -> None:
    """A spawned process imports its parent's main module, which the script's own pools need.

    A worker must not, since a script that makes no cluster has no reason to guard its top level.
    """
    preparation_for = spawn.get_preparation_data

    def without_main(name: str) -> dict[str, Any]:
        is_worker = name.startswith("Dask Worker")
        return {key: value for key, value in preparation_for(name).items() if not (is_worker and "init_main" in key)}

    spawn.get_preparation_data = without_main
