"""The maximiser of Laplace's approximation, as in lme4 and glmmTMB. It is not the MLE."""

import numpy as np

from latentmc.estimators.base import Algorithm, Cost, Fit
from latentmc.estimators.closed_form import fit_fully_observed
from latentmc.estimators.search.newton import maximise_likelihood
from latentmc.likelihood.laplace import LaplaceLikelihood
from latentmc.models.base import Problem
from latentmc.models.capabilities import FullyObservedProblem
from latentmc.models.continuous import ContinuousLatent
from latentmc.numerics import Array, ignore_overflow
from latentmc.settings.errors import InputError

APPROXIMATION_REASON = "the maximum of Laplace's approximation, and not of the likelihood"
STEP_TOLERANCE_SE = 0.01  # without draws this only bounds the last step


class LaplaceAlgorithm(Algorithm):
    """`auto`'s search, with its boundary handling and statuses, on Laplace's approximation."""

    def specialise_for_problem(self, problem: Problem) -> Algorithm:
        if not isinstance(problem, ContinuousLatent | FullyObservedProblem):
            raise InputError("needs continuous latent values, as in a formula or a user model")
        return self

    def get_default_draw_budget(self, problem: Problem) -> float:
        return 1  # it takes no draws

    def cost(self, problem: Problem, s: float) -> Cost:
        return Cost(
            0.03 + 1e-6 * problem.cost_per_draw * len(problem.lower),
            300 + 1e-3 * problem.cost_per_draw,
        )

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        if not isinstance(problem, ContinuousLatent):
            return fit_fully_observed(problem, phi)
        with ignore_overflow():
            fit = maximise_likelihood(LaplaceLikelihood(problem), phi, 0, STEP_TOLERANCE_SE, rng)
        return self.append_reason_if_approximate(fit, problem)

    def is_approximate_for(self, problem: Problem) -> bool:
        return isinstance(problem, ContinuousLatent) and not problem.is_laplace_exact

    def append_reason_if_approximate(self, fit: Fit, problem: Problem) -> Fit:
        if self.is_approximate_for(problem):
            fit.reason = "; ".join(filter(None, [fit.reason, APPROXIMATION_REASON]))
        return fit
