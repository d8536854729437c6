import os
import signal
import subprocess
import sys
import textwrap

import pytest
from click.testing import CliRunner

from gpuflow.cli import main
from tests.clusters import MB, TIMEOUT_S, gpuflow_command, rows, wait_until
from tests.launch.test_keys import status_of

OPTIONS = ("run", "--backend", "host")


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "my script.py"
        path.write_text(textwrap.dedent(text))
        return path

    return write


def outcomes(store):
    return [row["extra"]["outcome"] for row in rows(store, "events", event="run_ended")]


def test_a_plain_script_gets_a_cluster_its_arguments_and_a_summary(script, tmp_path):
    (tmp_path / "beside.py").write_text("def double(x): return 2 * x\n")
    path = script("""
        import os, sys, dask, numpy, psutil, beside
        os.chdir("/")
        def measure(n): return numpy.ones(n, "u1").nbytes
        print(sys.argv[1:], __name__, dask.delayed(beside.double)(dask.delayed(measure)(5_000_000)).compute())
        family = [psutil.Process(), *psutil.Process().children()]
        print({c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"})
    """)
    done = gpuflow_command(*OPTIONS, "--capacity", "50MB", path, "--store", "its own", cwd=tmp_path)
    assert done.stdout == "['--store', 'its own'] __main__ 10000000\n{'127.0.0.1'}\n", done.stderr
    assert done.returncode == 0 and "2 finished" in done.stderr and "Traceback" not in done.stderr
    assert " including start-up, " in done.stderr and "could not estimate" not in done.stderr
    store = tmp_path / "gpuflow-store"
    assert rows(store, "events", event="launched")[0]["extra"]["script_s"] > 0
    assert rows(store, function="measure")[0]["peak_bytes"] == pytest.approx(5 * MB, rel=0.01)
    assert [(row["name"], len(row["script_hash"])) for row in rows(store, "runs")] == [("my script", 64)]


def test_a_scripts_own_cluster_is_attached_to_and_its_error_shown(script, store):
    path = script("""
        from distributed import Client
        with Client(processes=False, n_workers=2, dashboard_address="127.0.0.1:0") as client:
            client.submit(int, "x").result()
    """)
    done = gpuflow_command(*OPTIONS, "--store", store, path)
    assert done.returncode == 1 and "ValueError: invalid literal" in done.stderr and "1 failed" in done.stderr
    assert (len(rows(store, "devices")), outcomes(store)) == (2, ["error"])


def test_a_script_that_attaches_itself_takes_over(script, store, tmp_path):
    path = script("""
        import sys, gpuflow
        from distributed import Client
        client = Client(processes=False, dashboard_address="127.0.0.1:0")
        with gpuflow.attach(client, sys.argv[1]):
            client.submit(abs, -1).result()
        sys.exit(7)
    """)
    done = gpuflow_command(*OPTIONS, path, store, cwd=tmp_path)
    assert done.returncode == 7 and "1 finished" in done.stderr
    assert len(rows(store)) == 1


def test_second_clients_threads_and_forks_behave_as_under_python(script, store):
    path = script("""
        import multiprocessing, threading, time
        from distributed import Client, LocalCluster
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, [600])
        cluster = LocalCluster(processes=False, dashboard_address="127.0.0.1:0")
        first, second = Client(cluster), Client(cluster)
        first.close()
        threading.Timer(0.5, lambda: print(second.submit(abs, -1).result())).start()
    """)
    done = gpuflow_command(*OPTIONS, "--store", store, path)
    assert (done.returncode, done.stdout, len(rows(store))) == (0, "1\n", 1), done.stderr
    assert "Traceback" not in done.stderr


def test_an_asynchronous_script_is_attached_to(script, store):
    path = script("""
        import asyncio, distributed
        async def main():
            async with distributed.Client(processes=False, dashboard_address="127.0.0.1:0", asynchronous=True) as c:
                await c.submit(abs, -1)
        asyncio.run(main())
    """)
    done = gpuflow_command(*OPTIONS, "--store", store, path)
    assert done.returncode == 0 and "1 finished" in done.stderr, done.stderr
    assert outcomes(store) == ["ok"]


def test_sigterm_seals_the_store(script, store, keyless_client):
    path = script("""
        import time, distributed
        distributed.get_client().submit(abs, -1).result()
        time.sleep(600)
    """)
    environment = {**os.environ, "DASK_SCHEDULER_ADDRESS": keyless_client.scheduler.address}
    store.mkdir()
    command = [sys.executable, "-m", "gpuflow", *OPTIONS, "--store", store, path]
    with subprocess.Popen(command, env=environment) as process:
        try:
            wait_until(lambda: (store / "v1").exists() and rows(store))
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(TIMEOUT_S) == 128 + signal.SIGTERM
    assert outcomes(store) == ["interrupted"]


def test_an_interrupted_compute_prints_no_traceback_for_each_task(script, store):
    path = script("""
        import time, dask
        dask.compute([dask.delayed(time.sleep)(0.5) for _ in range(500)])
    """)
    command = [sys.executable, "-m", "gpuflow", *OPTIONS, "--workers-per-device", "1", "--store", store, path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: (store / "v1").exists() and rows(store))
        finally:
            process.send_signal(signal.SIGTERM)
        _, printed = process.communicate(timeout=TIMEOUT_S)
    assert process.returncode == 128 + signal.SIGTERM and "AllExit" not in printed


STUCK = """
    import pathlib, threading, time, dask, distributed
    def stay(name):
        pathlib.Path(name).touch()
        time.sleep(600)
    def compute(): dask.compute([dask.delayed(stay)("began") for _ in range(20)])
    if __name__ == "__main__":
"""


