"""The base of mixtures and hidden Markov models, in which a hidden state selects an emission.

The statistics are rows of state counts, then the sums of each feature in each state. A mixture has
one row of counts. A Markov chain has one row for each origin state, then one for the initial state.
The working parameters are each row's logits against a reference state, then the emission's.
"""

from abc import abstractmethod
from functools import cache
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import ndtr
lazy from scipy.optimize import linear_sum_assignment

from latentmc.models.base import ExactDraws, ExponentialFamily
from latentmc.models.finite_state.emissions import (
    PSEUDO_COUNT,
    Emission,
    KnownSdNormalEmission,
    NormalEmission,
    compute_log_probability_lower_bound,
    compute_zero_probability_threshold,
)
from latentmc.models.one_column import UnivariateModel
from latentmc.models.parameter_space import ParameterSpace
from latentmc.numerics import Array
from latentmc.settings.errors import InputError
from latentmc.settings.options import NonNegativeInt, OpenUnitFloat, PositiveFloat

MAX_LOGIT = 16.0
MIN_STATE_OCCUPANCY = 15

_get_identity_matrix = cache(np.eye)


class FiniteStateModel(UnivariateModel):
    components: Annotated[NonNegativeInt, Field(ge=2, le=10)] = 2
    has_arbitrary_labels: ClassVar[bool] = True

    def build_state_parameter_names(self, *prefixes: str) -> tuple[str, ...]:
        return tuple(f"{prefix}{k + 1}" for prefix in prefixes for k in range(self.components))

    @abstractmethod
    def get_emission_means(self, values: Array) -> Array:
        """Return the mean of each state's emission at the natural parameters `values`."""

    @abstractmethod
    def compute_randomised_cdf_by_state(self, values: Array, y: Array, uniforms: Array) -> Array:
        """Return P(Y < `y`) + `uniforms`·P(Y = `y`) in each state, as (rows, states)."""


class NormalEmissionModel(FiniteStateModel):
    sd: PositiveFloat | None = None  # a known standard deviation, the same in every state
    sd_ratio: OpenUnitFloat = 0.05  # a smaller ratio of standard deviations is degenerate

    @property
    def emission_names(self) -> tuple[str, ...]:
        return (
            self.build_state_parameter_names("mean")
            if self.sd
            else self.build_state_parameter_names("mean", "sd")
        )

    def get_emission_means(self, values: Array) -> Array:
        return self.get_means_and_sds(values)[0]

    def compute_randomised_cdf_by_state(self, values: Array, y: Array, uniforms: Array) -> Array:
        means, sds = self.get_means_and_sds(values)
        return ndtr((y[:, None] - means) / sds)

    def build_emission(self, y: Array) -> Emission:
        return KnownSdNormalEmission(y, self.sd) if self.sd else NormalEmission(y)

    def get_means_and_sds(self, truth: Array) -> tuple[Array, Array]:
        values = truth[-len(self.emission_names) :].reshape(-1, self.components)
        if not self.sd and (values[1] <= 0).any():
            raise InputError("each sd must be positive")
        return values[0], np.full(self.components, self.sd) if self.sd else values[1]

    def simulate_emissions(self, truth: Array, states: Array, rng: np.random.Generator) -> Array:
        means, sds = self.get_means_and_sds(truth)
        return rng.normal(means[states], sds[states])


def build_row_stochastic_matrix(values: Array, value_mask: Array) -> Array:
    """Return rows with `values` at `value_mask`; each row's other entry makes its sum 1."""
    rows = np.zeros(value_mask.shape)
    rows[value_mask] = values
    rows[~value_mask] = 1 - rows.sum(axis=1)
    if not (rows > 0).all():
        raise InputError("probabilities must be positive, and those of one row sum to less than 1")
    return rows


