"""The theoretical moments of the importance weights, for the cells of a study."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from latentmc.models.base import ExponentialFamily, Model
from latentmc.numerics import Array
from latentmc.pipeline.studies.design import Cell, Design
from latentmc.pipeline.studies.replicates import SimulatedDataSet
from latentmc.pipeline.tables.results import Results
from latentmc.settings.errors import InputError
from latentmc.theory.moments import (
    WeightMoments,
    compute_expected_moments_per_observation,
    compute_weight_moments,
)

# The fraction of `max_data_sets` that is used if each data set needs dozens of integrals.
INTEGRATED_DATA_SET_FRACTION = 1 / 10
DELTA_ZERO_TOLERANCE = 1e-9  # a smaller δ is the rounding error of φ = θ*


@cache
def _compute_cached_expected_moments(
    model: Model, phi: tuple[float, ...], truth: tuple[float, ...], seed: int
) -> WeightMoments:
    return compute_expected_moments_per_observation(model, np.array(phi), np.array(truth), seed)


def compute_cell_moments_per_observation(
    design: Design, cell: Cell, seed: int = 0
) -> WeightMoments:
    """Return the expected moments of one observation, from the nominal start of `cell`."""
    phi = design.compute_start_with_truth_as_estimate(cell.phi, cell.n)
    return _compute_cached_expected_moments(
        design.model, tuple(phi), tuple(design.estimand_values), seed
    )


def compute_truth_moments_per_observation(design: Design) -> WeightMoments:
    """Return the expected moments of one observation from φ = θ*, for terms independent of φ."""
    return _compute_cached_expected_moments(
        design.model, tuple(design.estimand_values), tuple(design.estimand_values), 0
    )


class DataSetMoments(NamedTuple):
    """The exact moments of one data set, and ξ = √n(MLE − φ)."""

    moments: WeightMoments
    xi: Array


def iter_data_set_moments_by_n_and_start(
    results: Results, max_data_sets: float = math.inf
) -> Iterator[tuple[Design, Cell, dict[str, Any], list[DataSetMoments]]]:
    """Yield (design, cell, labels, each data set's moments) once for each scenario, n and start."""
    seen = set()
    for design, cell, runs in results.iter_cells_with_runs():
        labels = design.scenario_labels | {"n": cell.n, "phi": str(cell.phi)}
        if str(labels) in seen:
            continue
        seen.add(str(labels))
        shape = design.replicates, len(design.parameter_names)
        starts, mles = (runs[key].to_numpy().reshape(shape) for key in ("start", "mle"))
        data_sets = []
        for replicate in range(
            int(min(design.replicates, max_data_sets)) if design.data == "fresh" else 1
        ):
            phi, mle = starts[replicate], mles[replicate]
            problem = SimulatedDataSet(design, cell.n, replicate).problem
            needs_integrals = not isinstance(problem, ExponentialFamily)
            if needs_integrals and replicate >= max_data_sets * INTEGRATED_DATA_SET_FRACTION:
                break
            if np.isfinite(phi + mle).all():
                with suppress(FloatingPointError, InputError):  # infinite Γ, or a boundary MLE
                    moments = compute_weight_moments(
                        problem, problem.working(phi), problem.working(mle)
                    )
                    data_sets.append(DataSetMoments(moments, np.sqrt(cell.n) * (mle - phi)))
        yield design, cell, labels, data_sets