@pytest.mark.parametrize(
    ("options", "body", "send"),
    [
        ((), "compute()", os.kill),
        (("--devices", "2"), "compute()", os.kill),
        (("--devices", "2"), "compute()", os.killpg),
        ((), "with distributed.Client(processes=False, dashboard_address='127.0.0.1:0'): compute()", os.kill),
        ((), "threading.Thread(target=compute).start()", os.kill),
    ],
    ids=["in its process", "in others", "sent to its workers too", "on its own cluster", "in a thread"],
)
def test_sigterm_waits_for_no_task_and_the_summary_tells_of_it(script, store, tmp_path, options, body, send):
    command = [sys.executable, "-m", "gpuflow", *OPTIONS, *options, "--store", store, script(f"{STUCK}        {body}")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path, process_group=0) as process:
        try:
            wait_until((tmp_path / "began").exists)
        finally:
            send(process.pid, signal.SIGTERM)
        _, printed = process.communicate(timeout=TIMEOUT_S)
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in printed, printed
    assert printed.count("interrupted by SIGTERM") == 1 and outcomes(store) == ["interrupted"]


def test_the_address_that_it_prints_opens_the_live_page(script, store):
    path = script("import sys, dask; dask.delayed(abs)(-1).compute(); sys.stdin.read()")
    command = [sys.executable, "-m", "gpuflow", *OPTIONS, "--store", store, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        address = next(line.split()[-1] for line in process.stderr if "live page" in line)
        assert (status_of(address), status_of(address.partition("?")[0])) == (200, 403)
        process.communicate("", TIMEOUT_S)


def test_a_file_that_gets_the_token_is_made_private(script, store, tmp_path):
    path, log = script("import dask; dask.delayed(abs)(-1).compute()"), tmp_path / "log"
    with log.open("w") as stderr:
        log.chmod(0o644)
        command = [sys.executable, "-m", "gpuflow", *OPTIONS, "--store", store, path]
        subprocess.run(command, stderr=stderr, timeout=TIMEOUT_S, check=True)
    assert "?token=" in log.read_text() and log.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("devices", ["0", "-1", "some", "1.5", ""])
def test_devices_is_a_count_or_all(devices):
    result = CliRunner().invoke(main, ["run", "--devices", devices, "script.py"])
    assert result.exit_code == 2 and "nor `all`" in result.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "cannot read the script absent.py: No such file"),
        (["python3", "fine.py"], "name the script alone"),
        (["."], "Is a directory"),
        (["broken.py"], "broken.py is not a Python script"),
        (["--capacity", "lots", "fine.py"], "capacity must be a size"),
        (["--store", "fine.py/store", "fine.py"], "Not a directory"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fine.py").write_text("raise SystemExit('ran')")
    (tmp_path / "broken.py").write_bytes(b"\xff def")
    result = CliRunner().invoke(main, [*OPTIONS, *arguments])
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and cause in line


@pytest.mark.parametrize(("text", "is_warned"), [("pass", True), ("own_options = ['--mode']", False)])
def test_an_option_of_ours_after_the_script_gets_a_warning(script, tmp_path, text, is_warned):
    done = gpuflow_command("run", "--quiet", script(text), "--mode=record", cwd=tmp_path)
    warning = "Warning: --mode goes to my script.py; gpuflow's own options go before the script's name\n"
    assert (done.returncode, done.stderr) == (0, warning if is_warned else "")


def test_the_options_size_the_cluster_and_name_the_run(script, store):
    path = script("import distributed; print(list(distributed.get_client().nthreads().values()))")
    done = gpuflow_command(*OPTIONS, "--store", store, "--devices", 2, "--threads", 3, "--name", "mine", path)
    assert done.stdout == "[3, 3]\n", done.stderr
    assert [row["name"] for row in rows(store, "runs")] == ["mine"]


@pytest.mark.parametrize(("typed", "meant"), [("shwo", "show"), ("script.py", "run script.py")])
def test_a_mistaken_command_gets_a_suggestion(typed, meant):
    result = CliRunner().invoke(main, [typed])
    assert result.exit_code == 2 and f"Did you mean {meant!r}?" in result.output


def test_a_missing_gpu_is_an_error_and_no_fallback(script, tmp_path):
    path = script("import dask; print(dask.delayed(abs)(-1).compute())")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = gpuflow_command("run", "--backend", "cuda", path, cwd=tmp_path, env=environment)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines() == [
        "Error: the cuda backend needs a GPU, and none is visible; `gpuflow doctor` says more"
    ]


def test_the_summary_marks_a_peak_that_was_cut_short(script, tmp_path):
    path = script("import dask, numpy; dask.delayed(numpy.ones)(60_000_000, 'u1').compute()")
    done = gpuflow_command(*OPTIONS, "--capacity", "50MB", "--workers-per-device", "1", path, cwd=tmp_path)
    assert done.returncode == 1 and "DoesNotFit" in done.stderr and "≥ 60 MB" in done.stderr


def test_with_worker_processes_the_scripts_own_pool_still_finds_its_functions(script, store):
    path = script("""
        import multiprocessing, dask
        def double(x): return 2 * x
        print("top", __name__, flush=True)
        if __name__ == "__main__":
            first = dask.delayed(double)(1).compute()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply_async(double, [first]).get(90))
    """)
    done = gpuflow_command(*OPTIONS, "--store", store, "--devices", 1, "--quiet", path)
    assert done.stdout.splitlines() == ["top __main__", "top __mp_main__", "4"], done.stderr
