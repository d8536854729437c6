"""Putting a check in front of every HTTP route of a scheduler or a worker, before it serves any."""

from collections.abc import Callable
from typing import Any

import dask.config
import distributed.scheduler
import distributed.worker
from distributed.node import ServerNode
from tornado.routing import Router

from gpuflow.cluster.compat import missing_from, require


def scheduler_extensions() -> dict[str, Any]:
    """Those that it has when it is given none."""
    require(missing_from(distributed.scheduler, ["DEFAULT_EXTENSIONS"]))
    extensions = dict(distributed.scheduler.DEFAULT_EXTENSIONS)
    if not dask.config.get("distributed.scheduler.work-stealing"):
        extensions.pop("stealing", None)
    return extensions


def worker_extensions() -> dict[str, Any]:
    require(missing_from(distributed.worker, ["DEFAULT_EXTENSIONS"]))
    return dict(distributed.worker.DEFAULT_EXTENSIONS)


def route_through(server: ServerNode, make_router: Callable[[Router], Router]) -> None:
    """Call it while the server is constructed. A scheduler listens by then, but its loop has yet to accept anyone."""
    require(missing_from(server, ["start_http_server"]))
    start = server.start_http_server

    def reroute() -> None:
        require(missing_from(server, ["http_server.request_callback"]))
        server.http_server.request_callback = make_router(server.http_application)

    def start_and_reroute(*args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)  # type: ignore[no-untyped-call]
        reroute()

    if hasattr(server, "http_server"):
        reroute()
    else:
        server.start_http_server = start_and_reroute  # type: ignore[method-assign]
