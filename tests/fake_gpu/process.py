"""The fake GPU as a test inside one of the machine's processes sees it."""

import ctypes
import functools
import itertools
import sys

from tests.fake_gpu import driver

#: In the order of `struct calls`.
_COUNTED = (
    *("malloc", "mallocManaged", "free", "mallocAsync", "freeAsync", "memCreate", "trim"),
    *("streamSynchronize", "deviceSynchronize", "launchKernel", "contextCreate", "unsafeForCaptures"),
)
_kernels, _numbers = {}, itertools.count(1)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run_kernel(number):
    try:
        _kernels.pop(number)()
    except BaseException:
        driver.library().fakePoison()  # ctypes only prints the error, and the test must not pass
        raise


@functools.cache
def runtime_library():
    """Once it is loaded, it is the runtime of every library that asks for one by this name."""
    return ctypes.CDLL("libcudart.so.13", ctypes.RTLD_GLOBAL)


class Runtime:
    """Its calls go through the fake runtime, and so make a context when they need one."""

    @property
    def calls(self):
        """How often the process has called the driver for each thing. A trim counts only if it gave memory back."""
        function = driver.library().fakeCalls
        function.restype = ctypes.POINTER(ctypes.c_uint64 * len(_COUNTED))
        return dict(zip(_COUNTED, function().contents, strict=True))

    @property
    def is_poisoned(self):
        return bool(driver.library().fakeIsPoisoned())

    def launch(self, kernel, stream=None):
        """Queues a function, by default in CuPy's current stream. It runs only once something waits for it.

        CUDA calls inside it act at once. If it raises, it poisons the process.
        """
        if stream is None:
            stream = sys.modules["cupy"].cuda.get_current_stream().ptr if "cupy" in sys.modules else 0
        self.free(0)
        _kernels[number := next(_numbers)] = kernel
        driver.call("fakeLaunch", stream, _run_kernel, number)

    def launch_illegal_access(self, stream=None):
        self.launch(driver.library().fakePoison, stream)

    def call(self, name, *arguments):
        driver.call(getattr(runtime_library(), name), *arguments)

    def fetch(self, name, *arguments):
        return driver.fetch(getattr(runtime_library(), name), *arguments)

    def malloc(self, size_bytes):
        return self.fetch("cudaMalloc", size_bytes)

    def free(self, address):
        self.call("cudaFree", address)


runtime = Runtime()