class FiniteStateProblem(ExponentialFamily, ExactDraws):
    """`free_mask` marks the logits that vary; the first `reported_row_count` rows are reported."""

    def __init__(
        self, names: tuple[str, ...], emission: Emission, free_mask: Array,
        reported_row_count: int, min_sd_ratio: float = 0.0,
    ) -> None:  # fmt: skip
        self.names, self.emission, self.min_sd_ratio = names, emission, min_sd_ratio
        self.free_mask, self.reported_mask = free_mask, free_mask[:reported_row_count]
        self.n, self.state_count = len(emission.features), free_mask.shape[1]
        self.logit_count = int(free_mask.sum())
        self._max_logit = -compute_log_probability_lower_bound(-MAX_LOGIT, self.n)
        self._min_probability = compute_zero_probability_threshold(self.n)
        logit_bounds = np.full(self.logit_count, self._max_logit)
        self.lower = np.concatenate([-logit_bounds, emission.lower.repeat(self.state_count)])
        self.upper = np.concatenate([logit_bounds, emission.upper.repeat(self.state_count)])
        self._reference_state_indices = np.arange(len(free_mask)), free_mask.argmin(axis=1)
        self._logit_rows, self._logit_states = np.nonzero(free_mask)
        self._log_probability_cache = b"", np.empty(0)
        self._same_row_mask = self._logit_rows[:, None] == self._logit_rows

    def _unpack_log_probabilities_and_emission(self, theta: Array) -> tuple[Array, Array]:
        """Split `theta` into rows of log probabilities and emission parameters by state."""
        key, logits = self._log_probability_cache  # the density, score and Hessian share one θ
        if key != theta.tobytes():
            logits = np.zeros(self.free_mask.shape)
            logits[self.free_mask] = theta[: self.logit_count]
            logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
            self._log_probability_cache = theta.tobytes(), logits
        return logits, theta[self.logit_count :].reshape(-1, self.state_count)

    def _pack_theta(self, log_probabilities: Array, emission_theta: Array) -> Array:
        logits = log_probabilities - log_probabilities[self._reference_state_indices][:, None]
        return np.concatenate([logits[self.free_mask], emission_theta.ravel()])

    def _clip_to_bounds(self, theta: Array) -> Array:
        return np.minimum(np.maximum(theta, self.lower), self.upper)

    def split_state_and_emission_terms(self, statistics: Array) -> tuple[Array, Array]:
        """Split `statistics`, or η, into state rows and feature rows, with a column per state."""
        table = statistics.reshape(-1, self.state_count)
        return table[: len(self.free_mask)], table[len(self.free_mask) :]

    def natural(self, theta: Array) -> Array:
        log_rows, emission_theta = self._unpack_log_probabilities_and_emission(theta)
        probabilities = np.exp(log_rows[: len(self.reported_mask)][self.reported_mask])
        return np.concatenate([probabilities, self.emission.to_natural(emission_theta).ravel()])

    def working(self, values: Array) -> Array:
        count = int(self.reported_mask.sum())
        log_rows = np.zeros(self.free_mask.shape)
        log_rows[: len(self.reported_mask)] = np.log(
            build_row_stochastic_matrix(values[:count], self.reported_mask)
        )
        return self._pack_theta(
            log_rows, self.emission.to_working(values[count:].reshape(-1, self.state_count))
        )

    @property
    def space(self) -> FiniteStateParameterSpace:
        return FiniteStateParameterSpace(self)

    @abstractmethod
    def compute_predicted_and_smoothed_probabilities(self, theta: Array) -> tuple[Array, Array]:
        """Return P(zₜ | earlier rows) and P(zₜ | all rows) at `theta`, each as (rows, states)."""

    @abstractmethod
    def draw_prior_states(self, theta: Array, rng: np.random.Generator) -> Array:
        """Draw a state for each row from the model at `theta`, ignoring the data."""

    def start(self) -> Array:
        """Return the estimate that assigns equal groups of the sorted data to the states."""
        groups = np.array_split(np.argsort(self.emission.locations), self.state_count)
        sums = np.array([self.emission.features[rows].sum(axis=0) for rows in groups]).T
        # Shrink towards the whole sample, so that a group of tied values has a positive sd.
        sums += 0.01 * sums.mean(axis=1, keepdims=True)
        return self._clip_to_bounds(
            self._pack_theta(
                np.zeros(self.free_mask.shape), self.emission.compute_complete_data_mle(sums)
            )
        )

    def eta(self, theta: Array) -> Array:
        log_rows, emission_theta = self._unpack_log_probabilities_and_emission(theta)
        return np.concatenate([log_rows, self.emission.eta(emission_theta)]).ravel()

    def eta_jacobian(self, theta: Array) -> Array:
        log_rows, emission_theta = self._unpack_log_probabilities_and_emission(theta)
        rows, states, columns = self._logit_rows, self._logit_states, np.arange(self.logit_count)
        per_state = self.emission.eta_jacobian(emission_theta)
        jacobian: Array = np.zeros(
            (len(self.free_mask) + len(per_state), self.state_count, len(theta))
        )
        jacobian[rows, :, columns] = -np.exp(log_rows[self.free_mask])[:, None]
        jacobian[rows, states, columns] += 1
        jacobian = jacobian.reshape(-1, len(theta))
        jacobian[self.free_mask.size :, self.logit_count :] = _interleave_per_state_blocks(
            per_state
        )
        return jacobian

    def eta_hessian(self, theta: Array, statistics: Array) -> Array:
        log_rows, emission_theta = self._unpack_log_probabilities_and_emission(theta)
        counts, sums = self.split_state_and_emission_terms(statistics)
        probabilities, k = np.exp(log_rows[self.free_mask]), self.logit_count
        within_row = self._same_row_mask * probabilities - _get_identity_matrix(k)
        hessian = np.zeros((len(theta), len(theta)))
        hessian[:k, :k] = (counts.sum(axis=1)[self._logit_rows] * probabilities)[
            :, None
        ] * within_row
        hessian[k:, k:] = _interleave_per_state_blocks(
            self.emission.eta_hessian(emission_theta, sums)
        )
        return hessian

    def complete_mle(self, statistics: Array) -> Array:
        counts, sums = self.split_state_and_emission_terms(statistics)
        # The floor keeps the odds of the other states when the reference state is empty.
        floor = counts.max(axis=1, keepdims=True) * np.exp(-self._max_logit) + PSEUDO_COUNT
        log_rows = np.log(np.maximum(counts, floor))
        return self._clip_to_bounds(
            self._pack_theta(log_rows, self.emission.compute_complete_data_mle(sums))
        )

    def posterior_draw(self, statistics: Array, rng: np.random.Generator) -> Array:
        counts, sums = self.split_state_and_emission_terms(statistics)
        log_rows = np.log(rng.gamma(counts + 1))
        return self._clip_to_bounds(
            self._pack_theta(log_rows, self.emission.draw_posterior_parameters(sums, rng))
        )

    @property
    def coordinates(self) -> Array:
        return np.arange(self.n) if self.blocks == 1 else np.zeros(self.n, dtype=int)

    @property
    def stored_values_per_draw(self) -> int:
        return self.blocks * (
            self.free_mask.size + self.emission.features.shape[1] * self.state_count
        )


