"""What a client asks of the scheduler. Dask sends these functions by name and runs them there.

They return a user's error instead of raising it, which would also put a traceback in the scheduler's log.
"""

import asyncio
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from distributed import Scheduler

from gpuflow.cluster.calibrated import Calibrations
from gpuflow.cluster.compat.scheduler import check_scheduler
from gpuflow.cluster.protocol import PLUGIN_NAME
from gpuflow.cluster.scheduler import GpuflowPlugin, Holder
from gpuflow.errors import ClusterError, GpuflowError
from gpuflow.records import Row
from gpuflow.settings import Settings
from gpuflow.store import History, StoreWriter, recent_attempts

_EVERY_SETTING = tuple(field.name for field in dataclasses.fields(Settings))
_locks: weakref.WeakKeyDictionary[Scheduler, asyncio.Lock] = weakref.WeakKeyDictionary()
#: The directory of the workflow that started each run, if one did.
_workdirs: weakref.WeakKeyDictionary[GpuflowPlugin, str] = weakref.WeakKeyDictionary()


def plugin_of(scheduler: Scheduler, handle: str | None = None) -> GpuflowPlugin | None:
    """The run in progress; given a handle, only if that holds it."""
    plugin = scheduler.plugins.get(PLUGIN_NAME)
    return plugin if isinstance(plugin, GpuflowPlugin) and (handle is None or handle in plugin.holders) else None


async def join_run(
    dask_scheduler: Scheduler,
    settings: Settings,
    run_row: Row,
    handle: str,
    client_id: str | None,
    stated: tuple[str, ...] = (),
    gives_way: bool = False,
) -> dict[str, Any] | GpuflowError:
    """Start a run, or join the one in progress unless it differs in one of the `stated` settings.

    A holder that gives way, as `gpuflow run` does to its script, lets a run with other settings replace its own, and
    then holds that one. A workflow, whose row has a `workdir`, never joins the run of another workflow.
    """
    async with _locks.setdefault(dask_scheduler, asyncio.Lock()):
        try:
            plugin, holders = plugin_of(dask_scheduler), {}
            workdir = (run_row.get("extra") or {}).get("workdir")
            if plugin and plugin.is_open:
                is_replaceable = all(holder.gives_way for holder in plugin.holders.values())
                compared = _EVERY_SETTING if is_replaceable and not gives_way else stated
                is_anothers = workdir is not None and plugin in _workdirs
                if is_anothers and not is_replaceable:
                    raise ClusterError(
                        f"this scheduler is recording the workflow in {_workdirs[plugin]}, and records one run at a "
                        "time; wait for it to end, or start the scheduler with `--preload gpuflow` to record "
                        "all its workflows as one run"
                    )
                if (conflict := _conflict(plugin.settings, settings, compared)) or is_anothers:
                    if not is_replaceable:
                        raise ClusterError(
                            f"gpuflow is already attached with {conflict}; close run {plugin.run_id} first"
                        )
                    holders = plugin.holders
                    await plugin.stop("replaced")
            if plugin is None or not plugin.is_open:
                if plugin:
                    await plugin.stop(None)  # waits for the end that has begun
                plugin = await _open_run(dask_scheduler, settings, run_row)
                if workdir is not None:
                    _workdirs[plugin] = workdir
        except GpuflowError as error:
            return error.with_traceback(None)
        plugin.holders.update({**holders, handle: Holder(client_id, gives_way)})
        return plugin.snapshot()


async def leave_run(
    dask_scheduler: Scheduler, handle: str, outcome: str, error: str | None = None
) -> dict[str, Any] | None:
    """The last holder to leave ends the run. One that stays gets its records sealed all the same."""
    if (plugin := plugin_of(dask_scheduler, handle)) is None:
        return None
    del plugin.holders[handle]
    plugin.recorder.script_error = error or plugin.recorder.script_error
    await (plugin.flush() if plugin.holders and plugin.is_open else plugin.stop(outcome))
    return plugin.snapshot()


async def flush_run(dask_scheduler: Scheduler, handle: str) -> None:
    if plugin := plugin_of(dask_scheduler, handle):
        await plugin.flush()


def snapshot_of_run(dask_scheduler: Scheduler, handle: str | None = None) -> dict[str, Any] | None:
    plugin = plugin_of(dask_scheduler, handle)
    return plugin.snapshot() if plugin else None


async def _open_run(scheduler: Scheduler, settings: Settings, run_row: Row) -> GpuflowPlugin:
    """Start a run, or raise and leave the cluster as it was. The disk is read off the loop."""
    check_scheduler(scheduler)
    settings = settings.with_absolute_store()
    early_warnings: list[str] = []
    plugin: GpuflowPlugin | None = None

    def warn(message: str) -> None:
        (plugin.warn_from_thread if plugin else early_warnings.append)(message)

    writer = await asyncio.to_thread(StoreWriter, settings.store, warn)
    history = await asyncio.to_thread(_load_history, settings, warn)
    remembered = settings.store if settings.history else None
    calibrations = await asyncio.to_thread(Calibrations, remembered, lambda: scheduler.bandwidth, warn)
    plugin = GpuflowPlugin(scheduler, settings, writer, history, calibrations)
    try:
        await plugin.begin({**run_row, "settings": dataclasses.asdict(settings)})
    except BaseException:
        await plugin.stop(None)
        raise
    for message in early_warnings:
        plugin.warn(message)
    return plugin


def _load_history(settings: Settings, warn: Callable[[str], None]) -> History | None:
    if not settings.history or settings.mode == "record":
        return None
    try:
        return recent_attempts(settings.store, ignore_runs=settings.ignore_runs)
    except Exception as error:
        warn(f"earlier runs could not be read, so this one starts without them: {error}")
        return None


def _conflict(current: Settings, wanted: Settings, compared: tuple[str, ...]) -> str | None:
    wanted = wanted.with_absolute_store()
    for name in compared:
        if getattr(current, name) != getattr(wanted, name) and (name, wanted.backend) != ("backend", "auto"):
            return f"{name}={getattr(current, name)!r}"
    return None
