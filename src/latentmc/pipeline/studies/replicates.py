"""One replicate of a cell: its data set, starting point and fit."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd  # needed only by jobs with an external estimator

from latentmc.data.vector import convert_to_int_if_integral
from latentmc.estimators.base import (
    Algorithm,
    Fit,
    NaturalEstimates,
    compute_natural_estimates,
    relabel_fit,
)
from latentmc.estimators.reference import find_reference_fit
from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.pipeline.studies.axes import StartSpec
from latentmc.pipeline.studies.design import Cell, Design
from latentmc.pipeline.studies.external_result import ExternalResult
from latentmc.pipeline.studies.timeout import ReplicateTimeout, enforce_timeout, resolve_timeout
from latentmc.progress import exclude_from_timing, measure_cpu_time
from latentmc.settings.errors import InputError, prefix_input_errors
from latentmc.status import Status


class StartingPoint(NamedTuple):
    """A start on the working scale (`phi`) and on the natural scale."""

    phi: Array
    natural_values: Array


class SimulatedDataSet:
    """The data of all cells of size n in one replicate, or in every replicate if they are fixed."""

    def __init__(self, design: Design, n: int, replicate: int) -> None:
        self.design, self.n, self.replicate = design, n, replicate
        self.scenario = design.build_scenario(n)
        self.nan_vector = np.full(len(design.parameter_names), math.nan)
        self.nan_estimates = NaturalEstimates(self.nan_vector, self.nan_vector, self.nan_vector)
        self.reference_method = ""  # the method that found the MLE; set by `mle`
        self._start_cache: dict[str, StartingPoint] = {}

    @cached_property
    def data(self) -> Any:
        return self.scenario.simulate_data_set(self.replicate)

    def to_dataframe(self) -> pd.DataFrame:
        """Return the data as a table for an external estimator."""
        columns = self.scenario.model.to_columns(self.data)
        try:
            return pd.DataFrame(
                {name: convert_to_int_if_integral(column) for name, column in columns.items()}
            )
        except ValueError as error:
            raise InputError(f"the simulated columns do not form a table: {error}") from None

    @cached_property
    def problem(self) -> Problem:
        return self._build_problem(self.data)

    def _build_problem(self, data: Any) -> Problem:
        problem = self.design.build_problem(data)
        if problem.names != self.design.parameter_names:
            raise InputError(f"this data set has different parameters: {', '.join(problem.names)}")
        problem.reference_by_auto = self.design.reference == "auto"
        return problem

    @cached_property
    def working_truth(self) -> Array | None:
        return self._compute_working_truth(self.problem)

    def _compute_working_truth(self, problem: Problem) -> Array | None:
        """Return the truth on the working scale, or None if it is incomplete or out of range.

        Both can occur when a different model generates the data.
        """
        values = self.design.estimand_values
        with suppress(InputError):
            return (
                problem.to_working_allowing_boundary(values) if np.isfinite(values).all() else None
            )
        return None

    @cached_property
    def mle(self) -> NaturalEstimates:
        estimates, self.reference_method = self._compute_reference_mle_and_method(self.problem)
        return estimates

    def get_mle_or_nan_if_disabled(self) -> NaturalEstimates:
        """Return the MLE to store with the rows, which is NaN with `reference: none`."""
        return self.nan_estimates if self.design.reference == "none" else self.mle

    def _compute_reference_mle_and_method(self, problem: Problem) -> tuple[NaturalEstimates, str]:
        """Return the MLE of `problem` and its method's name, or NaN and "" if it is unreliable."""
        truth = self._compute_working_truth(problem)
        fit = find_reference_fit(problem, [problem.start(), *([] if truth is None else [truth])])
        if fit.status.is_reliable:
            return compute_natural_estimates(problem, fit, truth), fit.reference_method
        return self.nan_estimates, ""

    def resolve_start(self, start: StartSpec, start_key: str, replicate: int) -> StartingPoint:
        """Return the start of `replicate`, cached under `start_key` for every s and algorithm."""
        cache_key = f"{start_key} {replicate}" if start.is_replicate_specific else start_key
        if start.origin == "default" and not start.offset:
            return StartingPoint(phi := self.problem.start(), self.problem.natural(phi))
        if cache_key not in self._start_cache:
            values = self._compute_natural_start_origin(
                start, replicate
            ) + self.design.compute_start_offset(start, self.n)
            self._start_cache[cache_key] = self._build_starting_point(start, values)
        return self._start_cache[cache_key]

    def validate_start(self, start: StartSpec) -> None:
        """Raise `InputError` if `start` is unsupported, incomplete or out of range."""
        if start.origin_estimator:
            start.origin_estimator.cost(self.problem, start.draws)
        values = self.design.compute_start_with_truth_as_estimate(start, self.n)
        if start.origin in ("truth", "fixed") or (start.offset and np.isfinite(values).all()):
            if np.isnan(values).any():
                raise InputError(f"the start '{start}' needs `targets` for every parameter")
            self._build_starting_point(start, values)

    def _build_starting_point(self, start: StartSpec, natural_values: Array) -> StartingPoint:
        if not np.isfinite(natural_values).all():
            raise InputError(f"the start '{start}' needs an exact MLE, and none was found")
        phi = self.problem.working(natural_values)
        with prefix_input_errors(f"the start '{start}'", " "):
            self.problem.space.validate_within_bounds(phi)
        return StartingPoint(phi, natural_values)

    def _compute_natural_start_origin(self, start: StartSpec, replicate: int) -> Array:
        """Return the origin of `start` on the natural scale."""
        match start.origin:
            case "mle":
                return self.mle.estimate
            case "truth" | "fixed":
                return self.design.get_fixed_origin_or_truth(start)
            case "default":
                return self.problem.natural(self.problem.start())
            case "pilot":
                pilot = self.scenario.simulate_data_set(replicate, "pilot")
                return self._compute_reference_mle_and_method(self._build_problem(pilot))[
                    0
                ].estimate
            case _:
                assert start.origin_estimator
                rng = self.scenario.create_random_stream(start.origin, start.draws)(replicate)
                fit = start.origin_estimator.fit(
                    self.problem, self.problem.start(), start.draws, rng
                )
                return compute_natural_estimates(self.problem, fit, self.working_truth).estimate


