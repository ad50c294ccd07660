"""The options of mixed models. The numerical modules are imported on first use."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from latentmc.data.formula.terms import list_referenced_columns, parse_formula
from latentmc.models.base import Model, Problem
from latentmc.models.families import FAMILIES
from latentmc.models.families.base import Family
from latentmc.numerics import Array
from latentmc.progress import exclude_from_timing
from latentmc.settings.errors import (
    InputError,
    prefix_input_errors,
    suggest_allowed_names,
)
from latentmc.settings.options import Component, PositiveInt
lazy from latentmc.data.table import DataTable
lazy from latentmc.models.mixed.simulation import (
    SimulationDesign,
    build_design_covariates,
    find_grouping_only_columns,
)

BUILTIN_DESIGNS = ("groups", "crossed", "series", "field")


def _canonicalise_family_name(name: str) -> str:
    return FAMILIES.build(name).name


def _validate_formula(text: str) -> str:
    parse_formula(text)
    return text


def _validate_design_name_or_path(design: str) -> str:
    if (name := design.strip().lower()) in BUILTIN_DESIGNS:
        return name
    if not Path(design).suffix and not Path(design).is_file():
        raise ValueError(
            f"unknown design '{design}'; {suggest_allowed_names(design, BUILTIN_DESIGNS)}, "
            "or a CSV file"
        )
    return design


DesignName = Annotated[str, AfterValidator(_validate_design_name_or_path)]
FamilyName = Annotated[str, AfterValidator(_canonicalise_family_name)]


class MixedModel(Model):
    """A formula and a family. In a study, `design` gives the covariates at sample size n:

    - `groups`: n levels of `group`, each with the rows t = 1, …, size and x = t / size;
    - `crossed`: n experiments in which `size` females are each paired with up to 6 of `size` males;
    - `series`: the times t = 1, …, n, with x = t / n;
    - `field`: n sites (x, y) that cover the unit square evenly;
    - a file: n copies of its rows.
    """

    formula: Annotated[str, AfterValidator(_validate_formula)]
    family: FamilyName
    link: Literal["logit", "probit"] | None = None
    weights: str | None = None  # the column of trial counts, for a binomial proportion
    design: DesignName = "groups"
    size: Annotated[PositiveInt, Field(ge=2, le=10_000)] = 15
    trials: PositiveInt = 1  # per simulated binomial row
    categories: Annotated[PositiveInt, Field(ge=2, le=30)] = 5  # of a simulated ordinal response

    simulation_options: ClassVar[tuple[str, ...]] = ("design", "size", "trials", "categories")

    @model_validator(mode="after")
    def _validate_link_and_weights(self) -> Self:
        if self.link and "link" not in type(FAMILIES.build(self.family)).model_fields:
            raise ValueError(f"the family {self.family} has one link, and takes no `link`")
        if self.weights and (
            self.family != "binomial" or len(parse_formula(self.formula).response) > 1
        ):
            raise ValueError(
                "`weights` are the trial counts of a proportion; they need the family binomial, "
                "and a response without cbind"
            )
        return self

    @cached_property
    def response_family(self) -> Family:
        return FAMILIES.build({"name": self.family} | ({"link": self.link} if self.link else {}))

    def iter_components(self) -> Iterator[Component]:
        yield from (self, self.response_family)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys([*parse_formula(self.formula).columns, *filter(None, [self.weights])])
        )

    def read(self, table: DataTable) -> Problem:
        with exclude_from_timing():
            from latentmc.models.mixed.design import DesignMatrices
            from latentmc.models.mixed.problem import build_formula_problem

        formula, family = parse_formula(self.formula), self.response_family
        design = DesignMatrices(formula, table, family, formula.response, 1, self.weights)
        return build_formula_problem(design, *design.read_and_store_y_and_trials())

    def list_user_source_files(self) -> list[Path]:
        return [] if self.design in BUILTIN_DESIGNS else [Path(self.design).expanduser()]

    @property
    def unused_options(self) -> list[str]:
        usage = {
            "size": self.design in ("groups", "crossed"),
            "trials": self.family == "binomial",
            "categories": self.family == "ordinal",
        }
        return [option for option, is_used in usage.items() if not is_used]

    @property
    def grouping_columns(self) -> list[set[str]]:
        rhs = parse_formula(self.formula).expand_right_hand_side()
        factors = [*(term.factors for term in rhs.random), *(t.series for t in rhs.structured)]
        return [set(list_referenced_columns(nodes)) for nodes in factors if nodes]

    def validate_grouping_columns(self, groupings: list[set[str]], n: int) -> None:
        for columns in groupings if self.list_user_source_files() and n > 1 else ():
            if not columns & find_grouping_only_columns(
                parse_formula(self.formula).expand_right_hand_side()
            ):
                raise InputError(
                    f"copies of the design would share the groups of {':'.join(sorted(columns))}; "
                    "a column is relabelled in each copy only if the simulated formula uses it "
                    "solely for grouping, if necessary with a standard deviation of 0"
                )

    def _get_simulation_design(self, n: int) -> SimulationDesign:
        """Return the design of size `n`, cached until its file changes."""
        stats = [file.stat() for file in self.list_user_source_files() if file.exists()]
        return _build_simulation_design(
            self, n, *((stat.st_mtime_ns, stat.st_size) for stat in stats)
        )

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self._get_simulation_design(
            1 if self.list_user_source_files() else 2 if self.design == "crossed" else 8
        ).matrices.names

    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> tuple[int, Array]:
        return n, self._get_simulation_design(n).simulate_response(truth, rng)

    def given(self, data: tuple[int, Array]) -> Problem:
        return self._get_simulation_design(data[0]).build_problem(data[1])

    def to_columns(self, data: tuple[int, Array]) -> dict[str, Any]:
        return self._get_simulation_design(data[0]).to_columns(data[1])


@lru_cache(maxsize=4)
def _build_simulation_design(model: MixedModel, n: int, *file_versions: Any) -> SimulationDesign:
    """Build the design of size `n`. `file_versions` is only part of the cache key."""
    formula, family = parse_formula(model.formula), model.response_family
    if model.family == "ordinal":
        family = family.model_copy(
            update={"levels": tuple(map(str, range(1, model.categories + 1)))}
        )
    with prefix_input_errors(f"the design '{model.design}'", " "):
        if model.design in BUILTIN_DESIGNS:
            covariates = build_design_covariates(model.design, n, model.size)
            return SimulationDesign(formula, family, covariates, model.trials, model.weights)
        return SimulationDesign(
            formula, family, model.design, model.trials, model.weights, copy_count=n
        )


class LogitNormalModel(MixedModel):
    """The design of McCulloch (x = 5, sd_group = √0.5) and of Booth and Hobert, with n = 10."""

    formula: Annotated[str, AfterValidator(_validate_formula)] = "y ~ 0 + x + (1|group)"
    family: FamilyName = "bernoulli"


class SalamanderModel(MixedModel):
    """A crossed design like McCullagh and Nelder's mating experiment, which has n = 6."""

    formula: Annotated[str, AfterValidator(_validate_formula)] = (
        "y ~ 0 + cross + (1|female) + (1|male)"
    )
    family: FamilyName = "bernoulli"
    design: DesignName = "crossed"
    size: Annotated[PositiveInt, Field(ge=2, le=10_000)] = 10
