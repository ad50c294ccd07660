"""A user-defined state-space model: the densities of a scalar Markov state and its observations.

log f(y, z) = log p(z₁) + Σₜ log p(zₜ | zₜ₋₁) + Σₜ log p(yₜ | zₜ), in each series
"""

import copy
import math
from abc import abstractmethod
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from latentmc.models.base import ExactDraws, Problem
from latentmc.models.continuous import Grouping, Proposal
from latentmc.models.one_column import SeriesIndex
from latentmc.models.user.model import DataColumns, UserModel, UserProblem
from latentmc.numerics import Array
from latentmc.numerics.grid_filter.chain import ScalarMarkovState
from latentmc.numerics.grid_filter.tabulated import (
    NormalChainApproximation,
    StateSpaceDensities,
    TabulatedChain,
    fit_laplace_approximation,
)
from latentmc.settings.errors import InputError
from latentmc.settings.options import flatten_named_vectors
lazy from latentmc.data.table import DataTable

DENSITY_METHOD_NAMES = ("log_first", "log_transition", "log_observation")
START_SCALE_FACTOR = 3.0
MODE_TOLERANCE = 1e-8  # tight, because a proposal is differenced in θ
DIVERGENCE_TEST_OFFSETS = np.outer([-1, 1], [1e2, 1e3, 1e4]).ravel()  # in standard deviations


class StateSpaceModel(UserModel):
    """The base class of user-defined state-space models; see docs/series.md.

    `parameters` and `variables` are as in `UserModel`. The rows are successive times. A row with a
    missing variable has a transition but no observation. The three densities include all constants
    and are elementwise. `data` holds a subset of the rows, and broadcasts against the states.
    """

    series: str | None = None  # the column that labels independent series

    @abstractmethod
    def log_first(self, p: Any, z: Array, data: DataColumns) -> Array:
        """Return log p(`z`) at the first time of a series, elementwise."""

    @abstractmethod
    def log_transition(self, p: Any, z: Array, previous: Array, data: DataColumns) -> Array:
        """Return log p(`z` | `previous`), elementwise. `data` is at the times of `z`."""

    @abstractmethod
    def log_observation(self, p: Any, z: Array, data: DataColumns) -> Array:
        """Return log p(y | `z`), elementwise, where y is in `data`."""

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*super().columns, *filter(None, [self.series])]))

    def latent_shape(self, data: DataColumns) -> tuple[int, ...]:
        return (len(data[self.variables[0]]),)

    def log_density(self, p: Any, z: Array, data: DataColumns) -> Array:
        """Return each time's term of log f(y, `z`; `p`), as (draws, times)."""
        return self.build_density_product(data, [(p, 1)]).compute_log_density_by_time(z.T).T

    def build_density_product(
        self, data: DataColumns, powers: list[tuple[Any, float]]
    ) -> StateSpaceDensities:
        """Return the densities of Π f(y, z; p)^power, over the pairs (p, power) in `powers`."""

        def evaluate_density(method: str, rows: Array, *states: Array) -> Array:
            shape = (-1, *[1] * (states[0].ndim - 1))
            subset = {name: column[rows].reshape(shape) for name, column in data.items()}
            terms = [
                (self.call_user_method(method, p, *states, subset), power) for p, power in powers
            ]
            try:
                log_density = sum(power * np.asarray(term, dtype=float) for term, power in terms)
                full_shape = np.broadcast_shapes(np.shape(log_density), *(z.shape for z in states))
                np.broadcast_to(log_density, (len(rows), *np.broadcast(*states).shape[1:]))
            except TypeError, ValueError:
                raise InputError(f"{self}.{method} must give a number for each state") from None
            return np.broadcast_to(np.fmax(log_density, -np.inf), full_shape)  # NaN becomes −∞

        missing = np.any([np.isnan(data[name]) for name in self.variables], axis=0)
        series = data[self.series] if self.series else np.zeros(len(missing), dtype=int)
        first, transition, observation = (
            partial(evaluate_density, method) for method in DENSITY_METHOD_NAMES
        )
        return StateSpaceDensities(first, transition, observation, series, np.flatnonzero(~missing))

    def given(self, data: DataColumns) -> StateSpaceProblem:
        """Return the problem for `data`, in which the rows of a series need not be contiguous."""
        if missing := [name for name in self.columns if name not in data]:
            raise InputError(f"{self}.generate gives no {', '.join(missing)}")
        arrays = {name: np.asarray(column) for name, column in data.items()}
        time_count = len(arrays[self.variables[0]])
        if invalid := [name for name, column in arrays.items() if column.shape != (time_count,)]:
            raise InputError(
                f"{self}.generate must give {', '.join(invalid)} one value for each time"
            )
        if self.series is None:
            return StateSpaceProblem(self, arrays, SeriesIndex.from_single_series(time_count))
        names, arrays[self.series] = np.unique(arrays[self.series], return_inverse=True)
        order = np.argsort(arrays[self.series], kind="stable")
        arrays = {name: column[order] for name, column in arrays.items()}
        return StateSpaceProblem(self, arrays, SeriesIndex(arrays[self.series], names))

    def read(self, table: DataTable) -> StateSpaceProblem:
        if self.series in self.variables:
            raise InputError(f"{self.series} cannot be both a variable and the series' labels")
        table.drop_incomplete_rows(filter(None, [self.series]))
        for name in self.groups:
            table.raise_if_any_row_invalid(
                name, table.get_column(name).missing_mask[table.row_mask], "is missing"
            )
        labels = {
            name: table.get_grouping_factor(name)
            for name in filter(None, [*self.groups, self.series])
        }
        data = {
            name: table.get_numeric_values(name) for name in self.variables if name not in labels
        }
        table_rows = np.flatnonzero(table.row_mask)
        table.drop_incomplete_rows()  # counts the missing observations
        if len(table) <= len(self.names):
            raise InputError(f"has {len(table)} complete rows: too few for this model")
        problem = self.given(data | {name: factor.codes for name, factor in labels.items()})
        problem.row_indices = table_rows
        if self.series:
            problem.row_indices = table_rows[np.argsort(labels[self.series].codes, kind="stable")]
            names = np.array(labels[self.series].levels, dtype=object)[problem.series.names]
            problem.series = problem.series._replace(names=names)
        return problem


