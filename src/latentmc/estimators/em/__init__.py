"""The EM loop, and the registries of components for the slots of Jank's review."""

from latentmc.estimators.em.slots import Amount, Approximation, Convergence, Iteration, Maximisation
from latentmc.settings.registry import Registry

AMOUNTS = Registry(
    Amount,
    __name__,
    fixed="slots:Amount",
    schedule="sample_size:ScheduledAmount",
    booth_hobert="sample_size:BoothHobertAmount",
    levine_casella="sample_size:LevineCasellaAmount",
    levine_fan="sample_size:LevineFanAmount",
    ascent="sample_size:AscentBasedAmount",
    qmc="sample_size:QuasiMonteCarloAmount",
)
APPROXIMATIONS = Registry(
    Approximation,
    __name__,
    average="slots:Approximation",
    reweight="approximation:ReweightingApproximation",
    annealed="approximation:AnnealedApproximation",
    stochastic="approximation:StochasticApproximation",
    gu_kong="approximation:GuKongApproximation",
)
MAXIMISATIONS = Registry(
    Maximisation,
    __name__,
    auto="maximisation:AutoMaximisation",
    closed_form="maximisation:ClosedFormMaximisation",
    newton="maximisation:NewtonMaximisation",
    bfgs="maximisation:BFGSMaximisation",
    dfp="maximisation:DFPMaximisation",
    lange="maximisation:LangeMaximisation",
    ecm="maximisation:ECMMaximisation",
    ecme="maximisation:ECMEMaximisation",
    conjugate_gradient="acceleration:ConjugateGradientAcceleration",
    qn1="acceleration:BroydenAcceleration",
    qn2="acceleration:QuasiNewtonAcceleration",
    posterior_draw="maximisation:PosteriorDrawMaximisation",
)
ITERATIONS = Registry(
    Iteration,
    __name__,
    budget="slots:Iteration",
    relative_change="stopping:RelativeChangeStopping",
    q_difference="stopping:QDifferenceStopping",
    gradient="stopping:GradientStopping",
    chan_ledolter="stopping:ChanLedolterStopping",
    long_range="stopping:LongRangeStopping",
)
CONVERGENCES = Registry(
    Convergence,
    __name__,
    single="slots:Convergence",
    multiple_starts="global_search:MultistartSearch",
    genetic="global_search:GeneticSearch",
)
