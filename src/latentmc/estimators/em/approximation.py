"""Updates that reuse or blend samples (Jank's review, Sections 3.1.3 and 3.2).

With a gain γ that falls to 0, they are:

    reweight     wₖ ∝ f(y, zₖ; θ) / f(y, zₖ; φ) on draws reused at φ   Quintana et al. (1999)
    annealed     θ ← (1 − γ)·θ_EM + γ·θ_SEM                            Celeux and Diebolt (1992)
    stochastic   Q ← (1 − γ)·Q + γ·Q_new                               Delyon et al. (1999)
    gu_kong      θ ← θ + γ·Γ⁻¹·(mean score)                            Gu and Kong (1998)
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PlainValidator, TypeAdapter

from latentmc.estimators.em.slots import (
    MIN_DRAWS_FOR_MCSE,
    Approximation,
    EMOptions,
    EMRun,
    MStepFunction,
)
from latentmc.estimators.objectives import ExpectedLogDensity, QuadraticApproximation
from latentmc.models.base import ExponentialFamily, Problem
from latentmc.numerics import Array, compute_weights_and_log_total
from latentmc.numerics.newton import compute_sandwich_covariance, make_positive_definite
from latentmc.sampling.base import IndependentPoints
from latentmc.sampling.exact import ConditionalMeanSampler
from latentmc.sampling.weights import Sample, compute_effective_sample_size_by_block
from latentmc.settings.errors import InputError
from latentmc.settings.options import FiniteFloat, NonNegativeInt, OpenUnitFloat, PositiveInt

NEGLIGIBLE_WEIGHT_FRACTION = 1e-3  # of a stored sample's total weight
EM_RATE_PILOT_DRAWS = 100  # gives EM's rate with a relative error of about 1/7
MIN_OBSERVED_INFORMATION_FRACTION = 0.02  # of the complete information


@dataclass
class ReweightingState:
    requested_size: float = 0  # `run.size` when the sample was last drawn or extended
    # The stored log weights minus log f(y, z; φ).
    log_weight_offset: Array = field(init=False)
    reweighted_sample: Sample | None = None  # with the weights of the current θ


class ReweightingApproximation(Approximation):
    """Quintana, Liu and del Pino's method: one stored sample, reweighted at each θ.

    A larger size adds draws from the same φ, as in Levine and Casella. The sample is redrawn once a
    block's effective sample size falls below `ess_share` of its initial value.
    """

    warm_up: NonNegativeInt = 5
    ess_share: Annotated[FiniteFloat, Field(ge=0, lt=1)] = 0.5

    def _reweight_stored_sample(self, run: EMRun) -> Sample:
        state, stored = run.memory.of(ReweightingState), run.latest_sample
        if state.reweighted_sample is None or state.reweighted_sample.phi is not run.theta:
            log_weights = state.log_weight_offset + run.problem.log_density(
                run.theta, stored.latent
            )
            state.reweighted_sample = replace(stored, phi=run.theta, log_weights=log_weights)
        return state.reweighted_sample

    def _can_reuse_sample(self, run: EMRun) -> bool:
        # Other point sets have a fixed size, so only independent draws can be extended.
        is_extendable = (
            run.memory.of(ReweightingState).requested_size == run.size
            or type(run.sampler_state.points) is IndependentPoints
        )
        if run.iteration <= self.warm_up + 1 or not is_extendable:
            return False
        current_ess, initial_ess = (
            compute_effective_sample_size_by_block(s.weights)
            for s in (self._reweight_stored_sample(run), run.latest_sample)
        )
        return bool((current_ess >= self.ess_share * initial_ess).all())

    def get_next_draw_count(self, run: EMRun) -> float:
        return (
            max(0, run.size - run.memory.of(ReweightingState).requested_size)
            if self._can_reuse_sample(run)
            else run.size
        )

    def step(self, run: EMRun, maximise: MStepFunction) -> Array:
        state, problem = run.memory.of(ReweightingState), run.problem
        if not self._can_reuse_sample(run):
            proposal = super().step(run, maximise)
            state.log_weight_offset = run.sample.log_weights - run.evaluate_q(run.theta).log_density
            state.requested_size, state.reweighted_sample = run.size, None
            return proposal
        if run.size > state.requested_size:
            stored = run.latest_sample
            extra = run.draw_sample(stored.phi, run.size - state.requested_size)
            offset = extra.log_weights - problem.log_density(stored.phi, extra.latent)
            run.latest_sample, state.log_weight_offset = (
                stored.concatenate(extra),
                np.hstack([state.log_weight_offset, offset]),
            )
            if stored.unit_size > 1:  # a chain's batch size grows as √length
                run.latest_sample.unit_size *= max(
                    1, math.isqrt(run.latest_sample.size) // stored.unit_size
                )
            state.requested_size, state.reweighted_sample = run.size, None
        run.sample = self._reweight_stored_sample(run)
        return maximise(run)

    def estimate_mc_covariance(self, run: EMRun) -> Array:
        """Return A⁻¹·V·A⁻¹ with A the observed information: the fixed point is MCML's estimate."""
        q = run.evaluate_q(run.theta)
        return compute_sandwich_covariance(q.observed_information, q.gradient_covariance)


