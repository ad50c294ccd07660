"""The likelihood-ratio test of two nested fits."""

import math

import numpy as np
import pandas as pd

from latentmc.estimators.laplace import LaplaceAlgorithm
from latentmc.fits.asymptotics import compute_chi2_mixture_weights, compute_lrt_p_value
from latentmc.fits.display import format_likelihood_ratio_test
from latentmc.fits.result import FitResult
from latentmc.models.finite_state.base import FiniteStateModel
from latentmc.numerics import Array
from latentmc.settings.errors import InputError
lazy from latentmc.models.mixed.design import DesignMatrices
lazy from latentmc.models.mixed.regression import RegressionProblem

# The fraction of a column's norm that may lie outside the larger model's column span.
COLUMN_SPAN_TOLERANCE = 1e-7
# How far the larger model's log-likelihood may be below the smaller's, beyond Monte Carlo error.
NESTED_LOGLIK_TOLERANCE = 0.05
# Each key is unidentified when its standard deviation is 0.
SD_BY_CORRELATION_PARAMETER = {"phi": "sd_innov", "range": "sd_spatial"}
NONSTANDARD_NULL_MESSAGE = (
    "there is no standard null distribution, since {} is unidentified in the smaller model; "
    "use simulate() for a parametric bootstrap"
)


class LikelihoodRatioTest(pd.Series):
    def __repr__(self) -> str:
        aic = f"AIC {self.aic_smaller:.2f} for the smaller, {self.aic_larger:.2f} for the larger"
        return f"{format_likelihood_ratio_test(self)}\n{aic}"


def compare(a: FitResult, b: FitResult) -> LikelihoodRatioTest:
    """Return the likelihood-ratio test of the nested fits `a` and `b`, given in either order.

    The result has `statistic`, `df`, `p`, the Monte Carlo errors `statistic_mcse` and `p_mcse`, the
    `null` distribution, `aic_smaller` and `aic_larger`. `p` is NaN if the null distribution is
    nonstandard. Raises `InputError` if a fit is unreliable, the fits use different rows, or the
    models are not nested.
    """
    for fit in (a, b):
        if not (fit.status.is_reliable and math.isfinite(fit.loglik)):
            raise InputError(f"a fit is {fit.status}, or has no log-likelihood: {fit.reason}")
    _check_same_rows_and_response(a, b)
    if len({_is_laplace_fit_unless_exact(fit) for fit in (a, b)} - {None}) > 1:
        raise InputError(
            "one fit is by Laplace's approximation and one is not; use the same algorithm"
        )
    small, large = sorted((a, b), key=lambda fit: fit.df)
    df, (boundary_count, unidentified) = (
        large.df - small.df,
        _count_boundary_and_find_unidentified(small, large),
    )
    statistic = 2 * (large.loglik - small.loglik)
    mcse = 2 * math.hypot(small.loglik_mcse, large.loglik_mcse)
    if statistic < -2 * NESTED_LOGLIK_TOLERANCE - 4 * mcse:
        raise InputError(
            f"the larger model's log-likelihood is {-statistic / 2:.3g} lower, so the two are not "
            "nested, or its search missed the maximum; start it from the smaller fit's estimates"
        )
    # If the larger fit lies in the smaller model, the difference is only numerical error.
    statistic = (
        0.0
        if _is_boundary_fit_equal_to_smaller(large, small, statistic, mcse)
        else max(statistic, 0.0)
    )
    p_low, p, p_high = (
        compute_lrt_p_value(statistic + k * mcse, df, boundary_count) for k in (1, 0, -1)
    )
    null = " + ".join(
        f"{w:g} chi2({k})" for k, w in compute_chi2_mixture_weights(df, boundary_count).items()
    )
    fields = {
        "statistic": statistic,
        "statistic_mcse": mcse,
        "df": df,
        "p": p,
        "p_mcse": (p_high - p_low) / 2 if statistic else 0.0,
        "null": null.removeprefix("1 "),
        "aic_smaller": small.aic,
        "aic_larger": large.aic,
    }
    if unidentified:
        fields.update(
            p=math.nan, p_mcse=math.nan, null=NONSTANDARD_NULL_MESSAGE.format(unidentified)
        )
    return LikelihoodRatioTest(fields)


def _is_boundary_fit_equal_to_smaller(
    large: FitResult, small: FitResult, statistic: float, mcse: float
) -> bool:
    extra = large.parameters[~large.parameters["name"].isin(small.free_parameter_names)]
    is_on_boundary = extra["se"].isna().all() and extra["estimate"].isin([0, math.inf]).any()
    return bool(is_on_boundary and statistic < 2 * NESTED_LOGLIK_TOLERANCE + 4 * mcse)


def _is_laplace_fit_unless_exact(fit: FitResult) -> bool | None:
    """Return whether `fit` used `laplace`, or None if that algorithm is exact for its problem."""
    if not LaplaceAlgorithm().is_approximate_for(fit.problem):
        return None
    return isinstance(fit.settings.algorithm, LaplaceAlgorithm)


def get_regression_problem(fit: FitResult) -> RegressionProblem | None:
    return getattr(fit.problem, "regression", None)


def _get_designs_if_all_have_formula(*fits: FitResult) -> list[DesignMatrices]:
    """Return the design of each of `fits`, or an empty list unless all have a formula."""
    designs = [
        regression.design
        for regression in map(get_regression_problem, fits)
        if regression and regression.design
    ]
    return designs if len(designs) == len(fits) else []


