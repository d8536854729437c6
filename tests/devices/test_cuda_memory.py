"""The CuPy meter's upstreams, and what the process holds beside its tasks."""

import sys
from types import SimpleNamespace

import pytest

from gpuflow.devices import LimitAction
from gpuflow.errors import DeviceError
from tests.devices.lab import MB, about
from tests.fake_gpu import CONTEXT_BYTES, card

USABLE_BYTES = 1000 * MB - CONTEXT_BYTES


def ours_or_free_bytes(backend):
    reading = backend.read()
    return reading.free_bytes + reading.held_bytes


def received(array):
    from distributed.protocol import deserialize, serialize

    return deserialize(*serialize(array, serializers=("dask",), on_error="raise"))


def use_rmm_pool(size_bytes, most_bytes=None):
    rmm = pytest.importorskip("rmm")
    rmm.reinitialize(pool_allocator=True, initial_pool_size=size_bytes, maximum_pool_size=most_bytes)
    return rmm


@pytest.mark.parametrize("upstream", ["cuda_malloc_async", "cupy_pool", "rmm", "user"])
def test_no_task_frees_to_the_device_and_slack_is_the_workers(fake, upstream):
    import cupy

    fake.machine.reset(card(has_mempools=upstream != "cupy_pool"))
    if upstream == "rmm":
        use_rmm_pool(10 * MB)
    if upstream == "user":
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
    backend = fake.open()
    assert backend.device.extra["upstream"] == upstream
    calls = fake.runtime.calls
    for _ in range(5):
        assert fake.measure(lambda: fake.empty(100 * MB).nbytes)[1].peak_bytes == about(100 * MB)
    assert all(fake.runtime.calls[name] == calls[name] for name in ("free", "trim", "deviceSynchronize"))
    assert (backend.resident_bytes(), backend.read().held_bytes) == (0, about(100 * MB))
    assert ours_or_free_bytes(backend) == pytest.approx(USABLE_BYTES, abs=2048)
    backend.release_caches()
    assert backend.read().held_bytes == about(100 * MB if upstream == "rmm" else 0)


def test_caches_are_emptied_before_the_device_is_called_full(fake):
    import cupy

    cupy.empty(600 * MB, "u1")  # stays in the cache of CuPy's own pool
    backend = fake.open()
    assert fake.measure(lambda: fake.empty(700 * MB).nbytes)[0] == 700 * MB
    meter = backend.meter(None, lambda _: LimitAction.REFUSE)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        meter.run(lambda: fake.empty(990 * MB))
    assert meter.live_bytes == meter.close().peak_bytes == 0


def test_a_received_array_is_adopted_and_charged_to_no_task(cuda):
    pytest.importorskip("numba.cuda")
    backend = cuda.open()
    original, _ = cuda.measure(lambda: backend.arrays.zeros(8 * MB, "u1"))
    meter, end = cuda.hold(lambda: cuda.empty(MB), 2 * MB, has_slot=True)
    backend.exempt_thread()
    copy = received(original)
    assert backend.adopt(copy) == 8 * MB
    assert backend.adopt([copy[:10]]) == 10
    assert backend.resident_bytes() == about(16 * MB)
    end()
    measured = meter.close()
    assert (measured.peak_bytes, measured.is_per_process) == (about(MB), False)
    del original, copy, end
    assert backend.resident_bytes() == 0


@pytest.mark.own_process
def test_an_rmm_pool_is_the_upstream_and_its_maximum_the_limit(cuda):
    pytest.importorskip("numba.cuda")
    use_rmm_pool(256 * 2**20, 512 * 2**20)
    import cupy

    early = received(cupy.zeros(30 * MB, "u1"))
    cupy.get_default_memory_pool().free_all_blocks()
    backend = cuda.open(pool_limit_bytes=512 * 2**20)
    assert (backend.device.extra["upstream"], backend.device.pool_limit_bytes) == ("rmm", 512 * 2**20)
    backend.adopt(early)
    result, measured = cuda.measure(lambda: cuda.empty(100 * MB), 200 * MB, has_slot=True)
    backend.adopt(result)
    assert (measured.peak_bytes, measured.peak_method) == (about(100 * MB), "cupy_allocator")
    assert backend.resident_bytes() == about(130 * MB)
    assert backend.read().held_bytes == about(256 * 2**20)


@pytest.mark.own_process
def test_the_users_of_an_rmm_pool_are_charged_by_thread_and_wait_at_the_limit(cuda):
    rmm = use_rmm_pool(256 * 2**20)
    backend, asked = cuda.open(), []
    for size_bytes in (200 * MB, 50 * MB, 400 * MB):
        _, measured = cuda.measure(lambda size_bytes=size_bytes: rmm.DeviceBuffer(size=size_bytes).size)
        assert (measured.peak_bytes, measured.is_per_process) == (about(size_bytes), False)
    _, future = cuda.start(
        lambda: rmm.DeviceBuffer(size=20 * MB), MB, lambda total: asked.append(total) or LimitAction.REFUSE
    )
    assert backend.is_out_of_memory(future.exception(60)) and asked == [about(20 * MB)]
    frame, _ = cuda.measure(lambda: rmm.DeviceBuffer(size=20 * MB))
    assert (backend.adopt(frame), backend.resident_bytes()) == (20 * MB, about(20 * MB))
    assert backend.cached_bytes(is_shared=False) == 0 and backend.cached_bytes(is_shared=True) >= 379 * MB


