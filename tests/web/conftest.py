import os
import shutil
from dataclasses import dataclass, field

import pytest

from tests.clusters import TIMEOUT_S, wait_until

_QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")
_CHARTS = "[...Bokeh.index].filter((view) => view.model.type === 'Figure')"


@dataclass
class Tab:
    """A page in Chromium, which may fetch only what starts with the address that it was opened at."""

    page: object
    errors: list = field(default_factory=list)
    outside: list = field(default_factory=list)

    def open(self, url):
        page = self.page
        page.set_default_timeout(1000 * TIMEOUT_S)
        page.on("console", lambda message: message.type in ("error", "warning") and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.route(lambda address: not address.startswith(url.partition("?")[0]), self._refuse)
        page.goto(url)
        page.wait_for_selector("body[data-drawn]")

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def text(self):
        return " ".join(self.page.inner_text("main").split())

    def coloured_pixels(self):
        """For each chart, by the id of its element. Axes and labels are grey, so these are its marks."""
        return self.page.evaluate(f"""Object.fromEntries({_CHARTS}.map((view) => {{
            const canvas = view.export("png").canvas;
            const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
            let count = 0;
            for (let i = 0; i < pixels.length; i += 4) count += Math.abs(pixels[i] - pixels[i + 2]) > 60;
            return [view.el.parentElement.id, count];
        }}))""")

    def position_of(self, chart_id, x, y):
        self.page.locator(f"#{chart_id}").scroll_into_view_if_needed()
        # A scroll hides the tooltip, and its event comes with the next frame.
        self.page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        return self.page.evaluate(
            f"""([id, x, y]) => {{
                const view = {_CHARTS}.find((view) => view.el.parentElement.id === id);
                const box = view.el.getBoundingClientRect();
                return [box.left + view.frame.x_scale.compute(x), box.top + view.frame.y_scale.compute(y)];
            }}""",
            [chart_id, x, y],
        )

    def point_at(self, chart_id, x, y):
        self.page.mouse.move(*self.position_of(chart_id, x, y), steps=3)

    def time_ranges(self):
        ranges = "[view.el.parentElement.id, [view.model.x_range.start, view.model.x_range.end]]"
        return self.page.evaluate(f"Object.fromEntries({_CHARTS}.map((view) => {ranges}))")

    def until(self, condition):
        """Playwright's own wait for a function needs `eval`, which the pages forbid."""
        return wait_until(lambda: self.page.evaluate("new Promise(requestAnimationFrame)") and condition())

    def column(self, first_heading):
        table = self.page.locator(f"table:has(th:first-child:text-is('{first_heading}'))")
        return table.locator("td:first-child").all_inner_texts()


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the browser tests need chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET, timeout=1000 * TIMEOUT_S)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser):
    tab = Tab(browser.new_page())
    yield tab
    tab.page.close()
    assert (tab.errors, tab.outside) == ([], [])
