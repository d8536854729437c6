"""Programs that take two whole GPUs, on clusters of fake ones."""

import sys
from contextlib import ExitStack

import pytest

import gpuflow
from gpuflow.errors import ClusterError
from tests.clusters import MB, TIMEOUT_S, ask, host_client, wait_until
from tests.cuda.clusters import LOOPBACK, attached, capacities, process
from tests.fake_gpu import Machine, card, uuid_of

#: Writes the GPUs that it was given to the first file, and ends once the second is there.
PROGRAM = """
import os, pathlib, sys, time
given, may_end = map(pathlib.Path, sys.argv[1:])
given.with_suffix(".new").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
given.with_suffix(".new").replace(given)
while not may_end.exists():
    time.sleep(0.02)
"""


class Node:
    """Its workers join one after another, so that the first would be the first choice."""

    def __init__(self, client, stack):
        self._client, self._stack = client, stack

    def add_worker(self, machine, visible, **variables):
        count = len(capacities(self._client))
        command = ["distributed.cli.dask_worker", self._client.scheduler.address, *LOOPBACK, "--no-nanny"]
        variables |= {"CUDA_VISIBLE_DEVICES": visible, "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
        worker = process([*command, "--nthreads", "2"], machine.environment(**variables), machine.folder)
        child = self._stack.enter_context(worker)
        wait_until(lambda: len(capacities(self._client)) > count)
        return child

    def two_gpus(self):
        program = gpuflow.command(["printenv", "CUDA_VISIBLE_DEVICES"], devices=2)
        return set(self._client.compute(program).result(TIMEOUT_S).stdout.strip().split(","))


@pytest.fixture
def cluster(store):
    with host_client(n_workers=0) as client, ExitStack() as stack, attached(client, store, driver_meter=False):
        yield client, Node(client, stack)


def test_they_are_whole_cards_of_one_job_that_the_launching_worker_can_open(cluster, tmp_path):
    _, node = cluster
    cards = [card(0, instances=(300 * MB,)), *map(card, range(1, 5))]
    machine = Machine.create(tmp_path / "machine", *cards)
    confined = Machine.create(tmp_path / "step", *({**each, "forbidden": each is not cards[2]} for each in cards))
    node.add_worker(machine, uuid_of(0, "MIG"), SLURM_JOB_ID="1")
    node.add_worker(machine, "1", SLURM_JOB_ID="2")
    node.add_worker(confined, "0", SLURM_JOB_ID="1")
    node.add_worker(machine, "3", SLURM_JOB_ID="1")
    with pytest.raises(ClusterError, match=r"the most is 1 \(MIG instances.*separate jobs"):
        node.two_gpus()

    node.add_worker(machine, "4,3", SLURM_JOB_ID="1")
    assert node.two_gpus() == {uuid_of(3), uuid_of(4)}


def test_the_second_gpu_stays_leased_when_its_worker_is_replaced(cluster, tmp_path):
    client, node = cluster
    machine = Machine.create(tmp_path / "machine", card(0), card(1))
    workers = {uuid_of(number): node.add_worker(machine, uuid_of(number)) for number in (0, 1)}
    given, may_end = tmp_path / "given", tmp_path / "may-end"
    program = client.compute(gpuflow.command([sys.executable, "-c", PROGRAM, given, may_end], devices=2))
    try:
        wait_until(given.exists)
        _, second = given.read_text().split(",")
        workers[second].kill()
        wait_until(lambda: second not in capacities(client))
        node.add_worker(machine, second)
        other = client.compute(gpuflow.command(["test", "-e", may_end]))
        wait_until(
            lambda: ask(client, lambda plugin: any(task.wait_reason for task, _ in plugin.placement.pending.heads()))
        )
    finally:
        may_end.touch()
    assert program.result(TIMEOUT_S).returncode == other.result(TIMEOUT_S).returncode == 0
