"""Point sets in the unit cube, and the samplers that transform them into weighted samples."""

from latentmc.sampling.base import PointSet, Sampler
from latentmc.settings.registry import Registry

POINT_SETS = Registry(
    PointSet,
    __name__,
    independent="base:IndependentPoints",
    antithetic="point_sets:AntitheticPoints",
    control_variates="point_sets:ControlVariatePoints",
    stratified="point_sets:StratifiedPoints",
    halton="point_sets:HaltonPoints",
    sobol="point_sets:SobolPoints",
    lattice="point_sets:LatticePoints",
    cud="mcmc:CompletelyUniformPoints",
)
SAMPLERS = Registry(
    Sampler,
    __name__,
    auto="automatic:ExactOrImportanceSampler",
    unweighted="automatic:ExactOrMCMCSampler",
    exact="exact:ExactSampler",
    expectation="exact:ConditionalMeanSampler",
    filter="exact:GridFilterSampler",
    rejection="rejection:RejectionSampler",
    empirical_sup="rejection:EmpiricalSupremumSampler",
    laplace="importance:LaplaceSampler",
    durbin_koopman="importance:DurbinKoopmanSampler",
    sandmann_koopman="importance:DurbinKoopmanSampler",
    danielsson_richard="importance:EfficientImportanceSampler",
    metropolis="mcmc:MetropolisSampler",
    gibbs="mcmc:MetropolisWithinGibbsSampler",
)
