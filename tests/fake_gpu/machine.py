"""A machine with fake GPUs, as the test that sets it up sees it."""

import functools
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.fake_gpu.build import ROOT, libraries
from tests.fake_gpu.state import Failure, Gpu, Holder, locked

MB = 10**6
#: What each context takes of its GPU.
CONTEXT_BYTES = 20 * MB
POWER_W = 100

_HERE = Path(__file__).parent
_SWITCHES = ("mps", "in_container", "cuda_is_broken")


def uuid_of(number, prefix="GPU"):
    return f"{prefix}-{number + 1:02x}aaaaaa-1111-2222-3333-444444444444"


def card(number=0, total_bytes=1000 * MB, *, instances=(), **facts):
    """`instances` are the sizes of its MIG slices.

    Further facts: speed, forbidden, has_gpm, has_mempools, mig_mode, exclusive_process.
    """
    slices = [
        {"uuid": uuid_of(16 * number + slot, "MIG"), "total_bytes": size, "model": "Fake GPU MIG"}
        for slot, size in enumerate(instances)
    ]
    return {"uuid": uuid_of(number), "model": "Fake GPU", "total_bytes": total_bytes, "instances": slices, **facts}


class Machine:
    """Where a method takes a `uuid`, that is a card's or a MIG instance's, and by default the first card's."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @classmethod
    def create(cls, folder, *cards):
        machine = cls(folder)
        machine.folder.mkdir(parents=True, exist_ok=True)
        machine.reset(*cards)
        return machine

    def reset(self, *cards):
        """Living processes keep their memory, and the devices that they found when they started CUDA."""
        gpus = [gpu for index, facts in enumerate(cards or [card()]) for gpu in _gpus_of(index, **facts)]
        with self._state() as state:
            state.gpus[: len(gpus)], state.gpu_count = gpus, len(gpus)
            state.context_bytes, state.power_w = CONTEXT_BYTES, POWER_W
        self.set(foreign={}, failing={}, pinnable_bytes=2**62, **dict.fromkeys(_SWITCHES, False))
        self.reset_counters()

    def set(self, *, foreign=None, failing=None, pinnable_bytes=None, **switches):
        """Takes effect at once in all its processes. The switches are mps, in_container and cuda_is_broken.

        `foreign` is {uuid: {pid: bytes}}. `failing` is {NVML function without its prefix, or "*": error name}.
        `pinnable_bytes` is the most RAM that all its processes together can pin.
        """
        import pynvml

        with self._state() as state:
            if foreign is not None:
                holders = [Holder(uuid.encode(), *each) for uuid, usage in foreign.items() for each in usage.items()]
                state.foreign[: len(holders)], state.foreign_count = holders, len(holders)
            if failing is not None:
                codes = [Failure(name.encode(), getattr(pynvml, f"NVML_ERROR_{why}")) for name, why in failing.items()]
                state.failures[: len(codes)], state.failure_count = codes, len(codes)
            if pinnable_bytes is not None:
                state.pinnable_bytes = pinnable_bytes
            for name, is_on in switches.items():
                assert name in _SWITCHES, name
                setattr(state, name, is_on)

    def usage(self, uuid=None):
        """The bytes that each process has now, with its contexts, by pid."""
        with self._state() as state:
            return state.usage(_chosen(state, uuid))

    def pinned_bytes(self):
        """The RAM that its processes have pinned now. It is no part of any card's memory."""
        with self._state() as state:
            return sum(holder.pinned_bytes for holder in state.holders[: state.holder_count])

    def high_water_bytes(self, uuid=None):
        """The most that was in use after any allocation, with contexts and foreign processes."""
        with self._state() as state:
            return _chosen(state, uuid).high_water_bytes

    def refusals(self, uuid=None):
        """How many allocations and contexts the driver has refused for want of memory."""
        with self._state() as state:
            return _chosen(state, uuid).refusals

    def reset_counters(self):
        """On every GPU, the high-water mark falls to what is in use, and the refusals to none."""
        with self._state() as state:
            for gpu in state.gpus[: state.gpu_count]:
                gpu.high_water_bytes, gpu.refusals = sum(state.usage(gpu).values()), 0

    def environment(self, **variables):
        hidden = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
        stand_ins = [_HERE / "site", *([] if find_spec("numba_cuda") else [_HERE / "site_without_numba"])]
        return {
            **{name: value for name, value in os.environ.items() if name not in hidden},
            "PYTHONPATH": _before("PYTHONPATH", *stand_ins, ROOT),
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", libraries()),
            "XDG_CACHE_HOME": _cache_folder().name,
            "FAKE_GPU_MACHINE": str(self.folder),
            # JAX would ask cuDNN, cuBLAS and others for their versions, and they do not start.
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
            **variables,
        }

    def _state(self):
        return locked(self.folder / "state")


def _gpus_of(index, instances, **facts):
    facts = {"card": index, "has_mempools": True, "mig_mode": bool(instances), **facts}
    assert set(facts) <= set(dict(Gpu._fields_)), facts
    for each in (facts, *({**facts, **instance, "is_instance": True} for instance in instances)):
        yield Gpu(**{name: value.encode() if isinstance(value, str) else value for name, value in each.items()})


def _chosen(state, uuid):
    return state.gpus[0] if uuid is None else state.gpu(uuid)


def _before(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


@functools.cache
def _cache_folder():
    """It is deleted when this process ends."""
    return tempfile.TemporaryDirectory(prefix="fake-gpu-cache-", ignore_cleanup_errors=True)
