"""A user's script that keeps more wrapped arrays than its GPU holds. It ends with an error if one comes back wrong."""

import gc
import json
import sys
from contextlib import contextmanager

import dask
import numpy as np
from distributed import Client, LocalCluster, wait

import gpuflow
from tests.clusters import MB, TIMEOUT_S, results, wait_until
from tests.cuda.wrappers import WRAPPERS, Hiding

COUNT, SIZE_BYTES, CAPACITY_BYTES = 8, 20 * MB, 100 * MB


def content(seed):
    return np.arange(seed, seed + SIZE_BYTES // 8)


def make(name, seed):
    import cupy

    return WRAPPERS[name][0](cupy.asarray(content(seed)))


def check(value, name, seed):
    import cupy

    wrap, unwrap = WRAPPERS[name]
    array = unwrap(value)
    assert type(array) is cupy.ndarray and type(value) is type(wrap(array)), name
    assert np.array_equal(array.get(), content(seed)), name


def on_device(client):
    """The keys of the results that hold GPU memory, on each worker."""

    def keys(dask_worker):
        data = dask_worker.data
        live = data.device if hasattr(data, "device") else getattr(data, "fast", data)
        return {key for key in live if key.startswith("make")}

    return client.run(keys)


def count_unspills(dask_worker):
    """Since the first call."""
    if not hasattr(dask_worker, "unspilled"):
        keys = dask_worker.unspilled = []
        buffer = getattr(dask_worker.data, "device_buffer", dask_worker.data)
        buffer.slow_to_fast_callbacks.append(lambda key, value: keys.append(key))
    return len(dask_worker.unspilled)


def overfill(client, name):
    futures = [client.submit(make, name, seed, workers=[0]) for seed in range(COUNT)]
    wait(futures, TIMEOUT_S)
    assert [future.exception() for future in futures] == [None] * COUNT, name
    assert all(len(keys) <= CAPACITY_BYTES // SIZE_BYTES for keys in on_device(client).values()), name
    return futures


def use(client, futures, name, worker=0):
    results([client.submit(check, each, name, seed, workers=[worker], pure=False) for seed, each in enumerate(futures)])


def spill_each(client, attached, names):
    with attached():
        for name in names or WRAPPERS:
            futures = overfill(client, name)
            use(client, futures, name)
            before = client.run(count_unspills)
            for seed, value in enumerate(client.gather(futures)):
                check(value, name, seed)
            client.cancel(futures)
            wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))
            assert client.run(count_unspills) == before, name


def hide(client, attached, names):
    def make_hidden(seed):
        return Hiding(make("bare", seed))

    with attached():
        futures = client.map(make_hidden, range(COUNT))
        wait(futures, TIMEOUT_S)
        for seed, value in enumerate(client.gather(futures)):
            check(Hiding.arrays[id(value)], "bare", seed)


def send(client, attached, names):
    with attached():
        for name in names:
            futures = overfill(client, name)
            before = on_device(client)
            use(client, futures, name, worker=1)
            sender = client.cluster.workers[0].worker_address
            assert on_device(client)[sender] <= before[sender], name
            client.cancel(futures)
            use(client, client.scatter([make(name, 0)], workers=[0], hash=False), name, worker=1)


def come_and_go(client, attached, names):
    def hooked(dask_worker):
        from distributed.protocol import core

        data = dask_worker.data
        slow = getattr(data, "device_host_func", None) or getattr(data, "_slow_uncached", None)
        sorter = getattr(sys.modules.get("dask_cuda.device_host_file"), "is_device_object", None)
        hooks = core.serialize_and_split, getattr(slow, "dump", None), sorter, dask_worker.handlers["get_data"]
        return [hook for hook in map(repr, hooks) if "DataTap" in hook or "_Sending" in hook]

    def has_stopped_spilling(dask_worker):
        gc.collect()
        return getattr(getattr(dask_worker.data, "fast", None), "closed", False)

    def buffers():
        return client.run(lambda dask_worker: type(getattr(dask_worker.data, "device_buffer", dask_worker.data)))

    (name,) = names
    stock_buffers = buffers()
    with attached():
        assert all(client.run(hooked).values())
    assert buffers() == stock_buffers
    earlier = [client.submit(make, name, seed, pure=False) for seed in range(4)]
    wait(earlier, TIMEOUT_S)
    with attached():
        futures = overfill(client, name)
        assert not {future.key for future in earlier} & set().union(*on_device(client).values())
    assert not any(client.run(hooked).values())
    assert not any(client.run(has_stopped_spilling).values())
    use(client, earlier, name)
    use(client, futures, name)


@contextmanager
def cluster_of(options):
    if "device_memory_limit" in options:
        from dask_cuda import LocalCUDACluster as Cluster
    else:
        Cluster, options = LocalCluster, {"n_workers": 1, **options}
    with Cluster(dashboard_address=None, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
        yield client


if __name__ == "__main__":
    store, scenario, options, *names = sys.argv[1:]
    with dask.config.set({"gpuflow.headroom": "30MB"}), cluster_of(json.loads(options)) as client:
        globals()[scenario](client, lambda: gpuflow.attach(client, store, capacity=CAPACITY_BYTES), names)
