"""Special structures that a `Problem` can declare, for which estimators have dedicated methods."""

from abc import abstractmethod
from typing import Any

import numpy as np

from latentmc.models.base import Problem
from latentmc.numerics import Array


class FullyObservedProblem(Problem):
    """A problem without latent values, whose likelihood is the complete-data density."""

    blocks = 1

    @abstractmethod
    def log_likelihood(self, theta: Array) -> tuple[float, Array, Array]:
        """Return the log-likelihood with all constants, its gradient and its negative Hessian."""

    @property
    def coordinates(self) -> Array:
        return np.empty(0, dtype=int)

    def log_density(self, theta: Array, latent: Array) -> Array:
        return np.full((1, latent.shape[-1]), self.log_likelihood(theta)[0])


class CategoricalLatent(Problem):
    """A problem with one categorical latent value per block, so a sample reduces to counts."""

    @abstractmethod
    def compute_states_and_posterior_probabilities(self, theta: Array) -> tuple[Array, Array]:
        """Return the states as latent values, and P(state | y; `theta`) as (blocks, states)."""


class BernoulliLatent(Problem):
    """A problem with binary latent values z, where logit P(z = 1 | y) = a + b·x.

    The density depends on z only through Σz and Σz·x, so a sample of any size can be collapsed.
    """

    @abstractmethod
    def compute_logit_x_intercept_and_slope(self, theta: Array) -> tuple[Array, float, float]:
        """Return x, a and b of the conditional distribution at `theta`."""

    @abstractmethod
    def build_sufficient_statistics(self, success_counts: Array, covariate_sums: Array) -> Array:
        """Return the latent values of `single_block_problem` for draws with these Σz and Σz·x."""


class NormalScoreProblem(Problem):
    """A problem with one parameter, a quadratic log density and a normal complete-data score.

    The density depends on a draw only through its score, so a sample of any size can be collapsed.
    """

    complete_information: float

    @abstractmethod
    def compute_score_mean_and_sd(self, phi: float) -> tuple[float, float]:
        """Return the mean and standard deviation of the score at `phi`, for draws at `phi`."""


class UnnormalisedProblem(Problem):
    """f = exp(θ·T) / Z(θ) with Z unknown. Latent values are T, as (1, parameters, draws)."""

    blocks = 1
    supports_exact_likelihood = False  # whether `exact_log_likelihood` is affordable

    def exact_log_likelihood(self, theta: Array) -> float:
        raise NotImplementedError

    @abstractmethod
    def initialise_chains(
        self, chain_count: int, conditional: bool, rng: np.random.Generator
    ) -> Any:
        """Return the states of `chain_count` new chains, with the data fixed if `conditional`."""

    @abstractmethod
    def advance_chains_and_record_statistics(
        self, theta: Array, chains: Any, sweep_count: int, rng: np.random.Generator
    ) -> Array:
        """Advance `chains` in place at `theta`; return T as (parameters, chains, sweeps)."""

    @abstractmethod
    def compute_independence_mle_and_loglik(self) -> tuple[Array, float]:
        """Fit a submodel whose likelihood is tractable; return its θ and its log-likelihood."""

    def log_density(self, theta: Array, latent: Array) -> Array:
        return theta @ latent

    def score(self, theta: Array, latent: Array) -> Array:
        return latent.copy()

    def hessian(self, theta: Array, latent: Array, weights: Array) -> Array:
        return np.zeros((len(theta), len(theta)))
