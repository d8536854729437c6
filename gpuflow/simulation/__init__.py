"""Replaying work through the real placement code, on simulated devices. Nothing here is a measurement."""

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
