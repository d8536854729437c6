"""The audit of RAM: what the process holds beyond NumPy's metered blocks, and which task took it."""
