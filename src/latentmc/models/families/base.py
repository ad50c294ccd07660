"""The interface that a response family implements.

A family splits a row's log density into two terms:

    log p(y | η) = value(y, size, η) + constant

`row_terms` computes the value and its two derivatives in η, for many rows at once. `size` is one
auxiliary number per row, such as the trial count or a precision. The constant is free of η. A
family with parameters, such as a residual sd, applies them to `size` and `constant` in `at`.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from latentmc.numerics import Array
from latentmc.settings.errors import InputError
from latentmc.settings.options import Component
lazy from latentmc.data.formula.frame import ModelFrame  # planning does not load pandas
lazy from latentmc.data.formula.syntax import SyntaxNode

MAX_RESPONSE_COUNT = 1e9  # above this, rounding error dominates the standard errors

# (count, y, size, eta, value, slope, curvature): fills the first `count` entries of the last three.
# The curvature is minus the second derivative, and may not be negative.
RowTermsKernel = Callable[[int, Array, Array, Array, Array, Array, Array], None]


@dataclass(frozen=True)
class Response:
    """The rows of a response, in the form that its family's kernel takes."""

    family: Family
    y: Array
    size: Array
    offset: Array
    constant: Array

    def reorder_rows(self, order: Array) -> Self:
        return type(self)(
            self.family, self.y[order], self.size[order], self.offset[order], self.constant[order]
        )

    def compute_row_terms(self, eta: Array) -> tuple[Array, Array, Array]:
        """Return each row's value, slope and curvature (minus the second derivative) at `eta`."""
        value, slope, curvature = np.empty((3, len(eta)))
        self.family.row_terms(len(eta), self.y, self.size, eta, value, slope, curvature)
        return value, slope, curvature


class Family(Component):
    """The base class of response families; docs/reference.md lists its members."""

    # The family's positive parameters and their starting values. The working scale is the log.
    parameters: ClassVar[dict[str, float]] = {}
    # Whether y is η plus normal noise, so that the Laplace approximation is exact.
    is_gaussian: ClassVar[bool] = False
    # The responses that a separating covariate predicts, as named in the separation message.
    extreme_response_label: ClassVar[str] = "responses"
    # Whether the responses are integers, whose quantile residuals are randomised.
    is_discrete: ClassVar[bool] = True
    # The message for an infinite last parameter, if that is a boundary of the family.
    infinite_limit_message: ClassVar[str] = ""

    @property
    @abstractmethod
    def row_terms(self) -> RowTermsKernel:
        """The compiled `kernel` that computes the rows' terms; see `RowTermsKernel`."""

    @abstractmethod
    def response(self, y: Array, trials: Array, offset: Array) -> Response:
        """Build the `Response` from `y`, `trials` and `offset`, each with one entry per row."""

    @abstractmethod
    def simulate(
        self, eta: Array, trials: Array, parameters: Array, rng: np.random.Generator
    ) -> Array:
        """Draw a response for each `eta`, at the family's natural-scale `parameters`."""

    def mean(self, eta: Array, parameters: Array) -> Array:
        """Optional, for predictions: return E[y | `eta`] per trial, at the natural `parameters`."""
        raise InputError(f"the family {self} needs a method mean(eta, parameters) for predictions")

    def compute_cdf(self, y: Array, eta: Array, trials: Array, parameters: Array) -> Array | None:
        """Optional: return P(Y ≤ `y` | `eta`). If it is None, residuals use `simulate`."""
        return None

    def specialise_for_response(
        self, frame: ModelFrame, response_nodes: Sequence[SyntaxNode]
    ) -> Family:
        """Return the family for the response in `frame`, if its parameters depend on the data."""
        return self

    def build_reported_names_and_matrix(
        self, names: tuple[str, ...]
    ) -> tuple[tuple[str, ...], Array | None]:
        """Return the reported names, and the linear map to them from `names` (None: identity)."""
        return names, None

    def describe_separation(self, x: Array, y: Array, log_parameters: Array) -> str:
        """Return a message if the family's parameters diverge with the coefficients; else empty."""
        return ""

    def to_response_column(self, y: Array) -> Any:
        """Convert the responses `y` to a table column."""
        return y

    @property
    def working_start(self) -> Array:
        return self.to_working(np.array(list(self.parameters.values())))

    def to_working(self, values: Array) -> Array:
        if (values <= 0).any():
            raise InputError(f"{' and '.join(self.parameters)} must be positive")
        return np.log(values)

    def at(self, response: Response, log_parameters: Array) -> Response:
        """Return `response` at the family's parameters, whose logarithms are `log_parameters`."""
        return response

    def read(self, frame: ModelFrame, parts: Sequence[SyntaxNode]) -> tuple[Array, Array]:
        """Return y and the trial counts from `parts`, the left side of the formula in `frame`.

        `parts` has two nodes for `cbind(successes, failures)`, and otherwise one. Raise
        `InputError` for a response that is invalid for the family.
        """
        if len(parts) > 1:
            raise InputError("a response cbind(successes, failures) needs the family binomial")
        y = frame.get_numeric_values(parts[0])
        return y, np.ones(len(y))

    def counts(self, frame: ModelFrame, part: SyntaxNode) -> Array:
        """Return the values of `part` in `frame`. Raise `InputError` for invalid counts."""
        values = frame.table.require_nonnegative_integers(str(part), frame.get_numeric_values(part))
        reason = f"exceeds the limit of {MAX_RESPONSE_COUNT:.0e}"
        frame.table.raise_if_any_row_invalid(str(part), values > MAX_RESPONSE_COUNT, reason, values)
        return values

    def get_simulated_trial_count(self, trials: int) -> int:
        """Return the trial count of each simulated row, given the model's option `trials`."""
        return 1

    def compute_initial_linear_predictor(self, response: Response) -> Array:
        """Return a start for η plus the offset, from which Newton's method converges."""
        return np.zeros(len(response.y))

    @property
    def initial_effect_sd(self) -> float:
        """The starting value for the standard deviation of the sum of all random effects."""
        return 0.7

    def has_confounded_row_effects(self, trials: Array) -> bool:
        """Return whether a random effect per row is confounded with the family's noise."""
        return False
