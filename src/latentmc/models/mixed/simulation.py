"""The covariates on which a study simulates a mixed model's response."""

from functools import cached_property
from typing import Any

import numpy as np

from latentmc.data.containers import MAX_ROW_COUNT
from latentmc.data.formula.syntax import SyntaxNode
from latentmc.data.formula.terms import (
    Formula,
    RightHandSide,
    list_grouping_variables,
    list_non_grouping_variables,
    list_referenced_columns,
)
from latentmc.data.table import DataTable
from latentmc.models.families.base import Family
from latentmc.models.mixed.design import DesignMatrices
from latentmc.models.mixed.glm import GLMProblem
from latentmc.models.mixed.problem import LatentGaussianProblem, build_formula_problem
from latentmc.numerics import Array
from latentmc.settings.errors import InputError


def _validate_max_row_count(row_count: int) -> None:
    if row_count > MAX_ROW_COUNT:
        raise InputError(f"would have over {MAX_ROW_COUNT:,} rows")


def build_design_covariates(design: str, n: int, size: int) -> dict[str, Array]:
    """Return the columns of the built-in `design`, as described in `MixedModel`."""
    _validate_max_row_count(n * {"groups": size, "crossed": 6 * size}.get(design, 1))
    if design == "series":
        return {"t": np.arange(1, n + 1), "x": np.arange(1, n + 1) / n}
    if design == "field":  # Roberts's additive recurrence, a low-discrepancy sequence
        x, y = np.outer([0.7548776662466927, 0.5698402909980532], np.arange(1, n + 1)) % 1
        return {"x": x, "y": y}
    if design == "groups":
        group, t = np.indices((n, size)).reshape(2, -1)
        return {"group": group, "t": t + 1, "x": (t + 1) / size}
    experiment, female, pairing = np.indices((n, size, min(6, size))).reshape(3, -1)
    male, offset = (female + pairing) % size, experiment * size
    cross = np.array(["RR", "RW", "WR", "WW"])[female % 2 * 2 + male % 2]
    return {"female": offset + female, "male": offset + male, "cross": cross}


def _find_trial_total_column(response: tuple[SyntaxNode, ...]) -> str | None:
    """Return `total` if `response` is cbind(successes, total - successes); otherwise None."""
    failures = response[-1].unbracketed
    if failures.is_operator("-") and failures.arguments[1:] == response[:1]:
        return failures.arguments[0].token if failures.arguments[0].kind == "name" else None
    return None


def find_grouping_only_columns(rhs: RightHandSide) -> set[str]:
    """Return the columns that `rhs` uses only for grouping, which are relabelled in each copy."""
    labels = {node.token for node in list_grouping_variables(rhs) if node.kind == "name"}
    return labels - set(list_referenced_columns(list_non_grouping_variables(rhs)))


class SimulationDesign:
    """The covariates in `source`, a file or a table, with methods to simulate a response.

    Binomial trial counts come from `source` if it has them, and otherwise equal `trials`.
    """

    def __init__(
        self, formula: Formula, family: Family, source: Any, trials: int,
        weights: str | None, copy_count: int = 1,
    ) -> None:  # fmt: skip
        self.weights_column = weights
        self.formula, self.family, self.copy_count = formula, family, copy_count
        self.table = table = DataTable.from_source(source, formula.predictor_columns)
        _validate_max_row_count(copy_count * len(table))
        trial_columns = self._find_columns_summing_to_trials()
        table.drop_incomplete_rows(trial_columns)
        self.matrices = DesignMatrices(formula, table, family, copy_count=copy_count)
        default_trials = np.full(len(table), float(family.get_simulated_trial_count(trials)))
        self.trials = np.tile(
            sum(map(table.require_nonnegative_integers, trial_columns))
            if trial_columns
            else default_trials,
            copy_count,
        )

    def _find_columns_summing_to_trials(self) -> list[str]:
        """Return the table's columns whose sum is each row's trial count, if it has them."""
        response = self.formula.response
        if len(response) == 1:
            return (
                [self.weights_column]
                if self.weights_column and self.table.has_column(self.weights_column)
                else []
            )
        total = _find_trial_total_column(response)
        names = (
            [total] if total else [node.token if node.kind == "name" else "" for node in response]
        )
        return names if all(name and self.table.has_column(name) for name in names) else []

    @cached_property
    def _template_problem(self) -> LatentGaussianProblem | GLMProblem:
        """A problem with an arbitrary response, used only to simulate."""
        return self.build_problem(np.arange(len(self.trials)) % 3 / 2)

    def build_problem(self, y: Array) -> LatentGaussianProblem | GLMProblem:
        return build_formula_problem(self.matrices, y, self.trials)

    def simulate_response(self, truth: Array, rng: np.random.Generator) -> Array:
        problem = self._template_problem
        theta = problem.to_working_allowing_boundary(truth)
        eta = self.matrices.offset + problem.simulate_linear_predictors(theta, rng)
        return self.family.simulate(
            eta, self.trials, problem.regression.compute_natural_family_parameters(theta), rng
        )

    @cached_property
    def _covariate_columns(self) -> dict[str, Any]:
        """The table's columns, replicated `copy_count` times, without the response columns."""
        table, labels = self.table, find_grouping_only_columns(self.matrices.frame.right_hand_side)
        formula_names = (name for name in reversed(self.formula.columns) if table.has_column(name))
        name_by_index = {table.get_column_index(name): name for name in formula_names}
        response_only = set(self.formula.response_columns) - set(self.formula.predictor_columns)
        rows, copies = (
            np.tile(np.arange(len(table)), self.copy_count),
            np.arange(self.copy_count) + 1,
        )
        columns = {"copy": copies.repeat(len(table))} if self.copy_count > 1 else {}
        for column_name in dict.fromkeys(table.column_names):
            name = name_by_index.get(table.get_column_index(column_name), column_name)
            if name in labels and self.copy_count > 1:
                row_labels = table.to_pandas_values(name, as_labels=True)
                columns[name] = np.array(
                    [f"{label}_{k}" for k in copies for label in row_labels], object
                )
            elif name not in response_only:
                columns[name] = table.to_pandas_values(name)[rows]
        return columns

    def to_columns(self, y: Array) -> dict[str, Any]:
        return self._covariate_columns | build_response_columns(
            self.formula, self.family.to_response_column(y), self.trials, self.weights_column
        )


def build_response_columns(
    formula: Formula, y: Any, trials: Array, weights: str | None
) -> dict[str, Any]:
    """Return `y` and `trials` as columns named after the response of `formula`.

    log(y) is inverted and factor(y) is unwrapped. Any other expression becomes the column name.
    """
    first = (response := formula.response)[0]
    if first.is_call("factor", "ordered", "as.factor"):
        first = first.arguments[0]
    if first.is_call("log") and len(first.arguments) == 1 and not weights:
        first, y = first.arguments[0], np.exp(y)
    if weights:
        return {str(first): y / trials.clip(1), weights: trials}
    if len(response) == 1:
        return {str(first): y} | ({"trials": trials} if (trials > 1).any() else {})
    total = _find_trial_total_column(response)
    return {str(first): y} | ({total: trials} if total else {str(response[1]): trials - y})
