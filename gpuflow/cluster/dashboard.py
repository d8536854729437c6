"""A run on the scheduler's HTTP server: the `/gpuflow` page and Prometheus metrics."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from tornado import web
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from gpuflow.cluster.compat.scheduler import add_page
from gpuflow.records import Row

logger = logging.getLogger("distributed.gpuflow")

_PAGE = "gpuflow"


class LivePage:
    """It lasts as long as its scheduler, and shows the run in progress or else the last one."""

    def __init__(self) -> None:
        #: Gives the snapshot, the recent samples, and when they were taken.
        self.source: Callable[[], tuple[dict[str, Any] | None, list[Row], float]] = lambda: (None, [], 0.0)
        self.listeners: set[WebSocketHandler] = set()

    def tell_listeners(self) -> None:
        """At once and on the loop: the scheduler often closes within moments of a run's end."""
        try:
            state = _live().state(*self.source()) if self.listeners else {}
            for listener in list(self.listeners):
                with suppress(WebSocketClosedError):
                    listener.write_message(state).add_done_callback(lambda sent: sent.cancelled() or sent.exception())
        except Exception:
            logger.warning("The live page could not be told of a run's start or end", exc_info=True)


_pages: weakref.WeakKeyDictionary[Scheduler, LivePage] = weakref.WeakKeyDictionary()


def page_of(scheduler: Scheduler) -> LivePage:
    if scheduler not in _pages:
        page = LivePage()
        handlers = {"/?": _PageHandler, "/state": _StateHandler, "/news": _NewsHandler}
        add_page(scheduler, _PAGE, handlers, page=page)
        _pages[scheduler] = page
    return _pages[scheduler]


class EarlyPage(SchedulerPlugin):
    """Has the page there before any run is."""

    name = "gpuflow-page"

    async def start(self, scheduler: Scheduler) -> None:
        page_of(scheduler)


def publish(
    scheduler: Scheduler, snapshot: Callable[[], dict[str, Any]], recent_samples: Callable[[], list[Row]]
) -> Callable[[str], None]:
    """Show a run. Returns the function that takes its outcome, keeps its last state and withdraws its metrics."""
    page, undo = page_of(scheduler), ExitStack()
    if find_spec("prometheus_client"):
        from gpuflow.web.metrics import COLLECTOR

        COLLECTOR.add(snapshot)
        undo.callback(COLLECTOR.remove, snapshot)
    page.source = lambda: (snapshot(), recent_samples(), time.time())
    page.tell_listeners()

    def finish(outcome: str) -> None:
        undo.close()
        last = snapshot() | {"outcome": outcome}, recent_samples(), time.time()
        page.source = lambda: last
        page.tell_listeners()

    return finish


def _live() -> ModuleType:
    """It imports Bokeh, which a run that nobody watches is spared."""
    return import_module("gpuflow.web.live")


class _Handler(web.RequestHandler):
    """Reads the run's state on the event loop, and leaves importing Bokeh and drawing to a thread."""

    def initialize(self, page: LivePage) -> None:
        self.page = page

    async def answer(self, build: Callable[[], str | dict[str, Any]]) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(await asyncio.to_thread(build))


class _PageHandler(_Handler):
    async def get(self) -> None:
        shown = self.page.source()
        await self.answer(lambda: _live().page_html(*shown))


class _StateHandler(_Handler):
    async def get(self) -> None:
        shown, drawn = self.page.source(), self.get_query_argument("layout", None)
        await self.answer(lambda: _live().state(*shown, drawn_layout=drawn))


class _NewsHandler(WebSocketHandler):
    """Tells of a run's start and end, which a poll could miss."""

    def initialize(self, page: LivePage) -> None:
        self.page = page

    def open(self, *args: str, **kwargs: str) -> None:
        self.page.listeners.add(self)

    def on_message(self, message: str | bytes) -> None:
        self.close()

    def on_close(self) -> None:
        self.page.listeners.discard(self)
