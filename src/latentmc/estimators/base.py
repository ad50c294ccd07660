"""The `Algorithm` interface, its `Fit` result, and conversion to the natural scale."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Annotated, NamedTuple

import numpy as np

from latentmc.models.base import Problem
from latentmc.models.capabilities import FullyObservedProblem
from latentmc.numerics import Array
from latentmc.sampling import POINT_SETS, SAMPLERS
from latentmc.sampling.base import IndependentPoints, PointSet, Sampler, SamplerState
from latentmc.settings.errors import InputError
from latentmc.settings.options import CompositeComponent
from latentmc.settings.registry import make_registry_validator
from latentmc.status import Status

MAX_STORED_VALUES = 8e6  # with its working copies, such a sample stays under 500 MB
MAX_DRAWS = 1e10
REPLICATE_SET_COUNT = 16
DEFAULT_WORK_BUDGET = 1e8
# Less growth is not worth a new sample, and more relies too much on an early estimate of the error.
MIN_SAMPLE_GROWTH, MAX_SAMPLE_GROWTH = 1.5, 16


class DivergenceError(FloatingPointError):
    """A numerical failure of an algorithm, whose last finite iterate is `theta`."""

    def __init__(self, reason: str, theta: Array) -> None:
        super().__init__(reason)
        self.theta = theta


class Step(NamedTuple):
    """One entry of a trace: an iterate, and the cumulative number of draws used."""

    theta: Array
    draws: float


class MaximumDefect(Enum):
    """The reason why the end point of a search is not a strict, finite maximum."""

    FLAT = auto()
    DIVERGENT = auto()


@dataclass(slots=True)
class Fit:
    """An estimate on the working scale, with its status, covariances and diagnostics."""

    theta: Array
    status: Status
    draws: float
    reason: str = ""
    covariance: Array | None = None  # of the MLE: the inverse of the observed information
    mc_covariance: Array | None = None  # of the estimate about the MLE
    own_error: Array | None = None  # as the algorithm reports it, if `mc_covariance` is measured
    ess: float = math.nan
    sampler: str = ""
    loglik: float = math.nan
    loglik_mcse: float = math.nan
    trace: list[Step] = field(default_factory=list)
    block_ess: Array | None = None
    pareto_k: float = math.nan
    reference_method: str = ""  # of a reference MLE: exact, enumeration, filter, quadrature or auto
    defect: MaximumDefect | None = None

    def compute_max_mcse_to_se_ratio(self, problem: Problem) -> float:
        """Return the largest Monte Carlo error of a named parameter, in standard errors."""
        if self.covariance is None or self.mc_covariance is None:
            return math.inf
        _, se, mcse = compute_natural_estimates(problem, self)
        return float((mcse / se)[se > 0].max(initial=0))


class NaturalEstimates(NamedTuple):
    """Estimates and their errors on the natural scale. Unavailable errors are NaN."""

    estimate: Array
    se: Array
    mcse: Array


def relabel_fit(problem: Problem, fit: Fit, reference: Array | None = None) -> Fit:
    """Return `fit` with the component labels of `reference`, by default in canonical order."""
    if (relabel := problem.space.find_relabelling_matrix(fit.theta, reference)) is None:
        return fit
    covariance, mc_covariance = (
        None if matrix is None else relabel @ matrix @ relabel.T
        for matrix in (fit.covariance, fit.mc_covariance)
    )
    return replace(
        fit, theta=relabel @ fit.theta, covariance=covariance, mc_covariance=mc_covariance
    )


def compute_natural_estimates(
    problem: Problem, fit: Fit, reference: Array | None = None
) -> NaturalEstimates:
    """Transform `fit` to the natural scale by the delta method, with `reference`'s labels."""
    relabelling = problem.space.find_relabelling_matrix(fit.theta, reference)
    theta = fit.theta if relabelling is None else relabelling @ fit.theta
    jacobian = problem.natural_jacobian(theta)
    if relabelling is not None:
        jacobian = jacobian @ relabelling

    def compute_errors(covariance: Array | None) -> Array:
        if covariance is None:
            return np.full(len(jacobian), np.nan)
        return np.sqrt(np.abs((jacobian @ covariance @ jacobian.T).diagonal()))

    se, mcse = compute_errors(fit.covariance), compute_errors(fit.mc_covariance)
    values = problem.natural(theta)
    # A parameter on its boundary has no standard error.
    rounding = 1e-7 * np.abs(values) if fit.status is Status.BOUNDARY else 0
    se[(se <= rounding) | problem.space.find_natural_boundary_mask(values)] = np.nan
    values = problem.space.snap_to_boundary(values) if fit.status is Status.BOUNDARY else values
    return NaturalEstimates(values, se, mcse)


