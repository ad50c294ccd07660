"""The fixed effects: a well-conditioned basis, and the pooled fit without random effects.

With X = Q·R, the working coefficients multiply √n·Q, so they are of order one in any units. The
pooled fit maximises Σᵢ log p(yᵢ | offsetᵢ + xᵢ·β), as in a GLM.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latentmc.models.families.base import Family, Response
from latentmc.numerics import Array, ignore_overflow
from latentmc.numerics.newton import ObjectiveValue, compute_newton_step, maximise_by_newton
from latentmc.settings.errors import InputError

MIN_SEPARATION_STEP = 0.05  # in η; the last step at a finite maximum is 1,000 times shorter


class FixedEffectsBasis:
    """Orthogonal columns `x` of mean square one. β = `natural_transform`·(working coefficients)."""

    def __init__(self, columns: dict[str, Array], row_count: int) -> None:
        self.names = tuple(columns)
        if len(columns) > row_count:
            raise InputError(f"has {row_count} rows for {len(columns)} coefficients")
        matrix = np.array(list(columns.values())).reshape(len(columns), row_count).T
        self.column_norms = np.linalg.norm(matrix, axis=0)
        if not self.column_norms.all():
            raise InputError(
                f"the column {self.names[self.column_norms.argmin()]} is zero in every row"
            )
        q, r = np.linalg.qr(matrix / self.column_norms)
        if (is_redundant := np.abs(r.diagonal()) < 1e-9).any():
            index = int(is_redundant.argmax())
            others = self._join_non_negligible_column_names(
                np.linalg.solve(r[:index, :index], r[:index, index])
            )
            raise InputError(f"the column {self.names[index]} is collinear with {others}; drop one")
        self.x = q * math.sqrt(row_count)
        self.natural_transform = (
            np.linalg.inv(r) * math.sqrt(row_count) / self.column_norms[:, None]
        )

    def _join_non_negligible_column_names(self, coefficients: Array) -> str:
        """Return the names of the columns whose `coefficients` are not negligible, joined."""
        indices = np.flatnonzero(np.abs(coefficients) > 1e-3 * np.abs(coefficients).max())
        return ", ".join(self.names[column] for column in indices)

    def compute_scaled_residuals_beta_and_sd(
        self, response: Response
    ) -> tuple[Response, Array, float]:
        """Return the standardised Gaussian `response`, the pooled fit's β and its residual SD.

        The standardised response is the pooled fit's residuals divided by that SD.
        """
        beta = self.fit_pooled_glm_coefficients(response)
        residuals = response.y - response.offset - self.x @ beta
        sd = math.sqrt(np.mean(residuals**2))
        if not sd > 1e-13 * np.abs(response.y).max():
            raise InputError("the fixed effects fit the response exactly")
        constant = response.constant - math.log(sd)
        scaled = replace(response, y=residuals / sd, offset=0 * constant, constant=constant)
        return scaled, beta, sd

    def fit_pooled_glm_coefficients(self, response: Response) -> Array:
        """Return the working MLE of β without random effects.

        Raise `InputError` under separation, where the mixed model's MLE is also infinite.
        """
        x, row_count = self.x, len(self.x)
        beta = (
            (response.family.compute_initial_linear_predictor(response) - response.offset)
            @ x
            / row_count
        )
        if response.family.is_gaussian or not len(beta):
            return beta
        response = response.family.at(response, response.family.working_start)
        start_values = response.compute_row_terms(response.offset + x @ beta)[0]

        def evaluate_objective(beta: Array) -> ObjectiveValue:
            value, slope, curvature = response.compute_row_terms(response.offset + x @ beta)
            increase = (
                value - start_values
            ).sum()  # subtract before summing, to limit rounding error
            return ObjectiveValue(beta, increase, (slope @ x, (x.T * curvature) @ x))

        upper = np.full(len(beta), np.inf)
        with ignore_overflow():
            point, converged = maximise_by_newton(
                evaluate_objective,
                evaluate_objective(beta),
                (-upper, upper),
                1e-8,
                200,
                50,
                initial_max_step=np.inf,
            )
        # At convergence, the Newton step is large only if the maximum is at infinity.
        gradient, information = point.derivatives
        step = compute_newton_step(gradient, information, upper > 0)
        if converged and np.abs(x @ step).max() > MIN_SEPARATION_STEP:
            direction = self.natural_transform @ step * self.column_norms
            direction *= [name != "intercept" or len(direction) == 1 for name in self.names]
            raise InputError(
                f"separation: {self._join_non_negligible_column_names(direction)} can predict some "
                f"{response.family.extreme_response_label} perfectly, so the likelihood has no "
                "finite maximum; drop that term, or merge its levels"
            )
        return point.theta


def build_reported_names_and_matrix(
    basis: FixedEffectsBasis, term_names: Sequence[str], family: Family
) -> tuple[tuple[str, ...], Array | None]:
    """Return all parameter names, and the family's matrix that maps to them, if it has one."""
    names, matrix = family.build_reported_names_and_matrix(
        (*basis.names, *term_names, *family.parameters)
    )
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two parameters would be called {duplicates[0]}; drop or rename one term")
    return names, matrix