class AnnealedApproximation(Approximation):
    """Celeux and Diebolt's (1 − γ)·EM + γ·SEM; γ falls from 1 to `level` at iteration `until`."""

    blends_samples: ClassVar[bool] = True
    until: PositiveInt = 20
    level: Annotated[FiniteFloat, Field(ge=0, le=1)] = 0.3

    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        ConditionalMeanSampler().check(problem, algorithm.points)

    def compute_sem_weight(self, iteration: int) -> float:
        if iteration <= self.until:
            return math.cos(iteration / self.until * math.acos(self.level))
        return self.level * math.sqrt(self.until / iteration)

    def step(self, run: EMRun, maximise: MStepFunction) -> Array:
        run.sample = ConditionalMeanSampler().sample(run.problem, run.theta, 1, run.sampler_state)
        em_theta = maximise(run)
        return em_theta + self.compute_sem_weight(run.iteration) * (
            super().step(run, maximise) - em_theta
        )


_STEP_POWER_ADAPTER: TypeAdapter[float] = TypeAdapter(Annotated[FiniteFloat, Field(gt=0.5, le=1)])


def _validate_step_power(value: Any) -> float | str:
    return "rate" if value == "rate" else _STEP_POWER_ADAPTER.validate_python(value)


def estimate_em_convergence_rate(q: ExpectedLogDensity) -> float:
    """Return the largest fraction of missing information in `q`, clipped to [0, 0.995]."""
    fractions = np.linalg.eigvals(np.linalg.pinv(q.complete_information) @ q.missing_information)
    return float(np.clip(fractions.real.max(), 0, 0.995))


def find_optimal_step_power(rate: float, bias: float, noise: float, horizon: int) -> float:
    """Return the step power that minimises the mean squared error after `horizon` steps.

    `rate` is EM's convergence rate, `bias` the initial error and `noise` one update's variance.
    """
    powers = np.linspace(0.51, 1, 50)
    steps = np.arange(1, horizon + 1) ** -powers[:, None]
    decay = np.cumprod((1 - steps * (1 - rate))[:, ::-1], axis=1)[:, ::-1]
    variance = noise * (steps[:, -1] ** 2 + ((steps[:, :-1] * decay[:, 1:]) ** 2).sum(axis=1))
    return float(powers[np.argmin((bias * decay[:, 0]) ** 2 + variance)])


@dataclass
class StepPowerCache:
    step_power: float | None = None


