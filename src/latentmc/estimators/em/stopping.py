"""Stopping rules (Jank's review, Section 3.4).

With ε the `tolerance`, a run stops once:

    relative_change   max |Δθ| / (|θ| + floor) < ε, in consecutive steps   Booth and Hobert (1999)
    q_difference      ΔQ + z_γ·se(ΔQ) < ε                                   Caffo et al. (2005)
    gradient          hᵀΓ⁻¹h + tr(Γ⁻¹Σ) ≤ ε                                 Gu and Zhu (2001)
    chan_ledolter     |Δℓ| ≤ z_α/2·se(Δℓ)                                   Chan and Ledolter (1995)
    long_range        ΔQ over long lags is below ε, and has no trend        Jank's review
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from statistics import fmean, variance
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from latentmc.estimators.em.slots import EMRun, Iteration
from latentmc.estimators.objectives import ExpectedLogDensity, LikelihoodRatio
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.numerics.newton import invert_information
from latentmc.sampling.base import StateStore
from latentmc.sampling.weights import Sample
from latentmc.settings.options import OpenUnitFloat, PositiveFloat, PositiveInt


def _invert_information(information: Array) -> Array | None:
    return invert_information(information, np.zeros(len(information), dtype=bool))


@dataclass
class SmallChangeCounter:
    consecutive_count: int = 0


class RelativeChangeStopping(Iteration):
    """A rule that stops after `times` consecutive relative changes below `tolerance`.

    The relative change is |Δθ| / (|θ| + `floor`), or |Δθ| / SE if `scale` is "se".
    """

    tolerance: PositiveFloat = 0.002
    floor: PositiveFloat = 0.001
    times: PositiveInt = 3
    scale: Literal["value", "se"] = "value"

    def compute_max_relative_change(self, run: EMRun) -> float:
        old, new = (step.theta for step in run.trace[-2:])
        if self.scale == "value":
            before, after = run.problem.natural(old), run.problem.natural(new)
            return float(np.max(np.abs(after - before) / (np.abs(before) + self.floor)))
        covariance = _invert_information(
            run.evaluate_unblended_q_at_previous_theta().observed_information
        )
        return (
            math.inf
            if covariance is None
            else np.max(np.abs(new - old) / covariance.diagonal() ** 0.5)
        )

    def stop(self, run: EMRun) -> bool:
        counter = run.memory.of(SmallChangeCounter)
        counter.consecutive_count = (
            counter.consecutive_count + 1
            if self.compute_max_relative_change(run) < self.tolerance
            else 0
        )
        return counter.consecutive_count >= self.times


class QDifferenceStopping(Iteration):
    """Caffo, Jank and Jones's rule: stop when ΔQ < `tolerance` with confidence 1 − `gamma`."""

    tolerance: PositiveFloat = 0.001
    gamma: OpenUnitFloat = 0.05

    def has_converged(self, run: EMRun, old: Array, new: Array) -> bool:
        gain, mcse = run.evaluate_q(new).compute_gain_with_mcse(run.evaluate_q(old))
        return bool(gain - ndtri(self.gamma) * mcse < self.tolerance)


@dataclass
class CumulativeScoreStatistics:
    cumulative_draws: list[float] = field(default_factory=lambda: [0])  # up to each iteration
    cumulative_sums: list[Any] = field(default_factory=lambda: [0])  # of m·h, m·Γ and m²·Σ


class GradientStopping(Iteration):
    """Gu and Zhu's rule on hᵀΓ⁻¹h + tr(Γ⁻¹Σ), twice the remaining log-likelihood increase.

    The score h, its Monte Carlo covariance Σ and the information Γ are averaged over the later half
    of the draws. With growing sample sizes, the later half of the iterations would retain the small
    early samples.
    """

    requires_mcse: ClassVar[bool] = True
    tolerance: PositiveFloat = 0.001

    def update_sums_and_compute_criterion(self, run: EMRun) -> float:
        """Add the latest sample to the running sums, and return hᵀΓ⁻¹h + tr(Γ⁻¹Σ)."""
        q, totals, m = (
            run.evaluate_unblended_q_at_previous_theta(),
            run.memory.of(CumulativeScoreStatistics),
            run.latest_sample.size,
        )
        terms = np.vstack([q.gradient, q.observed_information, m * q.gradient_covariance])
        totals.cumulative_sums.append(totals.cumulative_sums[-1] + m * terms)
        totals.cumulative_draws.append(totals.cumulative_draws[-1] + m)
        start_index = bisect_right(totals.cumulative_draws, totals.cumulative_draws[-1] / 2) - 1
        draws, dimension = (
            totals.cumulative_draws[-1] - totals.cumulative_draws[start_index],
            len(run.theta),
        )
        means = (totals.cumulative_sums[-1] - totals.cumulative_sums[start_index]) / draws
        covariance = _invert_information(means[1 : 1 + dimension])
        if covariance is None:
            return math.inf
        noise = np.trace(covariance @ means[1 + dimension :]) / draws
        return float(means[0] @ covariance @ means[0] + noise)

    def stop(self, run: EMRun) -> bool:
        return self.update_sums_and_compute_criterion(run) <= self.tolerance


