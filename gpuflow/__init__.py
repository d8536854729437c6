"""Share GPUs safely between Dask tasks, by learning from their provenance.

Names load on first use: every `dask` and `snakemake` invocation imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuflow import models, planning
    from gpuflow.cluster.attach import Run, attach
    from gpuflow.cluster.attempt import array_module
    from gpuflow.devices.driver import enable_driver_meter
    from gpuflow.errors import DoesNotFit
    from gpuflow.launch.local import local_cluster
    from gpuflow.programs.command import command
    from gpuflow.store import read
    from gpuflow.tasks import task
    from gpuflow.tuning.distribution import distribute
    from gpuflow.tuning.sweeps import sweep

__version__ = "0.1.0"

__all__ = [
    "DoesNotFit",
    "Run",
    "array_module",
    "attach",
    "command",
    "distribute",
    "enable_driver_meter",
    "local_cluster",
    "models",
    "planning",
    "read",
    "sweep",
    "task",
]

_MODULE_OF = {
    "DoesNotFit": "errors",
    "Run": "cluster.attach",
    "array_module": "cluster.attempt",
    "attach": "cluster.attach",
    "command": "programs.command",
    "distribute": "tuning.distribution",
    "enable_driver_meter": "devices.driver",
    "local_cluster": "launch.local",
    "read": "store",
    "sweep": "tuning.sweeps",
    "task": "tasks",
}


def __getattr__(name: str) -> Any:
    if name in ("models", "planning"):
        return import_module(f"gpuflow.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gpuflow' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gpuflow.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


async def dask_setup(server: Any) -> None:
    """What Dask calls for `--preload gpuflow`."""
    await import_module("gpuflow.launch.preload").set_up(server)
