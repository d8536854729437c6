"""Reaching a scheduler that the user names."""

import json
import os
from pathlib import Path
from typing import Any

from distributed import Client

from gpuflow.errors import ClusterError, GpuflowError, InputError


def connect(scheduler: str, client_class: type[Client] = Client, **options: Any) -> Client:
    """`scheduler` is an address or Dask's scheduler file. The options go to `Client`."""
    address = _address(scheduler)
    try:
        return client_class(address, **options)
    except GpuflowError:  # `gpuflow run` attaches while the client starts
        raise
    except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise ClusterError(f"cannot connect to the scheduler {scheduler}: {error}") from None


def _address(scheduler: str) -> str:
    """The file is read here, since Dask would wait for ever for a missing one to appear."""
    if ":" in scheduler and not os.path.exists(scheduler):
        return scheduler
    try:
        return str(json.loads(Path(scheduler).read_bytes())["address"])
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{scheduler} is neither a scheduler file nor an address such as tcp://node1:8786") from None
