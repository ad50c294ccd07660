"""The function `fit`, which runs an algorithm on a data set and builds a `FitResult`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from latentmc.data.table import DataTable
from latentmc.estimators.base import Fit, compute_natural_estimates, relabel_fit
from latentmc.estimators.check import checked
from latentmc.fits.result import FitResult, get_data_path_or_default
from latentmc.fits.settings import FitSettings
from latentmc.models.base import Problem
from latentmc.models.parameter_space import validate_parameter_name
from latentmc.numerics import Array
from latentmc.progress import exclude_from_timing, measure_cpu_time
from latentmc.settings.errors import InputError, prefix_input_errors
from latentmc.status import Status
lazy from latentmc.fits.comparison import compare, get_regression_problem


def fit(data: Any, formula: str | None = None, **options: Any) -> FitResult:
    """Fit a model by maximum likelihood, and return a `FitResult`.

    `data` is a pandas, polars or Arrow table, or the path of a CSV, TSV or Parquet file. Give
    either a `formula` with a `family`, or a `model`. The `options` are those of `latentmc fit`:

    - model: `family`, `link`, `weights`, `model`, `response`, `series`, `components`, `sd_ratio`;
    - estimation: `algorithm`, `tolerance`, `draws`, `start`, `fix`, `reference`, `seed`;
    - inference: `intervals`, and `against`, a smaller model for a likelihood-ratio test.

    Raises `InputError` for invalid data or options. A numerical failure is reported in `status`.

    >>> data = {"y": [1, 3, 2, 6, 7, 9, 4, 4, 6], "plot": list("aaabbbccc")}
    >>> result = fit(data, "y ~ 1 + (1|plot)", family="gaussian")
    >>> print(result.status, result.parameters["estimate"].round(3).tolist())
    ok [4.667, 2.055, 1.247]
    """
    return fit_from_settings(data, FitSettings.from_options(options | {"formula": formula}))


def fit_from_settings(data: Any, settings: FitSettings, row_mask: Array | None = None) -> FitResult:
    """Fit `data` with `settings`, using only the rows in the boolean mask `row_mask` if given."""
    source = get_data_path_or_default(data, "the data")
    with prefix_input_errors(source):
        table = DataTable.from_source(data, settings.model.columns)
    table.row_mask &= True if row_mask is None else row_mask
    with measure_cpu_time() as stopwatch:
        with prefix_input_errors(source):
            problem = settings.model.read(table)
            phi = problem.start()
        estimate = _run_algorithm(problem, phi, settings)
    index = data.index if isinstance(data, pd.DataFrame) else None
    result = _build_fit_result(
        settings, problem, estimate, table, index, stopwatch.elapsed_cpu_seconds
    )
    return (
        _add_requested_intervals_and_lrt(result, data)
        if settings.intervals or settings.against
        else result
    )


def _add_requested_intervals_and_lrt(result: FitResult, data: Any) -> FitResult:
    settings, parameters, test = result.settings, result.parameters, None
    if not result.status.is_reliable:
        limits = {"lower": math.nan, "upper": math.nan} if settings.intervals else {}
        notes = [*result.notes, f"a fit that is {result.status} has no intervals and no test"]
        return replace(result, parameters=parameters.assign(**limits), notes=notes)
    with measure_cpu_time() as stopwatch:
        if settings.intervals:
            parameters = parameters.merge(result.confint())
        if settings.against:
            # The smaller formula would otherwise retain rows that the larger formula dropped.
            rows = result.table.row_mask if get_regression_problem(result) else None
            with prefix_input_errors("against"):
                if (smaller := fit_from_settings(data, settings.against, rows)).df > result.df:
                    raise InputError("is the larger model; swap the two models")
                test = compare(smaller, result)
    return replace(
        result,
        parameters=parameters,
        test=test,
        seconds=result.seconds + stopwatch.elapsed_cpu_seconds,
    )


def _run_algorithm(problem: Problem, phi: Array, settings: FitSettings) -> Fit:
    problem.reference_by_auto = settings.reference == "auto"
    if settings.start:
        with prefix_input_errors("start"):
            phi = apply_start_overrides(problem, phi, settings.start)
    with prefix_input_errors(f"the algorithm {settings.algorithm}", " "):
        algorithm = settings.algorithm.specialise_for_problem(problem)
        s = settings.draws or algorithm.get_default_draw_budget(problem)
        algorithm.cost(problem, s)
    rng = np.random.default_rng(settings.seed)
    try:
        if settings.fix:
            with exclude_from_timing():
                from latentmc.fits.constrained import fit_with_fixed_parameters

            with prefix_input_errors("fix"):
                return fit_with_fixed_parameters(
                    settings.algorithm, problem, settings.fix, phi, s, rng
                )
        estimate = algorithm.fit(problem, phi, s, rng)
        if math.isnan(estimate.loglik) and estimate.status.is_reliable:
            _set_loglik_and_status_from_reference(problem, estimate)
    except (ArithmeticError, np.linalg.LinAlgError) as error:
        estimate = Fit(getattr(error, "theta", phi), Status.FAILED, 0, str(error))
    return relabel_fit(problem, estimate)


def apply_start_overrides(problem: Problem, default: Array, overrides: dict[str, float]) -> Array:
    """Return the working start `default`, with the natural-scale `overrides` applied."""
    values = dict(zip(problem.names, problem.natural(default), strict=True))
    for name in overrides:
        validate_parameter_name(name, problem.names)
    phi = problem.working(np.array(list((values | overrides).values())))
    problem.space.validate_within_bounds(phi)
    return phi


def _set_loglik_and_status_from_reference(problem: Problem, estimate: Fit) -> None:
    """Set the log-likelihood of `estimate` from the reference fit, and any unreliable status.

    MCML estimates only a likelihood ratio, and its error estimates are valid only near φ.
    """
    reference = checked(problem, estimate.theta)
    estimate.loglik, estimate.loglik_mcse = reference.loglik, reference.loglik_mcse
    if not reference.status.is_reliable:
        estimate.status, estimate.reason = reference.status, reference.reason


def _build_parameter_table(
    problem: Problem, estimate: Fit, fixed: dict[str, float]
) -> pd.DataFrame:
    estimates = compute_natural_estimates(problem, estimate, estimate.theta)
    table = pd.DataFrame(estimates._asdict(), index=pd.Index(problem.names, name="name"))
    for name, value in (
        dict.fromkeys(problem.space.list_unidentified_parameters(fixed), 0.0) | fixed
    ).items():
        table.loc[name] = value, math.nan, 0.0
    z = (table["estimate"] / table["se"]).where(problem.space.wald_testable_mask)
    return table.assign(z=z, p=2 * ndtr(-z.abs())).reset_index()


def _build_fit_result(
    settings: FitSettings, problem: Problem, estimate: Fit, data_table: DataTable,
    index: pd.Index | None, seconds: float,
) -> FitResult:  # fmt: skip
    thetas = [step.theta for step in estimate.trace]
    path = problem.space.align_labels_to_last_row(np.array([*thetas, estimate.theta]))
    trace = pd.DataFrame(map(problem.natural, path[:-1]), columns=list(problem.names))
    trace.insert(0, "(draws)", [float(step.draws) for step in estimate.trace])
    notes = list(dict.fromkeys(data_table.notes))
    if data_table.missing_counts:
        missing = ", ".join(
            f"{count:,} of {name}" for name, count in data_table.missing_counts.items()
        )
        notes.append(f"rows left out for a missing value: {missing}")
    if settings.fix:
        notes.append(f"held fixed: {', '.join(settings.fix)}")
    return FitResult(
        status=estimate.status,
        reason=estimate.reason,
        parameters=_build_parameter_table(problem, estimate, settings.fix),
        loglik=float(estimate.loglik),
        loglik_mcse=float(estimate.loglik_mcse),
        draws=int(estimate.draws),
        seconds=seconds,
        rows=len(data_table),
        rows_left_out=sum(data_table.missing_counts.values()),
        notes=notes,
        ess=estimate.ess,
        pareto_k=estimate.pareto_k,
        block_ess=pd.DataFrame({"ess": [] if estimate.block_ess is None else estimate.block_ess}),
        trace=trace,
        settings=settings,
        table=data_table,
        index=index,
        problem=problem,
        working=estimate,
    )