@dataclass
class PilotRunState:
    # The variance of m·Δℓ at each pilot iterate.
    gain_variances: list[float] = field(default_factory=list)


class ChanLedolterStopping(Iteration):
    """A rule that stops when the confidence interval for the gain Δℓ contains 0.

    Δℓ is −log mean f(old) / f(new) on draws at the new θ. Once Δℓ < `tolerance`, a pilot repeats
    the step `repeats` times at each of `pilot_steps` iterates. Near the maximum sd(Δℓ) = c / m, so
    the pooled variance gives c, and the sample size is then m = c / `tolerance`.
    """

    requires_mcse: ClassVar[bool] = True
    alpha: OpenUnitFloat = 0.05
    tolerance: PositiveFloat = 0.001
    pilot_steps: PositiveInt = 10
    repeats: Annotated[PositiveInt, Field(ge=2)] = 4

    def estimate_previous_loglik_gain(self, run: EMRun) -> float:
        """Return Δℓ of the penultimate step, at whose end the latest sample was drawn."""
        return _estimate_loglik_gain(
            run.problem, run.latest_sample, *(step.theta for step in run.trace[-3:-1])
        )

    def _simulate_loglik_gain_times_size(self, run: EMRun) -> float:
        """Return m·Δℓ for one step on a copy of `run`, adding its draws to `run.draws_used`."""
        pilot_run = replace(run, trace=run.trace[-1:], q_blend=None, memory=StateStore())
        pilot_run.sample = pilot_run.draw_sample(run.theta, run.size)
        new = run.maximise(pilot_run)
        sample = pilot_run.draw_sample(new, run.size)
        run.draws_used = pilot_run.draws_used
        return sample.size * _estimate_loglik_gain(run.problem, sample, run.theta, new)

    def stop(self, run: EMRun) -> bool:
        if len(run.trace) < 3:
            return False
        variances, gain = (
            run.memory.of(PilotRunState).gain_variances,
            self.estimate_previous_loglik_gain(run),
        )
        if len(variances) == self.pilot_steps:
            mcse = math.sqrt(fmean(variances)) / run.latest_sample.size
            return bool(abs(gain) <= -ndtri(self.alpha / 2) * mcse)
        is_within_budget = run.draws_used + (2 * self.repeats + 1) * run.size <= run.draw_budget
        if (variances or gain < self.tolerance) and is_within_budget:
            variances.append(
                variance(self._simulate_loglik_gain_times_size(run) for _ in range(self.repeats))
            )
        if len(variances) == self.pilot_steps:
            required_size = math.ceil(math.sqrt(fmean(variances)) / self.tolerance)
            run.size = max(
                run.size,
                min(required_size, run.max_stored_draws, (run.draw_budget - run.draws_used) // 3),
            )
        return False


def _estimate_loglik_gain(problem: Problem, sample: Sample, old: Array, new: Array) -> float:
    likelihood = LikelihoodRatio.build_objective(problem, sample)
    return likelihood(new).value - likelihood(old).value


@dataclass
class QHistory:
    # Q at the last max(lags) iterates.
    q_evaluations: list[ExpectedLogDensity] = field(default_factory=list)
    # ΔQ over the longest lag, within the window.
    longest_lag_gains: list[float] = field(default_factory=list)


class LongRangeStopping(Iteration):
    """Jank's rule: stop when the gains in Q over several lags are small and show no trend.

    The trend is tested by permuting blocks of the longest lag's gains, which is only a heuristic.
    """

    requires_mcse: ClassVar[bool] = True
    tolerance: PositiveFloat = 0.01
    lags: tuple[PositiveInt, ...] = (1, 5, 25)
    window: PositiveInt = 8  # blocks of five gains
    gamma: OpenUnitFloat = 0.05

    def stop(self, run: EMRun) -> bool:
        history = run.memory.of(QHistory)
        evaluations = history.q_evaluations = [
            *history.q_evaluations,
            run.evaluate_unblended_q_at_previous_theta(),
        ][-max(self.lags) :]
        if len(evaluations) < max(self.lags):
            return False
        upper_bounds = []
        for old in (evaluations[-lag] for lag in sorted(self.lags)):
            new = ExpectedLogDensity(run.problem, old.sample, old.weights, run.theta)
            gain, mcse = new.compute_gain_with_mcse(old)
            upper_bounds.append(gain - ndtri(self.gamma) * mcse)
        gains = history.longest_lag_gains = [*history.longest_lag_gains, gain][-5 * self.window :]
        if len(gains) < 5 * self.window or max(upper_bounds) > self.tolerance:
            return False
        means, times = np.reshape(gains, (-1, 5)).mean(axis=1), np.linspace(-1, 1, self.window)
        shuffled = run.sampler_state.rng.permuted(np.tile(means, (999, 1)), axis=1)
        return bool((np.abs(shuffled @ times) >= abs(means @ times)).mean() > self.gamma)
