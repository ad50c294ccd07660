"""Monte Carlo maximum likelihood: equation 2 of Douc, Cappé, Moulines and Robert.

    θ̂ = argmax (1/s) Σₖ f(y, zₖ; θ) / f(y, zₖ; φ),   zₖ ~ p(z | y; φ)

By their Theorem 2, √s·(θ̂ − MLE) tends to N(0, Γ) with Γ = I⁻¹·V·I⁻¹, where I is the observed
information and V the covariance of the weighted score. Lee (1995) takes such a mean in each
independent block, and maximises the sum of their logarithms.
"""

import math
from functools import lru_cache
from typing import Literal

import numpy as np

from latentmc.estimators.base import Algorithm, Cost, Fit, SamplingAlgorithm, Step
from latentmc.estimators.branch_and_bound import find_argmax_information_variance_and_ess
from latentmc.estimators.closed_form import fit_exact_from_starts
from latentmc.estimators.diagnostics import (
    AT_BOUNDS_REASON,
    build_fit_at_maximum,
    derive_status_and_reason_from_weights,
)
from latentmc.estimators.geyer_thompson import GeyerThompson
from latentmc.estimators.objectives import LikelihoodRatio
from latentmc.models.base import ExponentialFamily, Problem
from latentmc.models.capabilities import (
    BernoulliLatent,
    CategoricalLatent,
    NormalScoreProblem,
    UnnormalisedProblem,
)
from latentmc.numerics import Array
from latentmc.numerics.newton import OptimisationResult, maximise_by_newton
from latentmc.sampling import saddlepoint
from latentmc.sampling.collapsed import (
    MIN_COLLAPSED_SIZE,
    draw_collapsed_normal_sample,
    draw_normal_sample_binned_if_large,
)
from latentmc.sampling.exact import sample_latent_states_with_counts
from latentmc.sampling.weights import Sample, compute_effective_sample_size_by_block
from latentmc.settings.errors import InputError
from latentmc.settings.options import NonNegativeInt
from latentmc.status import Status
from latentmc.theory.budget import compute_log10_required_draws, format_draw_count
from latentmc.theory.moments import compute_weight_moments

RESTART_LOGLIK_MARGIN = 2.0
RECOMMENDED_ACCURACY_SE = 0.02


class _SingleSampleAlgorithm(SamplingAlgorithm):
    """An algorithm that maximises a likelihood simulated from one sample at φ."""

    sample: Literal["auto", "direct"] = "auto"  # auto uses a collapsed sample where possible

    @property
    def _uses_exact_iid_draws(self) -> bool:
        return self.sampler.name in ("auto", "exact") and self.points.name == "independent"

    def _draw_sample(
        self, problem: Problem, phi: Array, s: float, rng: np.random.Generator
    ) -> Sample:
        sampler_state = self.create_sampler_state(rng)
        return self.sampler.sample(
            problem, phi, sampler_state.points.round_to_valid_size(int(s)), sampler_state
        )

    def get_default_draw_budget(self, problem: Problem) -> float:
        return min(
            super().get_default_draw_budget(problem) // 5, self.compute_max_stored_draws(problem)
        )


