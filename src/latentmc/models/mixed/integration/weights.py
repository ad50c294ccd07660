"""The importance weight of a draw in a latent Gaussian model, and its derivative in θ.

A base draw x determines only the outer effects, v = v̂ + R·x, where RRᵀ is their covariance under
Laplace's approximation. The rows then have the offsets e = offset + Xβ + ZΛv, and under that
approximation each inner group g has the conditional mean

    c_g = intercept_g − Σᵢ gainᵢ·eᵢ,

which is the centre of its lattice in `inner.py`. The weight, Π_g L_g·p(v)·|det| / q(x), is an
unbiased estimate of the block's likelihood.

Its derivative follows from the chain rule: one pass over rows and nodes also gives the derivatives
of log L_g in e, c, Λ and the root, and `ProposalDerivatives` holds their derivatives in θ. This is
Fisher's identity plus a control variate, whose mean is zero even if the latter are inexact.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentmc.models.continuous import BaseDraws, Grouping
from latentmc.models.families.base import Response
from latentmc.models.mixed.integration.inner import (
    GroupIntegrals,
    compute_group_logliks_moments_and_ess,
)
from latentmc.models.mixed.precision import PrecisionFactorisation
from latentmc.models.mixed.row_kernels import add_outer_products_by_block, specialise_for_family
from latentmc.numerics import Array


class OuterEffectDraws(NamedTuple):
    """Draws of the outer effects, with the draws on the last axis."""

    v: Array
    u: Array  # Λ·v
    log_ratio: Array  # each block's log weight, without the terms for L and q


class WeightEvaluator:
    """The quantities of the Laplace approximation at one θ that the importance weights need."""

    def __init__(
        self, response: Response, fixed_eta: Array, mode: Array, precision: PrecisionFactorisation
    ) -> None:
        self.response, self.fixed_predictor, self.precision = response, fixed_eta, precision
        self.prior, self.structure = prior, structure = precision.prior, precision.structure
        self.inner_effect_count, self.inner_root = (
            structure.inner_effect_count,
            precision.inner_root,
        )
        self.outer_mode = mode[self.inner_effect_count :, None]
        self.inner_scale = (
            prior.scale_matrices[structure.inner_term] if structure.inner_term else np.empty((0, 0))
        )
        covariance = (self.inner_root @ self.inner_root.mT)[structure.row_groups.group_indices]
        self.gain = np.einsum(
            "iab,ib->ia", covariance, prior.inner_loadings * precision.row_curvatures[:, None]
        )
        mode_offsets = self.compute_fixed_plus_outer_predictor(
            prior.outer_effect_scale_matrix.multiply(self.outer_mode)
        )
        inner_mode = mode[: self.inner_effect_count].reshape(self.inner_root.shape[:2])
        self.centre_intercept = inner_mode + structure.row_groups.sum_by_group(
            self.gain * mode_offsets
        )
        self.log_constant = (prior.block_log_normalising_constants + precision.log_jacobian)[
            :, None
        ]

    def with_response(self, response: Response, fixed_eta: Array) -> WeightEvaluator:
        """Return a copy with the same nodes, for another `response` and fixed predictor."""
        other = copy.copy(self)
        other.response, other.fixed_predictor = response, fixed_eta
        shift = self.gain * (fixed_eta - self.fixed_predictor)[:, None]
        other.centre_intercept = self.centre_intercept + self.structure.row_groups.sum_by_group(
            shift
        )
        return other

    def compute_fixed_plus_outer_predictor(self, u: Array) -> Array:
        """Return e, with shape (rows, draws), for the outer effects `u`."""
        offsets = self.structure.outer_z.multiply(u)
        offsets += self.fixed_predictor[:, None]
        return offsets

    def transform_outer_draws(self, base_values: Array) -> OuterEffectDraws:
        v = self.outer_mode + self.precision.apply_outer_covariance_root(base_values)
        squares = self.structure.outer_blocks.sum_by_group(
            self.prior.apply_precision_or_root(v, self.inner_effect_count) ** 2
        )
        return OuterEffectDraws(
            v, self.prior.outer_effect_scale_matrix.multiply(v), self.log_constant - 0.5 * squares
        )


class WeightGradients:
    """The log weights of `draws` and, if `with_moments`, their intermediate gradients."""

    def __init__(self, evaluator: WeightEvaluator, draws: BaseDraws, with_moments: bool) -> None:
        structure, response = evaluator.structure, evaluator.response
        self.evaluator, self.structure, self.base_values = evaluator, structure, draws.values
        self.outer_draws = evaluator.transform_outer_draws(draws.values)
        self.offsets = evaluator.compute_fixed_plus_outer_predictor(self.outer_draws.u)
        # The centres c, with shape (groups, dimension, draws).
        self.centres = evaluator.centre_intercept[:, :, None].repeat(self.offsets.shape[1], axis=2)
        add_outer_products_by_block(
            self.centres, 0, structure.row_groups.group_indices, -evaluator.gain, self.offsets
        )
        fields = specialise_for_family(compute_group_logliks_moments_and_ess, response.family)(
            response.y, response.size, structure.group_starts, self.offsets, structure.inner_z,
            evaluator.inner_scale, self.centres, evaluator.inner_root, draws.lattice_points,
            draws.lattice_shifts, with_moments,
        )  # fmt: skip
        self.group_integrals = GroupIntegrals(*fields)
        self.log_weights = structure.group_blocks.sum_by_group(self.group_integrals.log_likelihood)
        constant = structure.row_blocks.sum_by_group(response.constant)[:, None]
        self.log_weights += self.outer_draws.log_ratio + constant - draws.log_density

    @cached_property
    def gradient_wrt_centre_by_row(self) -> Array:
        """For each row, the gradient of the log weight in the centre of the row's group."""
        return self.group_integrals.effect_gradient[self.structure.row_groups.group_indices]

    @cached_property
    def gradient_wrt_row_offsets(self) -> Array:
        return self.group_integrals.row_slopes - np.einsum(
            "ia,iak->ik", self.evaluator.gain, self.gradient_wrt_centre_by_row
        )

    @cached_property
    def gradient_wrt_outer_u(self) -> Array:
        return self.structure.outer_z.multiply(self.gradient_wrt_row_offsets, transposed=True)

    @cached_property
    def gradient_wrt_outer_v(self) -> Array:
        prior, split = self.evaluator.prior, self.evaluator.inner_effect_count
        q_v = prior.apply_precision_or_root(self.outer_draws.v, split, full_precision=True)
        return (
            prior.outer_effect_scale_matrix.multiply(self.gradient_wrt_outer_u, transposed=True)
            - q_v
        )

    @property
    def latent(self) -> Array:
        """The effects u, with the inner effects at their conditional means."""
        inner = self.group_integrals.effect_means.reshape(-1, self.log_weights.shape[1])
        return self.evaluator.prior.effect_scale_matrix.multiply(
            np.concatenate([inner, self.outer_draws.v])
        )

    def compute_inner_conditional_variances(self, to_reported: Array) -> Array:
        """Return each group's variances of `to_reported`·v, as (groups × dimension, draws).

        They are conditional on the data and the outer effects. With G = ΛᵀF − v as in
        `GroupIntegrals`, and v = c + root·x, they follow from the moments used for the score:

            E[v·vᵀ] = Λᵀ·E[F·vᵀ] − E[G]·cᵀ − E[G·xᵀ]·rootᵀ.
        """
        evaluator, inner = self.evaluator, self.group_integrals
        squares = np.einsum("ca,gcbk->gabk", evaluator.inner_scale, inner.scale_gradient)
        squares -= np.einsum("gak,gbk->gabk", inner.effect_gradient, self.centres)
        squares -= np.einsum("gack,gbc->gabk", inner.root_gradient, evaluator.inner_root)
        covariances = squares - np.einsum("gak,gbk->gabk", inner.effect_means, inner.effect_means)
        variances = np.einsum("ea,gabk,eb->gek", to_reported, covariances, to_reported)
        return variances.reshape(-1, variances.shape[-1])


