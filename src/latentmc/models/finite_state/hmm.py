"""Hidden Markov models with normal or Poisson emissions (Baum et al., 1970).

    f(y, z) = π(z₁)·Πₜ p(zₜ₋₁, zₜ)·Πₜ g(yₜ | zₜ)

The forward recursion sums over z, and backward sampling gives exact conditional draws. Several
series are concatenated, and the chain restarts from π at the first time of each.

`transitions` has shape (states + 1, states): the matrix p, followed by the row π.
"""

import bisect
import math
from abc import abstractmethod
from typing import Literal

import numpy as np
from scipy.special import gammaincc

from latentmc.models.base import Cumulants
from latentmc.models.finite_state.base import (
    FiniteStateModel,
    FiniteStateProblem,
    NormalEmissionModel,
    build_row_stochastic_matrix,
)
from latentmc.models.finite_state.emissions import Emission, PoissonEmission
from latentmc.models.one_column import SeriesIndex, TimeSeriesModel
from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel
from latentmc.settings.errors import InputError
lazy from latentmc.data.table import DataTable


class HiddenMarkovModel(FiniteStateModel, TimeSeriesModel):
    """pij is the probability of moving from state i to state j. Simulations start uniformly."""

    initial: Literal["free", "uniform"] = "free"

    @property
    @abstractmethod
    def emission_names(self) -> tuple[str, ...]: ...

    @abstractmethod
    def build_emission(self, y: Array) -> Emission: ...

    @abstractmethod
    def simulate_emissions(
        self, truth: Array, states: Array, rng: np.random.Generator
    ) -> Array: ...

    @property
    def _off_diagonal_mask(self) -> Array:
        return ~np.eye(self.components, dtype=bool)

    @property
    def names(self) -> tuple[str, ...]:
        return (
            *(f"p{i + 1}{j + 1}" for i, j in np.argwhere(self._off_diagonal_mask)),
            *self.emission_names,
        )

    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> Array:
        transitions = build_row_stochastic_matrix(
            truth[: self._off_diagonal_mask.sum()], self._off_diagonal_mask
        )
        initial_state = int(rng.integers(self.components))
        later_states = _simulate_subsequent_states(
            transitions, initial_state, np.zeros(n - 1, dtype=bool), rng
        )
        return self.simulate_emissions(truth, np.array([initial_state, *later_states]), rng)

    def given(self, data: Array, series: SeriesIndex | None = None) -> HiddenMarkovProblem:
        free_initial = (np.arange(self.components) > 0) & (self.initial == "free")
        free_mask, observed = np.vstack([self._off_diagonal_mask, free_initial]), ~np.isnan(data)
        is_series_start = (
            series or SeriesIndex.from_single_series(len(data))
        ).one_based_times_within_series == 1
        emission, sd_ratio = self.build_emission(data[observed]), getattr(self, "sd_ratio", 0.0)
        return HiddenMarkovProblem(
            self.names, emission, free_mask, sd_ratio, observed, is_series_start
        )


class NormalHMM(NormalEmissionModel, HiddenMarkovModel):
    """A hidden Markov model whose states have a mean and, unless it is known, an sd."""


class PoissonHMM(HiddenMarkovModel):
    """A hidden Markov model whose states have a Poisson rate, lambda."""

    @property
    def emission_names(self) -> tuple[str, ...]:
        return self.build_state_parameter_names("lambda")

    def build_emission(self, y: Array) -> Emission:
        return PoissonEmission(y)

    def get_emission_means(self, values: Array) -> Array:
        return values[-self.components :]

    def compute_randomised_cdf_by_state(self, values: Array, y: Array, uniforms: Array) -> Array:
        lower, upper = (gammaincc(y[:, None] + k, self.get_emission_means(values)) for k in (0, 1))
        return lower + uniforms[:, None] * (upper - lower)

    def read_observations(self, table: DataTable) -> Array:
        return table.require_nonnegative_integers(self.response)

    def simulate_emissions(self, truth: Array, states: Array, rng: np.random.Generator) -> Array:
        rates = truth[-self.components :]
        if not ((rates > 0) & (rates < 1e15)).all():
            raise InputError("each lambda must be positive, and below 1e15")
        return rng.poisson(rates[states]).astype(float)