def compute_next_sample_size(
    size: float, required: float, remaining: float = math.inf,
    min_growth: float = MIN_SAMPLE_GROWTH, max_growth: float = MAX_SAMPLE_GROWTH,
) -> float:  # fmt: skip
    """Clip `required` to the growth limits of the current `size`, and to the `remaining` budget.

    Return 0 if `remaining` does not allow `min_growth`.
    """
    if remaining < min_growth * size:
        return 0
    return min(max(required, min_growth * size), max_growth * size, remaining)


class Cost(NamedTuple):
    """The approximate time and memory of one fit, from which jobs are sized."""

    seconds: float
    megabytes: float


class Algorithm(CompositeComponent):
    """An estimation method, with its options."""

    def specialise_for_problem(self, problem: Problem) -> Algorithm:
        """Return the algorithm that callers must use for `problem`, by default this one.

        Raise `InputError` if the algorithm does not support `problem`.
        """
        if isinstance(problem, FullyObservedProblem):
            raise InputError("needs latent values, and this model has none; auto fits it exactly")
        return self

    def get_default_draw_budget(self, problem: Problem) -> float:
        """Return the draw budget for `problem` when the user specifies none."""
        return 100_000

    @abstractmethod
    def cost(self, problem: Problem, s: float) -> Cost:
        """Return the approximate time and memory of fitting `problem` with a budget of `s` draws.

        This runs before any fit, and raises `InputError` if the fit is not possible.
        """

    @abstractmethod
    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        """Estimate the parameters of `problem`.

        `phi` is the start on the working scale, with shape (parameters,). `s` is the draw budget,
        and `rng` is the only source of randomness. Return a `Fit` on the working scale, whose
        `draws` is the number of draws used and whose `trace` lists the iterates.
        """


class SamplingAlgorithm(Algorithm):
    """An algorithm with a configurable `sampler` and point set `points`."""

    sampler: Annotated[Sampler, make_registry_validator(SAMPLERS)] = SAMPLERS.build("auto")
    points: Annotated[PointSet, make_registry_validator(POINT_SETS)] = POINT_SETS.build(
        "independent"
    )

    def create_sampler_state(self, rng: np.random.Generator) -> SamplerState:
        return SamplerState(rng, self.points.with_default_set_count(REPLICATE_SET_COUNT))

    def get_default_draw_budget(self, problem: Problem) -> float:
        """Return a budget that takes a few seconds on small data."""
        return float(np.clip(round(DEFAULT_WORK_BUDGET / problem.cost_per_draw, -3), 20_000, 1e6))

    def compute_max_stored_draws(self, problem: Problem) -> int:
        """Return the largest sample that fits in memory, with each draw's score in each block."""
        values_per_draw = problem.stored_values_per_draw + problem.blocks * len(problem.lower)
        if type(self.points) is not IndependentPoints:  # such points are generated all at once
            values_per_draw += len(problem.coordinates)
        return max(1, int(MAX_STORED_VALUES / values_per_draw))

    def validate_sampling_and_estimate_cost(
        self, problem: Problem, draws: float, stored: float
    ) -> Cost:
        """Return the cost of `draws` draws, `stored` at a time; raise `InputError` over a limit."""
        self.sampler.check(problem, self.points)
        self.sampler.validate_draw_count(draws)
        max_stored = self.compute_max_stored_draws(problem)
        if stored > max_stored:
            raise InputError(
                f"needs {stored:.3g} stored draws; at most {max_stored:,} fit in memory"
            )
        if draws > MAX_DRAWS:
            raise InputError(f"needs {draws:.3g} direct draws; the limit is {MAX_DRAWS:.0e}")
        seconds = 5e-3 + draws * (2e-8 * problem.cost_per_draw + 0.5 / max_stored)
        return Cost(seconds, 300 * stored / max_stored)