class FiniteStateParameterSpace(ParameterSpace[FiniteStateProblem]):
    @property
    def natural_bounds(self) -> Array:
        bounds = {"w": (0, 1), "p": (0, 1), "mean": (-np.inf, np.inf)}
        return np.array([bounds.get(name.rstrip("0123456789"), (0, np.inf)) for name in self.names])

    @property
    def wald_testable_mask(self) -> Array:
        return np.zeros(len(self.names), dtype=bool)

    def draw_random_start(self, rng: np.random.Generator, centre: Array | None = None) -> Array:
        """Centre states on random observations. Given `centre`, redraw only one of its states."""
        problem, state_count = self.problem, self.problem.state_count
        log_rows, emission_theta = problem._unpack_log_probabilities_and_emission(problem.start())
        emission_theta, locations = emission_theta.copy(), problem.emission.locations
        # Half are drawn by rank and half by value, so that small outlying groups get a state.
        targets = rng.uniform(locations.min(), locations.max(), state_count)
        by_value = locations[np.abs(locations[:, None] - targets).argmin(axis=0)]
        emission_theta[0] = np.where(
            rng.random(state_count) < 0.5, by_value, rng.choice(locations, state_count)
        )
        emission_theta[1:] = rng.uniform(-2.8, 0, emission_theta[1:].shape)
        if len(log_rows) > 1:
            log_rows = rng.normal(0, 0.7, log_rows.shape)
            log_rows[:-1] += rng.uniform(0, 3) * np.eye(state_count)
        if centre is not None:
            unchanged = np.arange(state_count) != rng.integers(state_count)
            previous = problem._unpack_log_probabilities_and_emission(centre)[1]
            # Relative to the largest log sd, to cover every sd that is not degenerate.
            emission_theta[1:] += previous[1:].max(axis=1, keepdims=True)
            emission_theta[:, unchanged] = previous[:, unchanged]
        return problem._clip_to_bounds(problem._pack_theta(log_rows, emission_theta))

    def draw_large_random_perturbation(self, rng: np.random.Generator, centre: Array) -> Array:
        """Draw very unequal probabilities, as of a rare state or of a nearly periodic chain.

        One state of `centre` is redrawn, or replaced by a perturbed copy of another.
        """
        problem = self.problem
        emission_theta = problem._unpack_log_probabilities_and_emission(
            self.draw_random_start(rng, centre)
        )[1]
        if rng.random() < 0.5:
            emission_theta = problem._unpack_log_probabilities_and_emission(centre)[1].copy()
            replaced, split = rng.permutation(problem.state_count)[:2]
            emission_theta[:, replaced] = emission_theta[:, split] + rng.normal(
                0, 0.3, len(emission_theta)
            )
        return problem._clip_to_bounds(
            problem._pack_theta(rng.normal(0, 2.5, problem.free_mask.shape), emission_theta)
        )

    def find_relabelling_matrix(self, theta: Array, reference: Array | None) -> Array | None:
        problem = self.problem
        emission_theta = problem._unpack_log_probabilities_and_emission(theta)[1]
        order = np.argsort(emission_theta[0], kind="stable")
        if reference is not None:
            target = problem._unpack_log_probabilities_and_emission(reference)[1]
            if len(target) == 1:  # on a line, the closest matching is the sorted one
                order = order[np.argsort(np.argsort(target[0]))]
            else:
                distances = ((target[:, :, None] - emission_theta[:, None, :]) ** 2).sum(axis=0)
                order = linear_sum_assignment(distances)[1]
        if (order == np.arange(problem.state_count)).all():
            return None
        rows = order.tolist() if len(problem.free_mask) > 1 else []
        row_order = [*rows, len(problem.free_mask) - 1]
        images = [
            problem._pack_theta(log_rows[row_order][:, order], emission_part[:, order])
            for log_rows, emission_part in map(
                problem._unpack_log_probabilities_and_emission, np.eye(len(theta))
            )
        ]
        return np.array(images).T.round()

    def align_labels_to_last_row(self, thetas: Array) -> Array:
        problem = self.problem
        orders = np.argsort(thetas[:, problem.logit_count :][:, : problem.state_count], axis=1)
        thetas = thetas.copy()
        for row in np.flatnonzero((orders != orders[-1]).any(axis=1)):
            thetas[row] = self.apply_relabelling(thetas[row], thetas[-1])
        return thetas

    def _compute_probabilities_and_zero_masks(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return the probabilities, and masks of the probabilities and emission values at 0."""
        problem = self.problem
        log_rows, emission_theta = problem._unpack_log_probabilities_and_emission(theta)
        probabilities, emission = np.exp(log_rows), problem.emission
        zero_emissions = emission.find_zero_parameter_mask(
            emission.to_natural(emission_theta)
        ).ravel()
        return probabilities, probabilities < problem._min_probability, zero_emissions

    def find_boundary_mask(self, theta: Array) -> Array:
        probabilities, mask, zero_emissions = self._compute_probabilities_and_zero_masks(theta)
        # If the reference state's probability is 0, its row's logits diverge together; fix one.
        rows = np.flatnonzero(mask[self.problem._reference_state_indices])
        mask[rows, probabilities[rows].argmax(axis=1)] = True
        return np.concatenate([mask[self.problem.free_mask], zero_emissions])

    def describe_boundary(self, theta: Array) -> str:
        _, mask, zero_emissions = self._compute_probabilities_and_zero_masks(theta)
        # States are reported in order of their rates, so those with a rate of 0 come first.
        zeros = list(self.names[-len(zero_emissions) :][: zero_emissions.sum()])
        zeros += ["a probability"] if mask[: len(self.problem.reported_mask)].any() else []
        verb = "are" if zeros[1:] else "is"
        return f"{' and '.join(zeros)} {verb} estimated at 0" if zeros else ""

    def find_natural_boundary_mask(self, values: Array) -> Array:
        problem = self.problem
        probabilities, emission_values = np.split(values, [problem.reported_mask.sum()])
        at_bound = np.minimum(probabilities, 1 - probabilities) < problem._min_probability
        return np.concatenate(
            [at_bound, problem.emission.find_zero_parameter_mask(emission_values)]
        )

    def snap_to_boundary(self, values: Array) -> Array:
        problem = self.problem
        probabilities, emission_values = np.split(values, [problem.reported_mask.sum()])
        rows = np.zeros(problem.reported_mask.shape)
        rows[problem.reported_mask] = probabilities
        rows[~problem.reported_mask] = 1 - rows.sum(axis=1)
        rows[rows < problem._min_probability] = 0
        rows /= rows.sum(axis=1, keepdims=True)
        emission_values = np.where(
            problem.emission.find_zero_parameter_mask(emission_values), 0, emission_values
        )
        return np.append(rows[problem.reported_mask], emission_values)

    def describe_degeneracy(self, theta: Array) -> str:
        problem = self.problem
        emission_theta = theta[problem.logit_count :].reshape(-1, problem.state_count)
        if problem.emission.compute_min_to_max_sd_ratio(emission_theta) < problem.min_sd_ratio:
            return f"the smallest sd is below {problem.min_sd_ratio:g} of the largest"
        return ""

    def has_enough_data_per_component(self, theta: Array) -> bool:
        problem = self.problem
        statistics = problem.cumulants(problem.eta(theta), covariance=False).mean.sum(axis=0)
        return bool(
            problem.split_state_and_emission_terms(statistics)[1][0].min() >= MIN_STATE_OCCUPANCY
        )


def _interleave_per_state_blocks(blocks: Array) -> Array:
    """Arrange `blocks` (rows, columns, states) as one matrix, with 0 between different states."""
    rows, columns, states = blocks.shape
    full = blocks[:, None] * _get_identity_matrix(states)[:, None, :]
    return full.reshape(rows * states, columns * states)
