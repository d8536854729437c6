"""What the benchmarks that need a GPU share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import click

from gpuflow.devices import Backend, LimitAction, Measurement, open_backend, visible_gpus
from gpuflow.errors import DeviceError

T = TypeVar("T")


@contextmanager
def opened_gpu(*, kernels: bool = False) -> Iterator[Backend]:
    """The first visible GPU, as a worker holds it."""
    try:
        if not visible_gpus():
            raise DeviceError("this benchmark measures a GPU, and none is visible")
        backend = open_backend("cuda", worker_name="benchmark", warn=_warn, kernels=kernels)
    except DeviceError as error:
        raise click.ClickException(str(error)) from None
    try:
        yield backend
    finally:
        backend.close()


def as_task(backend: Backend, call: Callable[[], T]) -> tuple[T, Measurement]:
    """Under a meter without a limit."""
    meter = backend.meter(None, lambda _: LimitAction.REFUSE)
    return meter.run(call), meter.close()


def _warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)
