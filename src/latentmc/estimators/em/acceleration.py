"""Jamshidian and Jennrich's (1993, 1997) accelerations of EM.

With g the observed score and e the EM step, the search directions are:

    conjugate gradient   p ← e − p·(eᵀΔg)/(pᵀΔg)
    QN1                  −A·e,      A being Broyden's estimate of (de/dθ)⁻¹
    QN2                  e − B·g,   B being a BFGS correction to the inverse Hessian

Δ is the change over the last step. A method takes the EM step instead if its likelihood is higher.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from latentmc.estimators.em.maximisation import AutoMaximisation, build_exact_or_simulated_loglik
from latentmc.estimators.em.slots import EMOptions, EMRun
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.settings.errors import InputError


class AccelerationIterate(NamedTuple):
    theta: Array
    score: Array  # g
    em_step: Array  # e


@dataclass
class DirectionHistory:
    """The state accumulated since the last fallback to the EM step."""

    step_count: int = 0
    last_direction: Array = field(init=False)  # of the conjugate gradient method
    quasi_newton_matrix: Array | None = None  # A of QN1, or B of QN2


@dataclass
class AccelerationState:
    last_iterate: AccelerationIterate | None = None
    history: DirectionHistory = field(default_factory=DirectionHistory)


class _AcceleratedMaximisation(AutoMaximisation):
    uses_line_search: ClassVar[bool] = True  # one secant step along the search direction

    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        if algorithm.approximation.name != "average" or algorithm.amount.name == "ascent":
            raise InputError(f"has maximisation {self}, which needs one new sample per iteration")

    @abstractmethod
    def compute_direction_and_update_history(
        self,
        current: AccelerationIterate,
        change: AccelerationIterate | None,
        history: DirectionHistory,
    ) -> Array:
        """Return the search direction at `current`, and update `history`.

        `change` is `current` minus the previous iterate, or None in the first iteration.
        """

    def step(self, run: EMRun) -> Array:
        em_theta, likelihood = super().step(run), build_exact_or_simulated_loglik(run)
        bounds = run.problem.lower, run.problem.upper
        current = AccelerationIterate(
            run.theta, run.evaluate_q(run.theta).gradient, em_theta - run.theta
        )
        state = run.memory.of(AccelerationState)
        change = (
            AccelerationIterate(*np.subtract(current, state.last_iterate))
            if state.last_iterate
            else None
        )
        state.last_iterate = current
        with np.errstate(divide="ignore", invalid="ignore"):
            direction = self.compute_direction_and_update_history(current, change, state.history)
        if np.isfinite(direction).all():
            direction = direction / max(1.0, np.abs(direction).max())
            best = likelihood((run.theta + direction).clip(*bounds))
            slope_decrease = (
                (current.score - best.derivatives[0]) @ direction if np.isfinite(best.value) else 0
            )
            if self.uses_line_search and slope_decrease > 0:
                direction = direction * np.clip(
                    current.score @ direction / slope_decrease, -1e3, 1e3
                )
                secant_point = likelihood(
                    (run.theta + direction / max(1.0, np.abs(direction).max() / 2)).clip(*bounds)
                )
                best = max(best, secant_point, key=lambda point: point.value)
            if best.value >= max(likelihood(em_theta).value, -1e300):
                return best.theta
        state.history = DirectionHistory()
        return em_theta


class ConjugateGradientAcceleration(_AcceleratedMaximisation):
    """Conjugate gradients preconditioned by the EM step, restarted every dim θ steps."""

    def compute_direction_and_update_history(
        self,
        current: AccelerationIterate,
        change: AccelerationIterate | None,
        history: DirectionHistory,
    ) -> Array:
        direction = current.em_step
        if change and history.step_count % len(direction):
            previous = history.last_direction
            direction = direction - previous * (direction @ change.score) / (
                previous @ change.score
            )
        history.last_direction, history.step_count = direction, history.step_count + 1
        return direction


class BroydenAcceleration(_AcceleratedMaximisation):
    """QN1: Broyden's method for the root of the EM step e(θ)."""

    uses_line_search: ClassVar[bool] = False

    def compute_direction_and_update_history(
        self,
        current: AccelerationIterate,
        change: AccelerationIterate | None,
        history: DirectionHistory,
    ) -> Array:
        inverse = (
            -np.eye(len(current.theta))
            if history.quasi_newton_matrix is None
            else history.quasi_newton_matrix
        )
        if change:
            row = change.theta @ inverse
            inverse = inverse + np.outer(change.theta - inverse @ change.em_step, row) / (
                row @ change.em_step
            )
        history.quasi_newton_matrix = inverse
        return -inverse @ current.em_step


class QuasiNewtonAcceleration(_AcceleratedMaximisation):
    """QN2: a BFGS correction to the inverse Hessian that the EM step implies."""

    def compute_direction_and_update_history(
        self,
        current: AccelerationIterate,
        change: AccelerationIterate | None,
        history: DirectionHistory,
    ) -> Array:
        correction = (
            np.zeros((len(current.theta),) * 2)
            if history.quasi_newton_matrix is None
            else history.quasi_newton_matrix
        )
        if change:
            step, v = change.theta, correction @ change.score - change.em_step
            k = change.score @ step
            correction = correction + (1 + change.score @ v / k) * np.outer(step, step) / k
            correction -= (np.outer(v, step) + np.outer(step, v)) / k
        history.quasi_newton_matrix = correction
        return current.em_step - correction @ current.score
