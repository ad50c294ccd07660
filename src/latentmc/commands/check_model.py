"""`latentmc check`: test a user's model against the model contract, on one data set.

Each check returns an error message, or an empty string if the model passes.
"""

from collections.abc import Callable, Iterator

import numpy as np

from latentmc.commands.fit import parse_option_if_yaml_mapping
from latentmc.data.table import DataTable
from latentmc.fits.fitting import apply_start_overrides
from latentmc.fits.settings import FitSettings
from latentmc.models.base import ExactDraws, Model, Problem
from latentmc.models.capabilities import FullyObservedProblem, UnnormalisedProblem
from latentmc.models.continuous import ContinuousLatent
from latentmc.models.user.model import CONSTRAINT_TRANSFORMS, UserModel
from latentmc.models.user.state_space import StateSpaceProblem
from latentmc.numerics import Array
from latentmc.numerics.grid_filter.chain import FilterGrid
from latentmc.sampling import POINT_SETS, SAMPLERS
from latentmc.sampling.base import SamplerState
from latentmc.sampling.weights import Sample, compute_effective_sample_size_by_block
from latentmc.settings.errors import InputError, prefix_input_errors

DRAW_COUNT = 2000
DATA_SET_COUNT = 30
MAX_Z_SCORE = 5
MAX_GRID_LOGLIK_ERROR = 0.02  # `auto` requires at least this accuracy


def main(model_spec: str, data: str | None, truth: str | None, n: int) -> int:
    settings = FitSettings.from_options(
        {
            "model": parse_option_if_yaml_mapping("model", model_spec),
            "start": parse_option_if_yaml_mapping("truth", truth),
        }
    )
    model, overrides, rng = settings.model, settings.start or {}, np.random.default_rng(1)
    can_simulate = not isinstance(model, UserModel) or model.is_overridden_by_user("generate")
    try:
        if data:
            with prefix_input_errors(data):
                problem = model.read(DataTable.from_source(data, model.columns))
            theta = apply_start_overrides(problem, problem.start(), overrides)
            values = problem.natural(theta)
        else:
            constraints = model.parameter_constraints if isinstance(model, UserModel) else {}
            # Avoid the values 0 and 1, at which many mistakes have no effect.
            values = model.to_parameter_vector(
                {k: CONSTRAINT_TRANSFORMS[kind][0](-0.4) for k, kind in constraints.items()}
                | overrides
            )
            problem = model.given(simulated := model.simulate(values, n, rng))
            columns = simulated if isinstance(simulated, dict) else {}
            response = columns.get(model.columns[0], [0, 1])
            if 2 * np.unique(response, return_counts=True)[1].max() > 1.8 * len(response):
                raise InputError(
                    f"the simulated {model.columns[0]} is nearly constant, which leaves most of "
                    "the density untested; give typical values with --truth"
                )
            theta = problem.working(values)
            problem.start()
        print("at", ", ".join(f"{k} = {v:.4g}" for k, v in zip(problem.names, values, strict=True)))
        with np.errstate(all="ignore"):
            results = list(iter_check_names_and_failures(problem, theta, rng))
        if results and not any(message for _, message in results) and can_simulate:
            results.append(
                ("simulator against density", check_simulator_and_get_error(model, values, n, rng))
            )
    except InputError as error:
        results = [("running the model", str(error))]
    if not results:
        raise InputError(f"no check applies to {model}")
    for name, message in results:
        print(f"{'FAILS' if message else 'ok   '} {name}{': ' if message else ''}{message}")
    return int(any(message for _, message in results))


def _draw_sample(
    sampler_name: str, problem: Problem, theta: Array, draw_count: int, rng: np.random.Generator
) -> Sample:
    return SAMPLERS.build(sampler_name).sample(
        problem, theta, draw_count, SamplerState(rng, POINT_SETS.build("independent"))
    )


def _format_parameter_names(problem: Problem, mask: Array) -> str:
    return ", ".join(name for name, selected in zip(problem.names, mask, strict=False) if selected)


def check_log_density_and_get_error(
    problem: Problem, theta: Array, rng: np.random.Generator
) -> str:
    """Check that the log density is finite, and that draws and blocks do not interact."""
    if isinstance(problem, ContinuousLatent):  # a sampler's mode search assumes these checks
        latent = problem.laplace(theta).latent(
            rng.standard_normal((len(problem.scalars.group_indices), 7))
        )
    else:
        latent = _draw_sample("auto", problem, theta, 7, rng).latent
    log_density = problem.log_density(theta, latent)
    if not np.isfinite(log_density).all():
        return "the log density is not finite at typical latent values"
    if not np.allclose(problem.log_density(theta, latent[..., 2:3].copy()), log_density[:, 2:3]):
        return "the log density of one draw depends on the other draws, or is random"
    if isinstance(problem, ContinuousLatent) and problem.blocks > 1:
        for block in rng.choice(problem.blocks, 3):
            shifted = latent + (problem.scalars.group_indices == block)[:, None]
            changed = ~np.isclose(problem.log_density(theta, shifted), log_density).all(axis=1)
            if np.delete(changed, block).any():
                return f"the latent values of block {block} change another block's log density"
    return ""


