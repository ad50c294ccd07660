"""Conversion of a problem to the scalar Markov state that the grid filter requires."""

from latentmc.models.base import Problem
from latentmc.models.continuous import LogConcaveProblem
from latentmc.numerics.grid_filter.chain import ScalarMarkovState
from latentmc.progress import exclude_from_timing


def to_markov_state(problem: Problem) -> ScalarMarkovState | None:
    """Return `problem` as a scalar Markov state, or None if it has no such representation."""
    if isinstance(problem, ScalarMarkovState):
        return problem
    if not isinstance(problem, LogConcaveProblem) or problem.is_laplace_exact:
        return None
    with exclude_from_timing():  # jobs for other models do not load these modules
        from latentmc.models.mixed.autoregressive import AR1MarkovState
        from latentmc.models.mixed.problem import LatentGaussianProblem
        from latentmc.models.mixed.structured import AR1Term

    if isinstance(problem, LatentGaussianProblem):
        term, *others = problem.terms
        if isinstance(term, AR1Term) and not others:
            return AR1MarkovState(problem, term)
    return None
