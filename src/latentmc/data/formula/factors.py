"""R's functions that create and convert factors."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from latentmc.data.formula.arguments import (
    FALSE,
    TRUE,
    make_vector_shaped_like_operands,
    parse_integer_argument,
    parse_label_list_argument,
    parse_logical_argument,
    parse_number_list_argument,
    require_finite_training_values,
    require_numeric_values,
)
from latentmc.data.vector import Vector, VectorKind, sort_unique_labels
from latentmc.settings.errors import InputError, suggest_allowed_names

CONTRAST_NAMES = ("treatment", "sum", "helmert", "poly", "SAS")


def _validate_requested_levels(requested: list[str], x: Vector) -> None:
    if len(set(requested)) < len(requested):
        raise InputError("names a level twice")
    if not set(requested) & set(x.levels):
        raise InputError(
            f"has no level '{requested[0]}'; {suggest_allowed_names(requested[0], x.levels[:20])}"
        )


def make_factor(
    x: Vector, levels: Vector | None = None, labels: Vector | None = None, *,
    ordered: Vector | None = None,
) -> Vector:  # fmt: skip
    """Return `x` as a factor with `levels`, renamed to `labels`, as R's factor()."""
    if x.kind is VectorKind.MATRIX:
        raise InputError(f"has {x.kind}")
    result = x.to_factor()
    if levels:
        _validate_requested_levels(requested := parse_label_list_argument(levels, "levels"), result)
        result = result.recode_to_levels(requested)
    elif x.is_column:
        result = result.select_rows_and_drop_levels(np.ones(len(x.values), dtype=bool))
    if labels:
        names = parse_label_list_argument(labels, "labels")
        if len(names) != len(result.levels):
            raise InputError(f"has {len(names)} labels for {len(result.levels)} levels")
        result = replace(result, levels=names).recode_to_levels(list(dict.fromkeys(names)))
    is_ordered = parse_logical_argument(ordered, "ordered") if ordered else x.contrast == "poly"
    return replace(result, contrast="poly" if is_ordered else "treatment")


def coerce_to_factor(x: Vector) -> Vector:
    return x if x.kind is VectorKind.FACTOR else make_factor(x)


def make_ordered_factor(
    x: Vector, levels: Vector | None = None, labels: Vector | None = None
) -> Vector:
    return make_factor(x, levels, labels, ordered=TRUE)


def set_reference_level(x: Vector, ref: Vector) -> Vector:
    """Move the level `ref`, a label or a 1-based index, to the front, as R's relevel()."""
    x = coerce_to_factor(x)
    if ref.has_levels:
        _validate_requested_levels(reference := parse_label_list_argument(ref, "ref")[:1], x)
    elif not (reference := list(x.levels[parse_integer_argument(ref, "ref") - 1 :][:1])):
        raise InputError(f"has {len(x.levels)} levels; put a label in quotes")
    return x.recode_to_levels(reference + [level for level in x.levels if level not in reference])


def set_contrast(object: Vector, contr: Vector | None = None) -> Vector:
    """Return `object` as a factor that is coded by the contrast `contr`, as R's C()."""
    contrast = (
        parse_label_list_argument(contr, "contr")[0].removeprefix("contr.")
        if contr
        else object.contrast
    )
    if contrast not in CONTRAST_NAMES:
        raise InputError(f"has no such contrast; {suggest_allowed_names(contrast, CONTRAST_NAMES)}")
    return replace(coerce_to_factor(object), contrast=contrast)


def bin_into_intervals(
    x: Vector, breaks: Vector, labels: Vector | None = None, include_lowest: Vector = FALSE,
    right: Vector = TRUE,
) -> Vector:  # fmt: skip
    """Return the interval of each value of `x`, as R's cut(). A scalar `breaks` is their count."""
    values, edges = require_numeric_values(x), np.sort(parse_number_list_argument(breaks, "breaks"))
    if len(edges) == 1:
        low, high = np.quantile(require_finite_training_values(x), [0, 1])
        edges = np.linspace(low, high, parse_integer_argument(breaks, "breaks", 2) + 1)
        edges[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
    if len(np.unique(edges)) < len(edges):
        raise InputError("has breaks that are not all different")
    closed_right = parse_logical_argument(right, "right")
    codes = np.searchsorted(edges, values, "left" if closed_right else "right") - 1.0
    for digits in range(3, 18):  # the minimum precision that distinguishes the breaks
        edge_labels = [
            {np.inf: " Inf", -np.inf: "-Inf"}.get(e, f"{e + 0:.{digits}g}") for e in edges
        ]
        if len(set(edge_labels)) == len(edges):
            break
    names = [f"({a},{b}]" if closed_right else f"[{a},{b})" for a, b in pairwise(edge_labels)]
    if parse_logical_argument(include_lowest, "include.lowest") and closed_right:
        codes[values == edges[0]] = 0
        names[0] = f"[{names[0][1:]}"
    elif parse_logical_argument(include_lowest, "include.lowest"):
        codes[values == edges[-1]] = len(names) - 1
        names[-1] = f"{names[-1][:-1]}]"
    codes[(codes < 0) | (codes >= len(names)) | np.isnan(values)] = np.nan
    if labels and labels.kind is VectorKind.LOGICAL:
        return make_vector_shaped_like_operands(VectorKind.NUMBER, codes + 1, x)
    intervals = Vector(VectorKind.FACTOR, codes, names, x.is_column)
    all_levels = Vector(
        VectorKind.FACTOR, np.arange(len(names), dtype=float), names, is_column=False
    )
    return make_factor(intervals, all_levels, labels)


def make_interaction_factor(*factors: Vector) -> Vector:
    """Return a factor of the observed combinations of `factors`, the first varying fastest."""
    if not all(x.is_column for x in factors):
        raise InputError("needs columns")
    result, *others = map(make_factor, factors)
    for other in others:
        count = len(result.levels)
        pairs = result.values + count * other.values
        observed = np.unique(pairs[~np.isnan(pairs)]).astype(int).tolist()
        names = [f"{result.levels[i % count]}.{other.levels[i // count]}" for i in observed]
        if len(set(names)) < len(names):
            raise InputError("gives two combinations one name; write a:b")
        result = replace(
            make_vector_shaped_like_operands(VectorKind.NUMBER, pairs, other).to_factor(),
            levels=names,
        )
    return result


def coerce_to_text(x: Vector) -> Vector:
    text = coerce_to_factor(x)
    return Vector(VectorKind.TEXT, text.values, text.levels, x.is_column).recode_to_levels(
        sort_unique_labels(text.levels)
    )


def coerce_to_numeric(x: Vector) -> Vector:
    """Return `x` as numbers. As in R, a factor gives its 1-based codes and not its labels."""
    if x.kind is VectorKind.FACTOR:
        return make_vector_shaped_like_operands(VectorKind.NUMBER, x.values + 1, x)
    if x.kind is not VectorKind.TEXT:
        return make_vector_shaped_like_operands(VectorKind.NUMBER, require_numeric_values(x), x)
    try:
        return make_vector_shaped_like_operands(
            VectorKind.NUMBER,
            x.expand_level_values_to_rows([float(level) for level in x.levels]),
            x,
        )
    except ValueError:
        raise InputError("has text; as.numeric(factor(…)) numbers the levels") from None
