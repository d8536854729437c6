"""The driver meter, which counts and limits what any library or program takes from the CUDA driver.

`meter.h` describes the library. `installation` proves it and has processes load it; `accounts` is the worker's side.

An allocation is charged to the task whose thread makes it. One from any other thread, or from a child process, goes to
the task that has the worker's slot. What is received, unspilled or held by an actor counts as a stored result, and what
lies on another GPU lowers that GPU's capacity. A program's account is a shared page that its whole tree counts into.

Managed memory counts in full. A context, and an allocation during a graph's capture, cannot overflow, and pass the
limit instead. A block that has overflowed has no IPC handle. Nobody can empty a program's cache, so its peak may be
more than it needs. A program that opens the driver by its full path escapes the meter.
"""

from gpuflow.devices.driver.installation import enable_driver_meter

__all__ = ["enable_driver_meter"]
