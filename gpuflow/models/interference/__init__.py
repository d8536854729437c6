"""How much a task slows down beside another, and the observations to learn that from."""

from gpuflow.models.interference.concurrency import concurrency_exponent, first_limit
from gpuflow.models.interference.learner import SharingLearner, is_measurable
from gpuflow.models.interference.model import InterferenceModel, kind_profile
from gpuflow.models.interference.slowdowns import observed_slowdowns

__all__ = [
    "InterferenceModel",
    "SharingLearner",
    "concurrency_exponent",
    "first_limit",
    "is_measurable",
    "kind_profile",
    "observed_slowdowns",
]
