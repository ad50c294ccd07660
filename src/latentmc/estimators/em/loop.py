"""The EM loop (Dempster, Laird and Rubin, 1977), with a simulated E-step (Wei and Tanner, 1990).

    Q(θ | θₜ) = Σₖ wₖ·log f(y, zₖ; θ),  zₖ ~ p(z | y; θₜ);     θₜ₊₁ = argmax Q(θ | θₜ)

Every named variant in `presets.py` is a choice of the slots in `slots.py`.
"""

from contextlib import suppress
from functools import partial
from typing import Annotated, Literal, cast

import numpy as np

from latentmc.estimators.base import Cost, DivergenceError, Fit, SamplingAlgorithm, Step
from latentmc.estimators.check import checked
from latentmc.estimators.diagnostics import (
    compute_second_half_covariance,
    estimate_mean_covariance_by_batches,
)
from latentmc.estimators.em import AMOUNTS, APPROXIMATIONS, CONVERGENCES, ITERATIONS, MAXIMISATIONS
from latentmc.estimators.em.slots import (
    MIN_DRAWS_FOR_MCSE,
    Amount,
    Approximation,
    Convergence,
    EMOptions,
    EMRun,
    EMSlot,
    Iteration,
    Maximisation,
)
from latentmc.likelihood.closed_form import has_closed_form_likelihood
from latentmc.models.base import Problem
from latentmc.numerics import NUMERICAL_ERRORS, Array, ignore_overflow
from latentmc.progress import exclude_from_timing, log_fit_progress
from latentmc.sampling.base import Sampler, SamplerState
from latentmc.sampling.weights import compute_effective_sample_size_by_block
from latentmc.settings.errors import InputError
from latentmc.settings.options import NonNegativeInt, PositiveInt
from latentmc.settings.registry import make_registry_validator

DEFAULT_BURN_IN_FRACTION = 0.2
STALLED_STEP_TOLERANCE = 1e-12  # on the change in θ, when the sample is only reweighted
# Standardised draws each need a finite-difference score, and far fewer are required.
STANDARDISED_DRAW_BUDGET = 30_000


