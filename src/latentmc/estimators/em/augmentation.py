"""EM on standardised missing data (efficient augmentation: Meng and van Dyk, 1997).

EM's rate is the fraction of missing information, and that depends on how a model is written. With
z ~ N(μ, τ²) it nears 1 as τ gets small; with μ + τ·z it nears 1 as each group's data grow. So
the missing data are taken to be x, where

    z = m(θ) + S(θ)·x,    log f(y, x; θ) = log f(y, z; θ) + log |det S(θ)|,

and m and S are the centre and scale of Laplace's approximation, expanded to first order about a
recent θ. The likelihood is the same for any m and S. With these, the distribution of x given the
data depends little on θ, so little information is missing under any parameterisation.
"""

from dataclasses import dataclass, replace

import numpy as np

from latentmc.models.base import Problem
from latentmc.models.parameter_space import ParameterSpace
from latentmc.models.user.mode_mixture import ModeMixtureProposal
from latentmc.models.user.model import UserProblem
from latentmc.numerics import Array, compute_weights_and_log_total
from latentmc.numerics.differences import compute_numerical_hessian_of_sum
from latentmc.numerics.newton import make_bounds_fixing_coordinates
from latentmc.numerics.tolerances import TOLERANCES
from latentmc.sampling.base import PointSet, Sampler, SamplerState
from latentmc.sampling.weights import Sample

# The distance from the expansion point, on the working scale, at which the Jacobian has a relative
# error of about 0.1.
MAX_EXPANSION_DISTANCE = 0.1
SCORE_DIFFERENCE_STEP = 1e-6  # a forward difference, whose bias shifts θ by half the step
# The Hessian of Q varies little between draws of x, so it is computed on a subsample.
TOTAL_HESSIAN_DRAWS, MIN_HESSIAN_DRAWS_PER_BLOCK = 256, 8
MAX_HESSIAN_USES = 8  # per computed Hessian, while θ stays within `MAX_EXPANSION_DISTANCE`


@dataclass
class _CachedHessian:
    theta: Array
    matrix: Array
    use_count: int = 0


