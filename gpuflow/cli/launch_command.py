"""`gpuflow launch`."""

import asyncio
import sys

import click

from gpuflow.cli.options import script_options
from gpuflow.cli.output import print_line
from gpuflow.launch.slurm_job import SlurmJob
from gpuflow.settings import Settings, parse_seconds


@click.command("launch", context_settings={"allow_interspersed_args": False})
@script_options
@click.option("--interface", metavar="NAME", help="The network between the nodes, such as ib0.")
@click.option(
    "--protocol",
    type=click.Choice(["tls", "ucx"]),
    default="tls",
    show_default=True,
    help="`ucx` can use InfiniBand and NVLink, but lets anyone on the network run code as you.",
)
@click.option(
    "--margin",
    metavar="TIME",
    default="60s",
    show_default=True,
    help="How long before the time limit to stop the script; at most half of the job's time.",
)
def main(
    script: str,
    args: tuple[str, ...],
    name: str | None,
    threads: int | None,
    workers_per_device: int | None,
    mps: bool,
    interface: str | None,
    protocol: str,
    margin: str,
    **settings: str | None,
) -> None:
    """Run a Dask script or Snakemake on all nodes of a Slurm job.

    \b
        sbatch --nodes=2 --gres=gpu:4 --wrap "exec gpuflow launch script.py"

    Call it once in the job, without srun. It starts a scheduler, and workers for every GPU. Shortly before the job's
    time limit it stops the script, saves the records and exits with code 124.
    """
    given = {key: value for key, value in settings.items() if value is not None}
    backend, margin_s = Settings.load(**given).backend, parse_seconds(margin, "--margin")
    job = SlurmJob.current()

    from gpuflow.launch.job_run import run_in_job
    from gpuflow.launch.job_script import JobScript
    from gpuflow.launch.node import NodeOptions

    work, options = JobScript.of(script, args, name), NodeOptions(backend, threads, interface, workers_per_device, mps)
    sys.exit(asyncio.run(run_in_job(job, work, given, options, protocol=protocol, margin_s=margin_s, say=_say)))


def _say(text: str) -> None:
    print_line(f"gpuflow: {text}", stderr=True)
