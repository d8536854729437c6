"""Learning how much memory a task needs, from the earlier attempts of its kind."""

from gpuflow.models.memory.forecaster import ROOM_AFTER_LOWER_BOUND, Forecast, Forecaster
from gpuflow.models.memory.history import KindLearner, Observation, observations_of
from gpuflow.models.memory.model import MemoryModel
from gpuflow.models.memory.series import PeakSeries

__all__ = [
    "ROOM_AFTER_LOWER_BOUND",
    "Forecast",
    "Forecaster",
    "KindLearner",
    "MemoryModel",
    "Observation",
    "PeakSeries",
    "observations_of",
]