class MCML(_SingleSampleAlgorithm):
    """MCML: draw one sample at φ, then maximise the simulated likelihood ratio."""

    # Restarts from extreme draws, where branch and bound cannot find the global maximum.
    restarts: NonNegativeInt = 3

    def specialise_for_problem(self, problem: Problem) -> Algorithm:
        return (
            GeyerThompson(iterate=False)
            if isinstance(problem, UnnormalisedProblem)
            else super().specialise_for_problem(problem)
        )

    def cost(self, problem: Problem, s: float) -> Cost:
        if isinstance(problem, BernoulliLatent) and self._should_collapse_sample(s):
            count_variance = saddlepoint.compute_effective_variance_of_latent_sum(
                problem, problem.start()
            )
            if (
                count_variance >= saddlepoint.MIN_COUNT_VARIANCE
                or s > self.compute_max_stored_draws(problem.single_block_problem)
            ):
                return Cost(5e-3 + 1e-4 * math.log(s), 300)
        if not (isinstance(problem, NormalScoreProblem) and self._uses_exact_iid_draws):
            return self.validate_sampling_and_estimate_cost(problem.single_block_problem, s, s)
        return (
            Cost(2e-4, 1)
            if self.sample == "auto"
            else self.validate_sampling_and_estimate_cost(problem.single_block_problem, s, 1)
        )

    def _should_collapse_sample(self, s: float) -> bool:
        return self._uses_exact_iid_draws and self.sample == "auto" and s >= MIN_COLLAPSED_SIZE

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        if isinstance(problem, NormalScoreProblem) and self._uses_exact_iid_draws:
            fit = self._fit_scalar_normal_score(problem, float(phi[0]), s, rng)
        elif isinstance(problem, BernoulliLatent) and self._should_collapse_sample(s):
            fit = self._fit_bernoulli_latent(problem.single_block_problem, phi, s, rng)
        else:
            fit = self._fit_from_uncollapsed_sample(problem.single_block_problem, phi, s, rng)
        if fit.status is Status.UNRELIABLE:
            fit.reason += _format_required_draws_hint(
                _estimate_log10_required_draws(problem, phi.tobytes()), s
            )
        fit.trace = [Step(phi, 0), Step(fit.theta, fit.draws)]
        return fit

    def _fit_from_uncollapsed_sample(
        self, problem: Problem, phi: Array, s: float, rng: np.random.Generator
    ) -> Fit:
        sample = self._draw_sample(problem, phi, s, rng)
        return build_mcml_fit(self._maximise_with_restarts(problem, sample), sample.size)

    def _fit_bernoulli_latent(
        self, problem: BernoulliLatent, phi: Array, s: float, rng: np.random.Generator
    ) -> Fit:
        """Fit on a collapsed sample, or on direct draws if the saddlepoint is inaccurate."""
        variance_at_phi = saddlepoint.compute_effective_variance_of_latent_sum(problem, phi)
        max_stored = self.compute_max_stored_draws(problem)
        if variance_at_phi < saddlepoint.MIN_COUNT_VARIANCE and s <= max_stored:
            return self._fit_from_uncollapsed_sample(problem, phi, s, rng)
        fit = build_mcml_fit(
            self._maximise_with_restarts(
                problem, saddlepoint.draw_collapsed_bernoulli_sample(problem, phi, s, rng)
            ),
            s,
        )
        count_variance = min(
            variance_at_phi,
            saddlepoint.compute_effective_variance_of_latent_sum(problem, fit.theta),
        )
        if count_variance < saddlepoint.MIN_COUNT_VARIANCE and fit.status.is_reliable:
            if s <= max_stored:
                return self._fit_from_uncollapsed_sample(problem, phi, s, rng)
            fit.status = Status.UNRELIABLE
            fit.reason = (
                "too few latent states are uncertain for an accurate collapsed sample; "
                f"direct sampling is limited to {max_stored:,} draws"
            )
        if fit.covariance is not None and fit.mc_covariance is not None:
            fit.mc_covariance += (
                saddlepoint.estimate_saddlepoint_bias_in_se(count_variance) ** 2 * fit.covariance
            )
        return fit

    def _fit_scalar_normal_score(
        self, problem: NormalScoreProblem, phi: float, s: float, rng: np.random.Generator
    ) -> Fit:
        """Find the global maximum by branch and bound, in u = (θ − `phi`)·√complete information."""
        collapse = self._should_collapse_sample(s)
        points = (
            draw_collapsed_normal_sample(s, rng)
            if collapse
            else draw_normal_sample_binned_if_large(int(s), rng)
        )
        scale = math.sqrt(problem.complete_information)
        mean, sd = (moment / scale for moment in problem.compute_score_mean_and_sd(phi))
        lower, upper = (problem.lower[0] - phi) * scale, (problem.upper[0] - phi) * scale
        u, curvature, variance, ess = find_argmax_information_variance_and_ess(
            mean + sd * points.values, points.counts, lower, upper
        )
        fit = Fit(np.array([phi + u / scale]), Status.UNRELIABLE, s, AT_BOUNDS_REASON, ess=ess)
        fit.sampler = "collapsed" if collapse else "direct"
        if lower < u < upper and curvature > 0:
            error = math.sqrt(variance) / curvature
            fit.status, fit.reason = derive_status_and_reason_from_weights(
                s, ess, sd * abs(u), sd * error, 1 / curvature - 1
            )
            fit.covariance = np.array([[1 / (curvature * scale**2)]])
            fit.mc_covariance = np.array([[(error / scale) ** 2]])
        return fit

    def _maximise_with_restarts(
        self, problem: Problem, sample: Sample
    ) -> OptimisationResult[LikelihoodRatio]:
        """Maximise from φ, and from the draws that are most likely to create a separate maximum."""
        objective = LikelihoodRatio.build_objective(problem, sample)
        bounds = problem.lower, problem.upper
        start = objective(sample.phi)
        best = maximise_by_newton(objective, start, bounds)
        if not isinstance(problem, ExponentialFamily):
            return best
        gradient, centred = start.gradient_and_centred_scores
        scores = centred[0] + gradient[:, None]
        steps = np.linalg.pinv(start.complete_information, hermitian=True) @ scores
        decrements = (scores * steps).sum(axis=0)
        for index in np.argsort(-decrements)[: self.restarts]:
            point = objective(problem.complete_mle(sample.latent[0, :, index]).clip(*bounds))
            # A draw creates a separate maximum only if it dominates the weights at its own MLE.
            dominates = point.weights[0, index] > 0.1
            if dominates and point.value > best.point.value - RESTART_LOGLIK_MARGIN:
                result = maximise_by_newton(objective, point, bounds)
                if result.point.value > best.point.value + 1e-9:
                    best = result
        return best


