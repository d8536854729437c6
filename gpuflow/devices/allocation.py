"""Which share of its host a process has been given."""

import os
from contextlib import suppress

from gpuflow.devices import nvml
from gpuflow.errors import DeviceError

#: What names a job under Slurm, PBS, LSF, Grid Engine, OAR and HTCondor. The jobs of an array may share an id.
_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "LSB_JOBINDEX",
    "JOB_ID",
    "SGE_TASK_ID",
    "OAR_JOB_ID",
    "_CONDOR_SLOT",
)


def current_allocation() -> str:
    """A name that two processes of a host share if a program started by either may use the other's device.

    They must be in one batch job, and be able to open the same cards: a job step or a container may be confined to
    fewer. `CUDA_VISIBLE_DEVICES` does not count, since each program is given its own.
    """
    parts = [f"{name}={os.environ[name]}" for name in _JOB_VARIABLES if name in os.environ]
    with suppress(DeviceError):
        parts += sorted(card.uuid for card in nvml.cards())
    return " ".join(parts)
