"""Response families: the distribution of one row's response, given its linear predictor η."""

from latentmc.models.families.base import Family
from latentmc.settings.registry import Registry

FAMILIES = Registry(
    Family,
    __name__,
    gaussian="gaussian:GaussianFamily",
    bernoulli="binomial:BernoulliFamily",
    binomial="binomial:BinomialFamily",
    poisson="poisson:PoissonFamily",
    nbinom2="negative_binomial:NegativeBinomialFamily",
    ordinal="ordinal:OrdinalFamily",
)
