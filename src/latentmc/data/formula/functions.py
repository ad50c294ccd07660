"""The operators and functions that a formula may use, with R's semantics.

A function's Python parameters are its R arguments, with _ in place of a dot.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from latentmc.data.formula import bases, factors
from latentmc.data.formula.arguments import (
    FALSE,
    TRUE,
    make_constant_vector,
    make_vector_shaped_like_operands,
    parse_logical_argument,
    parse_number_argument,
    parse_number_list_argument,
    require_finite_training_values,
    require_numeric_values,
    validate_operand_lengths,
)
from latentmc.data.formula.syntax import SyntaxNode
from latentmc.data.vector import Vector, VectorKind, sort_unique_labels
from latentmc.numerics import Array
from latentmc.settings.errors import InputError, suggest_allowed_names
lazy from latentmc.data.column import (
    parse_iso_dates_to_epoch_days,  # planning must not import pandas
)

FormulaFunction = Callable[..., Vector]

NAMED_CONSTANTS = {"pi": make_constant_vector(np.pi), "T": TRUE, "F": FALSE}
LITERALS = {
    "TRUE": TRUE,
    "FALSE": FALSE,
    "NA": make_constant_vector(np.nan, VectorKind.LOGICAL),
    "Inf": make_constant_vector(np.inf),
}
ZERO = make_constant_vector(0)
QUARTILE_PROBABILITIES = make_constant_vector([0, 0.25, 0.5, 0.75, 1])
MAX_RANGE_LENGTH = 10_000


def _apply_elementwise(function: Callable[..., Array], *operands: Vector) -> Vector:
    validate_operand_lengths(*operands)
    return make_vector_shaped_like_operands(
        VectorKind.NUMBER, function(*map(require_numeric_values, operands)), *operands
    )


def _wrap_unary_function(function: Callable[[Array], Array]) -> FormulaFunction:
    return lambda x: _apply_elementwise(function, x)


def _make_logical_propagating_na(condition: Array, *operands: Vector) -> Vector:
    """Return `condition` as a logical vector that is NA wherever one of `operands` is NA."""
    missing = reduce(np.logical_or, (np.isnan(x.values) for x in operands))
    return make_vector_shaped_like_operands(
        VectorKind.LOGICAL, np.where(missing, np.nan, condition), *operands
    )


def coerce_to_date(x: Vector) -> Vector:
    """Return `x`, a date or text such as "2021-03-31", as a date rounded down to the day."""
    if not x.has_levels and x.kind is not VectorKind.DATE:
        raise InputError(f"needs dates, and has {x.kind}")
    days = parse_iso_dates_to_epoch_days(list(x.levels)) if x.has_levels else x.values
    if x.has_levels and np.isnan(days).any():
        raise InputError("needs dates written as 2021-03-31")
    return make_vector_shaped_like_operands(
        VectorKind.DATE, np.floor(x.expand_level_values_to_rows(days) if x.has_levels else days), x
    )


def _convert_to_common_levels(*operands: Vector) -> list[Vector]:
    """Return `operands` as text vectors with the same levels, as in R's coercion to character."""
    as_factors = [factors.coerce_to_factor(x) for x in operands]
    levels = sort_unique_labels([level for x in as_factors for level in x.levels])
    return [replace(x.recode_to_levels(levels), kind=VectorKind.TEXT) for x in as_factors]


def _coerce_to_logical_if_true_false(x: Vector) -> Vector:
    """Return `x` as logical if its levels spell TRUE or FALSE, as in flag == "True"."""
    if x.has_levels and {level.upper() for level in x.levels} <= {"T", "F", "TRUE", "FALSE"}:
        return make_vector_shaped_like_operands(
            VectorKind.LOGICAL,
            x.expand_level_values_to_rows([level[0] in "Tt" for level in x.levels]),
            x,
        )
    return x


def _coerce_for_comparison(left: Vector, right: Vector, ordering: bool) -> tuple[Array, Array]:
    if VectorKind.DATE in (left.kind, right.kind):
        left, right = (coerce_to_date(x) if x.has_levels else x for x in (left, right))
    if VectorKind.LOGICAL in (left.kind, right.kind):
        left, right = map(_coerce_to_logical_if_true_false, (left, right))
    if ordering or not (left.has_levels or right.has_levels):
        return require_numeric_values(left), require_numeric_values(right)
    left, right = _convert_to_common_levels(left, right)
    return left.values, right.values


def _apply_comparison(
    ufunc: Callable[[Array, Array], Array], left: Vector, right: Vector
) -> Vector:
    validate_operand_lengths(left, right)
    ordering = ufunc not in (np.equal, np.not_equal)
    return _make_logical_propagating_na(
        ufunc(*_coerce_for_comparison(left, right, ordering)), left, right
    )