class ProposalDerivatives:
    """The derivatives of the Laplace approximation in β and in the covariance parameters.

    In β, only the mode is differentiated: its derivatives are `mode_slopes`. The others are forward
    differences between `evaluator` and the `perturbed` evaluators, which are `steps` away. Each
    costs one factorisation, and no pass over the draws.
    """

    def __init__(
        self,
        evaluator: WeightEvaluator,
        x: Array,
        mode_slopes: Array,
        perturbed: Sequence[WeightEvaluator],
        steps: Array,
    ) -> None:
        self.x, self.perturbed_evaluators, self.step_sizes = x, perturbed, steps
        self.mode_slopes = np.ascontiguousarray(mode_slopes[evaluator.inner_effect_count :])

        def differentiate(name: str) -> Array:
            changes = [getattr(other, name) - getattr(evaluator, name) for other in perturbed]
            return np.stack(changes, axis=-1) / steps

        self.gain_slopes, self.root_slopes = differentiate("gain"), differentiate("inner_root")
        self.intercept_slopes = differentiate("centre_intercept")
        self.scale_slopes = np.tile(
            differentiate("inner_scale"), (len(evaluator.inner_root), 1, 1, 1)
        )

    def compute_per_draw_log_weight_scores(self, gradients: WeightGradients) -> Array:
        """Return the derivatives of the log weights in θ, as (blocks, parameters, draws)."""
        structure, inner, beta_count = (
            gradients.structure,
            gradients.group_integrals,
            self.x.shape[1],
        )
        block_count, draw_count = gradients.log_weights.shape
        scores = np.zeros((block_count, beta_count + len(self.step_sizes), draw_count))

        def add_term(start: int, grouping: Grouping, slopes: Array, derivatives: Array) -> None:
            if derivatives.size and slopes.size:
                derivatives = np.ascontiguousarray(derivatives).reshape(-1, draw_count)
                blocks = grouping.group_indices.repeat(
                    len(derivatives) // len(grouping.group_indices)
                )
                slopes = slopes.reshape(len(derivatives), -1)
                add_outer_products_by_block(scores, start, blocks, slopes, derivatives)

        row_blocks, group_blocks = structure.row_blocks, structure.group_blocks
        add_term(0, row_blocks, self.x, gradients.gradient_wrt_row_offsets)
        add_term(0, structure.outer_blocks, self.mode_slopes, gradients.gradient_wrt_outer_v)
        add_term(
            beta_count,
            row_blocks,
            -self.gain_slopes,
            gradients.gradient_wrt_centre_by_row * gradients.offsets[:, None],
        )
        add_term(beta_count, group_blocks, self.intercept_slopes, inner.effect_gradient)
        add_term(beta_count, group_blocks, self.scale_slopes, inner.scale_gradient)
        add_term(beta_count, group_blocks, self.root_slopes, inner.root_gradient)
        for index, (perturbed, step) in enumerate(
            zip(self.perturbed_evaluators, self.step_sizes, strict=True), beta_count
        ):
            outer = perturbed.transform_outer_draws(gradients.base_values)
            change = structure.outer_blocks.sum_by_group(
                gradients.gradient_wrt_outer_u * (outer.u - gradients.outer_draws.u)
            )
            scores[:, index] += (
                change + (outer.log_ratio - gradients.outer_draws.log_ratio)
            ) / step
        return scores
