"""`snakemake --executor gpuflow`.

Every Snakemake process imports this package, each job's included. So nothing here or in `executor` imports Dask or
gpuflow before the executor is made.
"""

import gc
import os
from dataclasses import dataclass, field
from typing import Any, Optional

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_gpuflow.executor import IN_JOB, Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

if os.environ.pop(IN_JOB, None):
    # All that exists so far is imported code, which the collector would otherwise walk again and again, at exit too.
    # The Snakefile has not been read yet, so the user's objects are finalised as ever.
    gc.freeze()


def _flag(metavar: str, description: str) -> Any:
    return field(default=None, metadata={"metavar": metavar, "help": description})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    # Snakemake makes the flags from these annotations, and does not know `str | None`.
    store: Optional[str] = _flag("DIR", "The folder of records; by default gpuflow-store.")  # noqa: UP045
    scheduler: Optional[str] = _flag(  # noqa: UP045
        "ADDRESS", "A Dask scheduler's address or scheduler file; by default a cluster is started on this machine."
    )
    capacity: Optional[str] = _flag("SIZE", "The most memory to use on each device, such as 20GB.")  # noqa: UP045
    mode: Optional[str] = _flag("MODE", "`record` only measures, and holds no job back; by default `place`.")  # noqa: UP045
    mps: bool = field(
        default=False, metadata={"help": "Start NVIDIA's MPS, so that kernels of different jobs overlap."}
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
    # They go in the job's environment instead, which keeps their values out of `ps` and out of the store.
    pass_envvar_declarations_to_cmd=False,
    pass_default_resources_args=False,  # `more_arguments` does, where there are any.
)
