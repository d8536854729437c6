"""The audit of RAM: what the process holds beyond NumPy's metered blocks, and which task took it.

A task that reused what an allocator had kept would seem to take nothing. So between tasks glibc's heap is trimmed and
Arrow's pool emptied, and glibc gives large blocks back as they are freed unless the user has set its thresholds.

A task that runs alone is measured to within a few MB. Of tasks that take and free memory at the same moment, one may be
charged part of another's. Imports, received data and mapped files are charged to no task. The audit does not see shared
memory, a child process that lives under 0.1 s, or a pool of processes that an earlier task started.
"""
