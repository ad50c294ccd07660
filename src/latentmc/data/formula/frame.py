"""Evaluation of a formula's variables on the complete rows, as R's model.frame.

As in R, variables are evaluated before rows are dropped, so scale(x) uses every value of x.

For prediction, the training rows and the new rows are evaluated together, with every mean, knot and
basis computed from the training rows alone. A new row thus gets the same columns as an identical
training row.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from latentmc.data.column import normalise_unicode_and_strip
from latentmc.data.formula import functions
from latentmc.data.formula.arguments import make_constant_vector, restrict_to_training_rows
from latentmc.data.formula.syntax import SyntaxNode
from latentmc.data.formula.terms import (
    Formula,
    list_grouping_variables,
    list_non_grouping_variables,
)
from latentmc.data.table import DataTable
from latentmc.data.vector import Vector, VectorKind
from latentmc.numerics import Array
from latentmc.settings.errors import InputError, prefix_input_errors

EQUALITY_OPERATORS = ("==", "!=", "%in%")
MAX_LISTED_LEVELS = 12
MAX_EXACT_DIGITS = 15  # of a label that is read as a number


class ModelFrame:
    """The evaluated variables of a formula. Construction drops the incomplete rows of `table`."""

    def __init__(self, formula: Formula, table: DataTable, response: Sequence[SyntaxNode]) -> None:
        self.table, self._column_names = table, table.column_names
        spellings = {
            table.get_column_index(name): name for name in reversed(table.required_columns)
        }
        dot_columns = self._list_non_response_columns(response) if formula.has_dot else []
        aliases = {
            name: spellings.get(table.get_column_index(name), name)
            for name in [*table.required_columns, *dot_columns]
        }
        self.right_hand_side = right_side = formula.expand_right_hand_side(dot_columns, aliases)
        self._evaluate_and_drop_incomplete_rows(
            [
                *response,
                *list_non_grouping_variables(right_side),
                *list_grouping_variables(right_side),
            ]
        )

    def _evaluate_and_drop_incomplete_rows(self, variables: Sequence[SyntaxNode]) -> None:
        """Evaluate `variables`, drop rows with missing inputs, and reject non-finite results."""
        table = self.table
        table.drop_incomplete_rows(node.token for node in variables if node.kind == "name")
        with np.errstate(all="ignore"):
            self._computed_variables = {
                v: self._evaluate_as_column(v) for v in variables if v.kind != "name"
            }
        for node, vector in self._computed_variables.items():
            table.drop_missing_rows(
                str(node),
                _reduce_any_per_row(np.isnan(vector.values))
                & self._compute_missing_input_mask(node),
            )
        for node, vector in self._computed_variables.items():
            values = vector.values[table.row_mask]
            message = "is none of its levels" if vector.has_levels else "is not a finite number"
            row_values = values if values.ndim == 1 else values.sum(axis=1)
            table.raise_if_any_row_invalid(
                str(node), _reduce_any_per_row(~np.isfinite(values)), message, row_values
            )

    def _list_non_response_columns(self, response: Sequence[SyntaxNode]) -> list[str]:
        """Return the columns that `.` expands to: those that `response` does not use."""
        names = (
            name for node in response for name in functions.validate_and_list_variable_names(node)
        )
        used = {self.table.get_column_index(name) for name in names if self._is_column(name)}
        return [
            name for name in self._column_names if self.table.get_column_index(name) not in used
        ]

    def get_typed_vector(self, node: SyntaxNode) -> Vector:
        vector = (
            self.table.get_typed_vector(node.token)
            if node.kind == "name"
            else self._computed_variables[node]
        )
        return vector.select_rows_and_drop_levels(self.table.row_mask)

    def get_numeric_values(self, node: SyntaxNode) -> Array:
        if node.kind == "name":
            return self.table.get_numeric_values(node.token)
        if (vector := self.get_typed_vector(node)).has_levels or vector.kind is VectorKind.MATRIX:
            raise InputError(f"{node} gives {vector.kind}, where numbers are needed")
        return vector.values

    def get_grouping_factor(self, node: SyntaxNode) -> Vector:
        if node.kind == "name":
            return self.table.get_grouping_factor(node.token)
        with prefix_input_errors(str(node), " "):
            return functions.FUNCTIONS["factor"](self.get_typed_vector(node))

    def _evaluate_as_column(self, node: SyntaxNode) -> Vector:
        if not (vector := self._evaluate_node(node)).is_column:
            raise InputError(f"the formula has {node} where it needs a column")
        return vector

    def _is_column(self, name: str) -> bool:
        return name not in functions.NAMED_CONSTANTS or name in self._column_names

    def _compute_missing_input_mask(self, node: SyntaxNode) -> Array:
        """Return a mask of the rows where `node` may be NA. Other NAs, as log(−1), are errors."""
        missing = np.full(
            len(self.table.row_mask),
            any(descendant.code == "NA" for descendant in node.iter_nodes()),
        )
        for name in filter(self._is_column, functions.validate_and_list_variable_names(node)):
            missing |= self.table.get_column(name).missing_mask
        return missing

    def _evaluate_node(self, node: SyntaxNode, as_labels: bool = False) -> Vector:
        if node.kind == "number":
            return make_constant_vector(float(node.token))
        if node.kind == "text":
            return Vector(
                VectorKind.TEXT,
                np.array(0.0),
                [normalise_unicode_and_strip(node.token)],
                is_column=False,
            )
        if node.kind == "constant":
            return functions.LITERALS[node.token]
        if node.kind == "brackets":
            return self._evaluate_node(node.arguments[0], as_labels)
        if node.kind == "name":
            return self._resolve_name(node.token, as_labels)
        function = (functions.FUNCTIONS if node.kind == "call" else functions.OPERATORS)[node.token]
        positional, named = functions.match_variadic_and_named_arguments(node)
        as_labels = node.is_call(*functions.LABEL_FUNCTION_NAMES)
        operands = [
            self._evaluate_node(
                argument, as_labels or self._is_number_compared_with_text(argument, node)
            )
            for argument in positional
        ]
        options = {key: self._evaluate_node(argument, as_labels) for key, argument in named.items()}
        if node.is_operator(*EQUALITY_OPERATORS):
            self._add_absent_level_notes(node, *operands)
        with prefix_input_errors(str(node), " "):
            return function(*operands, **options)

    def _is_number_compared_with_text(self, operand: SyntaxNode, node: SyntaxNode) -> bool:
        """Return whether `node` compares the numeric column `operand` with text: id == "01"."""
        if not node.is_operator(*EQUALITY_OPERATORS) or operand.kind != "name":
            return False
        operands = (
            argument.arguments if argument.is_call("c") else [argument]
            for argument in node.arguments
        )
        has_text = any(element.kind == "text" for argument in operands for element in argument)
        return (
            has_text
            and self._is_column(operand.token)
            and self.table.get_column(operand.token).vector.kind is VectorKind.NUMBER
        )

    def _resolve_name(self, name: str, as_labels: bool) -> Vector:
        """Return the constant or the column called `name`, a column as a factor if `as_labels`."""
        if not self._is_column(name):
            return functions.NAMED_CONSTANTS[name]
        return (
            self.table.get_factor_for_all_rows(name)
            if as_labels
            else self.table.get_typed_vector(name)
        )

    def _add_absent_level_notes(self, node: SyntaxNode, left: Vector, right: Vector) -> None:
        if left.has_levels and right.has_levels and not right.is_column:
            for level in sorted(set(right.levels) - set(left.levels)):
                self.table.notes.append(f"in {node}, no row has the level '{level}'")


def _reduce_any_per_row(mask: Array) -> Array:
    return np.any(mask.reshape(len(mask), -1), axis=1)


class PredictionFrame(ModelFrame):
    """The `variables` of `training_frame`, evaluated on the new rows in `table`."""

    def __init__(
        self, training_frame: ModelFrame, table: DataTable, variables: Sequence[SyntaxNode]
    ) -> None:
        self.training_frame, self.table = training_frame, table
        self.right_hand_side, self._column_names = (
            training_frame.right_hand_side,
            training_frame._column_names,
        )
        self._training_row_count = len(training_frame.table.row_mask)
        with restrict_to_training_rows(self._training_row_count):
            self._evaluate_and_drop_incomplete_rows(variables)

    def _resolve_name(self, name: str, as_labels: bool) -> Vector:
        """Return the constant `name`, or the column's training rows followed by its new rows."""
        training = self.training_frame._resolve_name(name, as_labels)
        if not training.is_column:
            return training
        if training.has_levels:
            labels = self.table.get_factor_for_all_rows(name)
            levels = list(dict.fromkeys([*training.levels, *labels.levels]))
            training, new_values = (
                replace(training, levels=levels),
                labels.recode_to_levels(levels).values,
            )
        else:
            column = self.table.get_column(name)
            if not column.missing_mask.all() and (column.vector.kind is VectorKind.DATE) != (
                training.kind is VectorKind.DATE
            ):
                raise InputError(
                    f"has {column.vector.kind} in {name}, which was fitted as {training.kind}"
                )
            new_values = np.full(len(self.table.row_mask), np.nan)
            new_values[self.table.row_mask] = self.table.get_numeric_values(name)
        return replace(training, values=np.append(training.values, new_values))

    def _evaluate_as_column(self, node: SyntaxNode) -> Vector:
        vector = super()._evaluate_as_column(node)
        return replace(vector, values=vector.values[self._training_row_count :])

    def _evaluate_on_retained_rows(self, node: SyntaxNode) -> Vector:
        vector = (
            self._evaluate_as_column(node)
            if node.kind == "name"
            else self._computed_variables[node]
        )
        return replace(vector, values=vector.values[self.table.row_mask])

    def get_typed_vector(self, node: SyntaxNode) -> Vector:
        """Evaluate `node`. Reject a level absent from the fit, since it has no coefficient."""
        if not (vector := self._evaluate_on_retained_rows(node)).has_levels:
            return vector
        levels = self.training_frame.get_typed_vector(node).levels
        recoded, labels = (
            vector.recode_to_levels(levels),
            np.array(vector.levels, object)[vector.codes],
        )
        level_list = ", ".join(levels[:MAX_LISTED_LEVELS]) + ", …" * (
            len(levels) > MAX_LISTED_LEVELS
        )
        message = f"is none of the levels that were fitted: {level_list}"
        self.table.raise_if_any_row_invalid(str(node), np.isnan(recoded.values), message, labels)
        return recoded

    def get_numeric_values(self, node: SyntaxNode) -> Array:
        return (
            super().get_numeric_values(node)
            if node.kind == "name"
            else self._evaluate_on_retained_rows(node).values
        )

    def get_grouping_factor(self, node: SyntaxNode) -> Vector:
        """Return the groups of `node`. Reject a new label numerically equal to a fitted one."""
        if node.kind != "name":
            return self._evaluate_on_retained_rows(node).to_factor()
        labels = super().get_grouping_factor(node)
        fitted = pd.Series(self.training_frame.get_grouping_factor(node).levels)
        new = pd.Series(labels.levels).mask(lambda levels: levels.isin(fitted))
        numbers = pd.to_numeric(
            fitted[fitted.str.len() <= MAX_EXACT_DIGITS], errors="coerce"
        ).dropna()
        is_reformatted = pd.to_numeric(new, errors="coerce").isin(numbers).to_numpy()
        message = "is a fitted group in another spelling, such as 7 for 007; spell them alike"
        self.table.raise_if_any_row_invalid(node.token, is_reformatted[labels.codes], message)
        return labels
