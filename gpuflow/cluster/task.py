"""A Dask task as the scheduler plugin knows it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuflow.cluster.protocol import ResultSize
from gpuflow.errors import ClusterError, GpuflowError
from gpuflow.placement import Estimate, Lease, Task
from gpuflow.tasks import Description, SharedArguments, ValueSummary, describe

#: Types that `distributed` names for scattered data, which no attempt has measured.
_DEVICE_TYPES = ("numpy.", "pandas.", "cupy.", "cupyx.", "cudf.", "torch.")


class KnownResult(NamedTuple):
    attempt_id: str
    size: ResultSize
    #: Where it was made.
    worker: str


@dataclass(slots=True, eq=False, kw_only=True)
class ReadyTask(Task):
    """One spell of being ready, and the attempt that follows.

    A whole graph may be ready at once. Each list or nested dict here adds to every full garbage collection.
    """

    description: Description
    ready_at: float
    dependencies: tuple[str, ...]
    dependency_bytes: int
    #: The inputs whose size is only what their task left allocated, which may have been garbage or a cache.
    guessed_inputs: Sequence[Hashable] = ()
    lease: Lease | None = None
    #: The places among its paths of those that its kind writes. What an earlier run left there is no feature.
    output_paths: Sequence[int] = ()
    #: It is about to fail for what an attempt already recorded.
    is_recorded: bool = False
    #: The models' latest answer, and the back end and generation of the model that gave it.
    estimate: Estimate | None = None
    estimated_by: tuple[str, int] | None = None


def ready_task(ts: Any, results: dict[Hashable, KnownResult], shared: SharedArguments, now: float) -> ReadyTask:
    summaries: dict[Hashable, ValueSummary | int] = {}
    inputs: dict[Hashable, int] = {}
    nearby_bytes: dict[str, int] = {}
    dependencies, guessed_inputs, dependency_bytes = [], [], 0
    for dependency in ts.dependencies:
        key, size_bytes = dependency.key, max(dependency.nbytes, 0)
        dependency_bytes += size_bytes
        if result := results.get(key):
            dependencies.append(result.attempt_id)
            summaries[key] = result.size.summary or size_bytes
            device_bytes = result.size.device_bytes
            if result.size.is_guess:
                guessed_inputs.append(key)
        else:
            summaries[key] = size_bytes
            device_bytes = size_bytes if (dependency.type or "").startswith(_DEVICE_TYPES) else 0
        if device_bytes and not dependency.actor:  # a task gets only a handle to an actor
            inputs[key] = device_bytes
        for holder in dependency.who_has or ():
            nearby_bytes[holder.address] = nearby_bytes.get(holder.address, 0) + size_bytes
    description = describe(ts.run_spec, summaries, shared)
    return ReadyTask(
        ts.key,
        description.kind.name,
        ts.priority or (),
        inputs,
        nearby_bytes,
        resources=ts.resource_restrictions or None,
        declared_bytes=description.peak_bytes,
        least_bytes=description.least_peak_bytes,
        exclusive=description.exclusive,
        restartable=bool(description.restartable or description.is_retried_by_owner),
        devices=description.devices,
        external=description.external,
        # A workflow manager retries a program under a new key.
        identity=(description.kind.name, frozenset(description.features.items())) if description.external else None,
        has_dependents=bool(ts.waiters),
        threads=description.threads or 0,
        ram_bytes=description.ram_bytes or 0,
        may_need_no_device=description.may_need_no_device,
        description=description,
        ready_at=now,
        dependencies=tuple(dependencies),
        dependency_bytes=dependency_bytes,
        guessed_inputs=tuple(guessed_inputs),
    )


def asks_for_several_gpus(task: ReadyTask) -> GpuflowError | None:
    for name, amount in (task.resources or {}).items():
        if name.lower() in ("gpu", "gpus") and amount > 1 and not task.external:
            return ClusterError(
                f"task {task.key} asks for {amount:g} GPUs, but a Python task runs on its worker's one GPU; "
                "run a program on several with gpuflow.command(devices=N)"
            )
    return None
