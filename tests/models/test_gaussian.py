import numpy as np
import pytest
from scipy.optimize import approx_fprime

from gpuflow.models.gaussian import COSTS, PEAKS, GaussianProcess, loss_and_gradient

POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (20, 3))
VALUES = np.sin(POINTS[:, 0]) + POINTS[:, 1] * POINTS[:, 2] / 9

pytestmark = pytest.mark.parametrize("prior", [COSTS, PEAKS])


def test_the_gradient_is_that_of_the_loss(prior):
    settings, given = np.array([0.2, -3, 0.3, -1, 0.5, -0.4, -2]), (POINTS, VALUES, np.zeros(7), prior)
    numerical = approx_fprime(settings, lambda at: loss_and_gradient(at, *given)[0], 1e-6)
    assert loss_and_gradient(settings, *given)[1] == pytest.approx(numerical, abs=1e-3)


def test_uncertainty_grows_away_from_the_rows(prior):
    _, (near, far) = GaussianProcess(POINTS, VALUES, prior, plain=2).predict(np.array([[0.0] * 3, [5.0] * 3]))
    assert 10 * near < far


def test_one_point_is_predicted_as_among_many_but_with_its_noise(prior):
    process, points = GaussianProcess(POINTS, VALUES, prior), np.random.default_rng(1).uniform(-2, 2, (300, 3))
    means, deviations = process.predict(points)
    single_means, single_deviations = np.array([process.predict_one(point) for point in points.tolist()]).T
    assert single_means == pytest.approx(means)
    noise = single_deviations**2 - deviations**2
    assert noise[0] > 0 and noise == pytest.approx(noise[0])


def test_a_held_out_error_is_that_of_a_fit_without_the_row(prior):
    whole = GaussianProcess(POINTS, VALUES, prior)
    rest = GaussianProcess(POINTS[1:], VALUES[1:], prior, start=whole.log_settings, evaluations=0)
    assert whole.held_out_errors[0] == pytest.approx(VALUES[0] - rest.predict(POINTS[:1])[0][0], abs=1e-3)
