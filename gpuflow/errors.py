"""The errors that gpuflow raises on purpose. Each message is one line that names the cause."""


class GpuflowError(Exception):
    """A fault that the user can mend. Commands print it without a traceback."""


class InputError(GpuflowError, ValueError):
    """A bad setting, argument or file."""


class StoreError(GpuflowError, OSError):
    """A store that cannot be read or written."""


class ClusterError(GpuflowError, RuntimeError):
    """A cluster that gpuflow cannot attach to, or a task that it cannot run there."""


class DeviceError(GpuflowError, RuntimeError):
    """A device that is allocated but unusable, or set up in a way that gpuflow refuses."""


# `MemoryError` must be the first base, or Dask cannot unpickle these two.
class DoesNotFit(MemoryError, GpuflowError):
    """A task needs more memory than any device that it may use can give. It is a `MemoryError`."""


class Stalled(MemoryError, GpuflowError):
    """A task waits for memory that its holders will never release."""


class GpuflowWarning(UserWarning):
    """Recording or learning failed in part. The computation goes on."""
