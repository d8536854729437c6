"""A user's script that moves one library's results in every way. It ends with an error if one comes back wrong."""

import json
import sys

import dask
import numpy as np
from distributed import wait

import gpuflow
from tests.clusters import TIMEOUT_S, results
from tests.cuda.wrapped_results_script import CAPACITY_BYTES, COUNT, SIZE_BYTES, cluster_of
from tests.cuda.wrappers import Field
from tests.cuda_libraries.movables import CASES, check, make, on_host


def buffer_of(worker):
    return getattr(worker.data, "device_buffer", worker.data)


def spill(key, dask_worker):
    if key in dask_worker.data:
        buffer_of(dask_worker).fast.evict(key)


def is_spilled(key, dask_worker):
    return key in dask_worker.data and key not in buffer_of(dask_worker).fast


def move_each(client, attached, library):
    def make_on(worker, name):
        future = client.submit(make, library, name, workers=[worker], pure=False)
        wait(future, TIMEOUT_S)
        return future

    def check_on(worker, future, name):
        client.submit(check, future, library, name, workers=[worker], pure=False).result(TIMEOUT_S)

    client.amm.stop()  # it would drop one of the two copies of a result
    first, second = client.nthreads()
    left_spilled = {}
    with attached():
        for name in CASES[library]:
            live, spilled, left_spilled[name] = (make_on(first, name) for _ in range(3))
            for future in (spilled, left_spilled[name]):
                client.run(spill, future.key)
            for future in (live, spilled):
                check(future.result(TIMEOUT_S), library, name)
                check_on(second, future, name)
            assert client.run(is_spilled, spilled.key)[first], name
            check_on(first, spilled, name)
            for is_direct in (False, True):
                (scattered,) = client.scatter([make(library, name)], workers=[first], direct=is_direct)
                check_on(first, scattered, name)
    for name, future in left_spilled.items():
        check_on(first, future, name)


def land_on_own_gpu(client, attached, library):
    import torch

    with attached():
        future = client.scatter(torch.arange(3).to("cuda:1"))
        assert client.submit(lambda tensor: on_host(tensor).tolist(), future).result(TIMEOUT_S) == [0, 1, 2]


def upload(library, seed):
    numbers = np.arange(seed, seed + SIZE_BYTES // 4, dtype="i4")
    if library == "torch":
        import torch

        return Field(torch.from_numpy(numbers).cuda())
    if library == "jax":
        import jax

        return Field(jax.device_put(numbers).block_until_ready())
    from numba import cuda

    return Field(cuda.to_device(numbers))


def first_of(field, library):
    download = {"torch": lambda array: array.cpu(), "jax": np.asarray, "numba": lambda array: array.copy_to_host()}
    return int(download[library](field.values)[0])


def overfill(client, attached, library):
    with attached(capacity=CAPACITY_BYTES):
        futures = [client.submit(upload, library, seed) for seed in range(COUNT)]
        wait(futures, TIMEOUT_S)
        assert results(client.map(first_of, futures, library=library)) == list(range(COUNT))


if __name__ == "__main__":
    store, scenario, options, library = sys.argv[1:]
    gpuflow.enable_driver_meter()
    with dask.config.set({"gpuflow.headroom": "30MB"}), cluster_of(json.loads(options)) as client:
        globals()[scenario](client, lambda **settings: gpuflow.attach(client, store, **settings), library)
