"""Ordered categories, by proportional odds (McCullagh, 1980): logit P(y ≤ k) = cutₖ − x·β − z·u.

Internally, the first cut is minus an intercept, and the family's parameters are the widths between
consecutive cuts. With F the logistic distribution function, a row between the cuts a and b has

    p = F(b − η) − F(a − η) = F(b − η)·F(η − a)·(1 − exp(a − b)).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit, logit
lazy import pandas as pd

from latentmc.data.vector import VectorKind
from latentmc.models.families.base import Family, Response, RowTermsKernel
from latentmc.numerics import Array
from latentmc.numerics.elementary import fast_exp, fast_log1p
from latentmc.numerics.kernels import kernel
from latentmc.progress import exclude_from_timing
from latentmc.settings.errors import InputError
lazy from latentmc.data.formula.frame import ModelFrame
lazy from latentmc.data.formula.syntax import SyntaxNode

MAX_CATEGORY_COUNT = 30
MIN_SEPARATION_CUT_WIDTH = 12  # with a wider category, a row almost never skips it
SEPARATION_MESSAGE = (
    "separation: the covariates put the categories in order perfectly, so the likelihood has no "
    "finite maximum; drop a term, or merge categories"
)
INFINITE_CUT_POINT = 1e6  # represents the infinite cuts at both ends


@kernel
def _fill_ordinal_loglik_slope_curvature(
    count: int, y: Array, size: Array, eta: Array, value: Array, slope: Array, curvature: Array
) -> None:
    """Compute the row terms, where `y` holds each row's lower cut and `size` its upper cut."""
    for i in range(count):
        x_a, x_b = eta[i] - y[i], size[i] - eta[i]
        odds_a, odds_b = fast_exp(-abs(x_a)), fast_exp(-abs(x_b))
        cdf_a, cdf_b = 1 / (1 + odds_a), 1 / (1 + odds_b)  # F(|x|)
        value[i] = min(x_a, 0.0) + min(x_b, 0.0) - fast_log1p(odds_a) - fast_log1p(odds_b)
        slope[i] = cdf_a * (odds_a if x_a > 0 else 1.0) - cdf_b * (odds_b if x_b > 0 else 1.0)
        curvature[i] = odds_a * cdf_a * cdf_a + odds_b * cdf_b * cdf_b


def _compute_cut_points_with_sentinels(widths: Array) -> Array:
    return np.concatenate(
        [[-INFINITE_CUT_POINT, 0], np.cumsum(widths), [widths.sum() + INFINITE_CUT_POINT]]
    )


