"""Retiring a worker without losing a result or interrupting a task."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Scheduler
from distributed.active_memory_manager import RetireWorker
from distributed.core import Status

_POLL_S = 0.05
#: Dask would try for ever to move a result that cannot be serialised, and retire no other worker meanwhile.
_MOVING_TIMEOUT_S = 120.0


async def retire(scheduler: Scheduler, address: str, may_abandon_tasks: Callable[[], bool]) -> bool:
    """Returns whether the worker has left. If its results cannot move, it takes tasks again."""
    if (ws := scheduler.workers.get(address)) is None:
        return True
    stimulus_id = f"gpuflow-retire-{time.time()}"

    def is_here() -> bool:
        return address in scheduler.workers and scheduler.status == Status.running

    # `retire_workers` does not wait for running tasks.
    scheduler.handle_worker_status_change(Status.closing_gracefully.name, ws, stimulus_id)
    while is_here() and ws.processing and not may_abandon_tasks():
        await asyncio.sleep(_POLL_S)
    has_moved = False
    if is_here():
        with suppress(TimeoutError):
            async with asyncio.timeout(_MOVING_TIMEOUT_S):
                has_moved = bool(await scheduler.retire_workers([address], remove=False, stimulus_id=stimulus_id))
    if not is_here():
        return True
    if has_moved:
        for ts in list(ws.processing):  # or Dask would count the worker's end against them
            scheduler._reschedule(ts.key, address, stimulus_id=stimulus_id)
        # Its nanny sees to it that the process ends, whatever its threads do.
        with suppress(OSError):
            await scheduler.rpc(ws.nanny).terminate(reason="gpuflow-retired")
        return True
    manager: Any
    if manager := scheduler.extensions.get("amm"):
        manager.policies -= {
            each for each in manager.policies if type(each) is RetireWorker and each.address == address
        }
    scheduler.worker_send(address, {"op": "worker-status-change", "status": "running", "stimulus_id": stimulus_id})
    scheduler.handle_worker_status_change(Status.running.name, ws, stimulus_id)
    return False