def _evaluate_in_operator(x: Vector, table: Vector) -> Vector:
    """Evaluate `x` %in% `table`. As in R, NA matches only NA, and the result is never NA."""
    values, members = _coerce_for_comparison(x, table, ordering=False)
    is_member = np.isin(values, members) | (np.isnan(values) & np.isnan(members).any())
    return make_vector_shaped_like_operands(VectorKind.LOGICAL, is_member, x)


def _apply_logical_not(x: Vector) -> Vector:
    return _make_logical_propagating_na(require_numeric_values(x) == 0, x)


def _apply_logical_and(left: Vector, right: Vector) -> Vector:
    """Evaluate `left` & `right` in three-valued logic: FALSE & NA is FALSE."""
    validate_operand_lengths(left, right)
    both = _make_logical_propagating_na(np.array(True), left, right)
    false = (require_numeric_values(left) == 0) | (require_numeric_values(right) == 0)
    return replace(both, values=np.where(false, 0.0, both.values))


def _apply_logical_or(left: Vector, right: Vector) -> Vector:
    return _apply_logical_not(
        _apply_logical_and(_apply_logical_not(left), _apply_logical_not(right))
    )


def _add_or_subtract(ufunc: Callable[..., Array], *operands: Vector) -> Vector:
    """Apply unary or binary + or −. The result is a date if exactly one operand is a date."""
    result = _apply_elementwise(ufunc, *[ZERO, *operands][-2:])
    date_count = sum(x.kind is VectorKind.DATE for x in operands)
    return replace(result, kind=VectorKind.DATE) if date_count == 1 else result


def _make_range_vector(first: Vector, last: Vector) -> Vector:
    if first.is_column or last.is_column:
        raise InputError("joins columns with a colon, which R does only between terms")
    start, stop = parse_number_argument(first, ":"), parse_number_argument(last, ":")
    if abs(stop - start) > MAX_RANGE_LENGTH:
        raise InputError(f"lists over {MAX_RANGE_LENGTH:,} numbers, which is the limit")
    return make_constant_vector(
        start + np.sign(stop - start) * np.arange(int(abs(stop - start) + 1e-10) + 1)
    )


def _concatenate_constants(*values: Vector) -> Vector:
    if any(x.is_column for x in values):
        raise InputError("takes constants, not columns")
    vectors = _convert_to_common_levels(*values) if any(x.has_levels for x in values) else values
    kind = vectors[0].kind if len({x.kind for x in vectors}) == 1 else VectorKind.NUMBER
    return replace(vectors[0], kind=kind, values=np.hstack([x.values for x in vectors]))


def _select_by_condition(test: Vector, yes: Vector, no: Vector) -> Vector:
    """Return `yes` where `test` is true and `no` where it is false, as R's ifelse()."""
    validate_operand_lengths(test, yes, no)
    if not test.is_column and (yes.is_column or no.is_column):
        raise InputError("needs a test with a value for each row")
    kinds = {x.kind for x in (yes, no) if not np.isnan(x.values).all()} or {VectorKind.LOGICAL}
    if kinds == {VectorKind.TEXT}:
        yes, no = _convert_to_common_levels(yes, no)
    elif kinds & {VectorKind.TEXT, VectorKind.FACTOR, VectorKind.MATRIX}:
        raise InputError("chooses between numbers, or between texts; as.character() gives text")
    selected = np.where(require_numeric_values(test) == 0, no.values, yes.values)
    kind = kinds.pop() if kinds in ({VectorKind.TEXT}, {VectorKind.LOGICAL}) else VectorKind.NUMBER
    return Vector(
        kind, np.where(np.isnan(test.values), np.nan, selected), yes.levels, test.is_column
    )


def _compute_logarithm(x: Vector, base: Vector | None = None) -> Vector:
    if base is None:
        return _apply_elementwise(np.log, x)
    exact = {2.0: np.log2, 10.0: np.log10}.get(parse_number_argument(base, "base"))
    return _apply_elementwise(exact or (lambda values: np.log(values) / np.log(base.values)), x)


def _round_to_digits(x: Vector, digits: Vector = ZERO) -> Vector:
    """Round `x` to the nearer candidate double, with ties to even, as in R 4: 0.15 gives 0.1."""
    values = require_numeric_values(x)
    scale_factor = 10.0 ** round(min(parse_number_argument(digits, "digits"), 15))
    floor = np.floor(values * scale_factor)
    down, up = floor / scale_factor, np.ceil(values * scale_factor) / scale_factor
    below, above = values - down, up - values
    return make_vector_shaped_like_operands(
        VectorKind.NUMBER,
        np.where((below < above) | (below == above) & (floor % 2 == 0), down, up),
        x,
    )


