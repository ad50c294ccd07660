"""Evaluate the claims defined in a study's config, which contrast cells of its comparison table."""

import math
from collections.abc import Iterator

import pandas as pd

from latentmc.pipeline.studies.contrasts import CellComparison, CellSelector, Contrast
from latentmc.pipeline.tables.claims import (
    NO_CONTROL,
    Claim,
    ClaimControl,
    ClaimRegion,
    build_region_above,
    build_region_around,
    build_region_below,
)
from latentmc.pipeline.tables.comparison import MEASURE_LABELS
from latentmc.pipeline.tables.measures import NAN_ESTIMATE, MonteCarloEstimate, read_estimate
from latentmc.pipeline.tables.results import Results, filter_rows
from latentmc.plotting.labels import get_algorithm_display_name


def _build_claim_region(contrast: Contrast) -> ClaimRegion:
    scale = math.log10 if contrast.over else float
    if contrast.equals is not None and contrast.margin is not None:
        return build_region_around(scale(contrast.equals), scale(contrast.margin))
    if contrast.above is not None:
        return build_region_above(scale(contrast.above))
    assert contrast.below is not None
    return build_region_below(scale(contrast.below))


def _estimate_worst_case_contrast(
    table: pd.DataFrame, column: str, cells: CellComparison, region: ClaimRegion
) -> MonteCarloEstimate | None:
    """Return the contrast in `column` against the baseline that is least favourable to the claim.

    It is a log₁₀ ratio for `over` and a difference for `less`; without baselines, it is the
    estimate itself. Return None unless each selector of `cells` matches exactly one row.
    """
    rows = [
        filter_rows(table, **selector.to_canonical_dict()) for selector in cells.iter_selectors()
    ]
    if any(len(row) != 1 for row in rows):
        return None
    estimate, *baselines = (read_estimate(row.iloc[0], column) for row in rows)
    contrasts = [
        estimate.log10() - other.log10() if cells.over else estimate - other for other in baselines
    ]
    if not all(math.isfinite(item.value + item.mcse) for item in contrasts):
        return NAN_ESTIMATE
    ranks = ("differs", "undecided", "agrees")
    return min(
        contrasts,
        key=lambda item: (
            ranks.index(region.classify_estimate(item)),
            region.compute_inward_distance_from_boundary(item),
        ),
        default=estimate,
    )


def _format_cell_selector(selector: CellSelector) -> str:
    algorithm = selector.algorithm and get_algorithm_display_name(selector.algorithm)
    return str(selector.model_copy(update={"algorithm": algorithm}))


def _format_cell_comparison(cells: CellComparison) -> str:
    baselines = " or ".join(map(_format_cell_selector, cells.baselines))
    suffix = f" {'over' if cells.over else 'less'} {baselines}" if baselines else ""
    among = _format_cell_selector(cells.among)
    return "; ".join(filter(None, [_format_cell_selector(cells.of) + suffix, among]))


def iter_contrast_claims(results: Results, contrast: Contrast) -> Iterator[Claim]:
    """Yield the claim of `contrast`, or nothing if a cell is missing from `results`.

    Only an optional contrast can lack a cell, because planning rejects any other.
    """
    table, region = results.load_table("comparison"), _build_claim_region(contrast)
    control_cells = contrast.with_overrides(contrast.control)
    estimate = _estimate_worst_case_contrast(table, contrast.column, contrast, region)
    control = _estimate_worst_case_contrast(table, contrast.column, control_cells, region)
    if estimate is not None:
        label = MEASURE_LABELS[contrast.column].claim_label
        quantity = f"log₁₀ of {label}" if contrast.over else label
        yield Claim(
            contrast.source,
            contrast.statement,
            f"{quantity}: {_format_cell_comparison(contrast)}",
            estimate,
            region,
            NO_CONTROL
            if control is None
            else ClaimControl(_format_cell_comparison(control_cells), control),
        )
