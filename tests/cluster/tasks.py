"""Tasks for cluster tests. They meet through files, which work across processes and are invisible to gpuflow."""

import time
from pathlib import Path

import numpy as np

from benchmarks.holding import hold
from tests.clusters import MB, wait_until


def block(size_mb):
    return np.empty(int(size_mb * MB), np.uint8)


def filled(size_mb, value):
    return np.full(size_mb * MB, value, np.uint8)


def hold_mb(size_mb, seconds=0.05):
    return hold(int(size_mb * MB), seconds)


def identity(value):
    return value


class Secret:
    """A number that gpuflow cannot see in a task's arguments, so that its prediction is wrong."""

    def __init__(self, value):
        self.value = value


def hold_secret(size_mb, seconds=0.05):
    return hold_mb(size_mb.value, seconds)


class Signals:
    def __init__(self, folder):
        self._folder = Path(folder)

    def set(self, name):
        with (self._folder / f"signal-{name}").open("a") as file:
            file.write(".")

    def count(self, name):
        path = self._folder / f"signal-{name}"
        return path.stat().st_size if path.exists() else 0

    def wait(self, name, count=1):
        wait_until(lambda: self.count(name) >= count)

    def meet(self, name, count):
        self.set(name)
        self.wait(name, count)

    def work_until(self, name):
        """Wait as a task that computes would look."""
        wait_until(lambda: _spin() or self.count(name))


def _spin():
    until_s = time.thread_time() + 0.005
    while time.thread_time() < until_s:
        pass


def hold_until(signals, size_mb, name="go"):
    array = block(size_mb)
    signals.set("holding")
    signals.work_until(name)
    return array.nbytes
