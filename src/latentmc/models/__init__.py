"""The registry of models, each of which defines a complete-data density and simulates data."""

from latentmc.models.base import Model
from latentmc.settings.registry import Registry

MODELS = Registry(
    Model,
    __name__,
    gaussian="gaussian_example:GaussianExampleModel",
    normal_mixture="finite_state.mixture:NormalMixtureModel",
    normal_hmm="finite_state.hmm:NormalHMM",
    poisson_hmm="finite_state.hmm:PoissonHMM",
    mixed="mixed.model:MixedModel",
    logit_normal="mixed.model:LogitNormalModel",
    salamander="mixed.model:SalamanderModel",
    volatility="volatility:VolatilityModel",
    autologistic="autologistic:AutologisticModel",
)
