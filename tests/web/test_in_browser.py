"""Each test also fails on an error in the console, or a request for anything but its own page."""

import signal
import subprocess
import sys
from subprocess import PIPE

import numpy as np
import pytest
from distributed import Event

from gpuflow.cluster.dashboard import page_of
from gpuflow.web import report_charts
from tests.analysis import real_runs
from tests.analysis.stores import attempt, leased, words, write_eventful_run, write_run
from tests.clusters import MB, TIMEOUT_S, attached, host_client, results, wait_until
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


def open_live_page(tab, client):
    tab.open(client.dashboard_link.replace("/status", "/gpuflow"))


def forgive_lost_connections(tab):
    tab.page.goto("about:blank")
    tab.errors[:] = [error for error in tab.errors if "net::ERR_" not in error and "WebSocket" not in error]


def test_the_live_page_follows_runs_from_before_the_first_until_the_scheduler_is_gone(tab, tmp_path):
    with host_client(threads=4, dashboard_address="127.0.0.1:0") as client:
        open_live_page(tab, client)
        assert "No run has begun" in tab.text()
        wait_until(lambda: page_of(client.cluster.scheduler).listeners)
        with attached(client, tmp_path / MARKUP.replace("/", ""), "100MB") as run:
            held = client.submit(hold, 60 * MB, release := Event())
            tab.page.wait_for_selector("#details td:text-is('60 MB')")
            assert run.id in tab.text() and "1 running" in tab.text()
            tab.until(lambda: tab.coloured_pixels().get("memory-0", 0) > 3000)  # more than the line of its capacity
            release.set()
            results([held])
        tab.page.wait_for_selector("#finished")
        assert "1 finished" in tab.text() and "<img src=x" in tab.text() and "1</b>" in run._repr_html_()
        tab.page.reload()
        tab.page.wait_for_selector("body[data-drawn] #finished")
        with attached(client, tmp_path / "store") as run:
            tab.page.wait_for_selector("#finished", state="detached")
            tab.until(lambda: tab.page.evaluate("isListening"))
            tab.page.route("**/state*", lambda route: route.abort())  # so that no poll sees the end
            results(client.map(abs, range(7)))
    tab.page.wait_for_selector("#finished")
    tab.page.wait_for_selector("#unreachable", state="hidden")
    assert "The run has finished" in tab.text() and "7 finished" in tab.text() and run.id in tab.text()
    forgive_lost_connections(tab)


def test_the_live_page_tells_a_hung_scheduler_from_one_that_is_gone(tab, tmp_path):
    script = f"""
import sys, distributed, gpuflow
cluster = gpuflow.local_cluster(1, 1, backend="host", processes=False, dashboard_address="127.0.0.1:0")
run = gpuflow.attach(client := distributed.Client(cluster), {str(tmp_path)!r})
print(cluster.dashboard_link.replace("/status", "/gpuflow"), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE, text=True) as scheduler:
        try:
            tab.open(scheduler.stdout.readline().strip())
            scheduler.send_signal(signal.SIGSTOP)
            tab.page.wait_for_selector("#hung")
            scheduler.send_signal(signal.SIGCONT)
            tab.page.wait_for_selector("#hung", state="hidden")
        finally:
            scheduler.kill()
    tab.page.wait_for_selector("#unreachable")
    assert "not answering" not in tab.text() and "final counts" not in tab.text()
    forgive_lost_connections(tab)


def test_updates_keep_the_scroll_position_the_selection_and_the_order(client, tab, tmp_path):
    tab.page.set_viewport_size({"width": 420, "height": 500})
    with attached(client, tmp_path):
        results([client.submit(abs, -1), *client.map(str, range(2))])
        open_live_page(tab, client)
        tab.page.click("th:text-is('Attempts')")
        assert tab.column("Function") == ["str", "abs"]
        tab.page.locator("#details td:text-is('abs')").select_text()
        tab.page.evaluate("document.querySelector('[data-key=functions]').scrollLeft = 60")
        place = "[scrollY, document.querySelector('[data-key=functions]').scrollLeft, `${getSelection()}`]"
        before = tab.page.evaluate(place)
        results(client.map(repr, range(5)))
        tab.until(lambda: tab.column("Function") == ["repr", "str", "abs"])
        assert tab.page.evaluate(place) == before and before[0] > 0 and before[1:] == [60, "abs"]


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
    tab.page.locator("#tooltip").get_by_text(MARKUP, exact=True).wait_for()
    assert tab.page.locator("img").count() == 0 and tab.page.title().startswith(MARKUP)


def test_a_large_run_is_drawn_as_areas(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(report_charts, "MOST_BARS", 2)
    monkeypatch.setattr(report_charts, "MOST_DOTS", 2)
    write_eventful_run(tmp_path / "store")
    open_report(tab, tmp_path / "store")
    assert tab.coloured_pixels()["timeline"] > 5000
    assert "The mean number of attempts running" in tab.text() and "the worst shortfalls" in tab.text()


def test_a_tooltip_over_many_equal_tasks_builds_a_few_and_stays_in_a_narrow_window(tab, tmp_path):
    name = "a_long_name_" * 8
    write_run(tmp_path / "store", "r", [attempt(f"a{index}", name, **leased(20)) for index in range(3000)])
    tab.page.set_viewport_size({"width": 420, "height": 700})
    open_report(tab, tmp_path / "store")
    tab.page.evaluate("""() => {
        window.built = 0;
        for (const [owner, name] of [[Document, "createElement"], [Node, "cloneNode"]]) {
            const usual = owner.prototype[name];
            owner.prototype[name] = function (...given) { built++; return usual.apply(this, given); };
        }
    }""")
    tab.point_at("predictions", 20, 10)
    tab.page.wait_for_selector("#tooltip p:text-matches('and 2,99. more here')")
    assert 0 < tab.page.evaluate("built") < 500
    box = tab.page.locator("#tooltip").bounding_box()
    assert 0 <= box["x"] <= 420 - box["width"] and 0 <= box["y"] <= 700 - box["height"]
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 420


def test_charts_over_time_zoom_together(tab, tmp_path):
    write_eventful_run(tmp_path / "store")
    open_report(tab, tmp_path / "store")
    before = tab.time_ranges()
    tab.point_at("memory-0", 2, 20)
    tab.page.wait_for_selector("#tooltip dd:text-is('40 MB')")
    tab.page.mouse.down()
    tab.point_at("memory-0", 6, 30)
    tab.page.mouse.up()
    after = tab.until(lambda: (ranges := tab.time_ranges()) != before and ranges)
    assert after["memory-0"] == after["timeline"] == after["power-0"] != before["timeline"]
    assert after["predictions"] == before["predictions"]


def test_tables_sort_by_quantity_with_the_unknown_last(tab, tmp_path):
    figures = {"b": (0.9, 2000), "c": (180, None), "a": (20, 900), "d": (3, 0.5)}
    attempts = [attempt(name, name, 0, seconds, peak and int(peak + 1)) for name, (seconds, peak) in figures.items()]
    write_run(tmp_path / "store", "r", attempts, end=200)
    open_report(tab, tmp_path / "store")
    for heading, expected in [("Highest peak", "badc"), ("Highest peak", "dabc"), ("Total time", "cadb")]:
        tab.page.click(f"th:text-is('{heading}')")
        assert tab.column("Function") == list(expected)
    tab.page.press("th:text-is('Function')", "Enter")
    assert tab.column("Function") == list("abcd")
