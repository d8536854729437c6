"""What Slurm says of the job that this process is in."""

import math
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Self

from gpuflow.errors import ClusterError

_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


@dataclass(frozen=True)
class SlurmJob:
    id: str
    #: Of its first component, if it is heterogeneous.
    nodes: int
    #: Each further component of a heterogeneous job has an id of its own.
    other_ids: tuple[str, ...] = ()

    @classmethod
    def current(cls) -> Self:
        if not (job_id := os.environ.get("SLURM_JOB_ID")):
            raise ClusterError("this is not a Slurm job: use `gpuflow launch` under sbatch or salloc, or `gpuflow run`")
        if not shutil.which("srun"):
            raise ClusterError("srun is not on the PATH of this Slurm job")
        if _count("SLURM_STEP_NUM_TASKS") > 1:
            raise ClusterError("`gpuflow launch` calls srun itself: start it once, without srun")
        ids = [os.environ.get(f"SLURM_JOB_ID_HET_GROUP_{group}", "") for group in range(_count("SLURM_HET_SIZE"))]
        # A job inherits these variables from a heterogeneous one that submitted it.
        return cls(job_id, _count("SLURM_JOB_NUM_NODES"), tuple(ids[1:]) if ids[:1] == [job_id] else ())

    @property
    def component_ids(self) -> tuple[str, ...]:
        return (self.id, *self.other_ids)

    def seconds_left(self) -> float | None:
        """Infinite if the job has no limit, and None if Slurm does not tell. The first component to end ends it."""
        answer = ask_slurm("squeue", "--noheader", f"--jobs={self.id}", "--format=%A %L")
        rows = (row for row in map(str.split, answer.splitlines()) if len(row) == 2)
        # The id of one job of an array also stands for the whole array.
        left_s = [_parse_time_left(text) for job_id, text in rows if job_id in self.component_ids]
        return min((seconds for seconds in left_s if seconds is not None), default=None)


def ask_slurm(*argv: str) -> str:
    """Empty if Slurm does not answer. The user's defaults for these commands are left out: they can hide the job."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCONTROL_"))}
    try:
        done = subprocess.run(argv, env=env, capture_output=True, text=True, errors="replace", timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def _parse_time_left(text: str) -> float | None:
    if not (match := _TIME_LEFT.fullmatch(text)):
        return math.inf if text == "UNLIMITED" else None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 1
