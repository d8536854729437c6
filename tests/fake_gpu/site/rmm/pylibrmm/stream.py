from tests.fake_gpu import driver, runtime


class Stream:
    def __init__(self, obj=None, flags=0):
        if obj is None:
            self.handle = runtime.fetch("cudaStreamCreateWithFlags", flags)
        else:
            self.handle, self._owner = obj.__cuda_stream__()[1], obj

    @classmethod
    def _of(cls, handle):
        stream = cls.__new__(cls)
        stream.handle = handle
        return stream

    def __cuda_stream__(self):
        return 0, self.handle

    def __eq__(self, other):
        return isinstance(other, Stream) and other.handle == self.handle

    def __hash__(self):
        return hash(self.handle)

    def is_default(self):
        return self.handle in (0, driver.LEGACY_STREAM)

    def synchronize(self):
        runtime.call("cudaStreamSynchronize", self.handle)


DEFAULT_STREAM = Stream._of(0)
LEGACY_DEFAULT_STREAM = Stream._of(driver.LEGACY_STREAM)
PER_THREAD_DEFAULT_STREAM = Stream._of(driver.PER_THREAD_STREAM)
