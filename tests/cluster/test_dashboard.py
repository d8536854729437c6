import asyncio
import json
import subprocess
import sys

import pytest
from distributed import Scheduler
from prometheus_client.parser import text_string_to_metric_families
from tornado.httpclient import AsyncHTTPClient

from gpuflow.cluster.dashboard import publish
from tests.web.snapshots import MARKUP, samples, snapshot


def scheduler_on_loopback(**options):
    return Scheduler(host="127.0.0.1", port=0, **{"dashboard": False, "dashboard_address": "127.0.0.1:0", **options})


async def get(scheduler, path):
    url = f"http://127.0.0.1:{scheduler.http_server.port}{path}"
    reply = await AsyncHTTPClient().fetch(url, raise_error=False, request_timeout=60)
    return reply.code, reply.body.decode()


async def metrics(scheduler, name):
    _, text = await get(scheduler, "/metrics")
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return [(sample.labels, sample.value) for sample in found if sample.name == name]


@pytest.mark.parametrize(("prefix", "dashboard"), [("", False), ("/lab/dask", True)])
def test_a_run_stays_on_the_page_until_the_next(prefix, dashboard):
    async def scenario():
        async with scheduler_on_loopback(http_prefix=prefix, dashboard=dashboard) as scheduler:
            for run_id in ("first-run", "second-run"):
                finish = publish(scheduler, lambda run_id=run_id: snapshot(run_id), samples)
                code, page = await get(scheduler, f"{prefix}/gpuflow")
                assert code == 200 and run_id in page
                state = json.loads((await get(scheduler, f"{prefix}/gpuflow/state"))[1])
                assert state["series"][0]["used"][2:5] == [52, None, 54]
                assert state["series"][0]["time"][-1] == 20
                if dashboard:
                    assert (await get(scheduler, f"{prefix}/groups"))[1].count('href="gpuflow"') == 1
                else:
                    assert "/gpuflow/state" in (await get(scheduler, "/sitemap.json"))[1]
                assert "final counts" not in page
                finish("interrupted")
                code, page = await get(scheduler, f"{prefix}/gpuflow")
                assert code == 200 and run_id in page and "Finished: interrupted." in page

    asyncio.run(scenario())


def test_metrics_of_two_schedulers_in_one_process():
    async def scenario():
        async with scheduler_on_loopback() as one, scheduler_on_loopback() as other:
            withdraw_one = publish(one, lambda: snapshot("one", function=MARKUP + '"\n'), samples)
            withdraw_other = publish(other, lambda: snapshot("other"), samples)
            assert await metrics(one, "dask_gpuflow_device_used_bytes") == [
                ({"run": run_id, "device": "worker-0", "backend": "host"}, 90e6) for run_id in ("one", "other")
            ]
            assert ({"run": "one", "status": "ok"}, 1200) in await metrics(one, "dask_gpuflow_attempts_total")
            by_function = await metrics(one, "dask_gpuflow_function_attempts_total")
            assert by_function[0][0]["function"] == MARKUP + '"\n'
            assert await metrics(one, "dask_gpuflow_device_power_watts") == []
            withdraw_one("ok")
            assert await metrics(other, "dask_gpuflow_tasks_waiting") == [({"run": "other"}, 3)]
            withdraw_other("ok")
            assert "dask_gpuflow" not in (await get(other, "/metrics"))[1]

    asyncio.run(scenario())


def test_a_failing_snapshot_leaves_dasks_own_metrics():
    async def scenario():
        async with scheduler_on_loopback() as scheduler:
            snapshots = []
            withdraw = publish(scheduler, lambda: snapshots[0], samples)
            assert await metrics(scheduler, "dask_scheduler_clients")
            snapshots.append(snapshot())
            withdraw("ok")

    asyncio.run(scenario())


def test_publishing_does_not_import_bokeh():
    script = """
import asyncio, sys
from distributed import Scheduler
from gpuflow.cluster.dashboard import publish
import gpuflow.web.notebook

async def main():
    async with Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as scheduler:
        publish(scheduler, dict, list)("ok")
    assert "bokeh.models" not in sys.modules

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
