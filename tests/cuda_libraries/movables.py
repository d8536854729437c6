"""Results of PyTorch, JAX and Numba, made and checked with copies alone, since the fake GPU runs no kernel.

Each case is a generator: it yields its value, is sent what has become of it, and checks that.
"""

import numpy as np

from tests.cuda.wrappers import Field

CASES = {"torch": {}, "jax": {}, "numba": {}}


def case(library):
    return lambda function: CASES[library].setdefault(function.__name__, function)


def make(library, name):
    return next(CASES[library][name]())


def check(value, library, name):
    steps = CASES[library][name]()
    next(steps)
    try:
        steps.send(value)
    except StopIteration:
        return
    raise AssertionError(f"{name} yields twice")


def on_host(tensor):
    """PyTorch would need a kernel for a view with gaps."""
    import torch

    assert tensor.device == torch.device("cuda", 0)
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def share_storage(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def trained_model():
    """It takes its step on the CPU."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8))
    model[2].weight = model[0].weight
    optimiser = torch.optim.Adam(model.parameters(), foreach=False)
    model(torch.randn(4, 8)).square().sum().backward()
    optimiser.step()
    model.cuda()
    optimiser.load_state_dict(optimiser.state_dict())
    return model, optimiser


@case("torch")
def tensor():
    import torch

    numbers = torch.arange(10**6)
    back = yield numbers.cuda()
    assert type(back) is torch.Tensor and on_host(back).equal(numbers)


@case("torch")
def types_that_numpy_lacks():
    import torch

    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex64
    numbers = [torch.arange(12.0).to(kind) for kind in kinds]
    back = yield [each.cuda() for each in numbers]
    assert [(each.dtype, on_host(each).tolist()) for each in back] == [(each.dtype, each.tolist()) for each in numbers]


@case("torch")
def gradient():
    import torch

    leaf = torch.arange(6.0).cuda().requires_grad_()
    leaf.grad, leaf.note = torch.ones(6).cuda(), "mine"
    back = yield leaf
    assert back.requires_grad and back.note == "mine"
    assert (on_host(back).tolist(), on_host(back.grad).tolist()) == ([0, 1, 2, 3, 4, 5], [1] * 6)


@case("torch")
def part_of_a_graph():
    import torch

    back = yield torch.arange(6.0).cuda().requires_grad_()[2:]
    assert back.requires_grad and on_host(back).tolist() == [2, 3, 4, 5]


@case("torch")
def parameter():
    import torch

    back = yield torch.nn.Parameter(torch.arange(3.0).cuda(), requires_grad=False)
    assert type(back) is torch.nn.Parameter and not back.requires_grad and on_host(back).tolist() == [0, 1, 2]


@case("torch")
def views_with_gaps():
    import torch

    numbers = torch.arange(10**6).reshape(1000, 1000)
    cuts = lambda x: x[:, 3], lambda x: x.T, lambda x: x[::9, 5::7], lambda x: x[2, 2], lambda x: x[:0]
    cuts += (lambda x: x[:, 1].expand(500, 1000),)
    back = yield [cut(numbers.cuda()) for cut in cuts]
    assert all(on_host(each).equal(cut(numbers)) for each, cut in zip(back, cuts, strict=True))
    assert [each.untyped_storage().nbytes() for each in (back[0], back[-1])] == [8000, 8000]


@case("torch")
def views_of_one_storage():
    import torch

    numbers = torch.arange(100.0).reshape(10, 10)
    whole = numbers.cuda()
    back = yield Field({"whole": whole, "again": whole, "column": whole[:, 4], "bits": whole.view(torch.int16)[1:]})
    whole, again, column, bits = back.values.values()
    assert whole is again and share_storage(whole, column) and share_storage(whole, bits)
    assert on_host(column).equal(numbers[:, 4]) and on_host(bits).equal(numbers.view(torch.int16)[1:])


@case("torch")
def conjugate():
    import torch

    back = yield torch.tensor([1 + 2j]).cuda().conj()
    assert back.is_conj() and on_host(back.conj()).tolist() == [1 + 2j]


@case("torch")
def subclass_and_storage():
    import torch

    class Tagged(torch.Tensor):
        pass

    whole = torch.arange(6.0).cuda()
    tagged, plain, storage = yield whole[2:].as_subclass(Tagged), whole[1:3], whole.untyped_storage()
    assert type(tagged).__name__ == "Tagged" and on_host(tagged).tolist() == [2, 3, 4, 5]
    assert share_storage(tagged, plain) and storage.data_ptr() == plain.untyped_storage().data_ptr()


@case("torch")
def sparse():
    import torch

    indices, values = torch.tensor([[0, 2]]).cuda(), torch.tensor([3.0, 4.0]).cuda()
    back = yield torch.sparse_coo_tensor(indices, values, (5,), check_invariants=False)
    assert back.is_sparse and (on_host(back._indices()).tolist(), on_host(back._values()).tolist()) == (
        [[0, 2]],
        [3, 4],
    )


@case("torch")
def module():
    model, _ = trained_model()
    back = yield model
    assert repr(back) == repr(model) and back[2].weight is back[0].weight
    for ours, theirs in zip(model.parameters(), back.parameters(), strict=True):
        assert on_host(theirs).equal(on_host(ours)) and on_host(theirs.grad).equal(on_host(ours.grad))
    assert on_host(back[1].running_mean).equal(on_host(model[1].running_mean))


@case("torch")
def state_dict():
    state = trained_model()[0].state_dict()
    back = yield state
    assert (type(back), list(back), back._metadata) == (type(state), list(state), state._metadata)
    assert all(on_host(back[name]).equal(on_host(state[name])) for name in state)
    assert share_storage(back["0.weight"], back["2.weight"])


@case("torch")
def optimiser_with_its_model():
    model, optimiser = trained_model()
    back_model, back = yield model, optimiser
    assert list(map(id, back.param_groups[0]["params"])) == list(map(id, back_model.parameters()))
    ours, theirs = optimiser.state[model[0].weight], back.state[back_model[0].weight]
    assert on_host(theirs["exp_avg"]).equal(on_host(ours["exp_avg"]))
    assert (theirs["step"].device.type, theirs["step"].item()) == ("cpu", 1)


def platform_of(array):
    (device,) = array.devices()
    return device.platform


@case("jax")
def jax_array():
    import jax

    numbers = np.arange(10**6, dtype="f4").reshape(1000, 1000)
    back = yield jax.device_put(numbers)
    assert isinstance(back, jax.Array) and platform_of(back) == "gpu" and not back.committed
    assert np.array_equal(back, numbers)


@case("jax")
def pytree():
    import jax

    gpu, cpu = jax.devices()[0], jax.devices("cpu")[0]
    weights = jax.device_put(np.arange(6).astype(jax.numpy.bfloat16), gpu)
    others = jax.device_put(np.ones(2, "f4"), cpu), jax.device_put(1.5), jax.device_put(np.empty((0, 2), "i4"))
    back = yield Field({"weights": weights, "tied": weights, "others": others})
    weights, tied, (on_cpu, weak, empty) = back.values.values()
    assert weights is tied and weights.committed and weights.dtype == jax.numpy.bfloat16
    assert (platform_of(weights), platform_of(on_cpu)) == ("gpu", "cpu")
    assert (weights.tolist(), weak.weak_type, weak.item(), empty.shape) == ([0, 1, 2, 3, 4, 5], True, 1.5, (0, 2))


@case("jax")
def random_key():
    import jax

    back = yield jax.random.wrap_key_data(jax.device_put(np.array([1, 2], "u4")))
    assert platform_of(back) == "gpu" and jax.random.key_data(back).tolist() == [1, 2]


@case("numba")
def device_array():
    from numba import cuda

    numbers = np.asfortranarray(np.arange(10**6).reshape(1000, 1000))
    back = yield cuda.to_device(numbers)
    assert type(back) is cuda.devicearray.DeviceNDArray and back.is_f_contiguous()
    assert np.array_equal(back.copy_to_host(), numbers)


@case("numba")
def wrapped_views():
    from numba import cuda

    numbers = np.arange(100).reshape(10, 10)
    records = np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")])
    whole = cuda.to_device(numbers)
    others = cuda.to_device(numbers)[:, 3], cuda.to_device(records), cuda.device_array(0)
    back = yield Field([whole, whole, whole[4:], *others])
    whole, again, rows, column, structured, empty = back.values
    assert whole is again and rows.device_ctypes_pointer.value - whole.device_ctypes_pointer.value == 320
    for array, expected in (rows, numbers[4:]), (column, numbers[:, 3]), (structured, records), (empty, []):
        assert np.array_equal(array.copy_to_host(), expected)
