"""The proposal for a user's model: a Laplace approximation at every mode of each block.

With one mode, a base value x is mapped to z = m + S·x. With more, x is mapped by every component
c, including a wide defensive component, and each accounts for a fraction r_c(z) of the density:

    ∫ f(z) dz = ∫ Σ_c f(z_c)·r_c(z_c)·|det S_c| dx,  z_c = m_c + S_c·x,  r_c = a_c·t_c / Σ a·t

t_c is a t density with that component's centre and scale, and a_c is the Laplace approximation to
its mass. The fractions sum to 1 everywhere, so the identity holds for any components, and the
integrand is as smooth in x and θ as they are. A sampler that needs one z for each x draws c in
proportion to the terms of the sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from latentmc.models.continuous import Proposal
from latentmc.numerics import Array, log_sum_exp
from latentmc.numerics.local_modes import (
    BlockLogDensity,
    ModeEstimate,
    NormalComponents,
    evaluate_log_density,
    find_modes,
)
from latentmc.numerics.mode_search import (
    MAX_MODE_COUNT,
    ModeSearchResult,
    compute_log_t_kernel,
    search_modes,
)
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.settings.errors import InputError

# Known modes are updated by Newton's method. The search for new modes is repeated once the working
# θ is this far from the last search. The minimum applies after a small step, or after many steps.
UNIMODAL_SEARCH_DISTANCE, MULTIMODAL_SEARCH_DISTANCE, MIN_SEARCH_DISTANCE = 2.0, 0.5, 0.05
CONVERGING_STEP_SIZE, MAX_STEPS_SINCE_SEARCH = 0.02, 10
DEFENSIVE_WEIGHT = 0.01  # the defensive component's a_c, as a fraction of the modes' total
MAX_LOG_JACOBIAN_CHANGE = 1.0  # a larger change in one step means a switch to another mode
ENTRIES_PER_CHUNK = 2**21  # limits the memory used to compute the fractions r_c


@dataclass
class ModeMixtureProposal(Proposal):
    """A mixture over each block's modes. `latent` and `log_ratio` use only the dominant mode."""

    problem: Any  # a `UserProblem`, whose module imports this one
    theta: Array
    mode_estimate: ModeEstimate
    last_search: ModeSearchResult | None = None
    last_search_theta: Array | float = np.inf
    step_size: float = 0.0  # the distance from the θ of the warm start
    steps_since_search: int = 0

    def __post_init__(self) -> None:
        self.modes = self.mode_estimate.normals
        self.log_jacobian = self.modes.log_cholesky_determinants[:, 0]
        self.defensive_scale = self.last_search.defensive_scale if self.last_search else None
        self.is_multimodal = self.defensive_scale is not None
        if self.last_search and not self.last_search.is_complete:
            self.coverage_warning = (
                "given the data, a block's latent values have more modes than the "
                f"{MAX_MODE_COUNT} that a proposal can cover"
            )

    @classmethod
    def from_problem(cls, problem: Any, theta: Array, warm_start: Self | None) -> Self:
        """Find the modes of `problem` at `theta`, starting from those of `warm_start` if given."""
        density = partial(problem.block_log_density, theta)
        if warm_start is not None:
            return warm_start._copy_with_modes_at_theta(problem, theta, density)
        centres = problem.compute_latent_start(theta).reshape(-1, 1, problem.block_dimension)
        factors = np.tile(np.eye(problem.block_dimension), (len(centres), 1, 1, 1))
        return cls(problem, theta, find_modes(density, NormalComponents(centres, factors)))

    def build_perturbed_proposal(self, theta: Array) -> Proposal:
        """Update the mode by one Newton step and the scale by another, to first order."""
        if self.is_multimodal or not self.mode_estimate.converged.all():
            return super().build_perturbed_proposal(theta)
        density = partial(self.problem.block_log_density, theta)
        return replace(self, theta=theta, mode_estimate=find_modes(density, self.modes, 2))

    def _copy_with_modes_at_theta(
        self, problem: Any, theta: Array, density: BlockLogDensity
    ) -> Self:
        """Return the proposal at `theta`, with each known mode updated by Newton's method."""
        step, starts = np.abs(theta - self.theta).max(), self.modes
        if self.defensive_scale is not None and step > TOLERANCES.gradient_step:
            starts = self._extrapolate_modes(theta, density)
        is_small_step = step < 1.5 * (
            TOLERANCES.multimodal_hessian_step if self.is_multimodal else TOLERANCES.hessian_step
        )
        estimate = find_modes(
            density, starts, active_mask=self.mode_estimate.converged | (not is_small_step)
        )
        change = estimate.normals.log_cholesky_determinants - starts.log_cholesky_determinants
        switched = self.is_multimodal & (np.abs(change) > MAX_LOG_JACOBIAN_CHANGE)
        if is_small_step:  # in a finite difference, keep any component that is not smooth in θ
            estimate.converged[switched] = False
            previous = (*self.modes, self.mode_estimate.log_densities)
            for new, old in zip((*estimate.normals, estimate.log_densities), previous, strict=True):
                new[~estimate.converged] = old[~estimate.converged]
        return replace(
            self, problem=problem, theta=theta, mode_estimate=estimate, step_size=step,
            steps_since_search=self.steps_since_search + 1,
            last_search_theta=np.inf if switched.any() else self.last_search_theta,
        )  # fmt: skip

    def _extrapolate_modes(self, theta: Array, density: BlockLogDensity) -> NormalComponents:
        """Extrapolate the modes linearly to `theta`, since a narrow mode is easily missed."""
        fraction = TOLERANCES.gradient_step / np.abs(theta - self.theta).max()
        nearby_theta, centres = self.theta + fraction * (theta - self.theta), self.modes.centres
        nearby_density = partial(self.problem.block_log_density, nearby_theta)
        nearby = find_modes(nearby_density, self.modes, 2, self.mode_estimate.converged).normals
        candidates = np.stack([centres, centres + (nearby.centres - centres) / fraction], axis=3)
        is_improved = evaluate_log_density(density, candidates).argmax(axis=2)[..., None]
        centres = np.where(is_improved, candidates[..., 1], candidates[..., 0])
        return NormalComponents(centres, self.modes.cholesky_factors)

    @property
    def log_density_function(self) -> BlockLogDensity:
        return partial(self.problem.block_log_density, self.theta)

    def _evaluate_log_density_or_minus_inf(self, latent: Array) -> Array:
        """Return the log density of `latent`, with −∞ for any draw at which user code fails."""
        try:
            return self.log_density_function(latent)
        except InputError:
            if latent.shape[1] == 1:
                return np.full((self.problem.scalars.count, 1), -np.inf)
            return np.hstack(
                list(
                    map(self._evaluate_log_density_or_minus_inf, np.array_split(latent, 2, axis=1))
                )
            )

    def with_missed_modes_added(self, distance: float = UNIMODAL_SEARCH_DISTANCE) -> Self:
        """Search for further modes, unless θ is within `distance` of the last search."""
        if (
            self.step_size < CONVERGING_STEP_SIZE
            or self.steps_since_search >= MAX_STEPS_SINCE_SEARCH
        ):
            distance = MIN_SEARCH_DISTANCE
        elif self.defensive_scale is not None and not self.coverage_warning:
            distance = min(distance, MULTIMODAL_SEARCH_DISTANCE)
        if np.abs(self.theta - self.last_search_theta).max() < distance:
            return self
        origin = self.problem.compute_latent_start(self.theta).reshape(
            -1, self.problem.block_dimension
        )
        search = search_modes(
            self._evaluate_log_density_or_minus_inf, self.modes, origin, self.problem.rows
        )
        return replace(
            self, mode_estimate=find_modes(self.log_density_function, search.modes),
            last_search=search, last_search_theta=self.theta, steps_since_search=0,
        )  # fmt: skip

    @cached_property
    def modes_and_defensive_component(self) -> NormalComponents:
        """The modes, followed by the defensive component, which is centred on the dominant mode."""
        if self.defensive_scale is None:
            return self.modes
        centre, factor = (array[:, :1] for array in self.modes)
        inflation = self.defensive_scale[:, None, :, None] ** 2 * np.eye(
            self.problem.block_dimension
        )
        return self.modes.concatenate(
            NormalComponents(centre, np.linalg.cholesky(factor @ factor.mT + inflation))
        )

    @cached_property
    def unnormalised_log_component_weights(self) -> Array:
        """log a_c, as (blocks, components, 1)."""
        masses = (self.mode_estimate.log_densities + self.modes.log_cholesky_determinants)[
            ..., None
        ]
        return np.hstack([masses, log_sum_exp(masses, axis=1)[:, None] + np.log(DEFENSIVE_WEIGHT)])

    def latent(self, base_values: Array) -> Array:
        centre, factor = (array[:, 0] for array in self.modes)
        latent = centre[:, :, None] + factor @ base_values.reshape(*centre.shape, -1)
        return latent.reshape(centre.size, -1)

    def _iter_component_points_and_log_terms(
        self, base_values: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield z_c and the logarithm of each term of the sum over c, for chunks of `base_values`.

        The shapes are (blocks, components, dimension, draws) and (blocks, components, draws).
        """
        blocks, component_count, dimension = self.modes_and_defensive_component.centres.shape
        chunk_size = max(1, ENTRIES_PER_CHUNK // self.modes_and_defensive_component.centres.size)
        log_scales = (
            self.unnormalised_log_component_weights
            - self.modes_and_defensive_component.log_cholesky_determinants[..., None]
        )
        for first in range(0, base_values.shape[1], chunk_size):
            chunk = base_values[:, first : first + chunk_size]
            points = self.modes_and_defensive_component.transform_draws(
                chunk.reshape(blocks, 1, dimension, -1)
            )
            terms = evaluate_log_density(self.log_density_function, points)
            squared_norms = self.problem.scalars.sum_by_group(chunk**2)
            terms += compute_log_t_kernel(squared_norms, dimension)[:, None]
            terms += self.unnormalised_log_component_weights
            for c in range(component_count):
                distances = self.modes_and_defensive_component.compute_squared_mahalanobis(
                    points[:, c]
                )
                terms[:, c] -= log_sum_exp(
                    compute_log_t_kernel(distances, dimension) + log_scales, axis=1
                )
            yield points, terms

    def compute_log_target_density(self, base_values: Array) -> Array:
        return (
            super().compute_log_target_density(base_values)
            if self.defensive_scale is None
            else np.hstack(
                [
                    log_sum_exp(terms, axis=1)
                    for _, terms in self._iter_component_points_and_log_terms(base_values)
                ]
            )
        )

    def transform_base_draws_to_latent(self, base_values: Array, rng: np.random.Generator) -> Array:
        return (
            self.latent(base_values)
            if self.defensive_scale is None
            else self.compute_latent_and_log_target_density(base_values, rng)[0]
        )

    def compute_latent_and_log_target_density(
        self, base_values: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return a random z_c for each draw, and the logarithm of the sum over c."""
        if self.defensive_scale is None:
            return super().compute_latent_and_log_target_density(base_values, rng)
        latent, totals = [], []
        for points, terms in self._iter_component_points_and_log_terms(base_values):
            totals.append(log_sum_exp(terms, axis=1))
            # The Gumbel-max method draws c in proportion to its term.
            chosen = (terms + rng.gumbel(size=terms.shape)).argmax(axis=1)
            weights = chosen[:, None] == np.arange(terms.shape[1])[:, None]
            latent.append(np.einsum("bcwk,bck->bwk", points, weights).reshape(len(base_values), -1))
        return np.hstack(latent), np.hstack(totals)
