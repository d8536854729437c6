"""The workflows under gpuflow, and under what users do without it. Run `python -m benchmarks.side_by_side`.

It runs each case on one device under each policy, in shuffled rounds, and prints Markdown tables of makespan, failures,
peak memory and, on a GPU, energy. The cases are scripts in workflows/, and two that cannot gain from sharing:
`products`, whose tasks each fill the device, and `chain`, whose tasks run in sequence. A case is left out, with the
reason, if its packages or its model cannot be had.

Policies
- 1 thread: one task per device, which is dask-cuda's default.
- 2, 4 and 8 threads: stock Dask; on a GPU, 4 and 8 only.
- `resources=`: stock Dask on 8 threads, told each task's measured peak and inputs.
- gpuflow cold: 8 threads and an empty store.
- gpuflow warm: a store with one earlier run of the workflow, at another seed and so mostly at other sizes.
- warm, processes: on a GPU only; the same store, and 4 worker processes of 2 threads on the card.

On the host
- The capacity is 1.5 times the peak with one task at a time. The cases in `cases.UNLIMITED_ON_HOST` have none.
- Peak memory is the rise in the worker's resident memory, from the kernel's high-water mark.
- A run fails on an error, a failed check, or a peak over 1.1 times the capacity.
- There are 5 rounds.

On a GPU
- The capacity is the whole card, and the scales are estimates.
- Peak memory is the rise in the card's used memory, caches included, from NVML every 5 ms.
- A run fails on an error or a failed check.
- There are 3 rounds, or as many as fit in 140 s.

A policy that fails once is no rival, and sits out the later rounds. A ratio is the median of those of each round.
Times leave out starting the clusters, and attaching and detaching gpuflow. Dask's profiler and GIL monitor are off
under every policy, so that the clusters which wait their turn stay idle.
"""
