"""Each test also fails on an error in the console, or a request for anything but its own page."""

import numpy as np
import pytest
from distributed import Event

from gpuflow.web import report_charts
from tests.analysis import real_runs
from tests.analysis.stores import words, write_eventful_run
from tests.clusters import MB, TIMEOUT_S, attached, host_client, results
from tests.web.snapshots import MARKUP


@pytest.fixture(scope="module")
def client():
    with host_client(threads=4, dashboard_address="127.0.0.1:0") as client:
        yield client


def open_report(tab, store):
    words(store, "report", "-o", report := store.parent / "report.html")
    tab.open(report.as_uri())


def hold(size_bytes, event):
    held = np.ones(size_bytes, np.uint8)
    event.wait(TIMEOUT_S)
    return len(held)


def test_the_live_page_follows_a_run(client, tab, tmp_path):
    with attached(client, tmp_path / MARKUP.replace("/", ""), "100MB") as run:
        tab.open(client.dashboard_link.replace("/status", "/gpuflow"))
        assert run.id in tab.text() and "0 finished" in tab.text()
        held = client.submit(hold, 60 * MB, release := Event())
        tab.page.wait_for_selector("#details td:text-is('60 MB')")
        assert "1 running" in tab.text()
        while tab.coloured_pixels()["memory-0"] < 3000:  # more than the line of its capacity
            assert not held.done()
            tab.page.wait_for_timeout(200)
        release.set()
        results([held])
        tab.page.wait_for_selector("#details td:text-is('hold')")
        assert "1 finished" in tab.text() and "<img src=x" in tab.text()
        assert "1</b>" in run._repr_html_() and not tab.errors
    tab.page.wait_for_selector("#gone")
    tab.errors[:] = [error for error in tab.errors if "404" not in error]  # which is how it learns of the end


def test_the_report_of_a_real_run(client, tab, tmp_path):
    real_runs.record(client, tmp_path, steps=2)
    open_report(tab, tmp_path / "gpuflow-store")
    pixels = tab.coloured_pixels()
    assert pixels.keys() >= {"timeline", "predictions"} and pixels["timeline"] > 100 and pixels["predictions"] > 100
    text = tab.text()
    assert f"1 attempt of stumble failed. ValueError: {MARKUP}" in text
    assert "of hoard ran out of memory" in text and "sbatch --nodes=1" in text
    assert "no GPU was measured" in text and "Unknown: energy" in text


def test_every_chart_draws_and_users_text_stays_text(tab, tmp_path):
    write_eventful_run(tmp_path / "store", text=MARKUP)
    open_report(tab, tmp_path / "store")
    pixels = tab.coloured_pixels()
    assert pixels.keys() == {"memory-0", "timeline", "predictions", "power-0"} and min(pixels.values()) > 300
    tab.point_at("timeline", 1.5, 0)
    tab.page.locator(".bk-tooltip-row-value").get_by_text(MARKUP, exact=True).wait_for()
    assert tab.page.locator("img").count() == 0 and tab.page.title().startswith(MARKUP)


def test_a_large_run_is_drawn_as_areas(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(report_charts, "MOST_BARS", 2)
    monkeypatch.setattr(report_charts, "MOST_DOTS", 2)
    write_eventful_run(tmp_path / "store")
    open_report(tab, tmp_path / "store")
    assert tab.coloured_pixels()["timeline"] > 5000
    assert "The mean number of attempts running" in tab.text() and "the worst shortfalls" in tab.text()
