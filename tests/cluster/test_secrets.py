"""A value that its name gives away as secret, in a real run, is in nothing that gpuflow writes or shows."""

import json
import os
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from distributed import Event, wait

import gpuflow
from gpuflow.cluster.requests import snapshot_of_run
from gpuflow.records import SCHEMAS
from tests.clusters import TIMEOUT_S, ask, attached, host_client, results, rows, wait_until

MARK = "m4deup"


def everything_in(store):
    journals = b""
    for path in (store / "journal").iterdir():
        with suppress(FileNotFoundError):  # sealed meanwhile
            journals += path.read_bytes()
    return repr([rows(store, table) for table in SCHEMAS]) + journals.decode("latin-1")


def fail_with(*texts, **_):
    raise OSError(f"refused {texts}")


def test_arguments_reach_no_key_feature_kind_path_error_or_warning(client, store, tmp_path):
    def fetch(target, label, storage_options):
        Path(target).write_text("x")
        Event("may end").wait(TIMEOUT_S)
        return label

    def login(name, password):
        raise OSError(f"{password} is wrong for {name}")

    nested, by_option = f"{MARK}-nested", f"{MARK}-option"
    fetch.__name__ = f"fetch_{nested}"
    options = {"client_kwargs": {"aws_secret_access_key": nested}}
    with attached(client, store) as run, warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        fetched = client.submit(fetch, str(tmp_path / f"{nested}.txt"), nested, options, key=f"fetch-{nested}")
        wait_until(lambda: ask(client, lambda plugin: any(plugin.recorder.running.values())))
        run.flush()
        while_running = everything_in(store)
        Event("may end").set()
        failed = [
            client.submit(fail_with, fetched),
            client.submit(login, "alice", "qwerty"),
            client.submit(subprocess.run, [sys.executable, "-c", "exit(1)", "--token", by_option], check=True),
            client.compute(gpuflow.command(["sh", "-c", 'echo "$1" >&2; exit 1', "--api-key", f"{MARK}-program"])),
        ]
        wait(failed, TIMEOUT_S)
        ask(client, lambda plugin: plugin.warn(f"something about {nested}"))
        wait_until(lambda: any("something about" in str(each.message) for each in shown))
        live = json.dumps(client.run_on_scheduler(snapshot_of_run))
        assert results([fetched]) == [nested]
    seen = while_running + everything_in(store) + live + repr([str(each.message) for each in shown])
    assert MARK not in seen and "qwerty" not in seen
    assert "fetch-***" in while_running and "*** is wrong for alice" in seen and "***.txt" in seen


def test_the_environments_of_client_scheduler_and_workers_stay_out(store, monkeypatch):
    def leak_own():
        raise OSError(f"refused {os.environ['LATER_TOKEN']}")

    with host_client(processes=True) as client:
        client.run(lambda: os.environ.update(WORKER_PASSWORD=f"{MARK}-worker"))
        monkeypatch.setenv("CLIENT_SECRET", f"{MARK}-client")
        with attached(client, store):
            client.run(lambda: os.environ.update(LATER_TOKEN=f"{MARK}-later"))
            monkeypatch.setenv("SCHEDULER_API_KEY", f"{MARK}-scheduler")
            futures = [client.submit(fail_with, f"{MARK}-{whose}") for whose in ("worker", "client", "scheduler")]
            futures += [client.submit(leak_own), client.submit(len, client.submit(os.getenv, "LATER_TOKEN"))]
            wait(futures, TIMEOUT_S)
            with pytest.raises(OSError, match=f"{MARK}-later"):
                results(futures[3:])
    assert len(rows(store)) == 6 and MARK not in everything_in(store)
