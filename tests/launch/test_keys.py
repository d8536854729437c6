"""Who can reach a cluster that gpuflow starts. Only clusters that these tests start, on loopback, are contacted."""

import asyncio
import subprocess
import sys
from http.cookiejar import CookieJar
from urllib.error import HTTPError
from urllib.parse import parse_qs, urlsplit
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

import psutil
import pytest
from distributed import Client, Security, get_client, get_worker, worker_client
from distributed.comm import connect
from tornado.httpclient import HTTPClientError
from tornado.websocket import websocket_connect

import gpuflow
from gpuflow.errors import GpuflowWarning
from gpuflow.launch.credentials import security_in_memory
from tests.clusters import TIMEOUT_S, attached, host_client

PAGES = ("/", "/status", "/gpuflow", "/gpuflow/state", "/metrics", "/json/counts.json", "/tasks", "/health")


@pytest.fixture(scope="module")
def client():
    with host_client(processes=True, dashboard_address="127.0.0.1:0") as client:
        yield client


def token_in(link):
    (token,) = parse_qs(urlsplit(link).query)["token"]
    return token


def status_of(url, cookies=None, **headers):
    try:
        opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(cookies))
        with opener.open(Request(url, headers=headers), timeout=TIMEOUT_S) as reply:
            return reply.status
    except HTTPError as error:
        return error.code


async def ask_identity(address, security):
    comm = await connect(address, timeout=1, **security.get_connection_args("client"))
    try:
        await comm.write({"op": "identity"})
        return await comm.read()
    finally:
        comm.abort()


def test_the_scheduler_the_nanny_and_the_worker_answer_only_to_the_key(client):
    (worker,) = client.cluster.scheduler.workers.values()
    own, other = client.cluster.security, security_in_memory()
    other.tls_ca_file = own.tls_ca_file  # so that it is the server that refuses
    for address in (client.scheduler.address, worker.nanny, worker.address):
        assert address.startswith("tls://127.0.0.1:")
        for url, security in ((address, other), (address.replace("tls:", "tcp:"), Security())):
            with pytest.raises(OSError):
                asyncio.run(ask_identity(url, security))
    assert client.sync(ask_identity, worker.address, own)["type"] == "Worker"


def test_no_other_port_is_open_and_the_key_is_not_on_show(client):
    (worker,) = client.cluster.scheduler.workers.values()
    process = psutil.Process(client.submit(lambda: psutil.Process().pid).result(TIMEOUT_S))
    ports = {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}
    assert ports == {urlsplit(worker.address).port, worker.services["dashboard"]}
    shown = " ".join([*process.cmdline(), *process.environ().values()])
    assert client.cluster.security.tls_worker_key.splitlines()[1] not in shown
    assert token_in(client.dashboard_link) not in shown


def test_pages_need_the_token_in_the_link(client, store):
    link, cookies = client.dashboard_link, CookieJar()
    token, site = token_in(link), f"http://{urlsplit(link).netloc}"
    with attached(client, store):
        for page in PAGES:
            assert [status_of(f"{site}{page}{query}") for query in ("", "?token=", "?token=%ff")] == [403] * 3
            assert status_of(site + page, Cookie="gpuflow-token-1=wrong", Authorization="Bearer \xe9") == 403
            assert status_of(f"{site}{page}?token={token}") == 200
        assert status_of(f"{site}/metrics", Authorization=f"Bearer {token}") == 200
        assert status_of(link, cookies) == 200
        assert {status_of(site + page, cookies) for page in PAGES} == {200}
    (worker,) = client.cluster.scheduler.workers.values()
    metrics = f"http://127.0.0.1:{worker.services['dashboard']}/metrics"
    assert (status_of(metrics), status_of(f"{metrics}?token={token}")) == (403, 200)


def test_the_live_page_needs_it_before_and_after_a_run(store):
    with host_client(dashboard_address="127.0.0.1:0") as client:
        token, site = token_in(client.dashboard_link), f"http://{urlsplit(client.dashboard_link).netloc}"
        for _ in ("before", "after"):
            for page in ("/gpuflow", "/gpuflow/state"):
                assert (status_of(site + page), status_of(f"{site}{page}?token={token}")) == (403, 200)
            assert status_of(f"{site}/gpuflow/news") == 403
            with attached(client, store):
                pass


def test_a_websocket_needs_it_too(client):
    async def open_and_close(query):
        url = f"ws://{urlsplit(client.dashboard_link).netloc}/eventstream{query}"
        (await websocket_connect(url, connect_timeout=TIMEOUT_S)).close()

    asyncio.run(open_and_close(f"?token={token_in(client.dashboard_link)}"))
    with pytest.raises(HTTPClientError, match="403"):
        asyncio.run(open_and_close(""))


def through_every_kind_of_client():
    with worker_client() as nested, Client(get_worker().scheduler.address, set_as_default=False) as own:
        return [each.submit(abs, -1, pure=False).result(TIMEOUT_S) for each in (nested, own, get_client())]


def test_the_clients_of_its_own_processes_find_the_key(client):
    with Client(client.scheduler.address, set_as_default=False) as second:
        assert second.submit(through_every_kind_of_client).result(TIMEOUT_S) == [1, 1, 1]


def test_another_process_does_not(client):
    code = f"import distributed; distributed.Client({client.scheduler.address!r}, timeout=1)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode and "TLS" in done.stderr


def test_each_cluster_has_a_new_key_unless_it_is_given_one(client):
    given = security_in_memory()
    with host_client() as fresh, host_client(security=given) as second:
        assert second.cluster.security is given
        assert len({token_in(each.dashboard_link) for each in (client, fresh, second)}) == 3


def test_a_protocol_that_has_no_key_gets_a_warning():
    options = {"backend": "host", "processes": False, "dashboard_address": None, "protocol": "tcp"}
    with pytest.warns(GpuflowWarning, match="tcp has no auth"), gpuflow.local_cluster(0, **options) as cluster:
        assert cluster.scheduler_address.startswith("tcp://127.0.0.1:")