class _GaussianChainProposal(Proposal):
    def __init__(
        self, problem: StateSpaceProblem, theta: Array, normal: NormalChainApproximation
    ) -> None:
        self.problem, self.theta, self.normal, self.path = problem, theta, normal, normal.mode
        self.log_jacobian = problem.scalars.sum_by_group(np.log(normal.q) / 2)

    def latent(self, base_values: Array) -> Array:
        innovations = np.sqrt(self.normal.q)[:, None] * base_values
        return self.normal.mode[:, None] + self.normal.apply_ar1_recursion(innovations)


class StateSpaceProblem(UserProblem, ScalarMarkovState, ExactDraws):
    model: StateSpaceModel
    supports_standardisation = False  # the filter draws the unstandardised states

    def __init__(self, model: StateSpaceModel, data: DataColumns, series: SeriesIndex) -> None:
        if series.one_based_times_within_series.max(initial=0) < 2:
            raise InputError(f"{model} needs a series with at least two times")
        super().__init__(model, data)  # treats each time as a block
        self.series, self.blocks = series, int(series.codes[-1]) + 1
        self.scalars = Grouping(series.codes, self.blocks)

    def block_log_density(self, theta: Array, latent: Array) -> Array:
        return self.scalars.sum_by_group(super().block_log_density(theta, latent))

    def score(self, theta: Array, latent: Array) -> Array:
        return np.nan_to_num(Problem.score(self, theta, latent), nan=0, posinf=0, neginf=0)

    def has_multimodal_latent(self, theta: Array) -> bool:
        return False  # the mode search supports only small blocks

    def latent_labels(self) -> list[tuple[str, str, str]]:
        codes, names = self.series
        prefixes = [""] * len(codes) if names is None else [f"{name}:" for name in names[codes]]
        return [
            ("state", f"{a}{t}", "0")
            for a, t in zip(prefixes, self.series.one_based_times_within_series, strict=True)
        ]

    def _build_density_product(self, *powers: tuple[Array, float]) -> StateSpaceDensities:
        pairs = [
            (self.model.to_parameter_namespace(self.natural(theta)), power)
            for theta, power in powers
        ]
        return self.model.build_density_product(self.data, pairs)

    def start(self) -> Array:
        return self._start_with_fitted_scale.copy()

    @cached_property
    def _start_with_fitted_scale(self) -> Array:
        """The start, with a common factor instead of 1 for positive parameters without a start.

        The factor maximises the Laplace approximation. A wrong scale would need a very large grid.
        """
        theta = self.working(self._natural_start)
        user_start = flatten_named_vectors(self.model.call_user_method("start", self.data))
        self._validate_densities(theta)
        is_scaled = (self.constraints == "positive") & (self._natural_start == 1)
        is_scaled &= [name not in user_start for name in self.names]

        def compute_loglik(point: Array) -> float:
            with suppress(FloatingPointError):
                if (np.abs(point) < self.upper).all():
                    return self.laplace(point).total_log_target_at_mode
            return -math.inf

        best = compute_loglik(theta) if is_scaled.any() else math.inf
        for step in np.outer([1, -1], math.log(START_SCALE_FACTOR) * is_scaled):
            while (trial := compute_loglik(theta + step)) > best + 1:
                theta, best = theta + step, trial
        self.initial_theta = theta
        return theta

    def _validate_densities(self, theta: Array) -> None:
        """Raise `InputError` if a density is not finite at `theta`, or is not elementwise.

        The filter passes subsets of the rows, so a density must not combine different rows.
        """
        densities, z = self._build_density_product((theta, 1)), self.compute_latent_start(theta)
        checks: list[tuple[Any, Array, list[Array]]] = [
            (densities.log_initial, densities.start_times, [z]),
            (densities.log_transition, densities.transition_times, [z, np.roll(z, 1)]),
            (densities.log_observation, densities.observed_times, [z]),
        ]
        for method, (density, rows, states) in zip(DENSITY_METHOD_NAMES, checks, strict=True):
            if not np.isfinite(density(rows, *(state[rows] for state in states))).all():
                raise InputError(
                    f"{self.model}.{method} is not finite at the start. It may lack a covariate in "
                    "some row, or need the methods start(data) and latent_start(p, data)"
                )
            full, subset = (
                density(times, *(state[times] + 0.1 * np.sin(times)[:, None] for state in states))
                for times in (rows, rows[len(rows) // 2 :: 2])
            )
            if not np.allclose(full[len(rows) // 2 :: 2], subset):
                raise InputError(
                    f"{self.model}.{method} must treat each row alone; put a lag or a centred "
                    "covariate in a column of its own"
                )

    def _fit_laplace_approximation(
        self, densities: StateSpaceDensities, theta: Array,
        warm_start: _GaussianChainProposal | TabulatedChain | None, *tolerance: float,
    ) -> NormalChainApproximation:  # fmt: skip
        z = warm_start.path if warm_start else self.compute_latent_start(theta)[:, 0]
        scale = warm_start.normal.conditional_sd if warm_start else np.ones(len(z))
        with np.errstate(all="ignore"):
            return fit_laplace_approximation(densities, z, scale, *tolerance)

    def laplace(self, theta: Array, warm_start: Any = None) -> _GaussianChainProposal:
        normal = self._fit_laplace_approximation(
            self._build_density_product((theta, 1)), theta, warm_start, MODE_TOLERANCE
        )
        return _GaussianChainProposal(self, theta, normal)

    def build_chain(self, theta: Array, warm_start: TabulatedChain | None = None) -> TabulatedChain:
        densities = self._build_density_product((theta, 1))
        return TabulatedChain(
            densities, self._fit_laplace_approximation(densities, theta, warm_start)
        )

    def build_perturbed_chain(self, theta: Array, warm_start: TabulatedChain) -> TabulatedChain:
        """Return the chain at `theta` on the nodes of `warm_start`, so that it is smooth in θ."""
        chain = copy.copy(warm_start)
        chain.densities = self._build_density_product((theta, 1))
        return chain

    def build_product_chain(self, *factors: tuple[Array, float]) -> TabulatedChain | None:
        """Return the chain for Π f(y, z; θ)^power over `factors`, or None if it diverges.

        It diverges if the density far from the mode exceeds that at the mode, with the states
        shifted either together or alternately.
        """
        theta = factors[0][0]
        densities, chain = self._build_density_product(*factors), self.build_chain(theta)
        mode = chain.normal.mode[:, None]
        odd = np.arange(len(self.scalars.group_indices))[:, None] % 2
        at_mode = self.scalars.sum_by_group(densities.compute_log_density_by_time(mode))
        for signs in (1, 2 * odd - 1, odd, 1 - odd):
            z = mode + signs * chain.normal.sd.max() * DIVERGENCE_TEST_OFFSETS
            if (
                self.scalars.sum_by_group(densities.compute_log_density_by_time(z)) > at_mode
            ).any():
                return None
        return TabulatedChain(densities, self._fit_laplace_approximation(densities, theta, chain))
