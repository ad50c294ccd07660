"""The model matrix, by the rules of R's model.matrix (Chambers and Hastie, 1992, §2.4).

In a term, a factor is coded by contrasts if the rest of that term is part of an earlier term, and
otherwise by an indicator for each level. Without an intercept, the first factor has indicators.
Column names are R's, except that factor(dose) gives dose10, and not factor(dose)10.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from latentmc.data.formula.arguments import MAX_COLUMN_COUNT, validate_design_matrix_size
from latentmc.data.formula.frame import ModelFrame
from latentmc.data.formula.syntax import SyntaxNode
from latentmc.data.formula.terms import LinearPredictorTerms, unwrap_factor_call
from latentmc.data.vector import Vector, VectorKind
from latentmc.numerics import Array, ignore_overflow
from latentmc.progress import exclude_from_timing
from latentmc.settings.errors import InputError, prefix_input_errors

# The relative norm of a column's residual after projection on the preceding columns.
COLLINEARITY_TOLERANCE = 1e-9


class VariableCoding(NamedTuple):
    """The columns that code one variable in one term."""

    column_names: list[str]
    vector: Vector
    coding_matrix: Array | None = None  # (levels, columns), for a factor

    def get_column(self, index: int) -> Array:
        if self.coding_matrix is not None:
            return self.coding_matrix[self.vector.codes, index]
        return self.vector.values.reshape(len(self.vector.values), -1)[:, index]


def build_model_matrix_columns(
    predictor: LinearPredictorTerms, frame: ModelFrame, drop_aliased: bool = False
) -> dict[str, Array]:
    """Return the columns of `predictor` on the retained rows of `frame`, by coefficient name.

    With `drop_aliased`, interaction columns that are aliased because of an empty cell are dropped,
    and listed in the table's notes.
    """
    frame.table.notes += predictor.notes
    vectors = {
        node: _get_covariate_vector(node, frame) for term in predictor.terms for node in term
    }
    codings = _build_term_codings(predictor, vectors)
    with prefix_input_errors("the formula", " "):
        count = sum(math.prod(len(coding.column_names) for coding in term) for term in codings)
        validate_design_matrix_size(len(frame.table), predictor.has_intercept + count)

    columns = {"intercept": np.ones(len(frame.table))} if predictor.has_intercept else {}
    column_terms: list[tuple[SyntaxNode, ...]] = [()] * len(columns)
    for term, term_codings in zip(predictor.terms, codings, strict=True):
        # R's order, in which the first variable changes fastest.
        for indices in itertools.product(
            *(range(len(c.column_names)) for c in reversed(term_codings))
        ):
            pairs = list(zip(term_codings, reversed(indices), strict=True))
            name = ":".join(coding.column_names[index] for coding, index in pairs)
            if name in columns:
                raise InputError(f"two coefficients would be called {name}; rename a column")
            with ignore_overflow():
                columns[name] = np.prod(
                    [coding.get_column(index) for coding, index in pairs], axis=0
                )
                too_large = ~np.isfinite(columns[name] ** 2)
            frame.table.raise_if_any_row_invalid(name, too_large, "is too large", columns[name])
            column_terms.append(term)
    if drop_aliased and (
        aliased := _find_aliased_interaction_columns(columns, column_terms, vectors)
    ):
        frame.table.notes.append(
            f"dropped, as they are aliased with other columns: {', '.join(aliased)}"
        )
        return {name: column for name, column in columns.items() if name not in aliased}
    return columns


def _get_covariate_vector(node: SyntaxNode, frame: ModelFrame) -> Vector:
    vector = frame.get_typed_vector(node)
    if vector.kind is VectorKind.LOGICAL:
        return vector.to_factor()
    if vector.has_levels and not 1 < (count := len(vector.levels)) <= MAX_COLUMN_COUNT:
        raise InputError(
            f"the factor {unwrap_factor_call(node)} has {count:,} level{'s' * (count > 1)}; "
            f"as a fixed effect it may have 2 to {MAX_COLUMN_COUNT}"
        )
    return vector


def _build_term_codings(
    predictor: LinearPredictorTerms, vectors: dict[SyntaxNode, Vector]
) -> list[list[VariableCoding]]:
    """Return the coding of each variable in each term of `predictor`."""
    codings, earlier = [], [frozenset[SyntaxNode]()]
    has_constant = predictor.has_intercept  # whether the columns so far span the constant
    for term in predictor.terms:
        codings.append(list[VariableCoding]())
        for node in term:
            by_contrasts = any(set(term) - {node} <= other for other in earlier)
            if vectors[node].has_levels and not has_constant:
                by_contrasts, has_constant = False, True
            codings[-1].append(
                _build_variable_coding(str(unwrap_factor_call(node)), vectors[node], by_contrasts)
            )
        earlier.append(frozenset(term))
    return codings


def _build_variable_coding(prefix: str, vector: Vector, by_contrasts: bool) -> VariableCoding:
    suffixes, coding_matrix = list(vector.levels) or [""], None
    if vector.has_levels and by_contrasts:
        suffixes, coding_matrix = _build_contrast_suffixes_and_matrix(vector.contrast, suffixes)
    elif vector.has_levels:
        coding_matrix = np.eye(len(suffixes))
    return VariableCoding([prefix + suffix for suffix in suffixes], vector, coding_matrix)


def _build_contrast_suffixes_and_matrix(
    contrast: str, levels: list[str]
) -> tuple[list[str], Array]:
    """Return the column suffixes and the coding matrix, shape (levels, levels − 1)."""
    with exclude_from_timing():
        from formulaic.transforms.contrasts import ContrastsRegistry

    matrix = getattr(ContrastsRegistry, contrast)().get_coding_matrix(levels)
    numbered = [str(index) for index in range(1, len(levels))]
    return numbered if contrast in ("sum", "helmert") else list(matrix.columns), matrix.to_numpy()


def _find_aliased_interaction_columns(
    columns: dict[str, Array],
    column_terms: list[tuple[SyntaxNode, ...]],
    vectors: dict[SyntaxNode, Vector],
) -> list[str]:
    """Return the factor-interaction columns in the span of the preceding columns, as in lme4.

    `column_terms` has each column's term. A column that is collinear with another numeric variable
    is not returned, so that the caller reports the collinearity as an error.
    """
    numeric = [{node for node in term if not vectors[node].has_levels} for term in column_terms]
    droppable = [
        len(term) > max(1, len(nodes)) for term, nodes in zip(column_terms, numeric, strict=True)
    ]
    if not any(droppable):
        return []
    rows = np.array(list(columns.values()))
    gram = rows @ rows.T
    norms = np.maximum(np.sqrt(gram.diagonal()), 1e-100)
    if np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > COLLINEARITY_TOLERANCE:
        return []  # the eigenvalue test is much cheaper than the search below
    r_factor = np.linalg.qr(rows.T, mode="r")
    r_factor /= np.maximum(np.linalg.norm(r_factor, axis=0), 1e-300)
    retained: list[int] = []
    for index, column in enumerate(r_factor.T):
        weights = np.linalg.lstsq(r_factor[:, retained], column)[0]
        is_spanned = (
            np.linalg.norm(column - r_factor[:, retained] @ weights) < COLLINEARITY_TOLERANCE
        )
        involved = (
            other for other, weight in zip(retained, weights, strict=True) if abs(weight) > 1e-6
        )
        if not (
            droppable[index] and is_spanned and all(numeric[i] <= numeric[index] for i in involved)
        ):
            retained.append(index)
    return [name for index, name in enumerate(columns) if index not in retained]
