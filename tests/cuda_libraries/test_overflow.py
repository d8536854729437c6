"""Each real library overflows to pinned RAM and goes on, on the fake GPU and on a real one."""

import pickle

import numpy as np
import pytest

from gpuflow.devices import Effort, pickling
from gpuflow.devices.driver.accounts import loaded_meter
from tests.clusters import wait_until
from tests.cuda_libraries.libraries import BLOCK_BYTES, NEEDS, allocate
from tests.cuda_libraries.test_limits import every_library, near, open_with
from tests.devices.lab import MB, overflow

pytestmark = pytest.mark.own_process


def upload(library, values):
    if library == "pytorch":
        return __import__("torch").from_numpy(values).cuda()
    if library == "jax":
        return __import__("jax").device_put(values).block_until_ready()
    return __import__("numba.cuda").cuda.to_device(values)


def download(library, array):
    return (
        array.cpu().numpy() if library == "pytorch" else np.asarray(array) if library == "jax" else array.copy_to_host()
    )


def left_in_ram_bytes():
    return loaded_meter().unattributed_overflow_bytes()


@every_library
def test_it_goes_on_with_its_values_and_the_next_task_is_on_the_device(fake, library, allocator):
    backend, values = open_with(fake, library, allocator), np.arange(25 * MB, dtype="i4")

    def task():
        array = upload(library, values)
        assert meter.live_bytes <= 30 * MB and meter.overflow_bytes >= 70 * MB
        return np.array_equal(download(library, array), values)

    meter = backend.meter(30 * MB, overflow, has_slot=True)
    assert meter.run(task)
    measured = meter.close()
    assert (measured.peak_bytes, measured.peak_is_lower_bound) == (near(100 * MB), False)
    assert measured.is_per_process and measured.overflow_bytes >= 70 * MB
    wait_until(lambda: not left_in_ram_bytes())  # JAX frees in a thread of its own

    measured = fake.measure(lambda: allocate(library, 100 * MB)[1], 200 * MB, has_slot=True)[1]
    assert (measured.peak_bytes, measured.overflow_bytes) == (near(100 * MB), 0)


@every_library
def test_a_result_that_overflowed_is_spilled_and_comes_back_inside_a_task(cuda, library, allocator):
    backend, values = open_with(cuda, library, allocator), np.arange(25 * MB, dtype="i4")
    resident_before_bytes = backend.resident_bytes()
    meter = backend.meter(0, overflow, has_slot=True)
    result = meter.run(lambda: upload(library, values))
    assert meter.overflow_bytes == near(100 * MB)
    meter.close()
    assert backend.adopt(result) == 100 * MB and backend.resident_bytes() <= resident_before_bytes + BLOCK_BYTES
    pickled, buffers = pickling.dumps({"wrapped": result}, lambda _: NotImplemented)
    buffers = list(map(bytearray, buffers))
    del result
    wait_until(lambda: backend.read() and not left_in_ram_bytes())

    for limit_bytes, overflow_bytes in ((200 * MB, 0), (0, near(100 * MB))):
        is_equal, measured = cuda.measure(
            lambda: np.array_equal(download(library, pickle.loads(pickled, buffers=buffers)["wrapped"]), values),
            limit_bytes,
            overflow,
            has_slot=True,
        )
        assert (is_equal, measured.peak_bytes, measured.overflow_bytes) == (True, near(100 * MB), overflow_bytes)
        wait_until(lambda: backend.release_caches(Effort.POOLS) or backend.resident_bytes() < BLOCK_BYTES)


def compute(library, values):
    """A sum, an atomic scatter and a product of matrices, each with its temporaries."""
    if library == "pytorch":
        array = upload(library, values)
        counts = array.new_zeros(7).index_add_(0, array.long(), array.new_ones(len(values)))
        square = array[: 512 * 512].reshape(512, 512)
        return [each.cpu().numpy() for each in (array.double().sum(), counts, square @ square)]
    if library == "jax":
        array = upload(library, values)
        counts = (array[:7] * 0).at[array.astype("i4")].add(1)
        square = array[: 512 * 512].reshape(512, 512)
        return [np.asarray(each) for each in (array.astype("i4").sum(), counts, square @ square)]
    from numba import cuda

    def count(array, counts):
        at = cuda.grid(1)
        if at < array.size:
            cuda.atomic.add(counts, np.int32(array[at]), 1)

    counts = cuda.to_device(np.zeros(7, "f4"))
    cuda.jit(count).forall(len(values))(upload(library, values), counts)
    return [counts.copy_to_host()]


@every_library
def test_its_kernels_compute_in_pinned_ram_what_they_do_on_the_device(gpu, library, allocator):
    open_with(gpu, library, allocator)
    values = (np.arange(25 * MB) % 7).astype("f4")
    expected = gpu.measure(lambda: compute(library, values), has_slot=True)[0]
    # With some room, one of PyTorch's expandable segments lies in both tiers.
    for limit_bytes in (0, 50 * MB):
        found, measured = gpu.measure(lambda: compute(library, values), limit_bytes, overflow, has_slot=True)
        assert measured.overflow_bytes >= 50 * MB
        assert all(map(np.array_equal, found, expected))


@NEEDS["pytorch"]
def test_pytorch_leaves_its_cached_overflow_once_the_lease_has_room(fake):
    backend = open_with(fake, "pytorch", "backend:native")

    def task():
        allocate("pytorch", 100 * MB)
        assert meter.overflow_bytes == near(100 * MB)
        meter.set_limit(200 * MB)
        wait_until(lambda: backend.read() and not meter.overflow_bytes)
        kept = allocate("pytorch", 100 * MB)
        return meter.live_bytes, meter.overflow_bytes, kept[1]

    meter = backend.meter(0, overflow, has_slot=True)
    assert meter.run(task) == (near(100 * MB), 0, near(100 * MB))


@every_library
def test_without_pinned_ram_the_error_is_its_own_and_leaves_it_working(fake, library, allocator):
    backend = open_with(fake, library, allocator)
    fake.machine.set(pinnable_bytes=fake.machine.pinned_bytes() + 50 * MB)

    def task():
        with pytest.raises(Exception, match=r"(?i)memory|RESOURCE_EXHAUSTED") as caught:
            allocate(library, 300 * MB)
        return backend.is_out_of_memory(caught.value) and not backend.is_poisoned_by(caught.value)

    assert fake.measure(task, 0, overflow, has_slot=True)[0]
    fake.machine.set(pinnable_bytes=1000 * MB)
    assert fake.measure(lambda: allocate(library, 50 * MB)[1], 100 * MB, has_slot=True)[1].peak_bytes == near(50 * MB)