class StandardisedProblem(Problem):
    """The problem `inner`, with the standardised x as its latent values."""

    is_q_nearly_quadratic = True

    def __init__(self, inner: Problem, theta: Array) -> None:
        assert isinstance(inner, UserProblem)
        self.inner, self.names, self.blocks = inner, inner.names, inner.blocks
        self._update_expansion_and_bounds(ModeMixtureProposal.from_problem(inner, theta, None))

    def update_expansion_if_distant(self, theta: Array) -> None:
        if np.abs(theta - self.expansion_proposal.theta).max() > MAX_EXPANSION_DISTANCE:
            self._update_expansion_and_bounds(
                ModeMixtureProposal.from_problem(self.inner, theta, self.expansion_proposal)
            )

    def _update_expansion_and_bounds(self, proposal: ModeMixtureProposal) -> None:
        self.expansion_proposal = anchor = proposal.with_missed_modes_added(
            2 * MAX_EXPANSION_DISTANCE
        )
        self._cached_hessian: _CachedHessian | None = None
        theta, step = anchor.theta, TOLERANCES.gradient_step
        perturbed = [
            ModeMixtureProposal.from_problem(self.inner, theta + h, anchor)
            for h in step * np.eye(len(theta))
        ]
        self._transform_parameters = _pack_centre_log_diag_and_unit_root(anchor)
        self._transform_jacobian = (
            np.stack(
                [
                    _pack_centre_log_diag_and_unit_root(other) - self._transform_parameters
                    for other in perturbed
                ],
                3,
            )
            / step
        )
        if (
            anchor.last_search is not None
            and (is_multimodal := ~anchor.last_search.is_unimodal).any()
        ):
            # One mode's Jacobian is wrong for the others, so m follows their weighted mean.
            mode_weights = compute_weights_and_log_total(
                anchor.unnormalised_log_component_weights[:, :-1, 0]
            )[0]
            shifts = np.stack(
                [other.modes.centres - anchor.modes.centres for other in perturbed], 3
            )
            self._transform_jacobian[is_multimodal] = 0
            self._transform_jacobian[is_multimodal, :, 0] = (
                np.einsum("bc,bcwp->bwp", mode_weights, shifts)[is_multimodal] / step
            )
        # Fix a near-boundary scale once its effect on the log-likelihood is negligible. EM would
        # otherwise shrink it to rounding error.
        loglik_changes = (
            np.array([other.total_log_target_at_mode for other in perturbed])
            - anchor.total_log_target_at_mode
        )
        outward_slopes = np.sign(theta - self.inner.initial_theta) * loglik_changes / step
        stalled = (outward_slopes >= 0) & (outward_slopes < TOLERANCES.negligible_loglik_change)
        stalled &= self.inner.space.find_near_boundary_mask(theta)
        self.degeneracy = self.inner.space.describe_degeneracy(theta)
        self.lower, self.upper = make_bounds_fixing_coordinates(
            theta, stalled, (self.inner.lower, self.inner.upper)
        )

    def _compute_centre_root_and_log_det(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return m(θ), S(θ) and log det S(θ) at `theta`."""
        entries = self._transform_parameters + self._transform_jacobian @ (
            theta - self.expansion_proposal.theta
        )
        centre, log_diagonal, unit_root = entries[..., :1], entries[..., 1:2], entries[..., 2:]
        return centre, np.exp(log_diagonal) * unit_root, log_diagonal.sum(axis=1)

    def standardise_latent(self, theta: Array, latent: Array) -> Array:
        centre, root, _ = self._compute_centre_root_and_log_det(theta)
        offsets = latent.reshape(*centre.shape[:2], -1) - centre
        return (np.linalg.inv(root) @ offsets).reshape(latent.shape)

    def log_density(self, theta: Array, latent: Array) -> Array:
        centre, root, log_determinant = self._compute_centre_root_and_log_det(theta)
        z = centre + root @ latent.reshape(*centre.shape[:2], -1)
        z = z.reshape(latent.shape)
        return self.inner.log_density(theta, z) + self.inner.sum_blocks_if_joint(log_determinant)

    def score(self, theta: Array, latent: Array) -> Array:
        baseline = self.log_density(theta, latent)
        perturbed = [
            self.log_density(theta + h, latent) for h in SCORE_DIFFERENCE_STEP * np.eye(len(theta))
        ]
        slopes = (np.stack(perturbed, axis=1) - baseline[:, None]) / SCORE_DIFFERENCE_STEP
        return np.nan_to_num(slopes, nan=0, posinf=0, neginf=0)

    def hessian(self, theta: Array, latent: Array, weights: Array) -> Array:
        if self.expansion_proposal.defensive_scale is not None:
            return self._compute_numerical_hessian(theta, latent, weights)
        cached = self._cached_hessian
        if (
            cached is None
            or cached.use_count >= MAX_HESSIAN_USES
            or np.abs(theta - cached.theta).max() > MAX_EXPANSION_DISTANCE
        ):
            draw_count = max(
                TOTAL_HESSIAN_DRAWS // self.inner.scalars.count, MIN_HESSIAN_DRAWS_PER_BLOCK
            )
            stride = (latent.shape[1] // draw_count) | 1  # odd, to keep a quasi-random set uniform
            weights = compute_weights_and_log_total(np.log(weights[:, ::stride] + 1e-300))[0]
            matrix = self._compute_numerical_hessian(theta, latent[:, ::stride].copy(), weights)
            cached = self._cached_hessian = _CachedHessian(theta, matrix)
        cached.use_count += 1
        return cached.matrix

    def _compute_numerical_hessian(self, theta: Array, latent: Array, weights: Array) -> Array:
        def compute_weighted_terms(point: Array) -> Array:
            return np.where(weights > 1e-100, weights * self.log_density(point, latent), 0)

        return compute_numerical_hessian_of_sum(
            compute_weighted_terms, theta, np.full(len(theta), 1e-3)
        )

    @property
    def space(self) -> StandardisedParameterSpace:
        return StandardisedParameterSpace(self)

    @property
    def coordinates(self) -> Array:
        return self.inner.coordinates

    def natural(self, theta: Array) -> Array:
        return self.inner.natural(theta)

    def working(self, values: Array) -> Array:
        return self.inner.working(values)

    def start(self) -> Array:
        return self.inner.start()


class StandardisedParameterSpace(ParameterSpace[StandardisedProblem]):
    def describe_degeneracy(self, theta: Array) -> str:
        """Return the result at the last expansion point, since each test scans the likelihood."""
        return self.problem.degeneracy


def _pack_centre_log_diag_and_unit_root(proposal: ModeMixtureProposal) -> Array:
    """Return [mᵢ, log Sᵢᵢ, row i of S / Sᵢᵢ] for each latent value i, along the last axis."""
    centre, root = (array[:, 0] for array in proposal.modes)
    diagonal = root.diagonal(axis1=1, axis2=2)[..., None]
    return np.concatenate([centre[..., None], np.log(diagonal), root / diagonal], axis=2)


class StandardisingSampler(Sampler):
    """A sampler that draws z from `inner` and returns the standardised x."""

    inner: Sampler

    def check(self, problem: Problem, points: PointSet) -> None:
        assert isinstance(problem, StandardisedProblem)
        self.inner.check(problem.inner, points)

    def sample(
        self, problem: Problem, phi: Array, size: int, sampler_state: SamplerState
    ) -> Sample:
        assert isinstance(problem, StandardisedProblem)
        problem.update_expansion_if_distant(phi)
        sample = self.inner.sample(problem.inner, phi, size, sampler_state)
        return replace(sample, latent=problem.standardise_latent(phi, sample.latent))
