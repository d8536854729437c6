"""Replaying work through the real placement code, on simulated devices. Nothing here is a measurement.

A replay takes from its run each task's memory over time, its dependencies, and the order of starting in place of Dask's
priorities. A result stays until the last task that needs it ends, and a view counts as a copy. A task that was
submitted while nothing ran waits for all earlier ones and for the script's pause. Tasks that waited for each other keep
their recorded times, and a P2P shuffle's buffers count only as part of the tasks that fill them.
"""

from gpuflow.simulation.predictors import Exact, Informed, Learned, Unmetered
from gpuflow.simulation.simulator import Simulator
from gpuflow.simulation.workload import Machine, Phase, Result, Slowdown, Work, Workload

__all__ = [
    "Exact",
    "Informed",
    "Learned",
    "Machine",
    "Phase",
    "Result",
    "Simulator",
    "Slowdown",
    "Unmetered",
    "Work",
    "Workload",
]
