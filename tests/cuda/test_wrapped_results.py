"""Results that hold CuPy arrays are spilled and sent however they hold them."""

import json
import subprocess
import sys
import threading
import weakref
from importlib.util import find_spec

import numpy as np
import pytest
from distributed.protocol import core, deserialize, serialize, to_serialize

from gpuflow.cluster.compat.serializing import off_device, sending_gpu_values
from tests.clusters import MB, TIMEOUT_S, attached, host_client, rows
from tests.cuda.wrappers import Field
from tests.fake_gpu import card

needs_dask_cuda = pytest.mark.skipif(find_spec("dask_cuda") is None, reason="dask-cuda is not installed")
WORKERS = [
    pytest.param({"memory_limit": "8GB"}, id="plain"),
    pytest.param({"memory_limit": 0}, id="plain without a limit"),
    pytest.param({"device_memory_limit": "default"}, id="dask-cuda", marks=needs_dask_cuda),
    pytest.param(
        {"device_memory_limit": None, "memory_limit": 0}, id="dask-cuda without limits", marks=needs_dask_cuda
    ),
]


def run_script(machine, store, scenario, options, *names):
    command = [sys.executable, "-m", "tests.cuda.wrapped_results_script", store, scenario, json.dumps(options), *names]
    environment = machine.environment(DASK_TEMPORARY_DIRECTORY=str(machine.folder))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * TIMEOUT_S - 10)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", WORKERS)
def test_eight_results_of_a_fifth_of_the_device_are_kept_used_and_gathered(machine, store, options):
    # Without a limit the same buffers are at work, so one wrapper tells as much as all.
    run_script(machine, store, "spill_each", options, *(["dataclass"] if options.get("memory_limit") == 0 else []))
    assert {row["status"] for row in rows(store)} == {"ok"}
    assert max(row["used_bytes"] for row in rows(store, "samples")) <= 100 * MB


@pytest.mark.parametrize(
    "options",
    [*WORKERS, pytest.param({"device_memory_limit": None}, id="dask-cuda with a limit on RAM", marks=needs_dask_cuda)],
)
def test_results_from_before_a_run_spill_and_those_spilled_stay_readable_after_it(machine, store, options):
    run_script(machine, store, "come_and_go", options, "held thrice")


@pytest.mark.parametrize("options", WORKERS[::2])
def test_a_result_that_hides_its_array_is_spilled_by_its_own_pickling(machine, store, options):
    run_script(machine, store, "hide", options)
    assert rows(store, "events", event="spill")


def test_results_reach_a_peer_from_where_they_lie_and_from_a_client(machine, store):
    machine.reset(card(0), card(1))
    run_script(machine, store, "send", {"n_workers": 2}, "held thrice")


def on_gpu(test):
    """Runs the test in a process that has a GPU."""

    def run(one_worker):
        one_worker[1].submit(_run_body, test.__name__, pure=False).result(TIMEOUT_S)

    run.body = test
    return run


def _run_body(name):
    globals()[name].body()


def moved(value):
    return deserialize(*serialize(off_device(value), on_error="raise"))


def refusing_to_allocate(call, *arguments):
    import cupy

    def refuse(size_bytes):
        raise AssertionError(f"{size_bytes} bytes were allocated")

    with cupy.cuda.using_allocator(refuse):
        return call(*arguments)


def host_copy(array):
    """CuPy would need a kernel for a view with gaps."""
    import cupy

    memory = array.data.mem
    whole = cupy.ndarray(memory.size, "u1", cupy.cuda.MemoryPointer(memory, 0)).get()
    return np.ndarray(array.shape, array.dtype, whole, array.data.ptr - memory.ptr, array.strides)


