"""`gpuflow env`."""

import os
import shlex

import click

from gpuflow.devices.driver import enable_driver_meter


@click.command("env")
def main() -> None:
    """Set up a shell for Dask workers that you start yourself.

    \b
        eval "$(gpuflow env)"
        dask cuda worker tcp://scheduler:8786 --nthreads 8

    It prints the variables that load the driver meter, which measures and limits the GPU memory of PyTorch, JAX and
    other libraries. Run it on each node before the workers start. Clusters that gpuflow starts do not need it. Without
    a GPU it prints nothing.
    """
    before = dict(os.environ)
    if enable_driver_meter():
        for name, value in sorted(os.environ.items() - before.items()):
            click.echo(f"export {name}={shlex.quote(value)}")
