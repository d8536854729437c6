"""The driver meter, which counts and limits what any library or program takes from the CUDA driver.

`meter.h` describes the library. `installation` proves it and has processes load it; `accounts` is the worker's side.
"""

from gpuflow.devices.driver.installation import enable_driver_meter

__all__ = ["enable_driver_meter"]
