"""Test a paper's statements against a study's estimates.

An estimate defines the interval value ± 4 MCSE, and a statement defines a region: a half-line, or
the stated value ± a margin. The verdict is "agrees" if the interval lies inside the region,
"differs" if it lies outside, and otherwise "undecided". So noise alone cannot give "agrees".

Each claim has a negative control: the same quantity for a cell or an estimator for which the
statement is false. If the control also agrees, the test is uninformative and is "undecided".
"""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from latentmc.pipeline.storage.render import write_table_files
from latentmc.pipeline.tables.measures import NAN_ESTIMATE, MonteCarloEstimate

# With this many MCSEs, 100 true claims get no false verdict under 99% of seeds.
VERDICT_MCSE_MULTIPLIER = 4
UNPUBLISHED_CLAIM_SOURCE = "Beyond the papers"
# Prefixes of a claim's source, in sort order. Any other source comes last.
SOURCE_ORDER = ("Abstract", "Theorem", "Proposition", "Section", "Open", "Jank")
CLAIMS_TABLE_COLUMNS = [
    *["source", "statement", "quantity", "relation", "paper", "margin", "ours", "ours_mcse"],
    *["verdict", "control", "in_control", "in_control_mcse", "control_verdict"],
]

Verdict = Literal["agrees", "differs", "undecided"]


class ClaimRegion(NamedTuple):
    """The values of a quantity that are consistent with a statement."""

    relation: Literal["equals", "is below", "is above"]
    stated_value: float
    margin: float = math.nan

    def compute_inward_distance_from_boundary(self, estimate: MonteCarloEstimate) -> float:
        """Return the distance from `estimate` to the region's boundary, positive inside it."""
        excess = estimate.value - self.stated_value
        if self.relation == "equals":
            return self.margin - abs(excess)
        return excess if self.relation == "is above" else -excess

    def classify_estimate(self, estimate: MonteCarloEstimate) -> Verdict:
        distance = self.compute_inward_distance_from_boundary(estimate)
        half_width = VERDICT_MCSE_MULTIPLIER * estimate.mcse
        if distance > half_width:
            return "agrees"
        return "differs" if distance < -half_width else "undecided"


def build_region_around(value: float, margin: float) -> ClaimRegion:
    """Return the region `value` ± `margin`, within which a statement of equality counts as true."""
    return ClaimRegion("equals", value, margin)


def build_region_below(value: float) -> ClaimRegion:
    return ClaimRegion("is below", value)


def build_region_above(value: float) -> ClaimRegion:
    return ClaimRegion("is above", value)


class ClaimControl(NamedTuple):
    name: str
    estimate: MonteCarloEstimate


NO_CONTROL = ClaimControl("none in this study", NAN_ESTIMATE)


def build_claim_control(
    name: str, cells: pd.DataFrame, measure: Callable[[pd.DataFrame], MonteCarloEstimate]
) -> ClaimControl:
    """Return the control `name` with estimate `measure(cells)`, or `NO_CONTROL` without cells."""
    return ClaimControl(name, measure(cells)) if len(cells) else NO_CONTROL


class Claim(NamedTuple):
    source: str
    statement: str
    quantity: str
    estimate: MonteCarloEstimate
    region: ClaimRegion
    control: ClaimControl

    @property
    def control_verdict(self) -> Verdict:
        return self.region.classify_estimate(self.control.estimate)

    @property
    def verdict(self) -> Verdict:
        verdict = self.region.classify_estimate(self.estimate)
        return "undecided" if verdict == self.control_verdict == "agrees" else verdict


def build_claims_table(claims: Iterable[Claim]) -> pd.DataFrame:
    rows = [
        (
            *(claim.source, claim.statement, claim.quantity, *claim.region, *claim.estimate),
            *(claim.verdict, claim.control.name, *claim.control.estimate, claim.control_verdict),
        )
        for claim in claims
    ]
    return pd.DataFrame(rows, columns=CLAIMS_TABLE_COLUMNS)


def strip_equation_numbers(source: str) -> str:
    """Return `source` without trailing equation numbers: "Theorem 3, (14)" gives "Theorem 3"."""
    return re.sub(r", \(\d.*", "", source)


def _get_source_sort_key(source: str) -> tuple[int, list[str]]:
    rank = next(
        (i for i, prefix in enumerate(SOURCE_ORDER) if source.startswith(prefix)), len(SOURCE_ORDER)
    )
    return rank, [part.zfill(9) for part in re.findall(r"\d+|\D+", strip_equation_numbers(source))]


def write_combined_claims_table(output: str, *files: str) -> None:
    """Write the claims of all `files` as one table, sorted by theorem or section."""
    tables = [pd.read_parquet(file).assign(study=Path(file).parent.name) for file in files]
    table = pd.concat(tables, ignore_index=True)
    order = sorted(table.index, key=lambda row: _get_source_sort_key(table["source"][row]))
    write_table_files(table.loc[order], Path(output).with_suffix(""))