class HiddenMarkovProblem(FiniteStateProblem):
    blocks = 1

    def __init__(
        self, names: tuple[str, ...], emission: Emission, free_mask: Array, min_sd_ratio: float,
        observed: Array, is_series_start: Array,
    ) -> None:  # fmt: skip
        """`observed` masks the rows with a response, and `is_series_start` each series' first."""
        super().__init__(names, emission, free_mask, free_mask.shape[1], min_sd_ratio)
        self.n, self.is_series_start = len(observed), is_series_start
        self.features = np.zeros((self.n, emission.features.shape[1]))
        self.features[observed] = emission.features

    def _compute_transitions_and_filter_states(self, eta: Array) -> tuple[Array, Array, float]:
        """Return the transition weights, filtered probabilities and log normaliser at `eta`."""
        log_transitions, emission_eta = self.split_state_and_emission_terms(eta)
        transitions = np.exp(log_transitions)
        return transitions, *_compute_filtered_and_log_normaliser(
            transitions, self.features @ emission_eta, self.is_series_start
        )

    def cumulants(self, eta: Array, covariance: bool = True) -> Cumulants:
        transitions, filtered, log_total = self._compute_transitions_and_filter_states(eta)
        mean, covariances = _compute_statistic_mean_and_covariance(
            transitions, filtered, self.features, self.is_series_start, covariance
        )
        return Cumulants(
            np.array([log_total + self.emission.log_base_measure.sum()]),
            mean[None],
            covariances[None],
        )

    def compute_predicted_and_smoothed_probabilities(self, theta: Array) -> tuple[Array, Array]:
        transitions, filtered, _ = self._compute_transitions_and_filter_states(self.eta(theta))
        predicted = np.where(
            self.is_series_start[:, None],
            transitions[-1],
            np.roll(filtered, 1, axis=0) @ transitions[:-1],
        )
        return predicted, _smooth_state_probabilities(
            transitions, filtered, predicted, self.is_series_start
        )

    def draw_prior_states(self, theta: Array, rng: np.random.Generator) -> Array:
        return np.array(
            _simulate_subsequent_states(
                np.exp(self._unpack_log_probabilities_and_emission(theta)[0]),
                0,
                self.is_series_start,
                rng,
            )
        )

    def draw(self, theta: Array, uniforms: Array) -> Array:
        transitions, filtered, _ = self._compute_transitions_and_filter_states(self.eta(theta))
        return _sample_statistics_backwards(
            transitions, filtered, self.features, self.is_series_start, uniforms
        )[None]


def _simulate_subsequent_states(
    transitions: Array, previous_state: int, is_series_start: Array, rng: np.random.Generator
) -> list[int]:
    """Return the states after `previous_state`. A series starts from `transitions[-1]`."""
    edges, uniforms = transitions.cumsum(axis=1)[:, :-1].tolist(), rng.random(len(is_series_start))
    return [
        previous_state := bisect.bisect(edges[-1 if is_start else previous_state], uniform)
        for is_start, uniform in zip(is_series_start.tolist(), uniforms.tolist(), strict=True)
    ]


@kernel
def _compute_filtered_and_log_normaliser(
    transitions: Array, log_emissions: Array, is_series_start: Array
) -> tuple[Array, float]:
    """Return the filtered probabilities as (times, states), and the log normaliser.

    The rows of `transitions` need not sum to 1; for the weights' second moment they do not.
    """
    n, state_count = log_emissions.shape
    filtered, log_total = np.empty((n, state_count)), 0.0
    for t in range(n):
        log_max, total = log_emissions[t].max(), 0.0
        for j in range(state_count):
            prior = transitions[state_count, j] if is_series_start[t] else 0.0
            for i in range(0 if is_series_start[t] else state_count):
                prior += filtered[t - 1, i] * transitions[i, j]
            filtered[t, j] = prior * math.exp(log_emissions[t, j] - log_max)
            total += filtered[t, j]
        for j in range(state_count):
            filtered[t, j] /= total
        log_total += log_max + math.log(total)
    return filtered, log_total


