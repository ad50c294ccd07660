"""A mixed model whose only random term is an AR(1), as a Markov chain for the grid filter.

The state is the standard effect v = u / sd, so that sd = 0 is not a singularity. By Fisher's
identity the score is the smoothed mean of the complete-data score: Σᵢ xᵢ·E[l′ᵢ] for β, and
Σᵢ E[l′ᵢ·v] for sd, where l′ᵢ is the derivative of row i's log density in its linear predictor.
"""

import math

import numpy as np

from latentmc.models.families.base import Response
from latentmc.models.mixed.problem import LatentGaussianProblem
from latentmc.models.mixed.structured import AR1Term
from latentmc.numerics import Array
from latentmc.numerics.differences import differentiate_by_central_differences
from latentmc.numerics.grid_filter.chain import (
    GridSmoother,
    ScalarMarkovState,
    convert_precision_to_rho_and_variance,
)
from latentmc.numerics.grid_filter.normal_chain import (
    MODE_TOLERANCE,
    ChainWarmStart,
    GaussianChain,
    ObservationRows,
)

# At this |η|, an exponential term of a row's log density dominates all other terms.
TAIL_TEST_ETA = 60.0


class AR1MarkovState(ScalarMarkovState):
    """The grid filter's interface to `problem`, whose only random term is `term`."""

    def __init__(self, problem: LatentGaussianProblem, term: AR1Term) -> None:
        self.problem, self.term = problem, term
        self.sd_index = problem.x.shape[1]  # θ is (β, sd, atanh ρ, log family parameters)
        self.time_indices = term.codes[problem.block_structure.row_order]
        self.is_series_start = np.ones(len(term.levels), dtype=bool)
        self.is_series_start[term.dependent_level_pairs[0]] = False

    def get_latent_to_state_ratio(self, theta: Array) -> float:
        return float(theta[self.sd_index])

    def _build_observation_rows(self, theta: Array) -> ObservationRows[Response]:
        response = self.problem.family.at(self.problem.response, theta[self.sd_index + 2 :])
        fixed_eta = response.offset + self.problem.x @ theta[: self.sd_index]
        return ObservationRows(
            response,
            response.family.row_terms,
            self.time_indices,
            fixed_eta,
            float(theta[self.sd_index]),
        )

    def _build_gaussian_chain(self, theta: Array, start: Array, tolerance: float) -> GaussianChain:
        rows = self._build_observation_rows(theta)
        rho, q = self.term.compute_rhos_and_innovation_variances(theta[self.sd_index + 1])
        constant = rows.response.constant.sum()
        return GaussianChain(rho, q, self.is_series_start, [rows], constant, start, tolerance)

    def build_chain(self, theta: Array, warm_start: ChainWarmStart | None = None) -> GaussianChain:
        start = np.zeros(len(self.is_series_start))
        if warm_start and theta[self.sd_index]:
            # Keep u = sd·v unchanged, unless that would scale v by more than 1.5.
            start = warm_start.mode * np.clip(warm_start.loading / theta[self.sd_index], -1.5, 1.5)
        return self._build_gaussian_chain(theta, start, MODE_TOLERANCE)

    def build_perturbed_chain(self, theta: Array, warm_start: ChainWarmStart) -> GaussianChain:
        """Build the chain at `warm_start`'s expansion point, so that its nodes are smooth in θ."""
        return self._build_gaussian_chain(theta, warm_start.expansion_point, 10 * MODE_TOLERANCE)

    def compute_marginal_score(self, theta: Array, smoothed: GridSmoother) -> Array:
        chain = smoothed.chain
        assert isinstance(chain, GaussianChain)
        slopes, sd_scores = chain.compute_mean_slope_and_slope_times_state(smoothed)
        rho_score = chain.compute_rho_score_by_time(
            smoothed
        ) @ self.term.differentiate_step_rhos_wrt_atanh_rho(theta[self.sd_index + 1])

        def compute_expected_logliks(family_logs: Array) -> Array:
            rows = self._build_observation_rows(np.append(theta[: self.sd_index + 2], family_logs))
            return rows.compute_mean_value_slope_and_slope_x(smoothed)[0] + rows.response.constant

        family_logs = theta[self.sd_index + 2 :]
        family_scores = differentiate_by_central_differences(
            compute_expected_logliks, family_logs, np.full(len(family_logs), 1e-4)
        )
        return np.array(
            [*slopes @ self.problem.x, sd_scores.sum(), rho_score, *map(np.sum, family_scores)]
        )

    def build_product_chain(self, *factors: tuple[Array, float]) -> GaussianChain | None:
        """Return the chain for Π f(y, u; θ)^power over `factors`; None if its integral diverges.

        In the first factor's v, the priors combine to a normal chain of precision Σ power·Q(θ).
        """
        if not all(theta[self.sd_index] for theta, _ in factors):
            raise FloatingPointError("the importance weights require a positive AR(1) variance")
        sd = float(factors[0][0][self.sd_index])
        rows = [
            self._build_observation_rows(theta)._replace(loading=sd, power=float(power))
            for theta, power in factors
        ]
        tail_states = [
            np.full(len(self.is_series_start), sign * TAIL_TEST_ETA / sd) for sign in (1, -1)
        ]
        tail_values = np.array(
            [
                sum(factor_rows.sum_value_slope_curvature_by_time(state) for factor_rows in rows)
                for state in tail_states
            ]
        )[:, 0]
        if (tail_values > math.exp(TAIL_TEST_ETA / 2)).any():
            return None

        diagonal, coupling = np.zeros((2, len(self.is_series_start)))
        constant = sum(
            factor_rows.power * factor_rows.response.constant.sum() for factor_rows in rows
        )
        for theta, power in factors:
            rho, q = self.term.compute_rhos_and_innovation_variances(theta[self.sd_index + 1])
            q = q * (theta[self.sd_index] / sd) ** 2
            diagonal += power * (1 / q + np.roll(rho**2 / q, -1))
            coupling -= power * rho / q
            constant -= 0.5 * power * np.log(q).sum()
        rho, q = convert_precision_to_rho_and_variance(diagonal, coupling)
        if not (q > 0).all():
            # The precision is not positive definite, and row log densities that decrease linearly
            # cannot compensate. Nor can those that decrease faster in one tail, if the prior term
            # grows along a path that stays in the other tail.
            is_one_sided = (
                convert_precision_to_rho_and_variance(diagonal, np.minimum(coupling, 0))[1] > 0
            ).all()
            if is_one_sided and (tail_values < -math.exp(TAIL_TEST_ETA / 2)).any():
                raise FloatingPointError("θ is too far from φ to determine if the moment is finite")
            return None
        return GaussianChain(
            rho, q, self.is_series_start, rows, constant + 0.5 * np.log(q).sum(), 0 * q
        )