def _hash_rows(fit: FitResult, names: list[str], design: DesignMatrices | None = None) -> Array:
    """Hash each row of the columns `names`, and of the response of `design` if given.

    Numbers are rounded to single precision, since two readers may differ in the last digit.
    """
    rows = pd.DataFrame(
        {index: fit.table.to_pandas_values(name) for index, name in enumerate(names)}
    )
    rows = rows.assign(y=design.y, trials=design.trials) if design else rows
    rows = rows.astype(dict.fromkeys(rows.select_dtypes("number"), "float32"))
    return pd.util.hash_pandas_object(rows, index=False).to_numpy()


def _find_common_columns(a: FitResult, b: FitResult) -> list[str]:
    b_columns = {name.casefold() for name in b.model.columns}
    return [name for name in a.model.columns if name.casefold() in b_columns]


def _check_same_rows_and_response(a: FitResult, b: FitResult) -> None:
    if a.rows != b.rows:
        raise InputError(
            f"the fits have different rows, {a.rows:,} and {b.rows:,}; fit both to the rows that "
            "are complete for both models"
        )
    if not (shared := _find_common_columns(a, b)):
        raise InputError("the fits have different responses")
    if not np.array_equal(np.sort(_hash_rows(a, shared)), np.sort(_hash_rows(b, shared))):
        raise InputError("the fits have different rows, though equally many")
    for key in ("response", "series"):
        if len({str(getattr(fit.model, key, "")).casefold() for fit in (a, b)} - {""}) > 1:
            raise InputError(f"the fits have a different {key}")
    if designs := _get_designs_if_all_have_formula(a, b):
        hashes = [_hash_rows(a, shared, designs[0]), _hash_rows(b, shared, designs[1])]
        if not np.array_equal(np.sort(hashes[0]), np.sort(hashes[1])):
            raise InputError("the fits have different responses")


def _count_boundary_and_find_unidentified(small: FitResult, large: FitResult) -> tuple[int, str]:
    """Return the number of boundary parameters in `small`, and an unidentified name or ""."""
    remedy = "; compare their AIC instead"
    if len({getattr(fit.model, "components", 0) for fit in (small, large)}) > 1:
        raise InputError(f"the test does not hold between numbers of components{remedy}")
    if violation := _describe_nesting_violation(small, large):
        raise InputError(f"the models are not nested: {violation}{remedy}")
    space, removed = (
        large.problem.space,
        set(large.free_parameter_names) - set(small.free_parameter_names),
    )
    limits = np.select([space.zero_allowed_mask, space.infinity_allowed_mask], [0, np.inf], np.nan)
    boundary = [
        name
        for name, limit in zip(space.names, limits, strict=True)
        if name in removed and small.settings.fix.get(name, limit) == limit
    ]
    unidentified = [
        correlation
        for correlation, sd in SD_BY_CORRELATION_PARAMETER.items()
        if sd in boundary and correlation in large.free_parameter_names
    ]
    return len(boundary), "".join(unidentified[:1])


def _describe_nesting_violation(small: FitResult, large: FitResult) -> str:
    if small.df == large.df:
        return "they have equally many parameters"
    coefficients = set()
    if designs := _get_designs_if_all_have_formula(small, large):
        families = [(design.family.name, getattr(design.family, "link", "")) for design in designs]
        parent_family = {"bernoulli": "binomial", "poisson": "nbinom2"}
        if len({(parent_family.get(name, name), link) for name, link in families}) > 1:
            return "they have different families or links"
        if not _has_nested_fixed_effects(small, large):
            return "the smaller model's fixed effects are not in the span of the larger model's"
        coefficients = {name for design in designs for name in design.basis.names}
        for term in designs[0].frame.right_hand_side.structured:
            if term not in designs[1].frame.right_hand_side.structured:
                return f"only the smaller has {term.node}"
    elif isinstance(small.model, FiniteStateModel) and type(small.model) is not type(large.model):
        return "they are of different kinds"
    for name in (*small.problem.names, *large.problem.names):
        if name in coefficients or name in large.free_parameter_names:
            continue
        # A parameter that a model omits is at 0, or at a value that `fix` cannot specify.
        small_value, large_value = (fit.settings.fix.get(name, 0) for fit in (small, large))
        if name in small.free_parameter_names or small_value != large_value:
            return f"the larger cannot give {name} the value that it has in the smaller"
    return ""


def _compute_free_design_basis_and_offset(
    fit: FitResult, sort_columns: list[str]
) -> tuple[Array, Array]:
    """Return an orthonormal basis of the free columns, and the offset including fixed terms.

    Rows are sorted by their hash on the `sort_columns` columns.
    """
    (design,) = _get_designs_if_all_have_formula(fit)
    order = np.argsort(_hash_rows(fit, sort_columns), kind="stable")
    columns = (design.basis.x @ np.linalg.inv(design.basis.natural_transform))[order]
    fixed = np.array([fit.settings.fix.get(name, np.nan) for name in design.basis.names])
    free = np.linalg.qr(columns[:, np.isnan(fixed)]).Q
    return free, design.offset[order] + columns @ np.nan_to_num(fixed)


def _has_nested_fixed_effects(small: FitResult, large: FitResult) -> bool:
    """Test nesting by column span instead of by name, so that x is nested in poly(x, 2)."""
    shared = _find_common_columns(small, large)
    (small_basis, offset), (large_basis, large_offset) = (
        _compute_free_design_basis_and_offset(fit, shared) for fit in (small, large)
    )
    scale = max(np.linalg.norm(offset), np.linalg.norm(large_offset), 1e-300)
    columns = np.column_stack([small_basis, (offset - large_offset) / scale])
    residuals = columns - large_basis @ (large_basis.T @ columns)
    return bool((np.linalg.norm(residuals, axis=0) <= COLUMN_SPAN_TOLERANCE).all())