class EM(SamplingAlgorithm):
    """EM with slots for simulation, approximation, maximisation, iteration and convergence.

    Simulation comprises `sampler`, `points` and `amount`. With `average`, the estimate is the mean
    of the iterates after `burn_in`, or of the last `window` such iterates.
    """

    amount: Annotated[Amount, make_registry_validator(AMOUNTS)] = AMOUNTS.build("fixed")
    approximation: Annotated[Approximation, make_registry_validator(APPROXIMATIONS)] = (
        APPROXIMATIONS.build("average")
    )
    maximisation: Annotated[Maximisation, make_registry_validator(MAXIMISATIONS)] = (
        MAXIMISATIONS.build("auto")
    )
    iteration: Annotated[Iteration, make_registry_validator(ITERATIONS)] = ITERATIONS.build(
        "budget"
    )
    convergence: Annotated[Convergence, make_registry_validator(CONVERGENCES)] = CONVERGENCES.build(
        "single"
    )
    # Only custom models can be standardised.
    augmentation: Literal["given", "standardised"] = "given"
    average: bool = False
    burn_in: NonNegativeInt | None = None
    window: PositiveInt | None = None
    most_iterations: PositiveInt = 1_000_000

    def create_sampler_state(self, rng: np.random.Generator) -> SamplerState:
        if any(slot.requires_mcse for slot in self.iter_components() if isinstance(slot, EMSlot)):
            return super().create_sampler_state(rng)
        return SamplerState(rng, self.points)

    def get_default_draw_budget(self, problem: Problem) -> float:
        if type(self.amount) is Amount and self.amount.size == 1:
            return 2000
        if self._should_standardise(problem):
            return min(super().get_default_draw_budget(problem), STANDARDISED_DRAW_BUDGET)
        return super().get_default_draw_budget(problem)

    def _should_standardise(self, problem: Problem) -> bool:
        return self.augmentation == "standardised" and problem.supports_standardisation

    def cost(self, problem: Problem, s: float) -> Cost:
        sampled = self.sampler.convert_to_preferred_blocks(problem)
        for slot in self.iter_components():
            if isinstance(slot, EMSlot):
                # The cast is needed because protocol attributes are invariant.
                slot.check_compatibility(sampled, cast(EMOptions, self))
        iterations = min(s / self.amount.size, self.most_iterations)
        if (
            self.average
            and self.sampler.is_stochastic
            and (self.burn_in or 0) >= max(iterations, 1)
        ):
            raise InputError(f"has a burn-in of {self.burn_in} in {iterations:.0f} iterations")
        if self.window and not self.average:
            raise InputError("has a `window` without averaging; set `average: true`")
        if not self.sampler.is_stochastic:
            return self.validate_sampling_and_estimate_cost(sampled, 1000, 1)
        is_fixed_size = type(self.amount) is Amount
        stored_count = min(
            s, self.amount.size if is_fixed_size else self.compute_max_stored_draws(sampled)
        )
        seconds, megabytes = self.validate_sampling_and_estimate_cost(
            sampled, min(s, iterations * stored_count), stored_count
        )
        iteration_seconds = 1e-4 if has_closed_form_likelihood(sampled) else 3e-3
        expected_iterations = iterations if is_fixed_size else min(iterations, 300)
        return Cost(seconds + iteration_seconds * expected_iterations, megabytes + 300)

    def fit(self, problem: Problem, phi: Array, s: float, rng: np.random.Generator) -> Fit:
        sampled = self.sampler.convert_to_preferred_blocks(problem)
        run_em = partial(self.run_em, sampled, rng)
        with ignore_overflow():
            run = self.convergence.search(run_em, sampled, phi, s, self.create_sampler_state(rng))
            theta, own_error = self._estimate_theta_and_mc_covariance(run)
        fit = checked(problem, theta, own_error)
        fit.draws, fit.trace = run.draws_used, run.global_search_trace + run.trace
        fit.sampler = "direct" if self.sampler.is_stochastic else ""
        if self.sampler.is_stochastic:
            fit.block_ess = compute_effective_sample_size_by_block(run.latest_sample.weights)
            fit.ess = float(fit.block_ess.min())
        return fit

    def run_em(
        self, problem: Problem, rng: np.random.Generator, phi: Array, s: float, iterations: int = 0
    ) -> EMRun:
        """Run EM from `phi` on at most `s` draws and `iterations` (0: `most_iterations`) steps."""
        state, max_stored = self.create_sampler_state(rng), self.compute_max_stored_draws(problem)
        problem, sampler = self._select_augmented_problem_and_sampler(problem, phi)
        size, maximise = self.amount.size, self.maximisation.step
        run = EMRun(
            problem, sampler, state, s, max_stored, size, [Step(phi, 0)], self.iteration, maximise
        )
        for _ in range(iterations or self.most_iterations):
            try:
                theta = self.amount.review(run, self.approximation.step(run, maximise), maximise)
                if not np.isfinite(theta).all():
                    raise FloatingPointError("the update of θ is not finite")
            except NUMERICAL_ERRORS as error:
                raise DivergenceError(f"{error}, in iteration {run.iteration}", run.theta) from None
            if self.convergence.guard and problem.space.describe_degeneracy(theta):
                theta = run.theta
            run.trace.append(Step(theta, run.draws_used))
            log_fit_progress("iteration %d, after %d draws", run.iteration - 1, run.draws_used)
            if self.iteration.stop(run) or self._is_out_of_draws_or_stalled(run):
                break
        return run

    def _is_out_of_draws_or_stalled(self, run: EMRun) -> bool:
        """Return whether the remaining draw budget allows no further progress."""
        if not self.sampler.is_stochastic:
            return False
        if draw_count := self.approximation.get_next_draw_count(run):
            # A truncated final sample would lose the accuracy of the earlier iterations.
            return run.draws_used + draw_count > run.draw_budget
        is_stalled = np.abs(run.theta - run.trace[-2].theta).max() < STALLED_STEP_TOLERANCE
        return bool(is_stalled) and not self.amount.has_scheduled_size_increase(run)

    def _select_augmented_problem_and_sampler(
        self, problem: Problem, phi: Array
    ) -> tuple[Problem, Sampler]:
        if not self._should_standardise(problem):
            return problem, self.sampler
        with exclude_from_timing():
            from latentmc.estimators.em.augmentation import (
                StandardisedProblem,
                StandardisingSampler,
            )

        return StandardisedProblem(problem, phi), StandardisingSampler(inner=self.sampler)

    def _estimate_theta_and_mc_covariance(self, run: EMRun) -> tuple[Array, Array | None]:
        """Return the estimate of `run`, and the method's estimate of its Monte Carlo covariance."""
        if not self.sampler.is_stochastic and not self.average:
            return run.theta, np.zeros((len(run.theta), len(run.theta)))
        iterates = run.problem.space.align_labels_to_last_row(
            np.array([step.theta for step in run.trace[1:]])
        )
        if self.average:
            burn_in = (
                DEFAULT_BURN_IN_FRACTION * len(iterates) if self.burn_in is None else self.burn_in
            )
            averaged = iterates[min(int(burn_in), len(iterates) - 1) :][-(self.window or 0) :]
            return averaged.mean(axis=0), estimate_mean_covariance_by_batches(averaged)
        covariance = None
        if run.latest_sample.size >= max(MIN_DRAWS_FOR_MCSE, 2 * run.latest_sample.unit_size):
            with suppress(np.linalg.LinAlgError):
                covariance = self.approximation.estimate_mc_covariance(run)
        return run.theta, compute_second_half_covariance(
            iterates
        ) if covariance is None else covariance