@kernel
def _smooth_state_probabilities(
    transitions: Array, filtered: Array, predicted: Array, is_series_start: Array
) -> Array:
    """Return P(zₜ = i | y) = filteredₜ(i)·Σⱼ pᵢⱼ·P(zₜ₊₁ = j | y) / predictedₜ₊₁(j)."""
    smoothed, state_count = filtered.copy(), filtered.shape[1]
    for t in range(len(filtered) - 2, -1, -1):
        for i in range(0 if is_series_start[t + 1] else state_count):
            smoothed[t, i] *= (transitions[i] * smoothed[t + 1] / predicted[t + 1]).sum()
    return smoothed


@kernel
def _compute_statistic_mean_and_covariance(
    transitions: Array, filtered: Array, features: Array, is_series_start: Array,
    with_covariance: bool,
) -> tuple[Array, Array]:  # fmt: skip
    """Return the statistics' mean and covariance given y, by a forward recursion.

    The recursion carries both moments conditional on each of the m current states. The covariance
    is empty unless `with_covariance`.
    """
    n, m = filtered.shape
    size = transitions.size + features.shape[1] * m
    order = size if with_covariance else 0
    # The first axis alternates between this time and the next. Only lower triangles are filled.
    mean, covariance = np.zeros((2, m, size)), np.zeros((2, m, order, order))
    backward, deviation = np.empty(m), np.empty(size)  # backward[i] is P(zₜ = i | zₜ₊₁ = j, y)
    for j in range(m):
        mean[0, j, m * m + j] = 1.0
    for t in range(n):
        old, new = t % 2, 1 - t % 2
        is_last = t == n - 1  # a final step, which counts no transition, pools the states
        restarts = is_last or is_series_start[t + 1]  # the next state counts as an initial state
        for j in range(m):
            for feature in range(features.shape[1]):
                mean[old, j, transitions.size + feature * m + j] += features[t, feature]
        for j in range(1 if is_last else m):
            total = 0.0
            for i in range(m):
                backward[i] = filtered[t, i] * (1.0 if restarts else transitions[i, j])
                total += backward[i]
            for i in range(m):
                backward[i] /= total
                for a in range(size):
                    partial_sum = mean[new, j, a] if i else 0.0
                    mean[new, j, a] = partial_sum + backward[i] * mean[old, i, a]
                mean[new, j, (m if restarts else i) * m + j] += 0.0 if is_last else backward[i]
            for i in range(m if with_covariance else 0):
                for a in range(size):
                    deviation[a] = mean[old, i, a] - mean[new, j, a]
                deviation[(m if restarts else i) * m + j] += 0.0 if is_last else 1.0
                for a in range(size):
                    for b in range(a + 1):
                        partial_sum = covariance[new, j, a, b] if i else 0.0
                        square = covariance[old, i, a, b] + deviation[a] * deviation[b]
                        covariance[new, j, a, b] = partial_sum + backward[i] * square
    lower = covariance[n % 2, 0]
    return mean[n % 2, 0], lower + np.tril(lower, -1).T


@kernel
def _sample_statistics_backwards(
    transitions: Array, filtered: Array, features: Array, is_series_start: Array, uniforms: Array
) -> Array:
    """Sample a state path for each column of `uniforms`; return T as (statistics, draws)."""
    n, state_count = filtered.shape
    draw_count = uniforms.shape[1]
    sums = np.zeros((transitions.size + features.shape[1] * state_count, draw_count))
    next_states, cumulative = np.zeros(draw_count, np.int64), np.empty((state_count, state_count))
    for t in range(n - 1, -1, -1):
        is_series_end = t == n - 1 or is_series_start[t + 1]
        for j in range(state_count):
            total = 0.0
            for i in range(state_count):
                total += filtered[t, i] * (1.0 if is_series_end else transitions[i, j])
                cumulative[j, i] = total
        for k in range(draw_count):
            j, state = next_states[k], 0
            for i in range(state_count - 1):
                state += uniforms[t, k] * cumulative[j, state_count - 1] >= cumulative[j, i]
            sums[(state_count if is_series_end else state) * state_count + j, k] += t < n - 1
            for feature in range(features.shape[1]):
                sums[transitions.size + feature * state_count + state, k] += features[t, feature]
            next_states[k] = state
    for k in range(draw_count):
        sums[state_count * state_count + next_states[k], k] += 1.0
    return sums
