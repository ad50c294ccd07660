"""The value types of the grid axes n, s, phi and algorithm."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from latentmc.estimators import ALGORITHMS
from latentmc.estimators.base import Algorithm
from latentmc.pipeline.studies.external import ExternalEstimator, parse_external_estimator
from latentmc.settings.errors import InputError
from latentmc.settings.options import (
    Component,
    FiniteFloat,
    NamedFloats,
    Options,
    PositiveFloat,
    PositiveInt,
)

MAX_SAMPLE_SIZE = 10**7
MAX_DRAW_BUDGET = 1e300

NUMBER_ADAPTER, NAMED_NUMBERS_ADAPTER = TypeAdapter(FiniteFloat), TypeAdapter(NamedFloats)
_COUNT_ADAPTER = TypeAdapter(PositiveInt)

T = TypeVar("T")


class DrawBudget(Options):
    """The number of draws, s = times·n^power·exp(rate·n). A number alone is a constant budget.

    With `default`, s is NaN and each algorithm uses its default budget.
    """

    times: PositiveFloat = 1.0
    power: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    rate: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    default: bool = False

    def compute_draw_count(self, n: int) -> float:
        """Return s at sample size `n`, rounded to an integer of at least 1, or NaN by default."""
        if self.default:
            return math.nan
        log_s = math.log(self.times) + self.power * math.log(n) + self.rate * n
        if log_s > math.log(MAX_DRAW_BUDGET):
            raise InputError(
                f"requires 10^{log_s / math.log(10):.0f} draws at n = {n}; "
                f"the limit is {MAX_DRAW_BUDGET:.0e}"
            )
        return float(max(1, round(self.times * n**self.power * math.exp(self.rate * n))))

    def __str__(self) -> str:
        if self.default:
            return "default"
        factors = [f"n^{self.power:.12g}"] if self.power else []
        factors += [f"exp({self.rate:.12g} n)"] if self.rate else []
        return " ".join(
            factors if factors and self.times == 1 else [f"{self.times:.15g}", *factors]
        )


def _parse_draw_budget(value: Any) -> Any:
    if isinstance(value, Mapping | DrawBudget):
        return value
    if value == "default":
        return {"default": True}
    return {"times": _COUNT_ADAPTER.validate_python(value)}


def _parse_start_offset(value: Any) -> float | dict[str, float]:
    return (
        NAMED_NUMBERS_ADAPTER if isinstance(value, Mapping) else NUMBER_ADAPTER
    ).validate_python(value)


class StartSpec(Options):
    """A starting point, φ = origin + offset / n^power, on the natural scale."""

    origin: Literal["mle", "truth", "pilot", "fixed", "default", "sem", "bayes"] = Field(
        alias="from"
    )
    draws: Annotated[PositiveInt, Field(le=100_000)] = 100  # chain length for `sem` and `bayes`
    value: NamedFloats | None = None
    offset: Annotated[float | dict[str, float], PlainValidator(_parse_start_offset)] = 0.0
    power: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    label: str | None = None

    @model_validator(mode="after")
    def _validate_value_set_iff_fixed(self) -> Self:
        if (self.origin == "fixed") != (self.value is not None):
            raise ValueError("`value` is required with `from: fixed`, and not allowed otherwise")
        return self

    @property
    def is_replicate_specific(self) -> bool:
        """Whether the start is random, and drawn separately for each replicate."""
        return self.origin in ("pilot", "sem", "bayes")

    @property
    def origin_estimator(self) -> Algorithm | None:
        """The algorithm that estimates the origin from the same data, for `sem` and `bayes`."""
        name = {"sem": "sem", "bayes": "gibbs"}.get(self.origin)
        return ALGORITHMS.build(name) if name else None

    def iter_components(self) -> Iterator[Component]:
        return self.origin_estimator.iter_components() if self.origin_estimator else iter(())

    def __str__(self) -> str:
        if self.label:
            return self.label
        text = {"mle": "MLE", "fixed": _format_named_values(self.value or {})}.get(
            self.origin, self.origin
        )
        text += f"({self.draws} draws)" if "draws" in self.to_canonical_dict() else ""
        if isinstance(self.offset, dict):
            text += f" + {_format_named_values(self.offset)}"
        elif self.offset:
            text += f" {'-' if self.offset < 0 else '+'} {abs(self.offset):.12g}"
        return f"{text}/n^{self.power:.12g}" if self.offset and self.power else text


def _format_named_values(values: Mapping[str, float]) -> str:
    return "(" + ", ".join(f"{name}={value:.12g}" for name, value in sorted(values.items())) + ")"


def ensure_sequence(value: Any) -> Any:
    """Return `value` if it is a list or tuple, and otherwise `[value]`."""
    return value if isinstance(value, list | tuple) else [value]


def _parse_estimator(value: Any) -> Algorithm | ExternalEstimator:
    return parse_external_estimator(value) or ALGORITHMS.build(value)


def _deduplicate_axis_values[V](values: tuple[V, ...]) -> tuple[V, ...]:
    if not values:
        raise ValueError("needs at least one value")
    return tuple({repr(value): value for value in values}.values())


OneOrMany = Annotated[tuple[T, ...], BeforeValidator(ensure_sequence)]
AxisValues = Annotated[
    tuple[T, ...], BeforeValidator(ensure_sequence), AfterValidator(_deduplicate_axis_values)
]
SampleSize = Annotated[PositiveInt, Field(le=MAX_SAMPLE_SIZE)]
AnyBudget = Annotated[DrawBudget, BeforeValidator(_parse_draw_budget)]
AnyEstimator = Annotated[
    Algorithm | ExternalEstimator,
    PlainValidator(_parse_estimator, json_schema_input_type=str | dict[str, Any]),
]
