"""Following the clients of this process, for `gpuflow run`."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

import distributed
from distributed import Client, Scheduler, Security, Worker
from distributed.comm import normalize_address

from gpuflow.cluster.compat import missing_from, override, require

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
    stand_in: Callable[[], None],
) -> Iterator[None]:
    """Follow every client of this process. `stand_in` is called when a default client is wanted and there is none."""
    require(missing_from(Client, CLIENT_NAMES))
    originals: Any = (Client._start, Client.close, Client._close, distributed.default_client)
    start, close, close_on_loop, default_client = originals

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

    def default_or_stand_in(c: Client | None = None) -> Any:
        with suppress(ValueError):
            return default_client(c)
        stand_in()
        return default_client()

    with ExitStack() as undo:
        override(undo, Client, "_start", start_and_tell)
        override(undo, Client, "close", tell_and_close)
        override(undo, Client, "_close", tell_and_close_on_loop)
        for module in ("distributed", "distributed.client", "dask.distributed"):
            override(undo, import_module(module), "default_client", default_or_stand_in)
        yield
