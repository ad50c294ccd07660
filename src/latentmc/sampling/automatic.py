"""Samplers that delegate to another sampler, selected by the problem's type."""

from functools import cache
from typing import ClassVar

from latentmc.models.base import ExactDraws, Problem
from latentmc.models.continuous import ContinuousLatent
from latentmc.numerics import Array
from latentmc.sampling.base import PointSet, Sampler, SamplerState
from latentmc.sampling.exact import ExactSampler
from latentmc.sampling.importance import LaplaceSampler
from latentmc.sampling.mcmc import MetropolisSampler
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError


@cache
def _select_sampler_for_type(problem_type: type[Problem], fallback_class: type[Sampler]) -> Sampler:
    if not issubclass(problem_type, ExactDraws | ContinuousLatent):
        raise InputError(
            "has no default sampler for a problem that is neither ExactDraws nor ContinuousLatent; "
            "for an unknown normalising constant, try auto, mcml or younes"
        )
    sampler_class = ExactSampler if issubclass(problem_type, ExactDraws) else fallback_class
    return sampler_class(name=sampler_class.__name__.removesuffix("Sampler").lower())


class ExactOrImportanceSampler(Sampler):
    """Exact draws if the model supports them, and otherwise Laplace importance sampling."""

    fallback_class: ClassVar[type[Sampler]] = LaplaceSampler

    def _select_sampler(self, problem: Problem) -> Sampler:
        return _select_sampler_for_type(type(problem), self.fallback_class)

    def check(self, problem: Problem, points: PointSet) -> None:
        self._select_sampler(problem).check(problem, points)

    def convert_to_preferred_blocks(self, problem: Problem) -> Problem:
        return self._select_sampler(problem).convert_to_preferred_blocks(problem)

    def sample(
        self, problem: Problem, phi: Array, size: int, sampler_state: SamplerState
    ) -> Sample:
        return self._select_sampler(problem).sample(problem, phi, size, sampler_state)


class ExactOrMCMCSampler(ExactOrImportanceSampler):
    """Exact draws or MCMC, for algorithms whose samples are too small to weight without bias."""

    fallback_class: ClassVar[type[Sampler]] = MetropolisSampler