def check_derivatives_and_get_error(
    problem: Problem, theta: Array, rng: np.random.Generator
) -> str:
    """Compare the score and the Hessian of `problem` at `theta` with finite differences."""
    sample = _draw_sample("auto", problem, theta, 7, rng)
    score = problem.score(theta, sample.latent)
    numerical = Problem.score(problem, theta, sample.latent)
    if (unused := ~numerical.any(axis=(0, 2))).any():
        return (
            f"the log density does not depend on {_format_parameter_names(problem, unused)} "
            "at the values tried; if those are not typical, give --truth or --data"
        )
    scale = np.abs(numerical).max(axis=(0, 2))
    if (mismatched := ~(np.abs(score - numerical).max(axis=(0, 2)) <= 1e-4 * scale + 1e-7)).any():
        names = _format_parameter_names(problem, mismatched)
        return f"the score disagrees with differences of the log density in {names}"
    hessian = problem.hessian(theta, sample.latent, sample.weights)
    numerical = Problem.hessian(problem, theta, sample.latent, sample.weights)
    if not np.allclose(hessian, numerical, rtol=1e-3, atol=1e-3 * np.abs(numerical).max()):
        return "the Hessian disagrees with differences of the log density"
    return ""


def _check_grid_convergence_and_get_error(problem: StateSpaceProblem, theta: Array) -> str:
    """Check that refining the filter's grid does not change the log-likelihood."""
    coarse = problem.build_chain(theta).smooth_on_adaptive_grid(FilterGrid().refine_and_widen())
    fine = coarse.chain.smooth_on_adaptive_grid(coarse.grid.refine_and_widen())
    change = abs(coarse.log_likelihood - fine.log_likelihood)
    if change > MAX_GRID_LOGLIK_ERROR:
        return f"a finer grid changes the log-likelihood by {change:.2g}: a density is not smooth"
    return ""


def check_exact_draws_and_get_error(
    problem: Problem, theta: Array, rng: np.random.Generator
) -> str:
    """Compare the model's exact draws with importance sampling, which needs only the density."""
    if not isinstance(problem, ContinuousLatent):
        return ""
    if isinstance(problem, StateSpaceProblem):  # the grid filter draws from the density itself
        return _check_grid_convergence_and_get_error(problem, theta)
    if warning := problem.laplace(theta).with_missed_modes_added().coverage_warning:
        return warning
    weighted = _draw_sample("laplace", problem, theta, DRAW_COUNT, rng)
    ess = compute_effective_sample_size_by_block(weighted.weights)
    if (min_ess := ess.min()) < DRAW_COUNT / 50:
        return (
            f"{DRAW_COUNT} importance draws have an ESS of {min_ess:.0f} in one block: given the "
            "data, the latent values lie along a thin curve, or have very heavy tails or no "
            "proper density"
        )
    if not isinstance(problem, ExactDraws):
        return ""
    exact = _draw_sample("exact", problem, theta, DRAW_COUNT, rng)
    blocks = problem.scalars.group_indices
    centre = np.median(exact.latent, axis=1, keepdims=True)
    mad = np.median(np.abs(exact.latent - centre), axis=1, keepdims=True)
    error = np.sqrt(0.25 / ess[blocks] + 0.25 / DRAW_COUNT)
    for event in (lambda z: z > centre, lambda z: np.abs(z - centre) > mad):
        fractions = [(s.weights[blocks] * event(s.latent)).sum(axis=1) for s in (weighted, exact)]
        z_scores = (fractions[0] - fractions[1]) / error
        pooled_z = abs(z_scores.sum()) / np.sqrt(len(z_scores) * blocks.size / problem.blocks)
        if max(np.abs(z_scores).max() - 1, pooled_z) > MAX_Z_SCORE:
            return "the model's own draws do not follow its log density"
    return ""


MODEL_CHECKS: dict[str, Callable[[Problem, Array, np.random.Generator], str]] = {
    "shapes": check_log_density_and_get_error,
    "derivatives": check_derivatives_and_get_error,
    "sampler against density": check_exact_draws_and_get_error,
}


def check_simulator_and_get_error(
    model: Model, truth: Array, n: int, rng: np.random.Generator
) -> str:
    """Check that the score at `truth` has mean zero over simulated data sets of size `n`."""
    scores = []
    for _ in range(DATA_SET_COUNT):
        problem = model.given(model.simulate(truth, n, rng))
        theta = problem.working(truth)
        sample = _draw_sample("auto", problem, theta, 500, rng)
        score = (problem.score(theta, sample.latent) @ sample.weights[:, :, None]).sum(axis=0)
        scores.append(score[:, 0] @ np.linalg.pinv(problem.natural_jacobian(theta)))
    errors = np.std(scores, axis=0, ddof=1) / np.sqrt(DATA_SET_COUNT)
    # A heavy tail can inflate `errors`, so scores of constant sign get a lower threshold.
    threshold = np.where(np.abs(np.sign(scores).sum(axis=0)) == DATA_SET_COUNT, 2, MAX_Z_SCORE)
    if (mismatched := np.abs(np.mean(scores, axis=0)) > threshold * errors).any():
        return (
            f"the score of {_format_parameter_names(problem, mismatched)} is not zero on average "
            "over simulated data: the simulator and the density differ, or the density lacks a "
            "term in that parameter"
        )
    return ""


def iter_check_names_and_failures(
    problem: Problem, theta: Array, rng: np.random.Generator
) -> Iterator[tuple[str, str]]:
    """Yield the name and the error message (empty on success) of each check that applies."""
    if isinstance(problem, UnnormalisedProblem | FullyObservedProblem):
        return  # the checks need a conditional sampler
    for name, check in MODEL_CHECKS.items():
        try:
            yield name, check(problem, theta, rng)
        except (InputError, FloatingPointError, KeyError, ValueError) as error:
            yield name, f"{type(error).__name__}: {error}"
