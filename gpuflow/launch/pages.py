"""A cluster's HTTP servers answer only to its token: the dashboard, the live page, metrics and websockets alike."""

import hmac
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from distributed import Scheduler, Worker
from tornado import web
from tornado.httputil import HTTPHeaders, HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router

from gpuflow.cluster.compat.pages import route_through, scheduler_extensions, worker_extensions
from gpuflow.launch.credentials import token_of

_STDERR = 2
_EXTENSION = "gpuflow-token"
#: A browser keeps one set of cookies for all of a host's ports, so each server names its own.
_COOKIE_PREFIX = "gpuflow-token-"


def guarded_scheduler(options: Mapping[str, Any]) -> dict[str, Any]:
    """`Scheduler`'s options, with the check added."""
    given = options.get("extensions")
    return {**options, "extensions": {**(scheduler_extensions() if given is None else given), _EXTENSION: _TokenCheck}}


def guarded_worker(options: Mapping[str, Any]) -> dict[str, Any]:
    """`Worker`'s or `Nanny`'s options, with the check added."""
    given = options.get("extensions")
    return {**options, "extensions": {**(worker_extensions() if given is None else given), _EXTENSION: _TokenCheck}}


def with_token(url: str, scheduler: Scheduler) -> str:
    token = token_of(scheduler.security, "scheduler")
    return f"{url}{'&' if '?' in url else '?'}token={token}" if url and token else url


def make_output_private() -> bool:
    """Slurm's output file is usually open to every account. Returns whether it no longer is."""

    def is_private() -> bool:
        mode = os.fstat(_STDERR).st_mode
        return not (stat.S_ISREG(mode) and mode & (stat.S_IRGRP | stat.S_IROTH))

    with suppress(OSError):
        if not is_private():
            os.fchmod(_STDERR, stat.S_IRUSR | stat.S_IWUSR)
        return is_private()
    return False


def live_page_of(cluster: Any) -> str:
    """The dashboard's link may have been configured to pass through a proxy."""
    page, mark, query = str(cluster.dashboard_link).partition("?")
    return f"{page.removesuffix('status').rstrip('/')}/gpuflow{mark}{query}"


class _TokenCheck:
    """An extension, since Dask makes those before the first request. A plugin would start after it."""

    def __init__(self, server: Scheduler | Worker) -> None:
        if token := token_of(server.security, "scheduler" if isinstance(server, Scheduler) else "worker"):
            route_through(server, lambda routes: _TokenRouter(routes, token))


class _TokenRouter(Router):
    """The token comes in the address, as a bearer token, or in the cookie that such an address has left."""

    def __init__(self, routes: Router, token: str) -> None:
        self._routes, self._token = routes, token
        self._refusal = web.Application(default_handler_class=_Refusal, log_function=lambda handler: None)

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> HTTPMessageDelegate | None:
        cookies = [cookie.value for name, cookie in request.cookies.items() if name.startswith(_COOKIE_PREFIX)]
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if any(map(self._is_token, request.query_arguments.get("token", ()))):
            self._leave_cookie(request)
        elif not any(self._is_token(text.encode()) for text in (bearer, *cookies)):
            return self._refusal.find_handler(request)
        return self._routes.find_handler(request, **kwargs)

    def _is_token(self, offered: bytes) -> bool:
        return hmac.compare_digest(offered, self._token.encode())

    def _leave_cookie(self, request: HTTPServerRequest) -> None:
        """For the page's links, scripts and websocket. The handlers are Dask's and Bokeh's, so it is added last."""
        port = request.host.rpartition(":")[2]
        cookie = f"{_COOKIE_PREFIX}{port if port.isdecimal() else ''}={self._token}; Path=/; HttpOnly; SameSite=Lax"
        connection: Any = request.connection  # each request has its own
        write_headers = connection.write_headers

        def write_with_cookie(start_line: object, headers: HTTPHeaders, chunk: bytes | None = None) -> Any:
            headers.add("Set-Cookie", cookie)
            return write_headers(start_line, headers, chunk)

        connection.write_headers = write_with_cookie


class _Refusal(web.RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain")
        self.finish("This page needs a token. Open the address that gpuflow printed, or cluster.dashboard_link.\n")
