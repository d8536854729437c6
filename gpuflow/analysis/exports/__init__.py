"""A run in the formats that other tools read. Each module loads its own library, so import the one that you need."""

import hashlib

from gpuflow.records import ATTEMPTS

#: An attempt's own figures. Those that are unknown are left out of an export, never written as zero.
FIGURES = (
    *("attempt", "kind", "kind_version", "backend", "status", "duration_s", "stalled_s", "wait_reason", "concurrency"),
    *("input_bytes", "predicted_bytes", "first_lease_bytes", "final_lease_bytes", "overdrawn_bytes"),
    *("peak_bytes", "peak_method", "peak_is_lower_bound", "host_peak_bytes", "energy_j", "energy_method"),
)
#: What describes an attempt. The two long lists are most of a run's bytes, and only CSV has them.
DESCRIBED_COLUMNS = [name for name in ATTEMPTS.names if name not in ("usage", "neighbours")]


def name_for(*parts: object) -> str:
    """An identifier that is the same in every export, and holds none of the user's text."""
    return hashlib.sha256(repr([str(part) for part in parts]).encode()).hexdigest()[:16]