@on_gpu
def test_a_view_leaves_without_an_allocation_and_comes_back_no_larger_than_its_elements():
    import cupy

    on_host = np.arange(6 * MB, dtype="f8").reshape(60, 100, 1000)
    array = cupy.asarray(on_host)
    cuts = [np.s_[...], np.s_[7], np.s_[:, 3], np.s_[..., 5], np.s_[::-1], np.s_[::-7, 1::3, ::-2], np.s_[1, 2, 3, ...]]
    pairs = [(array[cut], on_host[cut]) for cut in cuts]
    pairs += [(array.T, on_host.T), (array.transpose(1, 0, 2)[2:], on_host.transpose(1, 0, 2)[2:])]
    for view, expected in pairs:
        back = deserialize(*serialize(refusing_to_allocate(off_device, view)))
        assert back.dtype == expected.dtype and np.array_equal(host_copy(back), expected)
        assert back.data.mem.size < expected.nbytes + 512
    stretched = moved(cupy.broadcast_to(array[:, 0, 0], (MB, 60)))
    assert stretched.data.mem.size <= 512 and np.array_equal(host_copy(stretched)[-1], on_host[:, 0, 0])
    assert moved(array[:0]).shape == (0, 100, 1000)
    assert moved(array.T).flags.f_contiguous


@on_gpu
def test_views_that_overlap_still_share_their_memory_and_others_do_not_bring_it_along():
    import cupy

    on_host = np.arange(MB, dtype="i4").reshape(1000, 1000)
    array = cupy.asarray(on_host)
    for cuts, are_shared in [
        ([np.s_[...], np.s_[10:20]], True),
        ([np.s_[:500], np.s_[500:]], True),
        ([np.s_[:, 1], np.s_[5:, 1]], True),
        ([np.s_[:, 1], np.s_[:, 2]], False),
        ([np.s_[0], np.s_[-1]], False),
    ]:
        first, second = backs = moved([array[cut] for cut in cuts])
        assert (first.data.mem is second.data.mem) == are_shared
        assert all(np.array_equal(host_copy(back), on_host[cut]) for back, cut in zip(backs, cuts, strict=True))
    as_bytes, numbers = moved([array.view("u1")[0, 1:], array[0, 1:]])
    assert numbers.data.ptr % 4 == 0 and numbers.data.ptr - as_bytes.data.ptr == 3


@on_gpu
def test_a_subclass_of_an_array_keeps_its_type_and_attributes():
    import cupy

    class Tagged(cupy.ndarray):
        pass

    array = cupy.asarray(np.arange(5)).view(type=Tagged)
    array.tag = "mine"
    back = moved(array)
    assert (type(back), back.tag, back.get().tolist()) == (Tagged, "mine", [0, 1, 2, 3, 4])


@on_gpu
def test_a_copy_keeps_no_hold_on_the_array():
    import gc

    import cupy

    value = Field(cupy.empty(10))
    array = weakref.ref(value.values)
    gc.disable()
    try:
        copy = off_device(value)
        del value
        assert copy.frames and array() is None
    finally:
        gc.enable()


@on_gpu
def test_what_cannot_be_pickled_is_refused_and_not_lost():
    import cupy

    value = Field([cupy.empty(10), threading.Lock()])
    with pytest.raises(TypeError, match="lock"):
        off_device(value)
    with sending_gpu_values(), pytest.raises(TypeError, match="Could not serialize"):
        core.dumps({"data": to_serialize(value)}, on_error="raise")


@on_gpu
def test_a_comm_that_sends_from_device_to_device_still_does():
    import cupy

    with sending_gpu_values():
        frames = core.dumps({"data": to_serialize(cupy.empty(10))}, serializers=("cuda", "dask", "pickle"))
    assert type(frames[-1]) is cupy.ndarray


def test_the_hook_on_sending_lasts_as_long_as_any_run_of_the_process(store):
    stock = core.serialize_and_split
    with host_client() as client, attached(client, store):
        with host_client() as other, attached(other, store):
            pass
        assert core.serialize_and_split is not stock
    assert core.serialize_and_split is stock