class ReplicateResult(NamedTuple):
    fit: Fit
    estimates: NaturalEstimates
    start: Array
    mle: NaturalEstimates
    seconds: float = 0.0  # CPU time of the algorithm, excluding the MLE and the start
    external_statuses: list[tuple[Status, str]] | None = None  # (status, reason) per parameter
    profile: tuple[Array, ...] = ()  # lower limits, upper limits, and p-values for a value of 0


def resolve_draw_budget(algorithm: Algorithm, problem: Problem, s: float) -> float:
    """Return `s`, or the default budget of `algorithm` for `problem` if `s` is NaN."""
    return algorithm.get_default_draw_budget(problem) if math.isnan(s) else s


def format_failure_reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class CellRunner:
    """A callable that fits one replicate of a cell, independently of the other replicates."""

    def __init__(self, design: Design, cell: Cell) -> None:
        self.design, self.cell = design, cell
        self.s, self.start_cache_key = cell.s.compute_draw_count(cell.n), repr(cell.phi)
        settings = [
            options.to_canonical_dict(include_labels=False)
            for options in (cell.phi, cell.algorithm)
        ]
        self.planned_seconds = 0.0
        self.random_stream = design.build_scenario(cell.n).create_random_stream(
            "draws", self.s, *settings
        )

    def with_algorithm_mc_covariance(self, fit: Fit) -> Fit:
        """Return `fit` with the algorithm's own estimate of its Monte Carlo error, if it has one.

        An error that is measured as the distance from the MLE would always cover the MLE.
        """
        return fit if fit.own_error is None else replace(fit, mc_covariance=fit.own_error)

    def _compute_profile_limits_and_p_values(
        self, data_set: SimulatedDataSet, fit: Fit, replicate: int
    ) -> tuple[Array, ...]:
        """Return the 95% profile limits (lower, upper) and the p-values for a value of 0.

        Return () on a numerical error or a timeout, which does not invalidate the estimates.
        """
        algorithm, problem = self.cell.algorithm, data_set.problem
        assert isinstance(algorithm, Algorithm)
        with exclude_from_timing():
            from latentmc.fits.profile import ProfileLikelihood

        timeout = resolve_timeout(self.design.time_limit, self.planned_seconds)
        with (
            suppress(ArithmeticError, np.linalg.LinAlgError, ReplicateTimeout),
            enforce_timeout(timeout),
        ):
            fit = relabel_fit(problem, fit, data_set.working_truth)
            rng = self.random_stream(replicate).spawn(1)[0]
            profile = ProfileLikelihood(algorithm, problem, fit, {}, rng)
            limits = np.array(profile.compute_intervals(0.95))[..., 0].T
            return *limits, profile.compute_p_values_for_zero()
        return ()

    def __call__(self, data_set: SimulatedDataSet, replicate: int) -> ReplicateResult:
        """Fit `data_set`. Any exception but a system failure gives a `failed` result."""
        start = data_set.nan_vector
        mle = data_set.nan_estimates
        try:
            with enforce_timeout(resolve_timeout(self.design.time_limit)):
                mle = data_set.get_mle_or_nan_if_disabled()
                phi, start = data_set.resolve_start(self.cell.phi, self.start_cache_key, replicate)
            assert isinstance(self.cell.algorithm, Algorithm)
            algorithm = self.cell.algorithm.specialise_for_problem(data_set.problem)
            s = resolve_draw_budget(algorithm, data_set.problem, self.s)
            if not self.planned_seconds:
                self.planned_seconds = algorithm.cost(data_set.problem, s).seconds
            with (
                enforce_timeout(resolve_timeout(self.design.time_limit, self.planned_seconds)),
                measure_cpu_time() as stopwatch,
            ):
                fit = algorithm.fit(data_set.problem, phi, s, self.random_stream(replicate))
                seconds = stopwatch.elapsed_cpu_seconds
            fit = self.with_algorithm_mc_covariance(fit)
            estimates = compute_natural_estimates(data_set.problem, fit, data_set.working_truth)
            profile = (
                self._compute_profile_limits_and_p_values(data_set, fit, replicate)
                if self.design.intervals and fit.status.is_reliable
                else ()
            )
            return ReplicateResult(fit, estimates, start, mle, seconds, profile=profile)
        except MemoryError, OSError:
            raise  # a system failure, so the job should be retried
        except (Exception, ReplicateTimeout) as error:
            fit = Fit(data_set.nan_vector, Status.FAILED, math.nan, format_failure_reason(error))
            return ReplicateResult(fit, data_set.nan_estimates, start, mle)


