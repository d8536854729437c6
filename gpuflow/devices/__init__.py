"""Devices: discovery, telemetry and meters. Importing this package imports no array library."""

from gpuflow.devices.contract import (
    Aborted,
    Backend,
    DeviceInfo,
    Effort,
    Entry,
    Gate,
    LimitAction,
    Measurement,
    Meter,
    ProgramMeter,
    Telemetry,
)
from gpuflow.devices.diagnosis import diagnose
from gpuflow.devices.discovery import process_memory_bytes, visible_gpus
from gpuflow.devices.energy import EnergyAccount
from gpuflow.devices.faults import looks_out_of_memory, may_be_out_of_memory, may_look_out_of_memory
from gpuflow.devices.opening import open_backend

__all__ = [
    "Aborted",
    "Backend",
    "DeviceInfo",
    "Effort",
    "EnergyAccount",
    "Entry",
    "Gate",
    "LimitAction",
    "Measurement",
    "Meter",
    "ProgramMeter",
    "Telemetry",
    "diagnose",
    "looks_out_of_memory",
    "may_be_out_of_memory",
    "may_look_out_of_memory",
    "open_backend",
    "process_memory_bytes",
    "visible_gpus",
]
