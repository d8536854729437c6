"""The file that holds a machine's state. `c/machine.h` has the same layout."""

import fcntl
import os
from contextlib import contextmanager
from ctypes import Structure, c_char, c_int64


def _numbers(names):
    return [(name, c_int64) for name in names.split()]


class Gpu(Structure):
    _fields_ = (
        ("uuid", c_char * 48),
        ("model", c_char * 48),
        *_numbers("card is_instance total_bytes speed forbidden has_gpm has_mempools mig_mode exclusive_process"),
        *_numbers("high_water_bytes refusals"),
    )


class Holder(Structure):
    _fields_ = (("uuid", c_char * 48), *_numbers("pid bytes contexts pinned_bytes"))


class Failure(Structure):
    _fields_ = (("function", c_char * 64), ("code", c_int64))


class State(Structure):
    _fields_ = (
        *_numbers("mps in_container cuda_is_broken context_bytes power_w pinnable_bytes"),
        *_numbers("gpu_count foreign_count failure_count holder_count"),
        ("gpus", Gpu * 64),
        ("foreign", Holder * 64),
        ("failures", Failure * 64),
        ("holders", Holder * 256),
    )

    def gpu(self, uuid):
        return {gpu.uuid.decode(): gpu for gpu in self.gpus[: self.gpu_count]}[uuid]

    def usage(self, gpu):
        """Bytes by process."""
        holders = (*self.foreign[: self.foreign_count], *self.holders[: self.holder_count])
        return {each.pid: each.bytes for each in holders if each.uuid == gpu.uuid and each.bytes}


@contextmanager
def locked(path):
    """The state without its dead processes. Changes to it are written back."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            file.readinto(state := State())
            for at in range(state.holder_count):
                if not _is_alive(file, at):
                    state.holders[at] = Holder()
            yield state
            os.pwrite(file.fileno(), state, 0)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not, if another thread has forked meanwhile


def _is_alive(file, holder):
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, holder)
    except (BlockingIOError, PermissionError):
        return True
    fcntl.lockf(file, fcntl.LOCK_UN, 1, holder)
    return False
