"""The driver meter, through the driver's own API. tests/cuda_libraries has the real libraries."""

import ctypes
import os
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuflow.devices import Effort, LimitAction
from gpuflow.devices.driver.accounts import DriverAccount, loaded_meter
from gpuflow.records import MemoryScope
from tests.clusters import wait_until
from tests.devices.lab import MB, TIMEOUT_S, about
from tests.fake_gpu import CONTEXT_BYTES, card, driver, uuid_of

BLOCK = 32 * 2**20


def take(size_bytes):
    driver.use_device()
    return driver.allocate(size_bytes)


def use(size_bytes):
    driver.free(take(size_bytes))


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result(TIMEOUT_S)


class Gate:
    """Keeps each request until the test answers it."""

    def __init__(self):
        self.asked, self._answers, self._overflows = [], [], False

    def __call__(self, total_bytes):
        self.asked.append(total_bytes)
        wait_until(lambda: self._answers or self._overflows)
        return LimitAction.OVERFLOW if self._overflows else self._answers.pop()

    def overflow_from_now_on(self):
        self._overflows = True

    def answer(self, meter, limit_bytes=None):
        wait_until(lambda: self.asked)
        if limit_bytes:
            meter.set_limit(limit_bytes)
        asked_bytes = self.asked.pop()
        self._answers.append(LimitAction.RETRY if limit_bytes else LimitAction.REFUSE)
        return asked_bytes


def _found(name, *arguments, **how):
    return driver.fetch(driver.entry_point(name, **how), *arguments)


def _free_mapped(handle):
    address = driver.map_physical(handle, BLOCK)
    driver.call("cuMemRelease", handle)
    driver.call("cuMemUnmap", address, BLOCK)


