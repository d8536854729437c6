"""Pickling a value that holds GPU memory, to spill it or to send it.

The value is one pickle, so objects that it holds twice stay one object. Its arrays leave the device as plain copies of
bytes, which take no device memory and run no kernel. Loading puts them on the GPU of the process that loads.
"""

from gpuflow.devices.pickling.pickler import dumps

__all__ = ["dumps"]
