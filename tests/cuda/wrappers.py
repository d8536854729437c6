"""Ways for a result to hold a CuPy array, each with the way to get it out again."""

import collections
import dataclasses
import functools
import threading
import types
import typing
import weakref

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize


@dataclasses.dataclass
class Field:
    values: object
    unit: str = "K"


Pair = collections.namedtuple("Pair", "step values")


class Slotted:
    __slots__ = "__values"

    def __init__(self, values):
        self.__values = values

    def values(self):
        return self.__values


class Batch(list):
    pass


class Guarded:
    """Its lock cannot be pickled, and its array travels by the host."""

    def __init__(self, values):
        self.values, self.lock = values, threading.Lock()

    def __getstate__(self):
        return self.values.get()

    def __setstate__(self, state):
        import cupy

        self.__init__(cupy.asarray(state))


class Registered:
    """Only its serialiser with Dask can move it."""

    def __init__(self, values):
        self.values, self.lock = values, threading.Lock()


dask_serialize.register(Registered, lambda registered: serialize(registered.values))
dask_deserialize.register(Registered, lambda header, frames: Registered(deserialize(header, frames)))


def _with_attribute(array):
    batch = Batch([1, 2])
    batch.values = array
    return batch


def _in_object_array(array):
    objects = np.empty(2, object)
    objects[1] = array
    return objects


def _deeply(array):
    return functools.reduce(lambda inner, _: Field({"inner": inner}), range(20), array)


def _data_array(array):
    import xarray

    return xarray.DataArray(array, dims="x", attrs={"unit": "K"})


def _sparse(array):
    """Assembled by hand, since the constructor runs kernels."""
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    matrix = csr_matrix.__new__(csr_matrix)
    indices, indptr = (cupy.asarray(np.array(each, "i4")) for each in ([0], [0, 1]))
    vars(matrix).update(data=array, indices=indices, indptr=indptr, _shape=(1, 1))
    return matrix


def _the_only(*arrays):
    assert all(array is arrays[0] for array in arrays), "one array has become several"
    return arrays[0]


WRAPPERS = {
    "bare": (lambda array: array, lambda value: value),
    "dataclass": (Field, lambda value: value.values),
    "named tuple": (functools.partial(Pair, 3), lambda value: value.values),
    "slots": (Slotted, Slotted.values),
    "attribute of a list": (_with_attribute, lambda value: value.values),
    "custom pickling": (Guarded, lambda value: value.values),
    "own serialiser": (lambda array: Field(Registered(array)), lambda value: value.values.values),
    "DataArray": (_data_array, lambda value: value.data),
    "Dataset": (lambda array: _data_array(array).to_dataset(name="t"), lambda value: value["t"].data),
    "sparse matrix": (_sparse, lambda value: value.data),
    "closure": (lambda array: lambda: array, lambda value: value()),
    "partial": (lambda array: functools.partial(len, array), lambda value: value.args[0]),
    "object array": (_in_object_array, lambda value: value[1]),
    "deep": (_deeply, lambda value: functools.reduce(lambda outer, _: outer.values["inner"], range(20), value)),
    "beside a long list": (
        lambda array: {"losses": [0.5] * 200_000, "model": types.SimpleNamespace(layers=[array])},
        lambda value: value["model"].layers[0],
    ),
    "held thrice": (
        lambda array: [array, {"again": (array,)}, Field(array)],
        lambda value: _the_only(value[0], value[1]["again"][0], value[2].values),
    ),
}


class Hiding:
    """Like a compiled class, it has only a handle on its array."""

    arrays: typing.ClassVar = {}

    def __init__(self, array):
        self.arrays[id(self)] = array
        weakref.finalize(self, self.arrays.pop, id(self))

    def __reduce__(self):
        return Hiding, (self.arrays[id(self)],)
