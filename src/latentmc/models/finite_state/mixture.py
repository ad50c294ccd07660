"""A finite mixture of normals, with each observation's component latent (Dempster et al., 1977).

f(y, z) = Πᵢ w(zᵢ)·N(yᵢ; mean(zᵢ), sd(zᵢ)²)
"""

import math

import numpy as np

from latentmc.models.base import Cumulants
from latentmc.models.capabilities import BernoulliLatent, CategoricalLatent
from latentmc.models.finite_state.base import (
    FiniteStateProblem,
    NormalEmissionModel,
    build_row_stochastic_matrix,
)
from latentmc.models.finite_state.emissions import Emission
from latentmc.numerics import Array, compute_normal_nodes_and_weights
from latentmc.numerics.kernels import kernel


class NormalMixtureModel(NormalEmissionModel):
    """Weights w1, w2, … (the last is 1 minus their sum), means, and sds unless they are known."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.build_state_parameter_names("w")[:-1] + self.emission_names

    @property
    def _free_weight_mask(self) -> Array:
        return np.arange(self.components)[None] < self.components - 1

    def _get_mixture_weights(self, truth: Array) -> Array:
        return build_row_stochastic_matrix(truth[: self.components - 1], self._free_weight_mask)[0]

    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> Array:
        return self.simulate_emissions(
            truth, rng.choice(self.components, n, p=self._get_mixture_weights(truth)), rng
        )

    def given(self, data: Array) -> MixtureProblem:
        cls = TwoComponentKnownSdProblem if self.sd and self.components == 2 else MixtureProblem
        return cls(self.names, self.build_emission(data), self._free_weight_mask, self.sd_ratio)

    def build_population_problem_and_weights(
        self, truth: Array, rng: np.random.Generator
    ) -> tuple[MixtureProblem, Array]:
        nodes, weights = compute_normal_nodes_and_weights(150)
        means, sds = self.get_means_and_sds(truth)
        y = means[:, None] + sds[:, None] * nodes
        return self.given(y.ravel()), np.outer(self._get_mixture_weights(truth), weights).ravel()


class MixtureProblem(FiniteStateProblem, CategoricalLatent):
    def __init__(
        self, names: tuple[str, ...], emission: Emission, free_mask: Array, min_sd_ratio: float
    ) -> None:
        super().__init__(names, emission, free_mask, 1, min_sd_ratio)
        self.blocks = self.n
        self.features = np.column_stack([np.ones(self.n), emission.features])

    def _compute_posterior_and_log_normalisers(self, eta: Array) -> tuple[Array, Array]:
        """Return P(z | y) at `eta` as (observations, states), and each row's log normaliser."""
        return _compute_row_softmax_and_log_sum_exp(
            self.features @ eta.reshape(-1, self.state_count)
        )

    def cumulants(self, eta: Array, covariance: bool = True) -> Cumulants:
        posterior, log_totals = self._compute_posterior_and_log_normalisers(eta)
        log_total = (
            (log_totals + self.emission.log_base_measure).reshape(self.blocks, -1).sum(axis=1)
        )
        posterior = posterior.reshape(self.blocks, -1, self.state_count)
        features = self.features.reshape(*posterior.shape[:2], -1)
        mean = (features.mT @ posterior).reshape(self.blocks, -1)
        if not covariance:
            return Cumulants(log_total, mean, np.empty(0))
        means = (features[..., None] * posterior[:, :, None]).reshape(*posterior.shape[:2], -1)
        same_state = np.tile(np.eye(self.state_count), (features.shape[2],) * 2)
        squares = (means.mT @ features).repeat(self.state_count, axis=2) * same_state
        return Cumulants(log_total, mean, squares - means.mT @ means)

    def compute_predicted_and_smoothed_probabilities(self, theta: Array) -> tuple[Array, Array]:
        weights = np.exp(self._unpack_log_probabilities_and_emission(theta)[0])
        return weights.repeat(self.n, axis=0), self._compute_posterior_and_log_normalisers(
            self.eta(theta)
        )[0]

    def draw_prior_states(self, theta: Array, rng: np.random.Generator) -> Array:
        return rng.choice(
            self.state_count,
            self.n,
            p=np.exp(self._unpack_log_probabilities_and_emission(theta)[0][0]),
        )

    def draw(self, theta: Array, uniforms: Array) -> Array:
        posterior = self._compute_posterior_and_log_normalisers(self.eta(theta))[0]
        return _draw_sufficient_statistics(posterior, self.features, uniforms, self.blocks)

    def compute_states_and_posterior_probabilities(self, theta: Array) -> tuple[Array, Array]:
        latent = self.features[:, :, None, None] * np.eye(self.state_count)
        posterior = self._compute_posterior_and_log_normalisers(self.eta(theta))[0]
        return latent.reshape(self.n, -1, self.state_count), posterior


class TwoComponentKnownSdProblem(MixtureProblem, BernoulliLatent):
    """A mixture of two normals with a known sd, where z is 1 for the second component."""

    def compute_logit_x_intercept_and_slope(self, theta: Array) -> tuple[Array, float, float]:
        weight, constant, slope = np.diff(self.eta(theta).reshape(-1, 2))[:, 0]
        return self.emission.locations, weight + constant, slope

    def build_sufficient_statistics(self, success_counts: Array, covariate_sums: Array) -> Array:
        n0, sums0 = self.n - success_counts, self.emission.locations.sum() - covariate_sums  # z = 0
        return np.array([[n0, success_counts, n0, success_counts, sums0, covariate_sums]])


@kernel
def _compute_row_softmax_and_log_sum_exp(log_joint: Array) -> tuple[Array, Array]:
    """Return the softmax and the log-sum-exp of each row of `log_joint`."""
    n, state_count = log_joint.shape
    posterior, log_totals = np.empty((n, state_count)), np.empty(n)
    for i in range(n):
        log_max = log_joint[i, 0]
        for state in range(1, state_count):
            log_max = max(log_max, log_joint[i, state])
        total = 0.0
        for state in range(state_count):
            posterior[i, state] = math.exp(log_joint[i, state] - log_max)
            total += posterior[i, state]
        for state in range(state_count):
            posterior[i, state] /= total
        log_totals[i] = log_max + math.log(total)
    return posterior, log_totals


@kernel
def _draw_sufficient_statistics(
    posterior: Array, features: Array, uniforms: Array, blocks: int
) -> Array:
    """Draw each row's state from `posterior`; return T as (blocks, statistics, draws).

    The sums are accumulated over all states up to each state, and then differenced.
    """
    n, state_count = posterior.shape
    sums = np.zeros((blocks, features.shape[1], state_count, uniforms.shape[1]))
    totals = np.zeros((blocks, features.shape[1]))
    for i in range(n):
        block, row_uniforms = i if blocks > 1 else 0, uniforms[i]
        for feature in range(features.shape[1]):
            value, cumulative = features[i, feature], 0.0
            totals[block, feature] += value
            for state in range(state_count - 1):
                cumulative += posterior[i, state]
                total = sums[block, feature, state]
                for k in range(len(row_uniforms)):
                    total[k] += value if row_uniforms[k] < cumulative else 0.0
    for block in range(blocks):
        for feature in range(features.shape[1]):
            partial_sums = sums[block, feature]
            partial_sums[state_count - 1] = totals[block, feature]
            for state in range(state_count - 1, 0, -1):
                for k in range(uniforms.shape[1]):
                    partial_sums[state, k] -= partial_sums[state - 1, k]
    return sums.reshape(blocks, -1, uniforms.shape[1])
