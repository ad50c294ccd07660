"""Besag's (1974) autologistic model, on a lattice with four neighbours and a free boundary.

    p(s) = exp(field·Σ sᵢ + coupling·Σ sᵢsⱼ) / Z(field, coupling),   sᵢ = 2yᵢ − 1

The second sum is over pairs of neighbours. Z has no closed form.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from latentmc.models.base import Model
from latentmc.models.capabilities import UnnormalisedProblem
from latentmc.numerics import Array
from latentmc.numerics.kernels import kernel
from latentmc.numerics.newton import ObjectiveValue, maximise_by_newton
from latentmc.settings.errors import InputError
lazy from latentmc.data.table import DataTable

MAX_SITE_COUNT = 250_000
SIMULATION_SWEEP_COUNT = 1000
RIDGE_PENALTY = 4.0  # approximately the information in four sites
MAX_START_COUPLING = 0.35  # below the critical coupling of 0.44, so that the chains mix
MAX_SWEEPS_BETWEEN_FLIPS = 8
MAX_TRANSFER_MATRIX_COST = 110_000  # sites × states, as in a 10 × 10 lattice
UNIFORMS_PER_BATCH = 2**18


class LatticeData(NamedTuple):
    rows: Array
    columns: Array
    y: Array  # 1, 0, or NaN at a latent site


class AutologisticModel(Model):
    """With s = 2y − 1, p(s) ∝ exp(field·Σ sᵢ + coupling·Σ sᵢsⱼ over neighbours).

    A site with an empty response is latent. A site with no row is not part of the lattice.
    """

    response: str = "y"

    @property
    def names(self) -> tuple[str, ...]:
        return AutologisticProblem.names

    @property
    def columns(self) -> tuple[str, ...]:
        return ("row", "col", self.response)

    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> LatticeData:
        """Simulate a nearly square lattice of `n` sites by a long run of the Gibbs sampler."""
        rows, columns = np.divmod(np.arange(n), math.isqrt(n))
        problem = self.given(LatticeData(rows, columns, rng.integers(2, size=n).astype(float)))
        chains = problem.initialise_chains(1, False, rng)
        problem.advance_chains_and_record_statistics(
            problem.working(truth), chains, SIMULATION_SWEEP_COUNT, rng
        )
        return LatticeData(rows, columns, (chains.spins[:-1, 0] > 0).astype(float))

    def given(self, data: LatticeData) -> AutologisticProblem:
        return AutologisticProblem(data)

    def to_columns(self, data: LatticeData) -> dict[str, Array]:
        return dict(zip(self.columns, data, strict=True))

    def read(self, table: DataTable) -> AutologisticProblem:
        table.drop_incomplete_rows(["row", "col"])
        positions = {name: table.get_numeric_values(name) for name in ("row", "col")}
        for name, values in positions.items():
            table.raise_if_any_row_invalid(
                name, (values % 1 != 0) | (np.abs(values) > 1e9), "is not a whole number"
            )
        sites = np.column_stack(list(positions.values()))
        repeated = np.ones(len(sites), dtype=bool)
        repeated[np.unique(sites, axis=0, return_index=True)[1]] = False
        table.raise_if_any_row_invalid("col", repeated, "repeats an earlier row's site")
        y = table.get_binary_values(self.response)
        if latent_count := int(np.isnan(y).sum()):
            table.notes.append(f"sites with an empty response, taken as latent: {latent_count:,}")
        problem = self.given(
            LatticeData(positions["row"].astype(int), positions["col"].astype(int), y)
        )
        problem.row_indices = np.flatnonzero(table.row_mask)[problem.row_indices]
        return problem


class GibbsChains(NamedTuple):
    spins: Array  # (sites + 1, chains); the last row is 0, and represents a missing neighbour
    free_sites: Array  # indices of the sites that a sweep updates


class AutologisticProblem(UnnormalisedProblem):
    names = ("field", "coupling")
    lower, upper = np.array([-8.0, -3.0]), np.array([8.0, 3.0])

    def __init__(self, data: LatticeData) -> None:
        if len(data.y) > MAX_SITE_COUNT:
            raise InputError(f"has {len(data.y):,} sites; the limit is {MAX_SITE_COUNT:,}")
        keys = data.rows * 2**32 + data.columns
        self.row_indices = order = np.argsort(keys)
        keys, self.spins = keys[order], np.append(np.nan_to_num(2 * data.y[order] - 1), 0)
        neighbour_keys = keys[:, None] + [1, 2**32, -1, -(2**32)]  # right, below, left, above
        indices = np.searchsorted(keys, neighbour_keys)
        exists = np.append(keys, keys[0] - 2**40)[indices] == neighbour_keys
        self.neighbours = np.where(exists, indices, len(keys))
        sites = np.arange(len(keys))[:, None]
        self._neighbour_lags = np.where(self.neighbours < sites, sites - self.neighbours, 0)
        self.supports_exact_likelihood = (
            len(keys) * 2 ** int(self._neighbour_lags.max()) <= MAX_TRANSFER_MATRIX_COST
        )

    def exact_log_likelihood(self, theta: Array) -> float:
        field, coupling, spins = float(theta[0]), float(theta[1]), self.spins[:-1]
        log_z = _compute_log_sum_over_free_spins(field, coupling, self._neighbour_lags, 0 * spins)
        return (
            _compute_log_sum_over_free_spins(field, coupling, self._neighbour_lags, spins) - log_z
        )

    @property
    def coordinates(self) -> Array:
        return np.arange(len(self.neighbours))

    def natural(self, theta: Array) -> Array:
        return theta.copy()

    def working(self, values: Array) -> Array:
        if (np.abs(values) > self.upper).any():
            raise InputError("field must lie within ±8, and coupling within ±3")
        return values.copy()

    def start(self) -> Array:
        return self._pseudo_likelihood_estimate.copy()

    @cached_property
    def _pseudo_likelihood_estimate(self) -> Array:
        """Besag's estimate from the observed sites, with a ridge penalty that keeps it finite."""
        observed = self.spins[:-1] != 0
        spins = self.spins[:-1][observed]
        sums = self.spins[self.neighbours].sum(axis=1)[observed]
        if abs(spins.sum()) == len(spins):
            raise InputError("the response is constant")
        if not (self.neighbours < len(observed)).any():
            raise InputError("no two sites are neighbours; row and col must count in steps of 1")
        x = 2 * np.column_stack([np.ones(len(sums)), sums])

        def evaluate_objective(theta: Array) -> ObjectiveValue:
            probability = expit(x @ theta)
            value = log_expit(spins * (x @ theta)).sum() - RIDGE_PENALTY / 2 * theta @ theta
            gradient = ((spins > 0) - probability) @ x - RIDGE_PENALTY * theta
            information = (x.T * probability * (1 - probability)) @ x + RIDGE_PENALTY * np.eye(2)
            return ObjectiveValue(theta, value, (gradient, information))

        theta = maximise_by_newton(
            evaluate_objective, evaluate_objective(np.zeros(2)), (self.lower, self.upper), 1e-20
        ).point.theta
        return theta * min(1, MAX_START_COUPLING / (abs(theta[1]) + 1e-12))

    def compute_independence_mle_and_loglik(self) -> tuple[Array, float]:
        up, down = (self.spins > 0).sum(), (self.spins < 0).sum()
        loglik = up * math.log(up / (up + down)) + down * math.log(down / (up + down))
        return np.array([0.5 * math.log(up / down), 0.0]), float(loglik)

    def initialise_chains(
        self, chain_count: int, conditional: bool, rng: np.random.Generator
    ) -> GibbsChains:
        """Start unconditional chains alternately at the data and their negation.

        Poor mixing then appears as a disagreement between the chains.
        """
        latent = self.spins[:-1] == 0
        spins = np.repeat(self.spins[:, None], chain_count, axis=1).astype(np.int32)
        spins[:-1][latent] = rng.choice([-1, 1], (latent.sum(), chain_count))
        spins[:, 1::2] *= 1 if conditional else -1
        return GibbsChains(spins, np.flatnonzero(latent | (not conditional)))

    def advance_chains_and_record_statistics(
        self, theta: Array, chains: GibbsChains, sweep_count: int, rng: np.random.Generator
    ) -> Array:
        probabilities = expit(2 * (theta[0] + theta[1] * np.arange(-4, 5)))
        thresholds = np.minimum(probabilities * 2**32, 2**32 - 1).astype(np.uint32)
        shape, batches = (len(chains.free_sites), chains.spins.shape[1]), []
        max_batch_size = UNIFORMS_PER_BATCH // max(1, math.prod(shape))
        batch_size = int(np.clip(max_batch_size, 1, MAX_SWEEPS_BETWEEN_FLIPS))
        for first in range(0, sweep_count, batch_size):
            count = min(batch_size, sweep_count - first)
            size = count * math.prod(shape)
            bits = rng.bit_generator.random_raw(-(-size // 2)).view(np.uint32)[:size]
            batches.append(
                _advance_spins_and_record_statistics(
                    *chains, self.neighbours, thresholds, bits.reshape(count, *shape)
                )
            )
            # Single-site updates never reach the opposite phase, so also flip whole chains.
            if len(chains.free_sites) == len(self.neighbours):
                flips = rng.random(shape[1]) < expit(-2 * theta[0] * batches[-1][-1, 0])
                chains.spins[:, flips] *= -1
        return np.concatenate(batches).transpose(1, 2, 0).astype(float)


@kernel
def _compute_log_sum_over_free_spins(
    field: float, coupling: float, lags: Array, spins: Array
) -> float:
    """Return log Σ exp(θ·T) over the entries of `spins` that are 0, by a transfer matrix.

    Sites are added one at a time. Bit j of a state is the spin of the site j + 1 indices earlier.
    `lags` holds the index offsets of each site's earlier neighbours, and 0 for the others.
    """
    state_count, log_total = 1 << lags.max(), 0.0
    weights, odds = np.zeros(state_count), np.exp(field + coupling * np.arange(-2, 3))
    weights[0] = 1
    for site in range(len(spins)):
        extended = np.zeros(state_count)
        for state in range(state_count):
            neighbour_sum = 0
            for lag in lags[site]:
                neighbour_sum += 2 * (state >> (lag - 1) & 1) - 1 if lag else 0
            if spins[site] <= 0:
                extended[2 * state % state_count] += weights[state] / odds[neighbour_sum + 2]
            if spins[site] >= 0:
                extended[(2 * state + 1) % state_count] += weights[state] * odds[neighbour_sum + 2]
        log_total += math.log(extended.sum())
        weights = extended / extended.sum()
    return log_total


@kernel
def _advance_spins_and_record_statistics(
    spins: Array, free_sites: Array, neighbours: Array, thresholds: Array, random_integers: Array
) -> Array:
    """Update `free_sites` in all chains of `spins` in place; return T as (sweeps, 2, chains).

    A spin becomes +1 if its entry of `random_integers` is below its neighbour sum's threshold.
    """
    chain_count = spins.shape[1]
    total, agreement = np.zeros(chain_count, np.int32), np.zeros(chain_count, np.int32)
    for site in range(len(neighbours)):
        centre, right, below = spins[site], spins[neighbours[site, 0]], spins[neighbours[site, 1]]
        for k in range(chain_count):
            total[k] += centre[k]
            agreement[k] += centre[k] * (right[k] + below[k])
    statistics, sums = (
        np.empty((len(random_integers), 2, chain_count), np.int32),
        np.empty(chain_count, np.int32),
    )
    cutoffs = np.empty(chain_count, np.uint32)
    for sweep in range(len(random_integers)):
        for i in range(len(free_sites)):
            index = np.uint64(free_sites[i])  # unsigned, which avoids checks for negative indices
            a, b = np.uint64(neighbours[index, 0]), np.uint64(neighbours[index, 1])
            c, d = np.uint64(neighbours[index, 2]), np.uint64(neighbours[index, 3])
            for k in range(chain_count):
                sums[k] = spins[a, k] + spins[b, k] + spins[c, k] + spins[d, k]
            for k in range(chain_count):
                cutoffs[k] = thresholds[np.uint32(sums[k] + 4)]
            for k in range(chain_count):
                new_spin = (
                    np.int32(1) if random_integers[sweep, i, k] < cutoffs[k] else np.int32(-1)
                )
                change = np.int32(new_spin - spins[index, k])
                total[k] += change
                agreement[k] += change * sums[k]
                spins[index, k] = new_spin
        statistics[sweep, 0], statistics[sweep, 1] = total, agreement
    return statistics
