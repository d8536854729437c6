"""Quantities as people read them. An unknown one is a dash, never zero."""

UNKNOWN = "-"


def format_size(size_bytes: float | None) -> str:
    """Decimal units, as in the settings: 200MB is shown as 200 MB."""
    if size_bytes is None:
        return UNKNOWN
    return _prefixed(size_bytes, "B") or f"{size_bytes:.0f} B"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if abs(seconds) >= 100 * 3600:
        return f"{seconds / 3600:,.0f} h"
    for unit, scale, least_s in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 0.9995), ("ms", 1e-3, 0.9995e-3)):
        if abs(seconds) >= least_s:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs" if seconds else "0 s"


def format_energy(energy_j: float | None) -> str:
    if energy_j is None:
        return UNKNOWN
    return _prefixed(energy_j, "J") or f"{energy_j:.3g} J"


def _prefixed(amount: float, unit: str) -> str | None:
    """None for an amount that needs no prefix."""
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(amount) >= 0.9995 * scale:
            return f"{amount / scale:.3g} {prefix}{unit}"
    return None