class StochasticApproximation(Approximation):
    """Delyon, Lavielle and Moulines's SAEM: Q ← (1 − γ)·Q + γ·Q_new.

    γ is 1 during `warm_up`, and then t^−step_power. With `step_power: rate`, Jank's rule selects
    the power from EM's rate. The previous Q is represented by its sufficient statistics; if there
    are none, by its quadratic expansion about the last θ; or, if `stored`, by all its draws, which
    is exact but slower in each iteration. On standardised missing data the quadratic takes the
    curvature of Q_new, so the update is (1 − γ)·θ + γ·argmax Q_new.
    """

    blends_samples: ClassVar[bool] = True
    step_power: Annotated[float | Literal["rate"], PlainValidator(_validate_step_power)] = 0.6
    warm_up: NonNegativeInt = 0
    stored: bool = False

    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        if self.step_power == "rate" and (
            algorithm.amount.size < MIN_DRAWS_FOR_MCSE or not algorithm.sampler.is_stochastic
        ):
            raise InputError(
                f"has `step_power: rate`, which needs a size of at least {MIN_DRAWS_FOR_MCSE}"
            )
        if self.step_power == 1 and algorithm.average:
            raise InputError(
                "has `step_power: 1`, for which averaging has no benefit; set `average: false`"
            )

    def resolve_step_power(self, run: EMRun) -> float:
        if self.step_power != "rate":
            return float(self.step_power)
        cache = run.memory.of(StepPowerCache)
        if cache.step_power is None:  # in the metric of the complete information
            size = min(EM_RATE_PILOT_DRAWS, (run.draw_budget - run.draws_used) / 4)
            pilot = run.draw_sample(run.theta, size) if size > run.size else run.latest_sample
            q = ExpectedLogDensity.build_objective(run.problem, pilot)(run.theta)
            rate, inverse = estimate_em_convergence_rate(q), np.linalg.pinv(q.complete_information)
            bias = math.sqrt(abs(q.gradient @ inverse @ q.gradient)) / (1 - rate)
            horizon = int(np.clip((run.draw_budget - run.draws_used) // run.size, 2, 20_000))
            noise = np.trace(inverse @ q.gradient_covariance) * pilot.size / run.size
            cache.step_power = find_optimal_step_power(rate, bias, noise, horizon)
        return cache.step_power

    def step(self, run: EMRun, maximise: MStepFunction) -> Array:
        problem, t = run.problem, run.iteration - self.warm_up
        gain = t ** -self.resolve_step_power(run) if t > 1 else 1.0
        new_sample = run.draw_sample(run.theta, run.size)
        if problem.is_q_nearly_quadratic and not self.stored:
            run.sample = new_sample
            return run.theta + gain * (maximise(run) - run.theta)
        if isinstance(problem, ExponentialFamily) and not self.stored:
            statistics = new_sample.latent @ new_sample.weights[:, :, None]
            if gain < 1:
                statistics = gain * statistics + (1 - gain) * run.sample.latent
            run.sample = Sample(run.theta, statistics, np.zeros((problem.blocks, 1)))
        elif not self.stored:
            if gain < 1:
                previous_q = run.evaluate_q(run.theta)
                run.q_blend = gain, QuadraticApproximation(run.theta, *previous_q.derivatives)
            run.sample = new_sample
        else:
            log_weights = (
                new_sample.log_weights
                - compute_weights_and_log_total(new_sample.log_weights)[1][:, None]
            )
            new_sample = replace(new_sample, log_weights=log_weights + math.log(gain))
            run.sample = (
                _downweight_and_prune_sample(
                    run.sample, 1 - gain, run.max_stored_draws
                ).concatenate(new_sample)
                if gain < 1
                else new_sample
            )
        return maximise(run)


def _downweight_and_prune_sample(sample: Sample, weight: float, max_size: int) -> Sample:
    """Return `sample` with total weight `weight` in each block, and at most `max_size` draws.

    The oldest draws are dropped once their cumulative weight is negligible.
    """
    negligible_count = int(
        np.searchsorted(
            sample.weights.mean(axis=0).cumsum(), NEGLIGIBLE_WEIGHT_FRACTION * (1 - weight)
        )
    )
    retained = slice(max(negligible_count, sample.size - max_size), None)
    log_weights = sample.log_weights[:, retained]
    log_weights = (
        log_weights - compute_weights_and_log_total(log_weights)[1][:, None] + math.log(weight)
    )
    return replace(sample, latent=sample.latent[..., retained], log_weights=log_weights)


@dataclass
class RunningMeanInformation:
    complete_and_observed: Array | None = None  # shape (2, parameters, parameters)


class GuKongApproximation(Approximation):
    """θ += γ·Γ⁻¹·(mean score), with γ = 1/t and Γ the running mean of Louis's information.

    There is no M-step. In the warm-up γ is 1 and Γ is the complete-data information.
    """

    blends_samples: ClassVar[bool] = True
    requires_mcse: ClassVar[bool] = True
    warm_up: NonNegativeInt = 50
    delay: OpenUnitFloat = 0.2  # the initial t, as a fraction of `warm_up`

    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        super().check_compatibility(problem, algorithm)
        if algorithm.maximisation.name != "auto":
            raise InputError(f"has the approximation {self}, which takes no M-step")

    def step(self, run: EMRun, maximise: MStepFunction) -> Array:
        run.sample = run.draw_sample(run.theta, run.size)
        q, t = run.evaluate_q(run.theta), max(0, run.iteration - self.warm_up)
        gain = 1 / (t + self.delay * self.warm_up + 1)
        pair = np.array([q.complete_information, q.observed_information])
        mean = run.memory.of(RunningMeanInformation)
        mean.complete_and_observed = gain * pair + (1 - gain) * (
            pair if mean.complete_and_observed is None else mean.complete_and_observed
        )
        complete, observed = mean.complete_and_observed
        # Early estimates can be indefinite, so each eigenvalue is bounded below by a fraction of
        # the complete information.
        root = np.linalg.inv(np.linalg.cholesky(make_positive_definite(complete if t else pair[0])))
        fractions, eigenvectors = np.linalg.eigh(root @ observed @ root.T)
        gains = (
            gain / np.maximum(fractions, MIN_OBSERVED_INFORMATION_FRACTION)
            if t
            else np.ones(len(fractions))
        )
        step = root.T @ eigenvectors @ (gains * (eigenvectors.T @ root @ q.gradient))
        step /= max(1.0, 4 * np.abs(step).max())
        return (run.theta + step).clip(run.problem.lower, run.problem.upper)

    def estimate_mc_covariance(self, run: EMRun) -> Array | None:
        """Return the asymptotic covariance Γ⁻¹·V·Γ⁻¹ / t, or None during the warm-up."""
        pair, t = (
            run.memory.of(RunningMeanInformation).complete_and_observed,
            run.iteration - 1 - self.warm_up,
        )
        if pair is None or t < 1:
            return None
        noise = run.evaluate_unblended_q_at_previous_theta().gradient_covariance / (
            t + self.delay * self.warm_up
        )
        return compute_sandwich_covariance(pair[1], noise)
