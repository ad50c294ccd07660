"""The boundaries and restart points of a GLM and of a latent Gaussian model."""

import math
from contextlib import suppress

import numpy as np

from latentmc.models.base import Problem
from latentmc.models.mixed.covariance import CovarianceTerm
from latentmc.models.mixed.regression import (
    MAX_LOG_FAMILY_PARAMETER,
    LatentGaussianBase,
    RegressionProblem,
)
from latentmc.models.mixed.structured import AR1Term
from latentmc.models.parameter_space import ParameterSpace
from latentmc.numerics import NUMERICAL_ERRORS, Array

# Values of log sd_resid that represent 0. The first that is small enough is used, since smaller
# values lose precision.
ZERO_RESIDUAL_LOG_SDS = (-8.0, -10.0, -12.0)
WEAK_TERM_SE = 1.0  # a term whose scale is within this many SE of 0 is restarted
RESIDUAL_LOG_SD_SE = 0.1  # above this SE of log sd_resid, a restart at sd_resid = 0 is added
RESTART_SCALE_FACTOR = 5  # at this multiple of the start, the effects dominate the link's noise
MAX_SCAN_PEAKS = 3  # restart points taken from one small-variance scan


class RegressionParameterSpace[P: Problem](ParameterSpace[P]):
    """A space whose only boundary is the last family parameter at infinity.

    On the working scale, `MAX_LOG_FAMILY_PARAMETER` represents infinity.
    """

    def __init__(self, problem: P, regression: RegressionProblem) -> None:
        super().__init__(problem)
        self.regression, self.family = regression, regression.family

    @property
    def wald_testable_mask(self) -> Array:
        return np.isin(self.names, self.regression.basis.names)

    @property
    def natural_bounds(self) -> Array:
        positive = np.isin(self.names, list(self.family.parameters))
        return np.where(positive[:, None], (0, np.inf), (-np.inf, np.inf))

    @property
    def infinity_allowed_mask(self) -> Array:
        return (np.arange(len(self.names)) == len(self.names) - 1) & bool(
            self.family.infinite_limit_message
        )

    def describe_degeneracy(self, theta: Array) -> str:
        x, y = self.regression.basis.x, self.regression.raw_response.y
        return self.family.describe_separation(x, y, theta[self.regression.family_slice])

    def find_possibly_divergent_mask(self, theta: Array) -> Array:
        in_family = np.arange(len(theta)) >= self.regression.family_slice.start
        return in_family & (not self.family.is_gaussian and not self.family.infinite_limit_message)

    def find_boundary_mask(self, theta: Array) -> Array:
        mask = np.zeros(len(theta), dtype=bool)
        mask[-1] = (
            bool(self.family.infinite_limit_message) and theta[-1] == MAX_LOG_FAMILY_PARAMETER
        )
        return mask

    def describe_boundary(self, theta: Array) -> str:
        return self.family.infinite_limit_message if theta[-1] == MAX_LOG_FAMILY_PARAMETER else ""

    def find_boundary_candidates(self, theta: Array, curvatures: Array) -> list[Array]:
        is_near = (
            self.family.infinite_limit_message
            and curvatures[-1] < 1
            and theta[-1] < MAX_LOG_FAMILY_PARAMETER
        )
        return [np.append(theta[:-1], MAX_LOG_FAMILY_PARAMETER)] if is_near else []

    def generate_restarts(self, theta: Array, standard_errors: Array) -> list[Array]:
        """Return starts with an imprecise last family parameter at infinity and at its start.

        The likelihood is flat where that parameter is large.
        """
        if self.family.infinite_limit_message and standard_errors[-1] > 1:
            return [
                np.append(theta[:-1], log_value)
                for log_value in (MAX_LOG_FAMILY_PARAMETER, self.problem.start()[-1])
            ]
        return []

    def snap_to_boundary(self, values: Array) -> Array:
        is_infinite = self.family.infinite_limit_message and np.isclose(
            values[-1], np.exp(MAX_LOG_FAMILY_PARAMETER)
        )
        return np.append(values[:-1], np.inf) if is_infinite else values


class GLMParameterSpace(RegressionParameterSpace[Problem]):
    def propose_point_on_divergence_ray(self, theta: Array) -> Array | None:
        """Double β and the cutpoint spacings, which diverge together under ordinal separation."""
        if self.regression.presentation_matrix is None:
            return None
        beta, family_logs = np.split(theta, [self.regression.family_slice.start])
        return np.append(2 * beta, family_logs + np.log(2))


