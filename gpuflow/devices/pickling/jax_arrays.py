"""JAX's arrays. Its own pickles copy the bytes twice more, and put an array from the CPU on the GPU."""

from typing import Any

import jax
import jax.experimental
import numpy as np

from gpuflow.devices.pickling.blocks import Blocks, Reduction
from gpuflow.devices.pickling.views import HostBytes

_enable_x64: Any = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def view_of(array: Any) -> None:
    """JAX has no views."""


def reduce(array: Any, blocks: Blocks) -> Reduction:
    """A random key reduces itself to an array. Only JAX can rebuild a weak type or join shards."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended) or array.weak_type or len(array.devices()) > 1:
        return NotImplemented
    (device,) = array.devices()
    # As bytes, since NumPy pickles bfloat16 and its like only in band.
    content = np.asarray(array).reshape(-1).view(np.uint8)
    return _rebuild, (content, array.shape, array.dtype, device.platform, array.committed)


def _rebuild(content: HostBytes, shape: tuple[int, ...], dtype: Any, platform: str, is_committed: bool) -> Any:
    device = jax.local_devices(backend=platform)[0]
    # A task may have had 64-bit types turned on for its own thread alone.
    with jax.default_device(device), _enable_x64(True):
        return jax.device_put(content.view(dtype).reshape(shape), device if is_committed else None).block_until_ready()
