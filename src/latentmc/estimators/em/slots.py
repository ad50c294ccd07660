"""The state of an EM run, and the base class of each slot, which is also its simplest component."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from latentmc.estimators.base import Step
from latentmc.estimators.objectives import (
    BlendedExpectedLogDensity,
    ExpectedLogDensity,
    QuadraticApproximation,
)
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.numerics.newton import compute_sandwich_covariance
from latentmc.sampling.base import PointSet, Sampler, SamplerState, StateStore
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError
from latentmc.settings.options import Component, PositiveInt

MIN_DRAWS_FOR_MCSE = 4  # draws in one sample


@dataclass(slots=True)
class EMRun:
    """The mutable state of an EM run. A component stores its state in `memory.of(StateClass)`."""

    problem: Problem
    sampler: Sampler
    sampler_state: SamplerState
    draw_budget: float
    max_stored_draws: int
    size: float  # of the next sample
    trace: list[Step]
    stopping_rule: Iteration
    maximise: MStepFunction
    draws_used: float = 0
    # The steps of the global search that preceded this run.
    global_search_trace: list[Step] = field(default_factory=list)
    sample: Sample = field(init=False)  # defines the current Q
    latest_sample: Sample = field(init=False)  # the most recently drawn sample
    # The weight of `sample` in Q, and a quadratic for the remainder of Q.
    q_blend: tuple[float, QuadraticApproximation] | None = None
    memory: StateStore = field(default_factory=StateStore)
    _q_cache: tuple[Sample, dict[bytes, ExpectedLogDensity]] | None = None

    @property
    def theta(self) -> Array:
        return self.trace[-1].theta

    @property
    def iteration(self) -> int:
        """The 1-based number of the current iteration."""
        return len(self.trace)

    def draw_sample(self, theta: Array, size: float) -> Sample:
        """Draw up to `size` points at `theta`, within the budget, and update `draws_used`."""
        size = max(1, int(min(size, self.draw_budget - self.draws_used, self.max_stored_draws)))
        size = self.sampler_state.points.round_to_valid_size(size)
        self.latest_sample = self.sampler.sample(self.problem, theta, size, self.sampler_state)
        if self.sampler.is_stochastic:
            self.draws_used += size + self.latest_sample.discarded_draws
        return self.latest_sample

    def evaluate_q(self, theta: Array) -> ExpectedLogDensity:
        """Return Q at `theta` on `sample`, cached because several slots use the same points."""
        if self._q_cache is None or self._q_cache[0] is not self.sample:
            self._q_cache = self.sample, {}
        cache, key = self._q_cache[1], theta.tobytes()
        if key not in cache:
            weights = next(iter(cache.values())).weights if cache else self.sample.weights
            if len(cache) > 2:
                del cache[list(cache)[1]]
            q = ExpectedLogDensity(self.problem, self.sample, weights, theta)
            cache[key] = BlendedExpectedLogDensity(q, *self.q_blend) if self.q_blend else q
        return cache[key]

    def evaluate_unblended_q_at_previous_theta(self) -> ExpectedLogDensity:
        """Return Q at the previous iterate, using only the draws for that iterate."""
        old = self.trace[-2].theta
        if self.latest_sample is not self.sample and self.latest_sample.phi is old:
            return ExpectedLogDensity.build_objective(self.problem, self.latest_sample)(old)
        return (
            q.current_q if isinstance(q := self.evaluate_q(old), BlendedExpectedLogDensity) else q
        )


MStepFunction = Callable[[EMRun], Array]


class EMOptions(Protocol):
    """The options of `EM` against which a slot is validated."""

    sampler: Sampler
    points: PointSet
    amount: Amount
    approximation: Approximation
    maximisation: Maximisation
    average: bool


class EMSlot(Component):
    requires_mcse: ClassVar[bool] = False  # whether the slot needs one sample's Monte Carlo error

    def check_compatibility(self, problem: Problem, algorithm: EMOptions) -> None:
        """Raise `InputError` if incompatible with `problem` or with the options of `algorithm`."""
        if self.requires_mcse and (
            not algorithm.sampler.is_stochastic or algorithm.amount.size < MIN_DRAWS_FOR_MCSE
        ):
            raise InputError(
                f"has {self}, which needs a sample size of at least {MIN_DRAWS_FOR_MCSE} draws"
            )


class Amount(EMSlot):
    """The sample-size rule. The base class keeps `size` fixed."""

    size: PositiveInt = 1

    def review(self, run: EMRun, proposal: Array, maximise: MStepFunction) -> Array:
        """Set `run.size` for the next iteration, and return the accepted update of θ.

        `proposal` is the M-step's result on the working scale, with shape (parameters,). A rule
        that extends `run.sample` calls `maximise(run)` to recompute the update.
        """
        return proposal

    def has_scheduled_size_increase(self, run: EMRun) -> bool:
        """Return whether a larger sample size is scheduled for a later iteration of `run`."""
        return False


class Approximation(EMSlot):
    """The estimate of Q. The base class averages over a new sample in each iteration."""

    blends_samples: ClassVar[bool] = False  # whether an update uses several iterations' samples

    def step(self, run: EMRun, maximise: MStepFunction) -> Array:
        """Set `run.sample`, and return the proposed θ, with shape (parameters,).

        `maximise(run)` performs the M-step on `run.sample`.
        """
        run.sample = run.draw_sample(run.theta, run.size)
        return maximise(run)

    def get_next_draw_count(self, run: EMRun) -> float:
        """Return the number of draws that the next `step` will request."""
        return run.size

    def estimate_mc_covariance(self, run: EMRun) -> Array | None:
        """Return the Monte Carlo covariance of `run.theta`, or None if there is no estimate.

        The default is Booth and Hobert's A⁻¹·V·A⁻¹, with A minus the Hessian of Q and V the
        covariance of its simulated gradient. It omits error carried over from earlier updates.
        """
        if self.blends_samples:
            return None
        q = run.evaluate_q(run.theta)
        return compute_sandwich_covariance(q.complete_information, q.gradient_covariance)


class Maximisation(EMSlot):
    """The M-step."""

    @abstractmethod
    def step(self, run: EMRun) -> Array:
        """Return a working θ, with shape (parameters,), that increases `run.evaluate_q`."""


class Iteration(EMSlot):
    """The stopping rule. The base class runs until the budget, which limits every run, is used."""

    def has_converged(self, run: EMRun, old: Array, new: Array) -> bool:
        """Return whether the update from `old` to `new` ends the run, for a memoryless rule."""
        return False

    def stop(self, run: EMRun) -> bool:
        """Return whether to end `run`. Called once per iteration, after `run.trace` is extended."""
        return self.has_converged(run, run.trace[-2].theta, run.theta)


RunEMFunction = Callable[[Array, float, int], EMRun]


class Convergence(EMSlot):
    """The global search. The base class runs EM once."""

    guard: bool = True  # reject an update in which a mixture component degenerates

    def search(
        self,
        run_em: RunEMFunction,
        problem: Problem,
        phi: Array,
        s: float,
        sampler_state: SamplerState,
    ) -> EMRun:
        """Search `problem` from the working start `phi` with `s` draws, and return the final run.

        `run_em(start, draw_budget, iterations)` runs the loop; 0 iterations means
        `most_iterations`. Draw random numbers from `sampler_state.rng`.
        """
        return run_em(phi, s, 0)