class OrdinalFamily(Family):
    """The proportional-odds family. A row's y is the zero-based index of its category."""

    levels: tuple[str, ...] = ()  # set from the data or by a study
    extreme_response_label: ClassVar[str] = "highest or lowest categories"

    @property
    def row_terms(self) -> RowTermsKernel:
        return _fill_ordinal_loglik_slope_curvature

    @property
    def initial_effect_sd(self) -> float:
        return 1.0

    @property
    def parameters(self) -> dict[str, float]:  # type: ignore[override]
        """The widths between cuts, with starting values that make the categories equally likely."""
        widths = np.diff(logit(np.arange(1, len(self.levels)) / len(self.levels)))
        return {
            f"(width of {level})": width
            for level, width in zip(self.levels[1:], widths, strict=False)
        }

    def _read_ordered_factor(self, frame: ModelFrame, parts: Sequence[SyntaxNode]) -> Any:
        if len(parts) > 1:
            super().read(frame, parts)  # raises `InputError`
        if (vector := frame.get_typed_vector(parts[0])).kind is VectorKind.TEXT:
            levels = ", ".join(f'"{level}"' for level in vector.levels[:MAX_CATEGORY_COUNT])
            raise InputError(
                f"the response {parts[0]} is text, which has no order; write its levels from the "
                f"lowest to the highest, as in factor({parts[0]}, levels = c({levels}))"
            )
        if len((factor := vector.to_factor()).levels) > MAX_CATEGORY_COUNT:
            raise InputError(
                f"the response {parts[0]} has {len(factor.levels):,} categories; the limit is "
                f"{MAX_CATEGORY_COUNT}"
            )
        return factor.select_rows_and_drop_levels(np.ones(len(factor.values), dtype=bool))

    def specialise_for_response(
        self, frame: ModelFrame, response_nodes: Sequence[SyntaxNode]
    ) -> OrdinalFamily:
        levels = self._read_ordered_factor(frame, response_nodes).levels
        return self.model_copy(update={"levels": tuple(levels)})

    def read(self, frame: ModelFrame, parts: Sequence[SyntaxNode]) -> tuple[Array, Array]:
        y = self._read_ordered_factor(frame, parts).values
        return y, np.ones(len(y))

    def to_response_column(self, y: Array) -> Any:
        is_numeric = all(level.lstrip("-").isdigit() for level in self.levels)
        if is_numeric and sorted(self.levels, key=int) == list(self.levels):
            return np.array(self.levels, dtype=int)[y.astype(int)]
        return pd.Categorical.from_codes(y.astype(int), list(self.levels), ordered=True)

    def build_reported_names_and_matrix(
        self, names: tuple[str, ...]
    ) -> tuple[tuple[str, ...], Array]:
        """Replace the intercept and the k widths by the cuts, which are reported first."""
        if names[:1] != ("intercept",):
            raise InputError("an ordinal response has cuts for an intercept; drop the 0 + or - 1")
        k, size = len(self.parameters), len(names)
        matrix = np.zeros((size, size))
        matrix[: k + 1, 0] = -1
        matrix[1 : k + 1, size - k :] = np.tri(k)
        matrix[k + 1 :, 1 : size - k] = np.eye(size - k - 1)
        return (*(f"{a}|{b}" for a, b in pairwise(self.levels)), *names[1 : size - k]), matrix

    def to_working(self, values: Array) -> Array:
        if (values <= 0).any():
            raise InputError("each cut must be above the one before it")
        return np.log(values)

    def response(self, y: Array, trials: Array, offset: Array) -> Response:
        return Response(self, y, trials, offset, np.zeros(len(y)))

    def compute_initial_linear_predictor(self, response: Response) -> Array:
        counts = np.bincount(response.y.astype(int), minlength=len(self.levels))
        if not counts.all():
            raise InputError(f"no row is in the category {self.levels[counts.argmin()]}")
        return np.full(
            len(response.y), _compute_cut_points_with_sentinels(np.exp(self.working_start))[-2] / 2
        )

    def describe_separation(self, x: Array, y: Array, log_parameters: Array) -> str:
        """Solve a linear programme for a direction in which every row stays between its cuts."""
        if not (log_parameters > math.log(MIN_SEPARATION_CUT_WIDTH)).any():
            return ""
        with exclude_from_timing():
            from scipy.optimize import linprog

        k, category = len(log_parameters), y.astype(int)
        cuts = np.tri(k + 1, k, -1)
        lower_margins = np.hstack([x, -cuts[category - 1]])[category > 0]
        upper_margins = np.hstack([-x, cuts[category.clip(max=k)]])[category <= k]
        margins = np.unique(np.vstack([lower_margins, upper_margins]), axis=0)
        result = linprog(-margins.sum(axis=0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
        return SEPARATION_MESSAGE if result.success and result.fun < -1e-6 else ""

    def at(self, response: Response, log_parameters: Array) -> Response:
        cuts, category = (
            _compute_cut_points_with_sentinels(np.exp(log_parameters)),
            response.y.astype(int),
        )
        constant = np.log(-np.expm1(-np.diff(cuts)))[category]
        return replace(response, y=cuts[category], size=cuts[category + 1], constant=constant)

    def simulate(
        self, eta: Array, trials: Array, parameters: Array, rng: np.random.Generator
    ) -> Array:
        return np.searchsorted(
            _compute_cut_points_with_sentinels(parameters)[1:-1], rng.logistic(eta)
        ).astype(float)

    def mean(self, eta: Array, parameters: Array) -> Array:
        """Return the probability of each category at `eta`, as (rows, categories)."""
        return np.diff(expit(_compute_cut_points_with_sentinels(parameters) - eta[:, None]))

    def compute_cdf(self, y: Array, eta: Array, trials: Array, parameters: Array) -> Array:
        return expit(_compute_cut_points_with_sentinels(parameters)[y.astype(int) + 1] - eta)
