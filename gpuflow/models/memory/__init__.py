"""Learning how much memory a task needs, from the earlier attempts of its kind.

Four predictors compete: one level for every task, a formula in the features, a Gaussian process over similar tasks, and
a formula corrected by that process. Each one's leave-one-out errors give its margin. The winner is the one whose bounds
would have reserved the fewest byte-seconds, counting misses.

The margin widens for a short history, for a task unlike those seen, and for new code. A task that ran out of memory
gets twice what it reached. A lasting change of level drops the attempts from before it.
"""

from gpuflow.models.memory.forecaster import ROOM_AFTER_LOWER_BOUND
from gpuflow.models.memory.history import KindLearner, Observation, observations_of
from gpuflow.models.memory.model import MemoryModel
from gpuflow.models.memory.series import PeakSeries

__all__ = ["ROOM_AFTER_LOWER_BOUND", "KindLearner", "MemoryModel", "Observation", "PeakSeries", "observations_of"]