def _make_extremum_function(nan_propagating: Any, nan_skipping: Any) -> FormulaFunction:
    def compute_extremum(*values: Vector, na_rm: Vector = FALSE) -> Vector:
        pairwise = nan_skipping if parse_logical_argument(na_rm, "na.rm") else nan_propagating
        return _apply_elementwise(lambda *arrays: reduce(pairwise, arrays), *values)

    return compute_extremum


def _get_training_values_checking_na(x: Vector, na_rm: Vector) -> Array:
    if not parse_logical_argument(na_rm, "na.rm") and np.isnan(x.values).any():
        raise InputError("is NA, since a value is missing; add na.rm = TRUE")
    return require_finite_training_values(x)


def _wrap_summary_statistic(statistic: Callable[[Array], Any]) -> FormulaFunction:
    def compute_statistic(x: Vector, *, na_rm: Vector = FALSE) -> Vector:
        return make_constant_vector(statistic(_get_training_values_checking_na(x, na_rm)))

    return compute_statistic


def _compute_sample_variance(values: Array) -> float:
    return ((values - values.mean()) ** 2).sum() / np.float64(len(values) - 1)


def _compute_quantiles(
    x: Vector, probs: Vector = QUARTILE_PROBABILITIES, na_rm: Vector = FALSE
) -> Vector:
    probabilities = parse_number_list_argument(probs, "probs")
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise InputError("probs must lie between 0 and 1")
    ordered = np.sort(_get_training_values_checking_na(x, na_rm))
    ranks = 1 + (len(ordered) - 1) * probabilities  # as in R, so that ties agree
    low, high = ordered[np.floor(ranks).astype(int) - 1], ordered[np.ceil(ranks).astype(int) - 1]
    return make_constant_vector(
        np.where(low == high, low, (1 - ranks % 1) * low + ranks % 1 * high)
    )


def _centre_and_scale(x: Vector, center: Vector = TRUE, scale: Vector = TRUE) -> Vector:
    """Return (`x` − `center`) / `scale`, by default with the mean and the sample SD.

    If `scale` is TRUE, it is the root mean square of `x` − `center`, with divisor n − 1.
    """
    observed, shift, scale_factor = require_finite_training_values(x), 0.0, 1.0
    if center.kind is not VectorKind.LOGICAL:
        shift = parse_number_argument(center, "center")
    elif parse_logical_argument(center, "center"):
        shift = observed.mean()
    if scale.kind is not VectorKind.LOGICAL:
        scale_factor = parse_number_argument(scale, "scale")
    elif parse_logical_argument(scale, "scale"):
        scale_factor = np.sqrt(((observed - shift) ** 2).sum() / max(1, len(observed) - 1))
    return make_vector_shaped_like_operands(VectorKind.NUMBER, (x.values - shift) / scale_factor, x)


def _compute_missing_indicator(x: Vector) -> Vector:
    return make_vector_shaped_like_operands(
        VectorKind.LOGICAL, np.isnan(x.values if x.has_levels else require_numeric_values(x)), x
    )


