"""The design matrices and covariance terms of a formula, evaluated on a table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentmc.data.formula import syntax
from latentmc.data.formula.frame import ModelFrame
from latentmc.data.formula.matrix import build_model_matrix_columns
from latentmc.data.formula.syntax import SyntaxNode
from latentmc.data.formula.terms import Formula, StructuredTermSpec
from latentmc.data.table import DataTable
from latentmc.data.vector import MILLISECONDS_PER_DAY, Vector, VectorKind
from latentmc.models.families.base import Family
from latentmc.models.mixed.block_structure import BlockStructure
from latentmc.models.mixed.covariance import CovarianceTerm, GroupedTerm
from latentmc.models.mixed.fixed import FixedEffectsBasis, build_reported_names_and_matrix
from latentmc.models.mixed.structured import AR1Term, SpatialTerm
from latentmc.numerics import Array
from latentmc.settings.errors import InputError
lazy from latentmc.models.families.binomial import BinomialFamily

MAX_EFFECTS_PER_LEVEL = 8


def encode_interaction_codes_and_labels(
    factors: tuple[SyntaxNode, ...], frame: ModelFrame
) -> tuple[Array, pd.Index]:
    """Return each row's level index in the interaction of `factors`, and the level labels.

    If `factors` is empty, all rows have the same level.
    """
    constant = Vector(VectorKind.FACTOR, np.zeros(len(frame.table)), [""])
    first, *others = map(frame.get_grouping_factor, factors) if factors else [constant]
    codes, levels = first.codes, pd.Index(first.levels)
    for other in others:
        level_count = len(other.levels)
        pairs, codes = np.unique(codes * level_count + other.codes, return_inverse=True)
        levels = levels[pairs // level_count] + ":" + pd.Index(other.levels)[pairs % level_count]
    return codes, levels


def read_ar1_times_and_date_flag(term: StructuredTermSpec, frame: ModelFrame) -> tuple[Array, bool]:
    """Return the times of the ar1 `term`, and whether they are dates, counted in milliseconds."""
    (time,) = term.positions
    times = frame.get_numeric_values(time)
    is_date = frame.get_typed_vector(time).kind is VectorKind.DATE
    if is_date:
        times = np.round(times * MILLISECONDS_PER_DAY)
    frame.table.raise_if_any_row_invalid(
        str(time), times % 1 != 0, "is not a whole number or a date, which ar1 requires", times
    )
    return times, is_date


class DesignMatrices:
    """The parts of a model that do not depend on the response values.

    A study's design has no `response`, and may hold `copy_count` copies of the rows, each with
    separate groups and series.
    """

    def __init__(
        self, formula: Formula, table: DataTable, family: Family,
        response: Sequence[SyntaxNode] = (), copy_count: int = 1, weights: str | None = None,
    ) -> None:  # fmt: skip
        self.table, self.response_nodes, self.copy_count = table, response, copy_count
        self.weight_nodes = [syntax.make_name_node(weights)] if weights else []
        self.frame = frame = ModelFrame(formula, table, [*response, *self.weight_nodes])
        self.family = family = (
            family.specialise_for_response(frame, response) if response else family
        )
        fixed_columns = build_model_matrix_columns(
            frame.right_hand_side.fixed, frame, drop_aliased=True
        )
        self.basis = FixedEffectsBasis(
            self._repeat_columns_for_each_copy(fixed_columns), copy_count * len(table)
        )
        offset = sum(
            map(frame.get_numeric_values, frame.right_hand_side.offsets), np.zeros(len(table))
        )
        self.offset = np.tile(offset, copy_count)
        column_sets: dict[tuple[SyntaxNode, ...], list[dict[str, Array]]] = defaultdict(list)
        for term in frame.right_hand_side.random:
            columns = self._repeat_columns_for_each_copy(
                build_model_matrix_columns(term.effects, frame)
            )
            singletons = [{name: column} for name, column in columns.items()]
            column_sets[term.factors] += [columns] if term.is_correlated else singletons
        self.terms: list[CovarianceTerm] = [
            self._build_grouped_term(factors, columns) for factors, columns in column_sets.items()
        ]
        self.terms += map(self._build_structured_term, frame.right_hand_side.structured)
        self.formula_terms = dict(
            zip(self.terms, [*column_sets, *frame.right_hand_side.structured], strict=True)
        )
        self._validate_distinct_groupings()
        term_names = [name for term in self.terms for name in term.names]
        self.names = build_reported_names_and_matrix(self.basis, term_names, family)[0]
        if not self.names:
            raise InputError("the formula has no parameters to estimate")
        self.block_structure = BlockStructure(self.terms) if self.terms else None

    def _repeat_columns_for_each_copy(self, columns: dict[str, Array]) -> dict[str, Array]:
        return {name: np.tile(column, self.copy_count) for name, column in columns.items()}

    def _encode_replicated_codes_and_labels(
        self, factors: tuple[SyntaxNode, ...]
    ) -> tuple[Array, Any]:
        """Return the level indices and labels of `factors`, with separate levels in each copy."""
        codes, levels = encode_interaction_codes_and_labels(factors, self.frame)
        if self.copy_count == 1:
            return codes, levels if factors else None
        labels = [f"{level}_{copy + 1}" for copy in range(self.copy_count) for level in levels]
        return np.add.outer(len(levels) * np.arange(self.copy_count), codes).ravel(), pd.Index(
            labels
        )

    def _build_grouped_term(
        self, factors: tuple[SyntaxNode, ...], column_sets: list[dict[str, Array]]
    ) -> GroupedTerm:
        label = ":".join(map(str, factors))
        codes, levels = self._encode_replicated_codes_and_labels(factors)
        names = [name for columns in column_sets for name in columns]
        if len(levels) < 2:
            raise InputError(f"the factor {label} has one group; a random effect needs at least 2")
        if not 0 < len(names) <= MAX_EFFECTS_PER_LEVEL or len(set(names)) < len(names):
            raise InputError(
                f"{label} has the random effects ({', '.join(names)}); it may have 1 to "
                f"{MAX_EFFECTS_PER_LEVEL}, all distinct. Write a slope alone as (0 + x|{label})"
            )
        # The constructor raises for zero or collinear columns.
        FixedEffectsBasis(
            {name: column for subset in column_sets for name, column in subset.items()}, len(codes)
        )
        term = GroupedTerm(label, codes, levels, column_sets)
        if not term.is_identified():
            raise InputError(
                term.collinearity_warning
                or f"the variances of ({', '.join(names)}|{label}) are not identified, as when a "
                "covariate is constant within each group; drop that slope"
            )
        return term

    def _build_structured_term(self, spec: StructuredTermSpec) -> CovarianceTerm:
        label = str(spec.node).replace(" | ", "|")
        if spec.node.token == "spatial":
            if self.copy_count > 1:
                raise InputError(f"cannot be copied with {label}; n must be 1")
            return SpatialTerm(
                label, np.column_stack([*map(self.frame.get_numeric_values, spec.positions)])
            )
        times, is_date = read_ar1_times_and_date_flag(spec, self.frame)
        series, series_names = self._encode_replicated_codes_and_labels(spec.series)
        term = AR1Term(label, np.tile(times, self.copy_count), series, series_names, is_date)
        self.table.notes += term.notes
        return term

    def _validate_distinct_groupings(self) -> None:
        """Raise if two random intercepts group the rows identically, which confounds them."""
        seen: dict[bytes, CovarianceTerm] = {}
        for term in self.terms:
            if isinstance(term, GroupedTerm) and "intercept" in term.effect_names:
                first = seen.setdefault(pd.factorize(term.codes)[0].tobytes(), term)
                if first is not term:
                    raise InputError(
                        f"{first.label} and {term.label} define the same groups; drop one"
                    )

    def read_and_store_y_and_trials(self) -> tuple[Array, Array]:
        """Validate and return the table's response and trial counts."""
        if self.weight_nodes:
            assert isinstance(self.family, BinomialFamily)
            y, trials = self.family.read_proportions_as_successes_and_trials(
                self.frame, self.response_nodes[0], self.weight_nodes[0]
            )
        else:
            y, trials = self.family.read(self.frame, self.response_nodes)
        self.y, self.trials = y, trials
        has_trials = len(self.response_nodes) > 1 or self.weight_nodes
        if not y.any() or ((y == trials).all() if has_trials else np.ptp(y) == 0):
            raise InputError(f"the response {self.response_nodes[0]} is constant")
        for term in self.terms if self.family.has_confounded_row_effects(trials) else ():
            if isinstance(term, GroupedTerm) and len(term.levels) == len(y):
                raise InputError(
                    f"{term.label} has one level per row, so its effects are confounded with the "
                    f"noise of a {self.family.name} response"
                )
        return y, trials
