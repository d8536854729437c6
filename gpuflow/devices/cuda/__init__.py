"""The `cuda` back end. Its modules import CuPy, so `opening` imports them only where there is a GPU.

A device's capacity is its free memory, plus what gpuflow's workers hold on it, less the headroom. It is measured again
at each sample, so no task is charged for other processes or for loaded code. A task ends once its stream has finished
what it queued. After an illegal access the worker is restarted, and the tasks that were running rerun one at a time, so
that the one at fault gets the error.
"""
