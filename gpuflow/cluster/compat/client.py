"""Following the clients of this process, for `gpuflow run`."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import dask.base
import distributed
from distributed import Client, Scheduler, Security, Worker
from distributed.comm import normalize_address

from gpuflow.cluster.compat import missing_from, override, require
from gpuflow.cluster.compat.by_reference import computes_by_reference

CLIENT_NAMES = ("_start", "_close")


def security_of_cluster_at(address: str) -> Security | None:
    """That of the scheduler at this address, if it or one of its workers runs in this process."""
    require(missing_from(Scheduler, ["_instances"]) + missing_from(Worker, ["_instances"]))
    known: list[tuple[str, Any]] = [(each.address_safe, each) for each in list(Scheduler._instances)]
    known += [(each.scheduler.address, each) for each in list(Worker._instances)]
    running = {at: server.security for at, server in known if server.status.name in ("running", "paused")}
    return running.get(normalize_address(address))


@contextmanager
def watching_clients(
    after_start: Callable[[Client], Awaitable[None]],
    before_close: Callable[[Client, BaseException | None], Awaitable[None]],
    stand_in: Callable[[], Client | None],
    compute: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """Follow every client of this process. `stand_in` is asked when a default client is wanted and there is none.

    Given `compute`, Dask's collections use that as their scheduler meanwhile, and are told that there is no client.
    """
    require(missing_from(Client, CLIENT_NAMES))
    originals: Any = (Client._start, Client.close, Client._close, distributed.default_client)
    start, close, close_on_loop, default_client = originals
    get_client, pid = distributed.get_client, os.getpid()

    async def start_and_tell(client: Client, *args: Any, **kwargs: Any) -> Client:
        await start(client, *args, **kwargs)
        await after_start(client)
        return client

    def tell_and_close(client: Client, *args: Any, **kwargs: Any) -> Any:
        # Only this thread knows the error that is closing it, and `close` would limit the time for sealing.
        if client.status == "running" and not client.asynchronous:
            client.sync(before_close, client, sys.exception())
        return close(client, *args, **kwargs)

    async def tell_and_close_on_loop(client: Client, *args: Any, **kwargs: Any) -> None:
        await before_close(client, sys.exception())
        await close_on_loop(client, *args, **kwargs)

    @wraps(default_client)
    def default_or_stand_in(c: Client | None = None) -> Any:
        with suppress(ValueError):
            return default_client(c)
        is_dask_asking = sys._getframe(1).f_globals.get("__name__", "").startswith("dask.")
        return (None if compute and is_dask_asking else stand_in()) or default_client()

    @wraps(get_client)
    def client_or_compute(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code is not dask.base.get_scheduler.__code__:
            return get_client(*args, **kwargs)
        # It asks only if no scheduler is configured, as one is while the script has a default client.
        if os.getpid() != pid:
            raise ValueError("a forked child has none of the cluster's threads")
        with suppress(ValueError):
            if not computes_by_reference(distributed.get_worker()):
                return get_client()
        return SimpleNamespace(get=compute, asynchronous=False)

    client_or_compute.__module__ = "distributed"  # where a task that names it finds it again

    with ExitStack() as undo:
        override(undo, Client, "_start", start_and_tell)
        override(undo, Client, "close", tell_and_close)
        override(undo, Client, "_close", tell_and_close_on_loop)
        for module in ("distributed", "distributed.client", "dask.distributed"):
            override(undo, import_module(module), "default_client", default_or_stand_in)
        if compute:
            override(undo, distributed, "get_client", client_or_compute)
        yield
