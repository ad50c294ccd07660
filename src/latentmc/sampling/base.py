"""The base classes of point sets and samplers, and the state that a sampler retains in a fit."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from latentmc.models.base import Problem
from latentmc.numerics import Array
from latentmc.sampling.weights import Sample
from latentmc.settings.errors import InputError
from latentmc.settings.options import Component


class PointSet(Component):
    """Points in the unit cube, in independent units from which Monte Carlo errors are estimated."""

    supports_mcmc: ClassVar[bool] = False  # whether successive points may drive one Markov chain

    def round_to_valid_size(self, size: int) -> int:
        """Return the nearest valid number of points, which is at most `size` where possible."""
        return size

    def get_independent_unit_size(self, size: int) -> int:
        """Return the number of consecutive points that form one independent unit among `size`."""
        return 1

    def with_default_set_count(self, set_count: int) -> PointSet:
        """Return this point set with `set_count` independent replicates, unless `sets` is given.

        A point set that needs no replicates for an error estimate returns itself.
        """
        return self

    def compute_log_weight_terms_by_row(self, uniforms: Array) -> Array | None:
        """Return each row's term of the points' log weights, or None if the weights are equal.

        The result has the shape of `uniforms`, (rows, points).
        """
        return None

    @abstractmethod
    def uniforms(self, coordinates: Array, size: int, rng: np.random.Generator) -> Array:
        """Return `size` points as an array (len(`coordinates`), `size`) of uniforms on (0, 1).

        `coordinates` gives each row's index among the rows of its block, and so the dimension of
        the point set that the row takes. `size` is a result of `round_to_valid_size`. All
        randomness must come from `rng`.
        """


class IndependentPoints(PointSet):
    supports_mcmc: ClassVar[bool] = True

    def uniforms(self, coordinates: Array, size: int, rng: np.random.Generator) -> Array:
        return rng.random((len(coordinates), size))


@dataclass(slots=True)
class StateStore:
    """The state that an algorithm's components retain between calls: one record of each type."""

    _records: dict[type, Any] = field(default_factory=dict)

    def of[S](self, record_type: type[S]) -> S:
        """Return the record of `record_type`, which is created with its defaults on first use."""
        if record_type not in self._records:
            self._records[record_type] = record_type()
        return self._records[record_type]


@dataclass(slots=True)
class SamplerState:
    """The generator and point set of one fit, and the state retained between its samples."""

    rng: np.random.Generator
    points: PointSet
    memory: StateStore = field(default_factory=StateStore)


class Sampler(Component):
    """A method of simulating from p(z | y; φ)."""

    is_stochastic: ClassVar[bool] = True

    @abstractmethod
    def check(self, problem: Problem, points: PointSet) -> None:
        """Raise `InputError` unless the sampler supports `problem` with the point set `points`.

        The caller prefixes the message with the algorithm, so begin it with a verb: "needs …".
        """

    def convert_to_preferred_blocks(self, problem: Problem) -> Problem:
        """Return `problem` with the sampler's preferred blocks, if the estimator permits any."""
        return problem

    def validate_draw_count(self, draw_count: float) -> None:
        """Raise `InputError` if `draw_count` is too small for this sampler."""

    @abstractmethod
    def sample(
        self, problem: Problem, phi: Array, size: int, sampler_state: SamplerState
    ) -> Sample:
        """Return a weighted sample of `size` draws from p(z | y; `phi`) for `problem`.

        `phi` is on the working scale. `sampler_state` provides the generator `rng`, the
        point set `points`, and `memory` for state to retain between calls. The result's
        `log_weights` have shape (blocks, points), and the last axis of its `latent`
        indexes the points.
        """


def raise_if_points_are_mcmc_only(points: PointSet) -> None:
    """Raise `InputError` if `points` is valid only as the driving sequence of a Markov chain."""
    if points.supports_mcmc and type(points) is not IndependentPoints:
        raise InputError(f"has the points {points}, which are made for the sampler metropolis")
