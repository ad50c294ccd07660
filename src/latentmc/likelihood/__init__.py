"""The marginal likelihood L(θ) = ∫ f(y, z; θ) dz, and the integrators that compute it.

An `Integrator` builds the `MarginalLikelihood` of a problem, which returns a `LikelihoodEvaluation`
at each θ: the log-likelihood, score, information and Monte Carlo errors.
"""

from latentmc.likelihood.base import Integrator, MarginalLikelihood, SimulationSettings
from latentmc.likelihood.closed_form import ClosedFormIntegrator, ExactLaplaceIntegrator
from latentmc.likelihood.filter import GridFilterIntegrator
from latentmc.likelihood.importance import ImportanceSamplingIntegrator
from latentmc.likelihood.lattice import LatticeIntegrator
from latentmc.models.base import Problem
from latentmc.settings.errors import InputError
from latentmc.settings.registry import Registry

INTEGRATORS = Registry(
    Integrator,
    __name__,
    closed_form="closed_form:ClosedFormIntegrator",
    normal="closed_form:ExactLaplaceIntegrator",
    filter="filter:GridFilterIntegrator",
    lattices="lattice:LatticeIntegrator",
    importance="importance:ImportanceSamplingIntegrator",
    quadrature="quadrature:QuadratureIntegrator",
)
# Quadrature is excluded, so that it remains an independent reference for these integrators.
BEST_FIRST = (
    ClosedFormIntegrator,
    ExactLaplaceIntegrator,
    GridFilterIntegrator,
    LatticeIntegrator,
    ImportanceSamplingIntegrator,
)


def select_integrator(problem: Problem) -> Integrator:
    """Return the first integrator in `BEST_FIRST` that supports `problem`."""
    for integrator_class in BEST_FIRST:
        if (integrator := integrator_class()).serves(problem):
            return integrator
    raise InputError("needs a model whose likelihood can be computed")


def select_likelihood(
    problem: Problem, settings: SimulationSettings, integrator: Integrator | None = None
) -> MarginalLikelihood:
    """Return the likelihood of `problem` by `integrator`, or else by `select_integrator`."""
    return (integrator or select_integrator(problem)).likelihood(problem, settings)
