"""The interface that a model implements. `capabilities.py` has further optional subclasses.

A `Model` holds options and simulates data. Together with a data set it gives a `Problem`. In a
problem, `theta` is on a working scale, constrained only by the bounds `lower` and `upper`; users
see the natural scale. Latent values are one array, whose layout the problem defines, with the draws
on its last axis.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from latentmc.models.parameter_space import ParameterSpace, validate_parameter_name
from latentmc.numerics import Array
from latentmc.numerics.differences import (
    compute_numerical_hessian_of_sum,
    differentiate_by_central_differences,
)
from latentmc.settings.errors import InputError
from latentmc.settings.options import Component, flatten_named_vectors
lazy from latentmc.data.table import DataTable  # estimation jobs do not load pandas

POPULATION_SAMPLE_SIZE = 200_000
POPULATION_COST_BUDGET = 100_000  # without a closed form; in units of `Problem.cost_per_draw`
PILOT_SAMPLE_SIZE = 50


class Problem(ABC):
    """A model together with one data set."""

    names: tuple[str, ...]
    lower: Array
    upper: Array
    blocks: int  # the number of groups of latent values that are independent given the data
    row_indices: Array  # the table index of each row; set by `Model.read`
    reference_by_auto = False  # whether `auto` finds the reference MLE even if quadrature could
    supports_standardisation = False  # whether EM may use standardised latent values
    is_q_nearly_quadratic = False  # true of EM's Q function for standardised latent values

    @property
    @abstractmethod
    def coordinates(self) -> Array:
        """For each scalar that one draw simulates, its index within its block."""

    @property
    def cost_per_draw(self) -> int:
        """The approximate cost of one draw, in terms of the log density."""
        return len(self.coordinates)

    @property
    def stored_values_per_draw(self) -> int:
        """The number of values needed to store one draw."""
        return len(self.coordinates)

    @abstractmethod
    def natural(self, theta: Array) -> Array:
        """Return the named parameters, in the order of `names`, at the working vector `theta`."""

    @abstractmethod
    def working(self, values: Array) -> Array:
        """Invert `natural`. Raise `InputError` if `values` are outside the parameter space."""

    def to_working_allowing_boundary(self, values: Array) -> Array:
        """Return the working vector of true `values`, which may lie on a boundary."""
        return self.working(values)

    @abstractmethod
    def start(self) -> Array:
        """Return a working start that is cheap to compute and depends only on the data."""

    @abstractmethod
    def log_density(self, theta: Array, latent: Array) -> Array:
        """Return log f(y, `latent`; `theta`) up to terms free of θ, as (blocks, draws)."""

    def score(self, theta: Array, latent: Array) -> Array:
        """Return the gradient of `log_density` in `theta`, as (blocks, parameters, draws)."""
        density = partial(self.log_density, latent=latent)
        return differentiate_by_central_differences(
            density, theta, np.full(len(theta), 1e-5)
        ).swapaxes(0, 1)

    def hessian(self, theta: Array, latent: Array, weights: Array) -> Array:
        """Return the Hessian of `log_density` in `theta`, summed with `weights` (blocks, draws)."""
        return compute_numerical_hessian_of_sum(
            lambda point: weights * self.log_density(point, latent),
            theta,
            np.full(len(theta), 1e-3),
        )

    def build_complete_data_evaluation(
        self, theta: Array, latent: Array, weights: Array | None = None
    ) -> CompleteDataEvaluation:
        """Evaluate `log_density` at `theta`, with the score and Hessian available on request.

        `weights` are those of the Hessian, if the caller already knows them.
        """
        return CompleteDataEvaluation(self, theta, latent)

    def natural_jacobian(self, theta: Array) -> Array:
        """Return d natural / d `theta`, which maps covariances to the natural scale."""
        return differentiate_by_central_differences(
            self.natural, theta, np.full(len(theta), 1e-6)
        ).T

    def has_multimodal_latent(self, theta: Array) -> bool:
        """Return whether p(z | y; `theta`) has more than one mode in some block."""
        return False

    @property
    def space(self) -> ParameterSpace[Any]:
        """A new view on each access, so that a copy of the problem never refers to the original."""
        return ParameterSpace(self)

    @cached_property
    def single_block_problem(self) -> Self:
        """The same problem with all latent values in one block, as in equation 2."""
        merged = copy.copy(self)
        merged.blocks = 1
        return merged


class CompleteDataEvaluation:
    """log f(y, zₖ; θ) as (blocks, draws), with derivatives that are computed on request.

    A problem that shares work between them uses a subclass.
    """

    def __init__(self, problem: Problem, theta: Array, latent: Array) -> None:
        self.problem, self.theta, self.latent = problem, theta, latent
        self.log_density = problem.log_density(theta, latent)

    def score(self) -> Array:
        return self.problem.score(self.theta, self.latent)

    def hessian(self, weights: Array) -> Array:
        return self.problem.hessian(self.theta, self.latent, weights)


class ExactDraws(Problem):
    """A problem whose latent values can be drawn exactly from p(z | y; θ)."""

    @abstractmethod
    def draw(self, theta: Array, uniforms: Array) -> Array:
        """Map `uniforms` of shape (len(coordinates), draws) to draws from p(z | y; `theta`)."""


class Cumulants(NamedTuple):
    """For each block: log ∫ exp(η·T) dz, and the mean and covariance of T under that density."""

    log_normaliser: Array
    mean: Array
    covariance: Array


class ExponentialFamily(Problem):
    """log f = η(θ)·T(y, z). Latent values are the statistics T, as (blocks, statistics, draws).

    The cumulant function gives the exact likelihood, the exact E-step and all of `theory`.
    """

    @abstractmethod
    def eta(self, theta: Array) -> Array:
        """Return the canonical parameter η(`theta`), with one entry for each statistic."""

    @abstractmethod
    def eta_jacobian(self, theta: Array) -> Array:
        """Return dη/dθ at `theta`, as (statistics, parameters)."""

    @abstractmethod
    def eta_hessian(self, theta: Array, statistics: Array) -> Array:
        """Return the Hessian of η(θ)·`statistics` at `theta`, as (parameters, parameters)."""

    @abstractmethod
    def complete_mle(self, statistics: Array) -> Array:
        """Return the working θ that maximises η(θ)·`statistics`."""

    @abstractmethod
    def posterior_draw(self, statistics: Array, rng: np.random.Generator) -> Array:
        """Draw a working θ given the complete-data `statistics`, under a noninformative prior."""

    @abstractmethod
    def cumulants(self, eta: Array, covariance: bool = True) -> Cumulants:
        """Return each block's cumulants at `eta`; the covariance is optional unless `covariance`.

        At η(θ), `log_normaliser` is the block's log-likelihood with all constants.
        """

    def log_density(self, theta: Array, latent: Array) -> Array:
        return self.eta(theta) @ latent

    def score(self, theta: Array, latent: Array) -> Array:
        return self.eta_jacobian(theta).T @ latent

    def hessian(self, theta: Array, latent: Array, weights: Array) -> Array:
        return self.eta_hessian(theta, self.sum_weighted_statistics(latent, weights))

    @staticmethod
    def sum_weighted_statistics(latent: Array, weights: Array) -> Array:
        """Sum the statistics `latent` over blocks and draws, with `weights` (blocks, draws)."""
        return (latent @ weights[:, :, None]).sum(axis=0)[:, 0]


class Model(Component):
    """A family of distributions, with its options."""

    has_arbitrary_labels: ClassVar[bool] = False  # true for the components of a mixture
    simulation_options: ClassVar[tuple[str, ...]] = ()  # options that affect only simulated data

    @property
    def unused_options(self) -> list[str]:
        """The options that have no effect, given the values of the other options."""
        return []

    @property
    def grouping_columns(self) -> list[set[str]]:
        """For each grouping of the rows, the columns that label it."""
        return []

    def validate_grouping_columns(self, groupings: list[set[str]], n: int) -> None:
        """Raise `InputError` for any of `groupings` that data of size `n` would mislabel."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The parameter names, in order."""

    @abstractmethod
    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> Any:
        """Simulate a data set of size `n` at the natural parameters `truth`.

        Raise `InputError` if `truth` is outside the parameter space.
        """

    @abstractmethod
    def given(self, data: Any) -> Problem:
        """Return the problem for `data`, which are in the format that `simulate` returns."""

    def to_columns(self, data: Any) -> Mapping[str, Any]:
        """Convert `data` from `simulate` to table columns, for another model or program."""
        return data

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The columns that the model requires in a user's data."""

    @abstractmethod
    def read(self, table: DataTable) -> Problem:
        """Return the problem for the user's `table`. Raise `InputError` for invalid data."""

    def build_population_problem_and_weights(
        self, truth: Array, rng: np.random.Generator
    ) -> tuple[Problem, Array]:
        """Return a problem and block weights that turn sums into expectations per observation.

        The default simulates one large sample at `truth`. For independent observations,
        quadrature nodes are more accurate.
        """
        pilot = self.given(self.simulate(truth, PILOT_SAMPLE_SIZE, rng.spawn(1)[0]))
        n = POPULATION_SAMPLE_SIZE
        if not isinstance(pilot, ExponentialFamily):
            n = POPULATION_COST_BUDGET * PILOT_SAMPLE_SIZE // pilot.cost_per_draw
        problem = self.given(self.simulate(truth, n, rng))
        return problem, np.full(problem.blocks, 1 / n)

    def to_parameter_vector(
        self, values: Mapping[str, float], default: float | None = None,
        names: tuple[str, ...] | None = None,
    ) -> Array:  # fmt: skip
        """Return `values` as a vector in the order of `names`, by default the model's names.

        A missing value is replaced by `default`, and is an error if `default` is None.
        """
        names, values = names or self.names, flatten_named_vectors(values)
        for name in values:
            validate_parameter_name(name, names)
            if not math.isfinite(values[name]):
                raise InputError(f"{name} must be a finite number, not {values[name]}")
        if default is None and (missing := [name for name in names if name not in values]):
            raise InputError(f"needs a value for {', '.join(missing)}")
        return np.array([values.get(name, default) for name in names], dtype=float)