WAYS = {
    "plain": (lambda: driver.allocate(BLOCK), driver.free),
    "looked up": (lambda: _found("cuMemAlloc", BLOCK), lambda at: driver.call(driver.entry_point("cuMemFree"), at)),
    "pitched": (
        lambda: _found("cuMemAllocPitch", ctypes.byref(ctypes.c_uint64()), 4000, BLOCK // 4096, 4),
        driver.free,
    ),
    "managed": (lambda: _found("cuMemAllocManaged", BLOCK, 1), driver.free),
    "stream-ordered": (lambda: driver.allocate_async(BLOCK), driver.free_async),
    "stream-ordered, freed at once": (lambda: driver.allocate_async(BLOCK), driver.free),
    "own pool": (lambda: driver.allocate_async(BLOCK, pool=driver.create_pool()), driver.free_async),
    "per-thread stream": (
        lambda: _found("cuMemAllocAsync", BLOCK, 0, per_thread=True),
        lambda at: driver.call(driver.entry_point("cuMemFreeAsync", per_thread=True), at, 0),
    ),
    "virtual": (lambda: driver.create_physical(BLOCK), _free_mapped),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_allocate_waits_at_the_limit_and_is_counted_until_it_is_freed(cuda, way):
    backend, gate, (allocate, free) = cuda.open(), Gate(), WAYS[way]

    def task():
        driver.use_device()
        for block in [allocate(), allocate()]:
            free(block)

    meter, future = cuda.start(task, BLOCK, gate, has_slot=True)
    wait_until(lambda: gate.asked)
    assert (meter.live_bytes, future.done()) == (BLOCK, False)
    assert gate.answer(meter, 2 * BLOCK) == 2 * BLOCK
    future.result(TIMEOUT_S)
    measured = meter.close()
    assert (measured.peak_bytes, measured.peak_method, measured.is_per_process) == (2 * BLOCK, "driver_meter", True)
    assert not measured.peak_is_lower_bound
    assert backend.resident_bytes() == backend.read().held_bytes == 0


@pytest.mark.parametrize(("version", "arguments"), [(3020, [0, 0]), (11040, [None, 0, 0, 0]), (12050, [None, 0, 0])])
def test_the_contexts_that_a_task_makes_are_part_of_its_peak(cuda, version, arguments):
    backend, gate = cuda.open(), Gate()
    context_bytes = backend.device.context_bytes

    def task():
        driver.use_device()
        contexts = [driver.fetch(driver.entry_point("cuCtxCreate", version), *arguments) for _ in range(2)]
        driver.allocate(BLOCK)
        driver.call("cuCtxDestroy_v2", contexts[1])
        driver.call("cuCtxPopCurrent_v2", None)
        return contexts[0]

    meter, future = cuda.start(task, context_bytes, gate, has_slot=True)
    assert gate.answer(meter, 2 * context_bytes + BLOCK) == 2 * context_bytes
    kept = future.result(TIMEOUT_S)
    assert meter.close().peak_bytes == 2 * context_bytes + BLOCK
    assert backend.resident_bytes() == context_bytes
    driver.call("cuCtxDestroy_v2", kept)
    assert backend.resident_bytes() == backend.read().held_bytes == 0


def test_a_refusal_is_the_drivers_own_error_and_the_task_may_go_on(cuda):
    cuda.open()

    def task():
        with pytest.raises(driver.DriverError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            take(2 * BLOCK)
        use(BLOCK)

    _, measured = cuda.measure(task, BLOCK)
    assert (measured.peak_bytes, measured.peak_is_lower_bound) == (BLOCK, True)


def test_functions_that_are_not_metered_are_the_drivers_own(cuda):
    assert loaded_meter()
    real = ctypes.CDLL("libgpuflow-driver.so")
    for name, is_drivers in (("cuLaunchKernel", True), ("cuMemcpyAsync", True), ("cuMemAlloc_v2", False)):
        ours, theirs = (ctypes.cast(getattr(each, name), ctypes.c_void_p).value for each in (driver.library(), real))
        assert (ours == theirs) is is_drivers


def test_virtual_memory_counts_until_it_is_both_unmapped_and_released(cuda):
    backend = cuda.open()
    driver.use_device()
    handle = driver.create_physical(BLOCK)
    address = driver.map_physical(handle, BLOCK)
    driver.call("cuMemRelease", handle)
    again = driver.fetch("cuMemRetainAllocationHandle", address)
    driver.call("cuMemUnmap", address, BLOCK)
    assert backend.resident_bytes() == BLOCK
    driver.call("cuMemRelease", again)
    driver.create_physical(BLOCK, on_host=True)
    assert backend.resident_bytes() == 0


def test_a_pool_of_pinned_ram_is_no_part_of_the_lease_or_the_capacity(fake):
    backend = fake.open()
    driver.use_device()
    _, measured = fake.measure(lambda: driver.allocate_async(BLOCK, pool=driver.create_pool(on_host=True)), 0)
    assert measured.peak_bytes == backend.read().held_bytes == 0


def test_a_contexts_end_frees_its_blocks(fake):
    backend = fake.open()
    take(BLOCK)
    assert backend.resident_bytes() == BLOCK
    driver.call("cuDevicePrimaryCtxReset_v2", 0)
    assert backend.resident_bytes() == 0


def test_memory_on_another_gpu_is_no_part_of_the_lease(fake):
    fake.machine.reset(card(0), card(1))
    backend = fake.open()

    def task():
        driver.use_device(1)
        driver.allocate(BLOCK)
        driver.use_device(0)

    assert fake.measure(task, 0)[1].peak_bytes == backend.read().held_bytes == 0


def test_what_a_task_leaves_is_resident_until_any_thread_frees_it(cuda):
    backend = cuda.open()
    address, _ = cuda.measure(lambda: take(BLOCK))
    assert backend.resident_bytes() == BLOCK
    assert cuda.measure(lambda: (driver.use_device(), driver.free(address)))[1].peak_bytes == 0
    assert backend.resident_bytes() == 0


def test_cupy_and_the_driver_share_one_limit(cuda):
    cuda.open()

    def task(first, second):
        kept = first(2 * BLOCK)
        with pytest.raises((MemoryError, driver.DriverError)):
            second(2 * BLOCK)
        return kept, second(BLOCK)

    for order in ((cuda.empty, take), (take, cuda.empty)):
        assert cuda.measure(lambda order=order: task(*order), 3 * BLOCK)[1].peak_bytes == 3 * BLOCK


def test_cupys_pool_is_emptied_before_the_driver_asks_for_more(cuda):
    backend = cuda.open()

    def task():
        cuda.empty(2 * BLOCK)
        use(2 * BLOCK)
        return backend.read().held_bytes

    held_bytes, measured = cuda.measure(task, 2 * BLOCK)
    assert (held_bytes, measured.peak_bytes) == (0, 2 * BLOCK)


def test_a_card_that_is_full_of_cupys_cache_is_emptied_for_a_librarys_handle(fake):
    fake.open()
    fake.measure(lambda: fake.empty(970 * MB).nbytes)
    _, measured = fake.measure(lambda: (fake.empty(MB), take(BLOCK)), 2 * BLOCK)
    # As with a cuBLAS handle, this does not make its kind need a process to itself.
    assert (measured.peak_bytes, measured.is_per_process) == (about(BLOCK + MB), False)


def test_a_card_that_is_full_of_cupys_cache_is_emptied_for_what_the_worker_unspills(fake):
    backend = fake.open()
    fake.measure(lambda: fake.empty(970 * MB).nbytes)
    in_thread(lambda: (backend.exempt_thread(), take(BLOCK)))
    assert backend.resident_bytes() == BLOCK


@pytest.mark.parametrize("library", ["driver", "cupy"])
def test_a_tasks_own_threads_wait_at_its_limit_and_its_neighbour_is_not_charged(cuda, library):
    cuda.open()
    gate, allocate = Gate(), use if library == "driver" else lambda size_bytes: cuda.empty(size_bytes).nbytes
    may_go = threading.Event()
    meter, future = cuda.start(
        lambda: may_go.wait(TIMEOUT_S) and in_thread(lambda: allocate(BLOCK)), 0, gate, has_slot=True
    )
    neighbour, end = cuda.hold(lambda: cuda.empty(MB).nbytes, 2 * MB)
    may_go.set()
    assert gate.answer(meter, BLOCK) == BLOCK
    future.result(TIMEOUT_S)
    end()
    own, beside = meter.close(), neighbour.close()
    assert (own.peak_bytes, own.is_per_process, own.peak_is_lower_bound) == (BLOCK, True, False)
    assert (beside.peak_bytes, beside.is_per_process, beside.peak_is_lower_bound) == (about(MB), False, False)


def test_what_the_worker_receives_during_a_task_is_not_the_tasks(cuda):
    backend = cuda.open()
    meter, end = cuda.hold(lambda: use(BLOCK), BLOCK, has_slot=True)
    kept = in_thread(lambda: (backend.exempt_thread(), take(2 * BLOCK), cuda.empty(BLOCK)))
    assert (meter.live_bytes, backend.resident_bytes()) == (0, 3 * BLOCK)
    end()
    assert meter.close().peak_bytes == BLOCK and kept


def test_the_slot_goes_to_a_child_and_back_to_its_waiting_parent(cuda):
    cuda.open()

    def parent():
        in_thread(lambda: use(BLOCK))
        child = in_thread(lambda: cuda.measure(lambda: in_thread(lambda: use(4 * BLOCK)), 4 * BLOCK, has_slot=True)[1])
        in_thread(lambda: use(2 * BLOCK))
        return child

    child, measured = cuda.measure(parent, 2 * BLOCK, has_slot=True)
    assert (child.peak_bytes, child.peak_is_lower_bound, measured.peak_bytes) == (4 * BLOCK, False, 2 * BLOCK)


def test_a_task_that_may_have_drawn_on_anothers_cache_is_not_exact_and_never_zero(cuda):
    cuda.open()
    idle, end_idle = cuda.hold(has_slot=True)
    busy, end_busy = cuda.hold(lambda: use(BLOCK), has_slot=True)
    cuda.measure(lambda: use(BLOCK), has_slot=True)
    end_idle(), end_busy()
    assert idle.close().peak_bytes is None and busy.close().peak_is_lower_bound


def test_an_allocation_that_holds_the_gil_does_not_freeze_the_process(cuda):
    cuda.open()
    gate, allocate = Gate(), ctypes.PyDLL("libcuda.so.1").cuMemAlloc_v2

    def task():
        driver.use_device()
        return allocate(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(BLOCK))

    meter, future = cuda.start(task, 0, gate)
    gate.answer(meter, BLOCK)
    assert future.result(TIMEOUT_S) == 0


@pytest.mark.parametrize("is_working", [False, True])
def test_a_blocked_allocation_overflows_when_the_workers_loop_is_stuck_but_not_when_it_is_busy(fake, is_working):
    backend, gate, silence_s = fake.open(), Gate(), 0.5
    loaded_meter().silence_ns.value = int(silence_s * 1e9)
    backend.beat()
    meter, future = fake.start(lambda: take(BLOCK), 0, gate)
    if is_working:  # as when it spills a large result
        until_s = time.monotonic() + 2 * silence_s
        while time.monotonic() < until_s:
            pass
        gate.answer(meter, BLOCK)
        assert future.result(TIMEOUT_S)
    else:
        assert future.result(TIMEOUT_S)
        gate.answer(meter)
    assert meter.overflow_bytes == (0 if is_working else BLOCK)


def test_allocations_wait_again_only_once_a_stuck_loop_has_beaten(fake):
    backend, gate, silence_ns = fake.open(), Gate(), loaded_meter().silence_ns

    def task():
        take(BLOCK)
        silence_ns.value = 10 * TIMEOUT_S * 10**9
        take(BLOCK)
        backend.beat()
        take(BLOCK)

    silence_ns.value = 10**8
    backend.beat()
    meter, future = fake.start(task, 0, gate)
    in_thread(lambda: wait_until(lambda: meter.overflow_bytes == 2 * BLOCK))  # this thread is the loop, and must idle
    gate.answer(meter, BLOCK)
    future.result(TIMEOUT_S)
    assert (meter.live_bytes, meter.overflow_bytes) == (BLOCK, 2 * BLOCK)


def test_a_request_that_another_waiter_takes_back_is_made_again(fake):
    fake.open()
    account = DriverAccount.open(0, lambda _: setattr(account.page, "limit_bytes", BLOCK) or LimitAction.RETRY)
    with ThreadPoolExecutor(1, initializer=loaded_meter().bind_thread, initargs=[account.address]) as pool:
        with account._answering:  # the worker is slow to look
            future = pool.submit(take, BLOCK)
            wait_until(lambda: account.page.request_bytes)
            account.page.request_bytes = 0
        try:
            assert future.result(TIMEOUT_S)
        finally:
            account.close()


def test_nothing_that_gpuflow_does_would_spoil_a_tasks_graph_capture(fake):
    backend = fake.open()
    kept, _ = fake.measure(lambda: fake.empty(MB))
    in_thread(lambda: fake.measure(lambda: None))
    for call in (backend.read, lambda: backend.cached_bytes(is_shared=True), backend.release_caches):
        in_thread(call)
    assert kept.nbytes and fake.runtime.calls["unsafeForCaptures"] == 0


def test_a_task_that_outlives_its_run_is_resident_in_the_next(cuda):
    first = cuda.open()
    meter, end = cuda.hold(lambda: (cuda.empty(BLOCK), take(BLOCK)), has_slot=True)
    first.close()
    backend = cuda.open()
    assert backend.resident_bytes() == 2 * BLOCK and backend.cached_bytes(is_shared=True) < BLOCK
    result = end()
    meter.close()
    assert backend.resident_bytes() == 2 * BLOCK and result


def test_a_tasks_scope_shows_while_it_runs(cuda):
    cuda.open()
    for call, scope in ((lambda: cuda.empty(MB), MemoryScope.THREAD), (lambda: use(BLOCK), MemoryScope.PROCESS)):
        meter, end = cuda.hold(call, has_slot=True)
        assert meter.scope is scope
        end()


def test_cupys_cache_shows_at_once_and_is_not_resident(cuda):
    backend = cuda.open()
    cuda.measure(lambda: cuda.empty(4 * BLOCK).nbytes)
    assert (backend.resident_bytes(), backend.cached_bytes(is_shared=True)) == (0, about(4 * BLOCK))
    backend.release_caches(Effort.POOLS)
    assert backend.cached_bytes(is_shared=True) == 0


def test_gpuflow_makes_no_context_and_keeps_room_for_one(fake):
    backend = fake.open()
    fake.measure(lambda: None, 0, has_slot=True)
    backend.release_caches()
    before = backend.read()
    assert not driver.has_context()
    fake.measure(lambda: fake.empty(MB))
    after = backend.read()
    assert before.free_bytes + before.held_bytes == after.free_bytes + after.held_bytes == 1000 * MB - CONTEXT_BYTES


def program(*statements):
    code = "import os; from tests.fake_gpu import driver as d; d.use_device(); " + "; ".join(statements)
    return [sys.executable, "-c", code]


def start_program(backend, argv, limit_bytes, gate):
    """Returns its meter and its future."""
    meter, pool = backend.program_meter(limit_bytes, gate, [backend.device.device_id]), ThreadPoolExecutor(1)
    future = pool.submit(meter.run, lambda: subprocess.run(argv, env=meter.environment(os.environ), timeout=TIMEOUT_S))
    pool.shutdown(wait=False)
    return meter, future


def test_a_programs_whole_tree_shares_its_limit(cuda):
    backend, gate = cuda.open(), Gate()
    context_bytes, child = backend.device.context_bytes, program(f"d.allocate({2 * BLOCK})")
    parent = program(f"d.allocate({BLOCK})", f"import subprocess; subprocess.run({child!r}, check=True)")
    meter, future = start_program(backend, parent, context_bytes + BLOCK, gate)
    for wanted_bytes in (2 * context_bytes + BLOCK, 2 * context_bytes + 3 * BLOCK):
        assert gate.answer(meter, wanted_bytes) == wanted_bytes
    assert future.result(TIMEOUT_S).returncode == 0
    measured = meter.close()
    assert (measured.peak_bytes, measured.peak_method) == (3 * BLOCK, "driver_meter")


def test_a_program_that_makes_no_context_needs_no_lease(cuda):
    backend, asked = cuda.open(), []
    argv = [sys.executable, "-c", "from tests.fake_gpu import driver; assert not driver.has_context()"]
    meter, future = start_program(backend, argv, 0, lambda size: asked.append(size) or LimitAction.REFUSE)
    assert future.result(TIMEOUT_S).returncode == 0
    meter.sample([os.getpid()], None)
    assert (asked, meter.live_bytes, meter.peak_bytes, meter.set_limit(0)) == ([], 0, 0, 0)
    measured = meter.close()
    assert (measured.peak_bytes, measured.unmetered_bytes) == (0, None)


@pytest.mark.parametrize(
    "making",
    [
        "d.use_device()",
        "d.fetch(d.entry_point('cuDevicePrimaryCtxRetain'), 0)",
        "d.fetch(d.entry_point('cuCtxCreate', 3020), 0, 0)",
        "d.fetch(d.entry_point('cuCtxCreate', 11040), None, 0, 0, 0)",
        "d.fetch(d.entry_point('cuCtxCreate'), None, 0, 0)",
        "runtime.free(0)",
    ],
)
def test_a_program_on_an_empty_lease_waits_before_its_context_takes_memory(fake, making):
    backend, gate = fake.open(), Gate()
    code = f"from tests.fake_gpu import driver as d, runtime; d.call('cuInit', 0); {making}"
    meter, future = start_program(backend, [sys.executable, "-c", code], 0, gate)
    wait_until(lambda: gate.asked)
    assert (fake.machine.usage(), meter.live_bytes, meter.set_limit(0)) == ({}, 0, 0)
    assert gate.answer(meter, CONTEXT_BYTES) == CONTEXT_BYTES
    assert future.result(TIMEOUT_S).returncode == 0
    measured = meter.close()
    assert (measured.peak_bytes, measured.unmetered_bytes) == (0, CONTEXT_BYTES)


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)", "os.execvp('true', ['true'])"])
@pytest.mark.parametrize("limit_bytes", [None, BLOCK])
def test_what_a_dead_process_never_freed_is_written_off(cuda, ending, limit_bytes):
    backend, step = cuda.open(), shlex.join(program(f"d.allocate({BLOCK})", ending))
    limit_bytes = limit_bytes and limit_bytes + backend.device.context_bytes
    meter, future = start_program(backend, ["sh", "-c", f"{step}; {step}"], limit_bytes, lambda _: LimitAction.REFUSE)
    future.result(TIMEOUT_S)
    measured = meter.close()
    assert (measured.peak_bytes, measured.peak_is_lower_bound) == (BLOCK, False)


def test_a_program_with_several_gpus_is_not_held_to_the_limit_of_a_task_in_its_worker(fake):
    fake.machine.reset(card(0), card(1))
    backend = fake.open()
    task, end = fake.hold(limit_bytes=0)
    meter = backend.program_meter(None, lambda _: LimitAction.REFUSE, [uuid_of(0), uuid_of(1)])
    subprocess.run(program(f"d.allocate({BLOCK})"), env=meter.environment(os.environ), timeout=TIMEOUT_S, check=True)
    end()
    assert task.close().peak_bytes == 0


def test_a_process_that_a_task_starts_is_charged_to_it_and_then_to_the_next(cuda):
    backend, sizes = cuda.open(), [2 * BLOCK, BLOCK] * 3
    serve = program("import sys", "[print(d.allocate(int(size)), flush=True) for size in sys.stdin]")
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as pool:

        def task(size_bytes):
            print(size_bytes, file=pool.stdin, flush=True)
            assert pool.stdout.readline()

        peaks = [cuda.measure(lambda size=size: task(size), has_slot=True)[1].peak_bytes for size in sizes]
        mapped_count = Path(f"/proc/{pool.pid}/maps").read_text().count("gpuflow-account")
    assert mapped_count == 2
    assert peaks == sizes and backend.resident_bytes() == 0