class Lee(_SingleSampleAlgorithm):
    """Lee's simulated likelihood: MCML with separate draws in each independent block."""

    def _should_use_state_counts(self, problem: Problem) -> bool:
        return (
            isinstance(problem, CategoricalLatent)
            and self._uses_exact_iid_draws
            and self.sample == "auto"
        )

    def cost(self, problem: Problem, s: float) -> Cost:
        if problem.blocks == 1:
            raise InputError("needs a model with independent blocks; for one block use mcml")
        if self._should_use_state_counts(problem) and s < 2**62:
            return Cost(5e-3 + 1e-5 * problem.blocks, 2e-4 * problem.stored_values_per_draw)
        return self.validate_sampling_and_estimate_cost(problem, s, s)

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        if isinstance(problem, CategoricalLatent) and self._should_use_state_counts(problem):
            sample = sample_latent_states_with_counts(problem, phi, int(s), rng)
        else:
            sample = self._draw_sample(problem, phi, s, rng)
            s = sample.size
        objective = LikelihoodRatio.build_objective(problem, sample)
        fit = build_mcml_fit(
            maximise_by_newton(objective, objective(phi), (problem.lower, problem.upper)), s
        )
        fit.trace = [Step(phi, 0), Step(fit.theta, fit.draws)]
        return fit


def build_mcml_fit(result: OptimisationResult[LikelihoodRatio], draws: float) -> Fit:
    """Return the fit at a simulated likelihood's maximum, with Theorem 2's errors and a status."""
    point = result.point
    problem, sample, theta = point.problem, point.sample, point.theta
    fit = build_fit_at_maximum(problem, theta, point.observed_information, result.converged)
    fit.draws, fit.ess = draws + sample.discarded_draws, point.ess
    fit.block_ess = compute_effective_sample_size_by_block(point.weights, sample.counts)
    fit.sampler = "direct" if sample.counts is None else "collapsed"
    if fit.covariance is None:
        return fit
    fit.mc_covariance = fit.covariance @ point.gradient_covariance @ fit.covariance
    missing = point.missing_information
    log_ratio = problem.log_density(theta, sample.latent)
    log_ratio -= problem.log_density(sample.phi, sample.latent)
    weights = sample.weights
    log_ratio -= (weights * log_ratio).sum(axis=1, keepdims=True)
    status, reason = derive_status_and_reason_from_weights(
        draws,
        point.ess,
        math.sqrt((weights * log_ratio**2).sum(axis=1).max()),
        math.sqrt(abs(np.trace(missing @ fit.mc_covariance)) / problem.blocks),
        float(np.linalg.eigvals(fit.covariance @ missing).real.max()) / math.sqrt(problem.blocks),
    )
    if status is not Status.OK:
        fit.status, fit.reason = status, reason
    return fit


@lru_cache(maxsize=8)  # all replicates and budgets of a start share the result
def _estimate_log10_required_draws(problem: Problem, phi_bytes: bytes) -> float | None:
    """Return log₁₀ of the draws that MCML requires from φ, or None if the theory does not apply."""
    phi = np.frombuffer(phi_bytes)
    if (
        isinstance(problem, ExponentialFamily)
        and (mle := fit_exact_from_starts(problem, [phi])).status == "ok"
    ):
        return compute_log10_required_draws(
            compute_weight_moments(problem, phi, mle.theta), RECOMMENDED_ACCURACY_SE
        ).log10_planned.max()
    return None


def _format_required_draws_hint(log10_required: float | None, s: float) -> str:
    if log10_required is None:
        return ""
    if log10_required < math.log10(s):
        return "; the estimate may be accurate: to verify it, use a closer start or iterated_mcml"
    return (
        f"; from this start, a typical error of {RECOMMENDED_ACCURACY_SE} standard errors "
        f"takes about {format_draw_count(log10_required)} draws"
    )
