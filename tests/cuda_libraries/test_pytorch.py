"""What the real PyTorch keeps for its whole process: its generators, and its allocator's lock."""

import os

import pytest

from gpuflow.devices import Effort
from tests.clusters import wait_until
from tests.cuda_libraries.libraries import BLOCK_BYTES, NEEDS, allocate
from tests.devices.lab import MB, TIMEOUT_S
from tests.devices.test_driver_meter import Gate

pytestmark = [NEEDS["pytorch"], pytest.mark.own_process]


def test_a_task_that_seeds_or_draws_needs_its_process_though_it_takes_no_memory(cuda):
    cuda.open()

    def needs_process(call):
        return cuda.measure(lambda: call(__import__("torch")), 100 * MB, has_slot=True)[1].is_per_process

    assert needs_process(lambda torch: torch.manual_seed(1))
    assert needs_process(lambda torch: torch.manual_seed(2))
    assert needs_process(lambda torch: torch.rand(1))
    assert not needs_process(lambda torch: torch.ones(1))


def test_the_worker_can_drop_a_tensor_while_an_allocation_waits_under_pytorchs_lock(cuda):
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    backend = cuda.open()

    def block_and_drop():
        gate, (stored, _) = Gate(), cuda.measure(lambda: allocate("pytorch", 100 * MB)[0], has_slot=True)
        backend.adopt(stored)
        meter, future = cuda.start(lambda: allocate("pytorch", 300 * MB)[1], 0, gate, has_slot=True)
        wait_until(lambda: gate.asked)
        del stored
        backend.release_caches(Effort.POOLS)
        return gate, meter, future

    gate, meter, future = block_and_drop()
    gate.answer(meter, 400 * MB)
    assert future.result(TIMEOUT_S) and not meter.close().peak_is_lower_bound
    assert backend.resident_bytes() < BLOCK_BYTES

    gate, meter, future = block_and_drop()
    backend.release_caches(Effort.EVERYTHING)  # it cannot free the tensor, so only overflow ends the wait
    gate.overflow_from_now_on()
    assert future.result(TIMEOUT_S) and meter.close().overflow_bytes >= 300 * MB
    assert backend.resident_bytes() < BLOCK_BYTES