def test_a_pool_made_after_attaching_is_taken_up(fake):
    backend = fake.open()
    use_rmm_pool(900 * MB)
    assert fake.measure(lambda: fake.empty(800 * MB).nbytes)[1].peak_bytes == about(800 * MB)
    assert ours_or_free_bytes(backend) == about(USABLE_BYTES)


@pytest.mark.parametrize("is_attached", [True, False])
@pytest.mark.own_process
def test_a_pool_that_is_replaced_goes_back_to_the_device(cuda, is_attached):
    rmm = use_rmm_pool(512 * 2**20)
    backend = cuda.open()
    cuda.measure(lambda: cuda.empty(MB).nbytes)
    free_before_bytes = backend.arrays.cuda.runtime.memGetInfo()[0]
    if not is_attached:
        backend.close()
    rmm.reinitialize()
    assert backend.arrays.cuda.runtime.memGetInfo()[0] - free_before_bytes == about(512 * 2**20)


def test_a_data_frame_is_sized_without_using_the_device(fake):
    def sized(size_bytes):
        return SimpleNamespace(memory_usage=lambda index=True: size_bytes)

    class DataFrame:
        __module__ = "cudf.core.dataframe"
        columns, index = ("a", "b"), sized(8)

        def items(self):
            return zip(self.columns, [sized(100), sized(200)], strict=True)

        def memory_usage(self, **_):
            pytest.fail("cuDF makes a series on the device for this")

    assert fake.open().adopt(DataFrame()) == 308


@pytest.mark.own_process
def test_a_task_may_set_cupys_allocator_as_importing_cudf_does(cuda):
    cupy = cuda.open().arrays
    sizes = []

    def wrap_the_allocator():
        inner = cupy.cuda.get_allocator()
        cupy.cuda.set_allocator(lambda size_bytes: sizes.append(size_bytes) or inner(size_bytes))
        return cuda.empty(MB).nbytes

    assert cuda.measure(wrap_the_allocator)[1].peak_bytes == about(MB)
    _, measured = cuda.measure(lambda: cuda.empty(7 * MB).nbytes)
    assert (measured.peak_bytes, measured.peak_is_lower_bound, sizes[-1]) == (about(7 * MB), False, 7 * MB)


def test_closing_gives_cupy_its_allocator_back(cuda):
    import cupy

    before = cupy.cuda.get_allocator()
    backend = cuda.open()
    with pytest.raises(DeviceError, match="only one worker in a process"):
        cuda.open()
    result, _ = cuda.measure(lambda: cupy.asarray([1, 2]))
    backend.close()
    assert cupy.cuda.get_allocator() == before
    assert result.tolist() == [1, 2]


def test_the_limit_of_cupys_own_pool_is_kept(fake):
    import cupy

    cupy.get_default_memory_pool().set_limit(200 * MB)
    device = fake.open().device
    assert (device.extra["upstream"], device.pool_limit_bytes) == ("cupy_pool", 200 * MB)


def test_with_ucx_blocks_are_plain_ones(fake):
    sys.modules["ucxx"] = SimpleNamespace()
    assert fake.open().device.extra["upstream"] == "cupy_pool"


def test_ram_is_counted_beside_the_device(cuda):
    import numpy as np

    cuda.open()
    _, measured = cuda.measure(lambda: (np.empty(30 * MB, "u1"), cuda.empty(MB)), 2 * MB)
    assert (measured.host_peak_bytes, measured.peak_bytes) == (about(30 * MB), about(MB))


def test_a_placed_task_may_not_allocate_on_a_second_gpu(fake):
    fake.machine.reset(card(0), card(1))
    cupy = fake.open().arrays

    def task():
        with cupy.cuda.Device(1):
            return fake.empty(MB).data.device_id

    with pytest.raises(DeviceError, match="only its worker's GPU"):
        fake.measure(task, 10 * MB)
    assert fake.measure(task)[0] == 1


def _managed_rmm():
    pytest.importorskip("rmm").reinitialize(managed_memory=True, pool_allocator=True, initial_pool_size=2**20)


def _managed_cupy():
    import cupy

    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)


def _spilling_cudf():
    sys.modules["cudf"] = SimpleNamespace(get_option={"spill": True}.get)


@pytest.mark.parametrize(
    ("set_up", "name"),
    [(_managed_rmm, "managed memory .RMM"), (_managed_cupy, "managed memory .CuPy"), (_spilling_cudf, "cuDF's own")],
)
@pytest.mark.own_process
def test_what_no_lease_can_bound_is_refused_by_name_whenever_it_is_set_up(cuda, set_up, name):
    backend = cuda.open()
    set_up()
    for _ in range(2):
        with pytest.raises(DeviceError, match=name):
            cuda.measure(lambda: None)
    backend.close()
    for _ in range(2):
        with pytest.raises(DeviceError, match=name):
            cuda.open()
