"""A run on the scheduler's HTTP server: the `/gpuflow` page and Prometheus metrics."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from distributed import Scheduler
from tornado import web

from gpuflow.cluster.compat.scheduler import add_page
from gpuflow.records import Row

_PAGE = "gpuflow"


def publish(
    scheduler: Scheduler, snapshot: Callable[[], dict[str, Any]], recent_samples: Callable[[], list[Row]]
) -> Callable[[], None]:
    """Add the page and the metrics. Returns the function that withdraws them, which may be called again."""
    with ExitStack() as undo:
        handlers = {"/?": _PageHandler, "/state": _StateHandler}
        add_page(undo, scheduler, _PAGE, handlers, snapshot=snapshot, recent_samples=recent_samples)
        if find_spec("prometheus_client"):
            from gpuflow.web.metrics import COLLECTOR

            COLLECTOR.add(snapshot)
            undo.callback(COLLECTOR.remove, snapshot)
        return undo.pop_all().close


class _Handler(web.RequestHandler):
    """Reads the run's state on the event loop, and leaves importing Bokeh and drawing to a thread."""

    def initialize(self, snapshot: Callable[[], dict[str, Any]], recent_samples: Callable[[], list[Row]]) -> None:
        self.snapshot = snapshot
        self.recent_samples = recent_samples

    async def answer(self, build: Callable[[ModuleType], str | dict[str, Any]]) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(await asyncio.to_thread(lambda: build(import_module("gpuflow.web.live"))))


class _PageHandler(_Handler):
    async def get(self) -> None:
        snapshot = self.snapshot()
        await self.answer(lambda live: live.page_html(snapshot))


class _StateHandler(_Handler):
    async def get(self) -> None:
        snapshot, samples, now_s = self.snapshot(), list(self.recent_samples()), time.time()
        await self.answer(lambda live: live.state(snapshot, samples, now_s))
