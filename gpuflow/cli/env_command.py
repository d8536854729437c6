"""`gpuflow env`."""

import os
import shlex

import click

from gpuflow.devices.driver import enable_driver_meter


@click.command("env")
def main() -> None:
    """Print the shell commands that make workers load the driver meter.

    \b
        eval "$(gpuflow env)"
        dask cuda worker tcp://scheduler:8786 --nthreads 8

    Run it on each node, before its workers start. The clusters that gpuflow starts need none of this. Without a GPU it
    prints nothing.
    """
    before = dict(os.environ)
    if enable_driver_meter():
        for name, value in sorted(os.environ.items() - before.items()):
            click.echo(f"export {name}={shlex.quote(value)}")
