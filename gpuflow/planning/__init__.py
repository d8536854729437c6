"""Choices made from costs: which configuration to run, and how to split work over unequal devices."""

from gpuflow.planning.configurations import search
from gpuflow.planning.front import Plan, time_energy_front

__all__ = ["Plan", "search", "time_energy_front"]
