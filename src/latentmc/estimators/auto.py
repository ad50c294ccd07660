"""The default algorithm, which selects the method that the studies favour for each model class.

closed form             Newton's method, after a global search if there are hidden states
                        (`closed_form.py`)
continuous latent z     Newton's method on the best marginal likelihood in `likelihood/`, with
                        more draws until each Monte Carlo error is small (`search/`)
a scalar Markov state   the same on the grid filter, until a finer grid agrees (`search/`)
an unknown constant     Geyer and Thompson's MCML (`geyer_thompson.py`)
"""

from typing import Annotated

import numpy as np

from latentmc.estimators.base import Algorithm, Cost, Fit
from latentmc.estimators.closed_form import fit_exact_by_global_search, fit_fully_observed
from latentmc.estimators.geyer_thompson import GeyerThompson
from latentmc.estimators.search.grid_refinement import maximise_with_grid_refinement
from latentmc.estimators.search.newton import maximise_likelihood
from latentmc.likelihood import INTEGRATORS, select_likelihood
from latentmc.likelihood.base import Integrator, MarginalLikelihood, SimulationSettings
from latentmc.likelihood.closed_form import has_closed_form_likelihood
from latentmc.likelihood.filter import FilterLikelihood, GridFilterIntegrator
from latentmc.models.base import ExponentialFamily, Problem
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.models.continuous import ContinuousLatent
from latentmc.numerics import Array, ignore_overflow
from latentmc.sampling import POINT_SETS
from latentmc.sampling.base import PointSet
from latentmc.sampling.proposal import ProposalOptions
from latentmc.settings.errors import InputError
from latentmc.settings.options import PositiveFloat, PositiveInt
from latentmc.settings.registry import make_registry_validator

BUDGET_SECONDS = 30  # on a typical core; converted to draws, so that results are reproducible


class Auto(Algorithm, ProposalOptions):
    """The default algorithm. `tolerance` is the target Monte Carlo error, in standard errors."""

    tolerance: PositiveFloat = 0.01
    points: Annotated[PointSet, make_registry_validator(POINT_SETS)] = POINT_SETS.build("sobol")
    starts: PositiveInt | None = None
    likelihood: Annotated[Integrator, make_registry_validator(INTEGRATORS)] | None = None

    def specialise_for_problem(self, problem: Problem) -> Algorithm:
        if self.likelihood and not self.likelihood.serves(problem):
            raise InputError(f"has likelihood {self.likelihood}, which does not support this model")
        if self.likelihood is None and isinstance(problem, UnnormalisedProblem):
            return GeyerThompson(tolerance=self.tolerance)
        return self

    def get_default_draw_budget(self, problem: Problem) -> float:
        if not isinstance(problem, ContinuousLatent):
            return 1  # an exact likelihood takes no draws
        return float(
            np.clip(round(BUDGET_SECONDS / _estimate_seconds_per_draw(problem), -3), 4096, 1e7)
        )

    def cost(self, problem: Problem, s: float) -> Cost:
        if isinstance(
            self.likelihood or GridFilterIntegrator(), GridFilterIntegrator
        ) and GridFilterIntegrator().serves(problem):
            return Cost(0.05 + 1e-5 * problem.cost_per_draw, 300 + 3e-3 * len(problem.coordinates))
        if isinstance(problem, ContinuousLatent):
            if getattr(self.points, "sets", None) or self.points.name == "cud":
                raise InputError(f"generates independent sets, and cannot use points {self.points}")
            typical_draws = min(s, 2e4 if len(problem.sampled_scalar_blocks.group_indices) else 2e3)
            seconds = 0.05 + typical_draws * _estimate_seconds_per_draw(problem)
            return Cost(seconds, 300 + 1e-4 * problem.rows * (4 + len(problem.lower)))
        return Cost(1.0, 300)

    def build_likelihood(self, problem: Problem, rng: np.random.Generator) -> MarginalLikelihood:
        return select_likelihood(
            problem, SimulationSettings(self, self.points, rng), self.likelihood
        )

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        if self.likelihood is None and isinstance(problem, ExponentialFamily):
            return fit_exact_by_global_search(problem, phi, self.starts, rng)
        if self.likelihood is None and has_closed_form_likelihood(problem):
            return fit_fully_observed(problem, phi)
        with ignore_overflow():
            likelihood = self.build_likelihood(problem, rng)
            if isinstance(likelihood, FilterLikelihood):
                return maximise_with_grid_refinement(likelihood, phi, self.tolerance, rng)
            return maximise_likelihood(likelihood, phi, s, self.tolerance, rng)


def _estimate_seconds_per_draw(problem: ContinuousLatent) -> float:
    sampled, dimension = (
        len(problem.sampled_scalar_blocks.group_indices),
        problem.integrated_shape[1],
    )
    row_nanoseconds = 10 + 5 * 4**dimension if sampled else 5
    # Passes over the data for a value and its score.
    passes = 2 if dimension else 1 + len(problem.lower) - problem.analytic_score_count
    return 1e-9 * (row_nanoseconds * problem.rows + 60 * sampled) * passes
