"""The settings of a contrast: a claim about cells of a study, written under `claims`.

- source: Jank 3.1.2
  statement: Quasi-Monte Carlo gains a factor of ten or more
  column: variance
  of: {algorithm: independent}
  over: {algorithm: Sobol}
  above: 10
  control: {over: {algorithm: antithetic}}
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from latentmc.pipeline.studies.axes import OneOrMany
from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.settings.options import FiniteFloat, Options, PositiveFloat

# The columns of the table `comparison`.
ComparisonMeasure = Literal[
    "error", "median_error", "near", "closer", "covered", "variance", "variance_a_draw", "draws",
    "iterations", "ess_share",
]  # fmt: skip


class CellSelector(Options):
    """A subset of a cell's labels, as they appear in the tables."""

    model: str | None = None
    data: str | None = None
    n: FiniteFloat | None = None
    s: FiniteFloat | None = None
    s_rule: str | None = None
    phi: str | None = None
    algorithm: str | None = None
    axes: dict[str, int | float | str] = {}  # noqa: RUF012 - pydantic copies it

    @model_validator(mode="before")
    @classmethod
    def _nest_dotted_keys_under_axes(cls, options: Any) -> Any:
        """Move the labels of scenario axes, such as truth.sd, into the field `axes`."""
        if not isinstance(options, Mapping):
            return options
        axes = {key: value for key, value in options.items() if "." in str(key)}
        return {key: value for key, value in options.items() if key not in axes} | {"axes": axes}

    def to_canonical_dict(self, *, include_labels: bool = True) -> dict[str, Any]:
        fields = super().to_canonical_dict()
        return fields.pop("axes", {}) | fields

    def __or__(self, other: CellSelector) -> CellSelector:
        return CellSelector.model_validate(self.to_canonical_dict() | other.to_canonical_dict())

    def __str__(self) -> str:
        items = self.to_canonical_dict().items()
        return ", ".join(
            value if isinstance(value, str) else f"{key} = {value:,.10g}" for key, value in items
        )

    def is_match(self, cell: Mapping[str, Any]) -> bool:
        return all(cell.get(key) == value for key, value in self.to_canonical_dict().items())


class CellComparison(Options):
    """One cell, alone or compared with baseline cells. `among` has their common labels."""

    among: CellSelector = CellSelector()
    of: CellSelector = CellSelector()
    over: OneOrMany[CellSelector] = ()
    less: OneOrMany[CellSelector] = ()

    @property
    def baselines(self) -> tuple[CellSelector, ...]:
        return self.over or self.less

    def iter_selectors(self) -> Iterator[CellSelector]:
        """Yield the selector of the cell and then of each baseline, all merged with `among`."""
        return (self.among | selector for selector in (self.of, *self.baselines))

    def with_overrides(self, overrides: CellComparison) -> CellComparison:
        """Return a copy with `overrides.among` merged in, and its other set fields substituted."""
        fields = {key: value for key, value in overrides if key in overrides.to_canonical_dict()}
        return self.model_copy(update=fields | {"among": self.among | overrides.among})


class Contrast(CellComparison):
    """A claim that a measure, or its ratio or difference between cells, lies in a range."""

    source: str
    statement: str
    column: ComparisonMeasure
    above: FiniteFloat | None = None
    below: FiniteFloat | None = None
    equals: FiniteFloat | None = None
    margin: PositiveFloat | None = None  # a factor for a ratio, otherwise an absolute difference
    control: CellComparison
    optional: bool = False  # if true, a missing cell omits the claim instead of raising an error

    @model_validator(mode="after")
    def _validate_relation_and_control(self) -> Self:
        bounds = [bound for bound in (self.above, self.below, self.equals) if bound is not None]
        if len(bounds) != 1:
            raise ValueError("requires exactly one of `above`, `below` and `equals`")
        if (self.equals is None) != (self.margin is None):
            raise ValueError("`equals` needs a `margin`, which `above` and `below` do not accept")
        control = self.with_overrides(self.control)
        if control.over and control.less:
            raise ValueError("accepts `over` for a ratio or `less` for a difference, but not both")
        if bool(control.baselines) != bool(self.baselines) or control == self:
            raise ValueError("`control` must make the same kind of comparison in other cells")
        if self.over and (bounds[0] <= 0 or (self.margin or 2) <= 1):
            raise ValueError(
                "with `over`, the bound must be positive and `margin` a factor above 1"
            )
        return self

    def validate_selectors(self, cells: list[dict[str, Any]]) -> None:
        """Raise `InputError` unless each selector matches exactly one of `cells`."""
        for selector in (
            *self.iter_selectors(),
            *self.with_overrides(self.control).iter_selectors(),
        ):
            matches = [cell for cell in cells if selector.is_match(cell)]
            if len(matches) > 1:
                keys = [key for key in matches[0] if len({str(cell[key]) for cell in matches}) > 1]
                raise InputError(
                    f"'{selector}' matches {len(matches)} cells; also specify {keys[0]}"
                )
            if not matches:
                raise InputError(
                    f"no cell matches '{selector}'{_format_selector_hint(selector, cells)}"
                )


def _format_selector_hint(selector: CellSelector, cells: list[dict[str, Any]]) -> str:
    """Return an error suffix with the alternatives to the first unknown key or value, if any."""
    for key, value in selector.to_canonical_dict().items():
        if key not in cells[0]:
            return f"; {suggest_allowed_names(key, cells[0])}"
        if value not in (allowed := dict.fromkeys(cell[key] for cell in cells)):
            return f"; for {key}, {suggest_allowed_names(str(value), map(str, allowed))}"
    return ""