class MixedParameterSpace(RegressionParameterSpace[LatentGaussianBase]):
    """The space of a latent Gaussian model."""

    @property
    def initial_term_sd(self) -> float:
        return self.family.initial_effect_sd / math.sqrt(len(self.problem.terms))

    @property
    def flat_likelihood_warning_or_empty(self) -> str:
        return "; ".join(
            term.collinearity_warning for term in self.problem.terms if term.collinearity_warning
        )

    @property
    def natural_bounds(self) -> Array:
        bounds = super().natural_bounds
        for name in (name for term in self.problem.terms for name in term.names):
            is_correlation = name == "phi" or name.startswith("corr_")
            bounds[self.names.index(name)] = (-1, 1) if is_correlation else (0, np.inf)
        return bounds

    @property
    def zero_allowed_mask(self) -> Array:
        sds = [name for term in self.problem.terms for name in term.names if name.startswith("sd_")]
        return np.isin(self.names, sds)

    def list_unidentified_at_zero(self, name: str) -> list[str]:
        terms = (term for term in self.problem.terms if name in term.names)
        return [other for term in terms for other in term.list_unidentified_at_zero(name)]

    def compute_constraint_residuals(self, theta: Array, name: str, value: float) -> Array:
        regression, index = self.regression, self.names.index(name)
        for term, indices in self.problem.term_slices.items():
            if name in term.names:
                return term.compute_constraint_residuals(
                    theta[indices], regression.response_scale, term.names.index(name), value
                )
        if regression.presentation_matrix is None and self.wald_testable_mask[index]:
            # Skip the transformation of the covariance parameters.
            return regression.compute_natural_coefficients(theta)[[index]] - value
        return super().compute_constraint_residuals(theta, name, value)

    def _copy_theta_with_term_parameters(
        self, theta: Array, term: CovarianceTerm, parameters: Array
    ) -> Array:
        """Return a copy of `theta` in which `term` has the working `parameters`."""
        result = theta.copy()
        result[self.problem.term_slices[term]] = parameters
        return result

    def _is_residual_sd_zero(self, theta: Array) -> bool:
        return self.family.is_gaussian and theta[-1] in ZERO_RESIDUAL_LOG_SDS

    def find_boundary_candidates(self, theta: Array, curvatures: Array) -> list[Array]:
        points = [
            self._copy_theta_with_term_parameters(theta, term, parameters)
            for term, indices in self.problem.term_slices.items()
            for parameters in term.find_boundary_candidates(theta[indices], curvatures[indices])
        ]
        points += super().find_boundary_candidates(theta, curvatures)
        if self.family.is_gaussian and curvatures[-1] < 1 and not self._is_residual_sd_zero(theta):
            points += [np.append(theta[:-1], log_sd) for log_sd in ZERO_RESIDUAL_LOG_SDS]
        return [point for point in points if (point != theta).any()]

    def generate_restarts(self, theta: Array, standard_errors: Array) -> list[Array]:
        """Return each term's boundary points and restarts, with weak terms reset to the start."""
        problem, slices = self.problem, self.problem.term_slices.items()
        weak_slices = [
            s
            for t, s in slices
            if t.compute_scale_norm(theta[s])
            < WEAK_TERM_SE * t.compute_scale_norm(standard_errors[s])
        ]
        reset, all_weak = theta.copy(), len(weak_slices) == len(self.problem.terms)
        for indices in (
            [slice(problem.analytic_score_count), *weak_slices] if all_weak else weak_slices
        ):
            reset[indices] = problem.start()[indices]
        if self.family.is_gaussian and standard_errors[-1] > 1:
            reset[-1] = problem.start()[-1]
        points = [
            self._copy_theta_with_term_parameters(reset, term, parameters)
            for term, indices in slices
            for parameters in [
                *(
                    ()
                    if term.is_far_from_boundaries(theta[indices], standard_errors[indices])
                    else term.find_boundary_candidates(theta[indices], 0 * standard_errors[indices])
                ),
                *term.generate_restarts(
                    theta[indices], standard_errors[indices], self.initial_term_sd
                ),
            ]
        ]
        for term, indices in slices:
            points += self._find_small_variance_peak_thetas(theta, term, standard_errors[indices])
        points += [reset, *super().generate_restarts(theta, standard_errors)]
        if all_weak and not self.family.is_gaussian:
            points.append(self._scale_coefficients_and_effect_sds(theta, RESTART_SCALE_FACTOR))
            for term, indices in slices:  # independent effects are closest to the link's noise
                reset = self._copy_theta_with_term_parameters(
                    reset, term, term.remove_level_correlation(reset[indices])
                )
            points.append(self._scale_coefficients_and_effect_sds(reset, RESTART_SCALE_FACTOR))
        # With at least as many effects as rows, the effects can fit every row exactly.
        is_saturated = len(problem.scalars.group_indices) >= problem.rows
        if self.family.is_gaussian and is_saturated and standard_errors[-1] > RESIDUAL_LOG_SD_SE:
            points.append(np.append(reset[:-1], ZERO_RESIDUAL_LOG_SDS[0]))
        return [point for point in points if (point != theta).any()]

    def _find_small_variance_peak_thetas(
        self, theta: Array, term: CovarianceTerm, standard_errors: Array
    ) -> list[Array]:
        """Return the peaks of the Laplace log-likelihood over `term`'s shape, at small variance."""
        indices = self.problem.term_slices[term]
        if not isinstance(term, AR1Term) or not term.should_scan_small_variance(
            theta[indices], standard_errors
        ):
            return []
        null = self._copy_theta_with_term_parameters(theta, term, np.append(0, theta[indices][1:]))
        if self.family.is_gaussian:  # move the term's variance to the residual
            null[-1] = math.log(math.hypot(math.exp(theta[-1]), theta[indices][0]))
        response, _, predictor = self.problem.get_response_prior_and_fixed_eta(null)
        grid = term.generate_small_variance_theta_grid(
            response.compute_row_terms(predictor)[2].sum()
        )
        points = [
            self._copy_theta_with_term_parameters(null, term, parameters) for parameters in grid
        ]
        logliks = np.full(len(points) + 2, -np.inf)
        for index, point in enumerate(points, 1):
            if self.family.is_gaussian:  # subtract the scanned variance from the residual's
                point[-1] -= (
                    min(term.compute_scale_norm(point[indices]) ** 2 / math.exp(2 * point[-1]), 1)
                    / 2
                )
            with suppress(*NUMERICAL_ERRORS):
                logliks[index] = self.problem.laplace(point).compute_laplace_block_logliks().sum()
        peaks = np.flatnonzero((logliks[1:-1] > logliks[:-2]) & (logliks[1:-1] >= logliks[2:]))
        return [points[peak] for peak in peaks[np.argsort(-logliks[peaks + 1])][:MAX_SCAN_PEAKS]]

    def propose_point_on_divergence_ray(self, theta: Array) -> Array | None:
        """Double β and every Λ. If the effects determine a binary response, little changes."""
        sd = math.hypot(
            *(
                term.compute_scale_norm(theta[indices])
                for term, indices in self.problem.term_slices.items()
            )
        )
        if self.family.is_gaussian or sd < self.family.initial_effect_sd:
            return None
        return self._scale_coefficients_and_effect_sds(theta, 2)

    def _scale_coefficients_and_effect_sds(self, theta: Array, factor: float) -> Array:
        """Multiply β and every Λ by `factor`, or by the largest factor within the bounds."""
        mask = np.arange(len(theta)) < self.problem.analytic_score_count
        for term, indices in self.problem.term_slices.items():
            mask[indices][: term.scale_entry_count] = True
        factor = min(factor, 1 / np.abs(theta / self.problem.upper)[mask].max())
        scaled = np.where(mask, factor * theta, theta)
        if self.regression.presentation_matrix is not None:  # cutpoint spacings scale with η
            scaled[self.regression.family_slice] += math.log(factor)
        return scaled

    def find_relabelling_matrix(self, theta: Array, reference: Array | None) -> Array | None:
        """Return the sign changes of the columns of each Λ that align `theta` with `reference`."""
        if reference is None:
            return None
        signs = np.ones(len(theta))
        for term, indices in self.problem.term_slices.items():
            signs[indices] = term.compute_alignment_signs(theta[indices], reference[indices])
        return np.diag(signs) if (signs < 0).any() else None

    def find_boundary_mask(self, theta: Array) -> Array:
        mask = super().find_boundary_mask(theta)
        for term, indices in self.problem.term_slices.items():
            mask[indices] = term.find_boundary_mask(theta[indices])
        mask[-1] |= self._is_residual_sd_zero(theta)
        return mask

    def describe_boundary(self, theta: Array) -> str:
        messages = [
            term.describe_boundary(theta[indices])
            for term, indices in self.problem.term_slices.items()
        ]
        residual = "sd_resid is estimated at 0" if self._is_residual_sd_zero(theta) else ""
        return "; ".join(filter(None, [*messages, super().describe_boundary(theta), residual]))

    def snap_to_boundary(self, values: Array) -> Array:
        if self.family.is_gaussian:
            log_sd = math.log(values[-1] / self.regression.response_scale)
            if np.isclose(log_sd, ZERO_RESIDUAL_LOG_SDS).any():
                return np.append(values[:-1], 0.0)
        return super().snap_to_boundary(values)
