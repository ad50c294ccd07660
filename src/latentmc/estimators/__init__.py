"""Algorithms that compute a fit from a problem, a start and a draw budget."""

from latentmc.estimators.base import Algorithm
from latentmc.settings.registry import Registry

ALGORITHMS = Registry(
    Algorithm,
    __name__,
    auto="auto:Auto",
    laplace="laplace:LaplaceAlgorithm",
    mcml="mcml:MCML",
    iterated_mcml="iterated_mcml:IteratedMCML",
    lee="mcml:Lee",
    geyer_thompson="geyer_thompson:GeyerThompson",
    younes="younes:Younes",
    em="em.presets:ExactEM",
    sem="em.presets:SEM",
    gibbs="em.presets:Gibbs",
    annealed="em.presets:Annealed",
    mcem="em.presets:MCEM",
    booth_hobert="em.presets:BoothHobert",
    levine_casella="em.presets:LevineCasella",
    levine_fan="em.presets:LevineFan",
    caffo="em.presets:Caffo",
    qmcem="em.presets:QMCEM",
    quintana="em.presets:Quintana",
    saem="em.presets:SAEM",
    gu_kong="em.presets:GuKong",
    genetic="em.presets:Genetic",
)
