"""The time of computation and communication, predicted three ways (Pallipuram et al. 2015).

*Subjective* is from a few stated rates, *objective* from the micro-benchmarks of `gpuflow calibrate`, and *hybrid* is
either of those corrected by recorded attempts. Importing this package loads neither SciPy nor scikit-learn.
"""

from gpuflow.models.analytical.durations import Duration, DurationModel
from gpuflow.models.analytical.hardware import Catalogue, Curve, Hardware, calibration_extra
from gpuflow.models.analytical.transfers import corrected_network

__all__ = ["Catalogue", "Curve", "Duration", "DurationModel", "Hardware", "calibration_extra", "corrected_network"]
