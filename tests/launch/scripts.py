"""Scripts for `gpuflow launch`, and what must hold after it, under a real Slurm and under a stand-in."""

import json
import socket
import ssl

import duckdb
import pytest

SUM = """
import sys
import dask.array as da
from neighbour import double

print("sum", da.ones(1000, chunks=250).map_blocks(double).sum().compute())
sys.exit(int(sys.argv[2]))
"""

ENDLESS = """
import os
from distributed import Client
import gpuflow

client = Client()
client.gather(client.map(abs, range(5)))
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
gpuflow.command(["sh", "-c", "setsid sleep 600 & echo $! >> pids; echo $$ >> pids; wait"]).compute()
"""

GROW = """
import json
from distributed import Client
from tests.launch.gpu_scenarios import described, train_on

client = Client()
train_on(client, 2)
with open("workers.json", "w") as file:
    json.dump(described(client), file)
"""


def write_scripts(folder):
    (folder / "code").mkdir()
    (folder / "code" / "neighbour.py").write_text("def double(x):\n    return 2 * x\n")
    (folder / "code" / "sum.py").write_text(SUM)
    (folder / "code" / "endless.py").write_text(ENDLESS)


def query(store, table, columns):
    """With no help from gpuflow."""
    with duckdb.connect() as connection:
        files = f"{store}/v1/{table}/*.parquet"
        return connection.execute(f"select {columns} from read_parquet(?)", [files]).fetchall()


def outcomes(store):
    events = query(store, "events", "time, event, extra")
    return [
        json.loads(extra)["outcome"] for _, event, extra in sorted(events, key=lambda e: e[0]) if event == "run_ended"
    ]


def assert_key_is_private(folder):
    (keys,) = folder.glob(".gpuflow-tls-*")
    assert {path.name: path.stat().st_mode & 0o777 for path in (keys, *keys.iterdir())} == {
        keys.name: 0o700,
        "key.pem": 0o600,
        "certificate.pem": 0o600,
    }


def assert_wants_a_certificate(address):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # From 1.3 on, the refusal comes after the handshake.
    with socket.create_connection(address, timeout=60) as plain, pytest.raises((ssl.SSLError, ConnectionError)) as end:
        context.wrap_socket(plain).close()
    assert "WRONG_VERSION_NUMBER" not in str(end.value), "it answered in plain text"
