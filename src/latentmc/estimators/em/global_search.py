"""Global searches (Jank's review, Section 3.5).

Each keeps a population of θ, advances every member by a few steps of EM, and ranks the members by
ℓ(θ) = log ∫ f(y, z; θ) dz. Half of the budget goes to the search, and the rest to the best member.
"""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from latentmc.estimators.base import Step
from latentmc.estimators.em.slots import Convergence, EMRun, RunEMFunction
from latentmc.likelihood import select_likelihood
from latentmc.likelihood.base import SimulationSettings
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.sampling.base import SamplerState
from latentmc.sampling.point_sets import SobolPoints
from latentmc.sampling.proposal import ProposalOptions
from latentmc.settings.options import FiniteFloat, PositiveInt


def compute_loglik_unless_degenerate(problem: Problem, theta: Array) -> float:
    """Return the log-likelihood at `theta` on common random numbers, or −∞ if degenerate.

    Q cannot serve as the fitness, because its values are not comparable between members.
    """
    if problem.space.describe_degeneracy(theta):
        return -math.inf
    settings = SimulationSettings(ProposalOptions(), SobolPoints(), np.random.default_rng(0))
    return select_likelihood(problem, settings).compute_loglik(theta)


class MultistartSearch(Convergence):
    """A search with one generation: `phi` and `members` − 1 random starts."""

    members: PositiveInt = 20
    em_steps: PositiveInt = 20  # per member and generation

    @property
    def generation_count(self) -> int:
        return 1

    def create_next_generation(
        self, problem: Problem, ranked: list[Array], rng: np.random.Generator
    ) -> list[Array]:
        """Return the next population from `ranked`, which is sorted by decreasing fitness."""
        return ranked

    def search(
        self,
        run_em: RunEMFunction,
        problem: Problem,
        phi: Array,
        s: float,
        sampler_state: SamplerState,
    ) -> EMRun:
        members = [phi] + [
            problem.space.draw_random_start(sampler_state.rng) for _ in range(self.members - 1)
        ]
        trace, draws_used, member_budget = (
            [Step(phi, 0)],
            0.0,
            max(1, s / 2 // (self.members * self.generation_count)),
        )
        for _ in range(self.generation_count):
            advanced = []
            for member in members:
                if draws_used + member_budget < s:
                    run = run_em(member, member_budget, self.em_steps)
                    member, draws_used = run.theta, draws_used + run.draws_used
                advanced.append(member)
            advanced.sort(key=lambda theta: -compute_loglik_unless_degenerate(problem, theta))
            trace.append(Step(advanced[0], draws_used))
            members = self.create_next_generation(problem, advanced, sampler_state.rng)
        run = run_em(trace[-1].theta, max(1, s - draws_used), 0)
        run.draws_used += draws_used
        run.global_search_trace = trace[:-1]
        run.trace = [Step(theta, draws + draws_used) for theta, draws in run.trace]
        return run


class GeneticSearch(MultistartSearch):
    """Jank's genetic MCEM: tournament selection, one-point crossover, mutation and elitism."""

    em_steps: PositiveInt = 4
    generations: PositiveInt = 10
    mutation: Annotated[FiniteFloat, Field(ge=0, le=1)] = 0.3

    @property
    def generation_count(self) -> int:
        return self.generations

    def create_next_generation(
        self, problem: Problem, ranked: list[Array], rng: np.random.Generator
    ) -> list[Array]:
        children = ranked[:1]
        while len(children) < len(ranked):
            parents = [ranked[rank] for rank in rng.integers(len(ranked), size=(2, 2)).min(axis=1)]
            first, second = problem.space.align_labels_to_last_row(np.array(parents))
            crossover_index = rng.integers(len(first) + 1)
            child = np.append(first[:crossover_index], second[crossover_index:]).clip(
                problem.lower, problem.upper
            )
            if rng.random() < self.mutation:
                child = problem.space.draw_random_start(rng, child)
            children.append(parents[0] if problem.space.describe_degeneracy(child) else child)
        return children
