"""Newton's method, on an objective whose maximum is at 0."""

import numpy as np

from latentmc.numerics.newton import ObjectiveValue, find_argmax_by_newton, maximise_by_newton


def test_unchecked_final_newton_step_reaches_maximum():
    def evaluate_objective(theta):
        return ObjectiveValue(
            theta,
            50 * (theta - np.exp(theta)).sum(),
            (50 - 50 * np.exp(theta), np.diag(50 * np.exp(theta))),
        )

    bounds, start = (np.full(2, -9.0), np.full(2, 9.0)), evaluate_objective(np.array([1.0, -2.0]))
    assert np.abs(find_argmax_by_newton(evaluate_objective, start, bounds, 100)).max() < 1e-5
    assert (
        np.abs(maximise_by_newton(evaluate_objective, start, bounds, 1e-3).point.theta).max() > 1e-5
    )