_ARITHMETIC_UFUNCS = {
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARISON_UFUNCS = {
    "==": np.equal, "!=": np.not_equal, "<": np.less, ">": np.greater,
    "<=": np.less_equal, ">=": np.greater_equal,
}  # fmt: skip
OPERATORS: dict[str, FormulaFunction] = {
    "+": partial(_add_or_subtract, np.add),
    "-": partial(_add_or_subtract, np.subtract),
    **{
        operator: partial(_apply_elementwise, function)
        for operator, function in _ARITHMETIC_UFUNCS.items()
    },
    **{operator: partial(_apply_comparison, test) for operator, test in _COMPARISON_UFUNCS.items()},
    "%in%": _evaluate_in_operator,
    "!": _apply_logical_not,
    "&": _apply_logical_and,
    "|": _apply_logical_or,
    ":": _make_range_vector,
}

_NUMPY_FUNCTION_NAMES = (
    "abs sqrt exp expm1 log2 log10 log1p sign floor trunc sin cos tan sinh cosh tanh"
)
FUNCTIONS: dict[str, FormulaFunction] = {
    "I": lambda x: x,
    "c": _concatenate_constants,
    **{name: _wrap_unary_function(getattr(np, name)) for name in _NUMPY_FUNCTION_NAMES.split()},
    **{
        f"a{name}": _wrap_unary_function(getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh")
    },
    "ceiling": _wrap_unary_function(np.ceil),
    "plogis": lambda q: _apply_elementwise(lambda x: 1 / (1 + np.exp(-x)), q),
    "qlogis": lambda p: _apply_elementwise(lambda x: np.log(x / (1 - x)), p),
    "log": _compute_logarithm,
    "round": _round_to_digits,
    "pmin": _make_extremum_function(np.minimum, np.fmin),
    "pmax": _make_extremum_function(np.maximum, np.fmax),
    "ifelse": _select_by_condition,
    "is.na": _compute_missing_indicator,
    **{
        name: _wrap_summary_statistic(getattr(np, name))
        for name in ("mean", "median", "min", "max", "sum")
    },
    "var": _wrap_summary_statistic(_compute_sample_variance),
    "sd": _wrap_summary_statistic(lambda values: np.sqrt(_compute_sample_variance(values))),
    "quantile": _compute_quantiles,
    "scale": _centre_and_scale,
    "poly": bases.build_polynomial_basis,
    "bs": bases.build_b_spline_basis,
    "ns": bases.build_natural_spline_basis,
    "factor": factors.make_factor,
    "as.factor": factors.coerce_to_factor,
    "ordered": factors.make_ordered_factor,
    "relevel": factors.set_reference_level,
    "C": factors.set_contrast,
    "cut": factors.bin_into_intervals,
    "interaction": factors.make_interaction_factor,
    "as.character": factors.coerce_to_text,
    "as.numeric": factors.coerce_to_numeric,
    "as.integer": lambda x: _apply_elementwise(np.trunc, factors.coerce_to_numeric(x)),
    "as.logical": lambda x: _apply_logical_not(_apply_logical_not(x)),
    "as.Date": coerce_to_date,
}
# These functions receive a column's verbatim labels, and the others its parsed values.
LABEL_FUNCTION_NAMES = (
    "factor",
    "as.factor",
    "ordered",
    "relevel",
    "C",
    "interaction",
    "as.character",
)

_get_signature_parameters = cache(
    lambda function: list(inspect.signature(function).parameters.values())
)


def match_variadic_and_named_arguments(
    call: SyntaxNode,
) -> tuple[list[SyntaxNode], dict[str, SyntaxNode]]:
    """Match the arguments of `call` to parameters as R does: by name, then by position.

    Return the variadic arguments, and the other arguments by Python parameter name.
    """
    if call.kind != "call":
        return list(call.arguments), {}
    if call.token not in FUNCTIONS:
        raise InputError(
            f"has the unknown function {call.token}; {suggest_allowed_names(call.token, FUNCTIONS)}"
        )
    parameters = _get_signature_parameters(FUNCTIONS[call.token])
    allowed = {p.name.replace("_", "."): p for p in parameters if p.kind != p.VAR_POSITIONAL}
    is_variadic = len(allowed) < len(parameters)
    usage = f"{call.token} takes {'…, ' if is_variadic else ''}{', '.join(allowed)}"
    named: dict[str, SyntaxNode] = {}
    positional = [node for key, node in zip(call.keywords, call.arguments, strict=True) if not key]
    for key, node in zip(call.keywords, call.arguments, strict=True):
        if key and (key not in allowed or allowed[key].name in named):
            raise InputError(f"cannot read {call}: {key} is unknown or repeated; {usage}")
        if key:
            named[allowed[key].name] = node
    for parameter in allowed.values():
        if positional and parameter.kind != parameter.KEYWORD_ONLY and parameter.name not in named:
            named[parameter.name] = positional.pop(0)
    missing = [p for p in allowed.values() if p.default is p.empty and p.name not in named]
    if missing or bool(positional) != is_variadic:
        raise InputError(f"cannot read {call}: {usage}; give options by name")
    if "contr" in named:  # C(a, contr.sum) names a function, not a column
        named["contr"] = SyntaxNode("text", named["contr"].token, named["contr"].code)
    return positional, named


def validate_and_list_variable_names(node: SyntaxNode) -> list[str]:
    """Return the names used under `node`. Reject unsupported functions and operators."""
    if node.is_call("offset", "ar1", "spatial", "cbind"):
        raise InputError(f"has {node} inside an expression; such a term is added on its own")
    if node.kind == "sign" and node.token not in OPERATORS:
        raise InputError(
            f"cannot read {node}; inside a term the operators are {' '.join(OPERATORS)}"
        )
    names = [node.token] if node.kind == "name" else []
    positional, named = match_variadic_and_named_arguments(node)
    for argument in [*positional, *named.values()]:
        names += validate_and_list_variable_names(argument)
    return names
