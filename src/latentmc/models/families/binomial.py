"""y successes in `size` trials of probability F(η): value = y·log F(η) + (size − y)·log F(−η).

F is the logistic or the normal distribution function.
"""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from scipy.special import betainc, expit, gammaln, ndtr

from latentmc.models.families.base import MAX_RESPONSE_COUNT, Family, Response, RowTermsKernel
from latentmc.numerics import Array
from latentmc.numerics.elementary import LOG_SQRT_2PI, fast_exp, fast_log, fast_log1p, mills_ratio
from latentmc.numerics.kernels import kernel
lazy from latentmc.data.formula.frame import ModelFrame
lazy from latentmc.data.formula.syntax import SyntaxNode

# The rounding error allowed in a proportion: 0.33 of 3 trials, or any value to three decimals.
COUNT_ROUNDING_TOLERANCE, PROPORTION_ROUNDING_TOLERANCE = 0.11, 5.1e-4


@kernel
def fill_logit_loglik_slope_curvature(
    count: int, y: Array, size: Array, eta: Array, value: Array, slope: Array, curvature: Array
) -> None:
    for i in range(count):
        odds = fast_exp(-abs(eta[i]))
        modal_probability = 1 / (1 + odds)
        value[i] = y[i] * eta[i] - size[i] * (max(eta[i], 0.0) + fast_log1p(odds))
        slope[i] = y[i] - size[i] * modal_probability * (1.0 if eta[i] > 0 else odds)
        curvature[i] = size[i] * odds * modal_probability * modal_probability


@kernel
def _fill_probit_loglik_slope_curvature(
    count: int, y: Array, size: Array, eta: Array, value: Array, slope: Array, curvature: Array
) -> None:
    for i in range(count):
        x = abs(eta[i])
        sign = 1.0 if eta[i] > 0 else -1.0
        modal_count = (
            y[i] if eta[i] > 0 else size[i] - y[i]
        )  # trials with the more probable outcome
        other_count = size[i] - modal_count
        log_density = -0.5 * x * x - LOG_SQRT_2PI
        ratio = mills_ratio(x)
        density = fast_exp(log_density)
        cdf = 1 - density * ratio
        a, b = density / cdf, 1 / ratio  # the inverse Mills ratios φ(x)/Φ(x) and φ(x)/Φ(−x)
        value[i] = modal_count * fast_log(cdf) + other_count * (log_density + fast_log(ratio))
        slope[i] = sign * (modal_count * a - other_count * b)
        curvature[i] = modal_count * a * (a + x) + other_count * b * max(b - x, 0.0)


class BernoulliFamily(Family):
    link: Literal["logit", "probit"] = "logit"
    extreme_response_label: ClassVar[str] = "successes or failures"

    @property
    def row_terms(self) -> RowTermsKernel:
        return (
            fill_logit_loglik_slope_curvature
            if self.link == "logit"
            else _fill_probit_loglik_slope_curvature
        )

    @property
    def initial_effect_sd(self) -> float:
        return 1.0 if self.link == "logit" else super().initial_effect_sd

    def mean(self, eta: Array, parameters: Array) -> Array:
        return expit(eta) if self.link == "logit" else ndtr(eta)

    def response(self, y: Array, trials: Array, offset: Array) -> Response:
        constant = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
        return Response(self, y, trials, offset, constant)

    def read(self, frame: ModelFrame, parts: Sequence[SyntaxNode]) -> tuple[Array, Array]:
        if len(parts) > 1:
            return super().read(frame, parts)
        node, table = parts[0], frame.table
        hint = "; for counts write cbind(successes, failures), and give a proportion its `weights`"
        if node.kind == "name":
            y = table.get_binary_values(node.token, hint)
        elif (vector := frame.get_typed_vector(node)).has_levels:
            y = table.encode_success_indicator(str(node), vector)
        else:
            y = frame.get_numeric_values(node)
            table.raise_if_any_row_invalid(
                str(node), (y != 0) & (y != 1), f"is not 0 or 1{hint}", y
            )
        return y, np.ones(len(y))

    def simulate(
        self, eta: Array, trials: Array, parameters: Array, rng: np.random.Generator
    ) -> Array:
        return rng.binomial(trials.astype(int), self.mean(eta, parameters)).astype(float)

    def compute_cdf(self, y: Array, eta: Array, trials: Array, parameters: Array) -> Array:
        cdf = betainc((trials - y).clip(1), y.clip(0) + 1, self.mean(-eta, parameters))
        return np.where(y < 0, 0, np.where(y < trials, cdf, 1))

    def has_confounded_row_effects(self, trials: Array) -> bool:
        return bool(trials.max() == 1)


class BinomialFamily(BernoulliFamily):
    def read(self, frame: ModelFrame, parts: Sequence[SyntaxNode]) -> tuple[Array, Array]:
        if len(parts) == 1:
            return super().read(frame, parts)
        y, failures = (self.counts(frame, part) for part in parts)
        reason = f"trials exceed the limit of {MAX_RESPONSE_COUNT:.0e}"
        frame.table.raise_if_any_row_invalid(
            str(parts[0]), y + failures > MAX_RESPONSE_COUNT, reason, y + failures
        )
        return y, y + failures

    def read_proportions_as_successes_and_trials(
        self, frame: ModelFrame, response: SyntaxNode, weights: SyntaxNode
    ) -> tuple[Array, Array]:
        """Return the successes and trials, allowing for rounding of the stored proportions."""
        proportions, trials = frame.get_numeric_values(response), self.counts(frame, weights)
        raise_for_rows = partial(
            frame.table.raise_if_any_row_invalid, str(response), values=proportions
        )
        raise_for_rows(
            (proportions < 0) | (proportions > 1),
            "is not a proportion; for counts write cbind(successes, failures)",
        )
        y = np.round(proportions * trials)
        tolerance = np.maximum(COUNT_ROUNDING_TOLERANCE, PROPORTION_ROUNDING_TOLERANCE * trials)
        raise_for_rows(
            np.abs(y - proportions * trials) > tolerance, f"times {weights} is not a whole number"
        )
        return y, trials

    def get_simulated_trial_count(self, trials: int) -> int:
        return trials
