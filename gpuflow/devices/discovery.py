"""Which GPUs this process has been given. Nothing here starts CUDA, so a process may still fork afterwards."""

import logging
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from itertools import takewhile

from gpuflow.devices import nvml
from gpuflow.devices.nvml import Gpu
from gpuflow.errors import DeviceError

logger = logging.getLogger(__name__)

HOST_ADVICE = 'to run without a GPU, choose the backend "host"'

#: How people and schedulers write "no GPU" in `CUDA_VISIBLE_DEVICES`.
_NO_DEVICES = frozenset({"", "nodevfiles", "none", "void"})
_SLURM_GRANTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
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


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs and MIG instances that this process may use, in the order in which it was given them.

    Raises `DeviceError` where it was given GPUs that cannot be used.
    """
    return [gpu.uuid for gpu in find_gpus()]


def find_gpus() -> list[Gpu]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = None if listed is None else list(takewhile(_names_a_device, map(str.strip, listed.split(","))))
    if names == []:
        return []
    grant = "CUDA_VISIBLE_DEVICES" if names else next((name for name in _SLURM_GRANTS if os.environ.get(name)), None)
    prefix = f"{grant}={os.environ[grant]} names a GPU, but " if grant else ""
    try:
        cards = nvml.cards()
    except DeviceError as error:
        if grant is None and isinstance(error, nvml.NoDriver):
            return []
        raise DeviceError(f"{prefix}{error}; {HOST_ADVICE}") from None
    gpus = able_to_compute(cards) if names is None else _named(names, cards)
    if not gpus and (grant or cards):
        present = ", ".join(gpu.uuid for gpu in able_to_compute(cards)) or "no GPU or MIG instance that can compute"
        raise DeviceError(f"{prefix}this machine has {present}; {HOST_ADVICE}")
    return gpus


def current_allocation() -> str:
    """A name that two processes of a host share if a program started by either may use the other's device.

    They must be in one batch job, and be able to open the same cards: a job step or a container may be confined to
    fewer. `CUDA_VISIBLE_DEVICES` does not count, since each program is given its own.
    """
    parts = [f"{name}={os.environ[name]}" for name in _JOB_VARIABLES if name in os.environ]
    with suppress(DeviceError):
        parts += sorted(card.uuid for card in nvml.cards())
    return " ".join(parts)


def process_memory_bytes(device_ids: Iterable[str], pids: Collection[int]) -> int | None:
    """The most device memory that these processes together hold on any one of the GPUs with these UUIDs.

    None is unknown: NVML lists none of them, which is also how a container's process ids look.
    """
    totals = []
    for sensors in filter(None, map(sensors_of, device_ids)):
        sizes = [size for pid, size in (sensors.processes() or {}).items() if pid in pids and size is not None]
        if sizes:
            totals.append(sum(sizes))
    return max(totals, default=None)


@cache
def sensors_of(uuid: str) -> nvml.Sensors | None:
    """None where NVML does not know the GPU."""
    try:
        gpus = able_to_compute(nvml.cards())
    except DeviceError:
        return None
    return next((nvml.Sensors(gpu, logger.warning) for gpu in gpus if gpu.uuid == uuid), None)


def _names_a_device(name: str) -> bool:
    return name.lower() not in _NO_DEVICES and not name.startswith("-")


def able_to_compute(cards: list[Gpu]) -> list[Gpu]:
    """Each card, or in MIG mode its instances."""
    return [gpu for card in cards for gpu in ((card,) if card.instances is None else card.instances)]


def _named(names: list[str], cards: list[Gpu]) -> list[Gpu]:
    """As CUDA reads the list: it ends at the first name that matches no device, or several."""
    gpus: list[Gpu] = []
    for name in names:
        if name.isdecimal():
            # CUDA counts only the cards that it can open.
            matches = cards[int(name) : int(name) + 1]
        elif name.startswith("MIG-GPU-"):
            # The old form, MIG-<card>/<instance>/<compute instance>.
            matches = [card for card in cards if card.uuid == name[4:].partition("/")[0]]
            matches = matches if len(able_to_compute(matches)) == 1 else []
        else:
            matches = [gpu for gpu in {*cards, *able_to_compute(cards)} if len(name) > 4 and gpu.uuid.startswith(name)]
        # A card in MIG mode stands for its first instance.
        usable = able_to_compute(matches)[:1] if len(matches) == 1 else []
        if not usable:
            break
        gpus += [gpu for gpu in usable if gpu not in gpus]
    return gpus