def _relabel_to_match_truth(
    estimates: NaturalEstimates, data_set: SimulatedDataSet
) -> NaturalEstimates:
    """Return `estimates` with their components relabelled to match the truth.

    Each standard error moves with its estimate, also where a weight w becomes 1 − w.
    """
    problem = data_set.problem
    if not np.isfinite(estimates.estimate).all():
        raise InputError("relabelling requires a finite estimate of every parameter")
    theta = problem.working(estimates.estimate)
    if (
        relabelling := problem.space.find_relabelling_matrix(theta, data_set.working_truth)
    ) is None:
        return estimates
    values = problem.natural(relabelling @ theta)
    matches = np.isclose(values[:, None], [*estimates.estimate, *(1 - estimates.estimate)], 1e-9, 0)
    se = np.where(matches.any(axis=1), np.tile(estimates.se, 2)[matches.argmax(axis=1)], math.nan)
    return estimates._replace(estimate=values, se=se)


@dataclass(frozen=True)
class ExternalCellRunner:
    """A callable that returns an external estimator's precomputed results, with NaN draws."""

    external_results: Mapping[int, ExternalResult]  # by replicate

    def __call__(self, data_set: SimulatedDataSet, replicate: int) -> ReplicateResult:
        result, mle = self.external_results[replicate], data_set.nan_estimates
        with (
            suppress(ValueError, ArithmeticError, ReplicateTimeout),
            enforce_timeout(resolve_timeout(data_set.design.time_limit)),
        ):
            mle = data_set.get_mle_or_nan_if_disabled()
        status, reason = result.statuses[0]
        fit = Fit(data_set.nan_vector, status, math.nan, reason)
        estimates = NaturalEstimates(result.estimate, result.se, data_set.nan_vector)
        if data_set.design.model.has_arbitrary_labels:
            with suppress(ValueError):  # incomplete estimates are not relabelled
                estimates = _relabel_to_match_truth(estimates, data_set)
        return ReplicateResult(
            fit, estimates, data_set.nan_vector, mle, result.seconds, result.statuses
        )
