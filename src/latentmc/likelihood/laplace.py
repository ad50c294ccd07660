"""Laplace's approximation to the likelihood (Tierney and Kadane, 1986).

    ℓ(θ) ≈ Σ_b [log f(y_b, ẑ_b; θ) + ½·d_b·log 2π − ½·log det H_b]

ẑ_b is the mode of a block's d_b latent values, and H_b is the negative Hessian there. The
approximation is exact for a normal response with normal effects, and poor where a block has few
binary rows.
"""

import math
from functools import cached_property

from latentmc.likelihood.base import FiniteDifferenceEvaluation, MarginalLikelihood
from latentmc.models.continuous import ContinuousLatent, Proposal
from latentmc.numerics import Array


class _LaplaceEvaluation(FiniteDifferenceEvaluation):
    def __init__(self, proposal: Proposal, scales: Array) -> None:
        self.proposal, self.theta, self.scales = proposal, proposal.theta, scales
        self.block_logliks = proposal.compute_laplace_block_logliks()
        self.value = float(self.block_logliks.sum())
        if not math.isfinite(self.value):
            raise FloatingPointError("the likelihood is not finite")

    @cached_property
    def analytic_score(self) -> Array:  # type: ignore[override]
        return self.proposal.compute_analytic_laplace_score_entries()

    def approximate_information(self) -> Array | None:
        return self.proposal.compute_average_information(self.gradient)

    def evaluate_perturbed(self, theta: Array, with_score: bool) -> _LaplaceEvaluation:
        return _LaplaceEvaluation(self.proposal.build_perturbed_proposal(theta), self.scales)


class LaplaceLikelihood(MarginalLikelihood):
    problem: ContinuousLatent

    def at(
        self, theta: Array, scales: Array, warm_start: _LaplaceEvaluation | None = None
    ) -> _LaplaceEvaluation:
        return _LaplaceEvaluation(
            self.problem.laplace(theta, warm_start.proposal if warm_start else None), scales
        )
