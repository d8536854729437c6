"""The ledger and the policy: events in, decisions out. No I/O, no clock and no threads."""

from gpuflow.placement.engine import Placement
from gpuflow.placement.events import (
    Decision,
    Fail,
    Grant,
    Grow,
    Overflow,
    Refuse,
    Restart,
    Restore,
    Revoke,
    Spill,
    Trim,
    Warn,
)
from gpuflow.placement.state import (
    Activity,
    Device,
    Hardware,
    Lease,
    LeaseState,
    Node,
    Policy,
    Spillable,
    Task,
    TaskPredictor,
    Worker,
)
from gpuflow.records import Estimate

__all__ = [
    "Activity",
    "Decision",
    "Device",
    "Estimate",
    "Fail",
    "Grant",
    "Grow",
    "Hardware",
    "Lease",
    "LeaseState",
    "Node",
    "Overflow",
    "Placement",
    "Policy",
    "Refuse",
    "Restart",
    "Restore",
    "Revoke",
    "Spill",
    "Spillable",
    "Task",
    "TaskPredictor",
    "Trim",
    "Warn",
    "Worker",
]
