"""A user-defined model: named parameters and a complete-data log density in NumPy."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit, logit

from latentmc.models.base import ExactDraws, Model
from latentmc.models.continuous import Grouping, Proposal
from latentmc.models.user.mode_mixture import ModeMixtureProposal
from latentmc.models.user.parameter_space import BOUNDARY_VALUES, BaseUserProblem
from latentmc.numerics import Array
from latentmc.settings.errors import InputError
from latentmc.settings.options import flatten_named_vectors
from latentmc.settings.plugins import format_user_code_error
lazy from latentmc.data.table import DataTable

MAX_BLOCK_DIMENSION = 30
ENTRIES_PER_CHUNK = 2**17
# For each constraint: the map to the natural scale, its inverse, and the working bound.
CONSTRAINT_TRANSFORMS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any], float]] = {
    "real": (np.positive, np.positive, 1e9),
    "positive": (np.exp, np.log, 30.0),
    "probability": (expit, logit, 15.0),
    "correlation": (np.tanh, np.arctanh, 8.0),
}
DataColumns = dict[str, Array]


@lru_cache(maxsize=4)
def _get_cached_grouping(codes: bytes) -> Grouping:
    """Return the grouping for `codes`. On small data it costs more to build than a log density."""
    group = np.frombuffer(codes, dtype=np.intp)
    return Grouping(group, int(group.max()) + 1)


class UserModel(Model):
    """The base class of user-defined models; docs/reference.md lists its members.

    Annotated attributes become options. In each method, `p` has the parameters as attributes,
    `data` is a dict of arrays, and `z` has the shape (draws, *latent_shape).
    """

    # Each is real, positive, probability or correlation; or a vector, such as ("real", 3).
    parameters: ClassVar[Mapping[str, str | tuple[str, int]]] = {}
    variables: ClassVar[tuple[str, ...]] = ("y",)  # the numeric columns that the model reads
    groups: ClassVar[tuple[str, ...]] = ()  # columns of labels, which `data` codes as 0, 1, 2, …

    @abstractmethod
    def log_density(self, p: Any, z: Array, data: DataColumns) -> Array:
        """Return log f(y, `z`; `p`) with all constants, as (draws, blocks)."""

    def latent_shape(self, data: DataColumns) -> tuple[int, ...]:
        """Return (blocks,) or (blocks, dimension); by default one value per group, or per row."""
        return (
            int(data[self.groups[0]].max()) + 1 if self.groups else len(data[self.variables[0]]),
        )

    def generate(self, p: Any, n: int, rng: np.random.Generator) -> DataColumns:
        """Simulate a data set of size `n` at `p`, as a dict of columns. Required for studies."""
        raise InputError(f"{self} needs a method generate(p, n, rng) to simulate data")

    def start(self, data: DataColumns) -> Mapping[str, Any]:
        """Optional: return starting values by parameter name. Omitted ones start at 0, 1 or ½."""
        return {}

    def latent_start(self, p: Any, data: DataColumns) -> Array | float:
        """Optional: return a z with a finite density, which must broadcast to `latent_shape`."""
        return 0.0

    def score(self, p: Any, z: Array, data: DataColumns) -> Mapping[str, Array] | None:
        """Optional, for speed: return the derivative of `log_density` in each parameter, by name.

        A scalar's derivative is (draws, blocks), and a vector's is (draws, blocks, entries).
        """
        return None

    def draw(self, p: Any, uniforms: Array, data: DataColumns) -> Array | None:
        """Optional: map `uniforms`, which have the shape of z, to exact draws of z given `data`."""
        return None

    def mean(self, p: Any, z: Array, data: DataColumns) -> Array:
        """Optional, for predictions: return E[y | `z`] of each row, as (draws, rows)."""
        raise InputError(f"{self} needs a method mean(p, z, data) for predictions")

    def respond(self, p: Any, z: Array, data: DataColumns, rng: np.random.Generator) -> Array:
        """Optional, for residuals: draw the first variable given `z`, as (draws, rows)."""
        raise InputError(f"{self} needs a method respond(p, z, data, rng) for residuals")

    @staticmethod
    def sum_by(values: Array, group: Array) -> Array:
        """Sum `values` (draws, rows) by each row's index in `group`, giving (draws, groups)."""
        codes = np.asarray(group, dtype=np.intp).tobytes()
        return _get_cached_grouping(codes).sum_by_group(values.T).T

    @property
    def parameter_constraints(self) -> dict[str, str]:
        """The constraint of each scalar parameter. A vector beta gives beta_0, beta_1, …"""
        pairs = []
        for name, declared in self.parameters.items():
            match declared:
                case str(kind) if kind in CONSTRAINT_TRANSFORMS:
                    pairs.append((name, kind))
                case (str(kind), int() | np.integer() as size) if (
                    kind in CONSTRAINT_TRANSFORMS and size > 0
                ):
                    pairs += flatten_named_vectors({name: [kind] * size}).items()
                case _:
                    pairs = []
                    break
        if not pairs:
            raise InputError(
                f"{self}.parameters must map each name to one of "
                f"{', '.join(CONSTRAINT_TRANSFORMS)}, or to a constraint and a length, "
                "such as ('real', 3)"
            )
        if len(constraints := dict(pairs)) < len(pairs):
            raise InputError(f"{self}.parameters has a name that is also a vector's entry")
        return constraints

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.parameter_constraints)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.variables, *self.groups]))

    @property
    def grouping_columns(self) -> list[set[str]]:
        return [{name} for name in self.groups]

    def is_overridden_by_user(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(UserModel, method)

    def call_user_method(self, method: str, *arguments: Any) -> Any:
        """Call the user's `method`; raise `InputError` with the location of any failure."""
        try:
            with np.errstate(all="ignore"):
                return getattr(self, method)(*arguments)
        except InputError, MemoryError:
            raise
        except Exception as error:
            file = getattr(sys.modules[type(self).__module__], "__file__", "")
            raise InputError(
                f"{self}.{method} fails: {format_user_code_error(error, file)}"
            ) from error

    def to_unconstrained(self, values: Array) -> Array:
        """Map natural `values` to the real line. Raise `InputError` if out of range."""
        with np.errstate(all="ignore"):
            unconstrained = [
                CONSTRAINT_TRANSFORMS[kind][1](x)
                for kind, x in zip(self.parameter_constraints.values(), values, strict=True)
            ]
        for (name, kind), value in zip(
            self.parameter_constraints.items(), unconstrained, strict=True
        ):
            if not math.isfinite(value):
                raise InputError(f"{name} is outside the range of its constraint, {kind}")
        return np.array(unconstrained)

    def to_parameter_namespace(self, values: Array) -> SimpleNamespace:
        """Convert natural `values` to the argument `p` of the user's methods."""
        p, remaining = SimpleNamespace(), iter(values)
        for name, kind in self.parameters.items():
            value = (
                next(remaining) if isinstance(kind, str) else np.fromiter(remaining, float, kind[1])
            )
            setattr(p, name, value)
        return p

    def compute_starting_values(self, data: DataColumns) -> Array:
        """Return the user's start on the natural scale, with scalars broadcast to vectors."""
        start = dict(self.call_user_method("start", data))
        for name, kind in self.parameters.items():
            if not isinstance(kind, str) and name in start and np.ndim(start[name]) == 0:
                start[name] = [start[name]] * kind[1]
        defaults = {
            name: CONSTRAINT_TRANSFORMS[kind][0](0.0)
            for name, kind in self.parameter_constraints.items()
        }
        return self.to_parameter_vector(defaults | flatten_named_vectors(start))

    def simulate(self, truth: Array, n: int, rng: np.random.Generator) -> DataColumns:
        pairs = zip(self.parameter_constraints.values(), truth, strict=True)
        on_boundary = [value in BOUNDARY_VALUES.get(kind, ()) for kind, value in pairs]
        self.to_unconstrained(np.where(on_boundary, 0.5, truth))  # validates the other values
        return self.call_user_method("generate", self.to_parameter_namespace(truth), n, rng)

    def given(self, data: DataColumns) -> UserProblem:
        arrays = {name: np.asarray(column) for name, column in data.items()}
        return (ExactUserProblem if self.is_overridden_by_user("draw") else UserProblem)(
            self, arrays
        )

    def read(self, table: DataTable) -> UserProblem:
        table.drop_incomplete_rows()
        factors = {name: table.get_grouping_factor(name) for name in self.groups}
        data = {
            name: table.get_numeric_values(name) for name in self.variables if name not in factors
        }
        problem = self.given(data | {name: factor.codes for name, factor in factors.items()})
        if factors and len(levels := factors[self.groups[0]].levels) == problem.blocks:
            problem.block_labels = list(levels)
        problem.row_indices = np.flatnonzero(table.row_mask)
        return problem


class UserProblem(BaseUserProblem):
    supports_standardisation = True

    def __init__(self, model: UserModel, data: DataColumns) -> None:
        self.model, self.data, self.names = model, data, model.names
        self.latent_shape = tuple(model.call_user_method("latent_shape", data))
        self.blocks, self.block_dimension = self.latent_shape[0], math.prod(self.latent_shape[1:])
        if self.block_dimension > MAX_BLOCK_DIMENSION:
            raise InputError(
                f"{model} has {self.block_dimension} latent values per block; "
                f"the limit is {MAX_BLOCK_DIMENSION}"
            )
        self.scalars = Grouping(np.arange(self.blocks).repeat(self.block_dimension), self.blocks)
        self.rows = 10 * max(column.size for column in data.values())  # NumPy is slower than Numba
        # A nonlinear model is often skewed, and the default t then gives rare large weights.
        self.proposal_df = 2 * self.block_dimension if self.block_dimension > 1 else None
        self.block_labels = [str(block) for block in range(self.blocks)]
        self.constraints = np.array([*model.parameter_constraints.values()])
        self.upper = np.array([CONSTRAINT_TRANSFORMS[kind][2] for kind in self.constraints])
        self.lower, self.parameter_scales = -self.upper, np.ones(len(self.names))
        self._natural_start = model.compute_starting_values(data)
        self.initial_theta = model.to_unconstrained(self._natural_start)
        self.parameter_scales = self._estimate_parameter_scales()
        self.initial_theta /= self.parameter_scales

    def _estimate_parameter_scales(self) -> Array:
        """Return the scale of each parameter, which is 1 unless its constraint is real.

        Then it is the smallest power of ten over which the blocks' mean absolute second difference
        of the log density reaches 0.3.
        """
        theta, scales = self.working(self._natural_start), np.ones(len(self.names))
        latent = self.compute_latent_start(theta) + np.array([0.1, -0.2])
        centre = self.block_log_density(theta, latent)
        for j in np.flatnonzero(self.constraints == "real"):
            for scale in 10.0 ** np.arange(-9, 10):
                step = scale * (np.arange(len(theta)) == j)
                endpoint_sum = sum(self.block_log_density(theta + h, latent) for h in (step, -step))
                with np.errstate(invalid="ignore"):
                    if not np.abs(endpoint_sum - 2 * centre).mean() < 0.3:
                        scales[j] = scale
                        break
        return scales

    def natural(self, theta: Array) -> Array:
        pairs = zip(self.constraints.tolist(), theta * self.parameter_scales, strict=True)
        return np.array([CONSTRAINT_TRANSFORMS[kind][0](x) for kind, x in pairs])

    def working(self, values: Array) -> Array:
        return (
            self.model.to_unconstrained(self.space.move_to_interior(values)) / self.parameter_scales
        )

    def start(self) -> Array:
        theta = self.working(self._natural_start)
        if not np.isfinite(self.block_log_density(theta, self.compute_latent_start(theta))).all():
            z = (
                "the z of latent_start"
                if self.model.is_overridden_by_user("latent_start")
                else "z = 0"
            )
            raise InputError(
                f"{self.model}.log_density is not finite at the start with {z}; latent values "
                "must range over all real numbers, and the methods start(data) and "
                "latent_start(p, data) can give a better start"
            )
        return theta

    def compute_latent_start(self, theta: Array) -> Array:
        """Return the start of the search for the mode at `theta`, as (scalars, 1)."""
        z = self.model.call_user_method(
            "latent_start", self.model.to_parameter_namespace(self.natural(theta)), self.data
        )
        return self.broadcast_user_result(z, self.latent_shape, "latent_start").reshape(-1, 1)

    def broadcast_user_result(self, values: Any, shape: tuple[int, ...], source: str) -> Array:
        """Broadcast `values` to `shape`; raise `InputError` that names `source` if that fails."""
        try:
            return np.broadcast_to(np.asarray(values, dtype=float), shape)
        except TypeError, ValueError:
            raise InputError(
                f"{self.model}.{source} must give numbers of the shape {(*map(int, shape),)}"
            ) from None

    def collect_chunk_sizes_and_user_results(
        self, method: str, theta: Array, values: Array
    ) -> list[tuple[int, Any]]:
        """Call `method` on chunks of `values` (scalars, draws); return (draws, result) pairs."""
        model, p = self.model, self.model.to_parameter_namespace(self.natural(theta))
        size = max(1, 10 * ENTRIES_PER_CHUNK // self.rows)
        chunks = (values[:, first : first + size].T for first in range(0, values.shape[1], size))
        return [
            (
                len(z),
                model.call_user_method(method, p, z.reshape(-1, *self.latent_shape), self.data),
            )
            for z in chunks
        ]

    def block_log_density(self, theta: Array, latent: Array) -> Array:
        chunks = self.collect_chunk_sizes_and_user_results("log_density", theta, latent)
        for draw_count, chunk in chunks:
            if np.shape(chunk) != (expected := (draw_count, self.latent_shape[0])):
                raise InputError(
                    f"{self.model}.log_density returns the shape {np.shape(chunk)}; for z of the "
                    f"shape {(draw_count, *self.latent_shape)} it must return {expected}"
                )
        values = np.concatenate([chunk for _, chunk in chunks]).T
        return np.ascontiguousarray(np.where(np.isnan(values), -np.inf, values))

    def score(self, theta: Array, latent: Array) -> Array:
        if not self.model.is_overridden_by_user("score"):
            return np.nan_to_num(super().score(theta, latent), nan=0, posinf=0, neginf=0)
        chunks = self.collect_chunk_sizes_and_user_results("score", theta, latent)
        natural = np.concatenate([self._stack_user_scores(*chunk) for chunk in chunks]).transpose(
            1, 2, 0
        )
        return self.sum_blocks_if_joint(natural * self.natural_jacobian(theta).diagonal()[:, None])

    def _stack_user_scores(self, draw_count: int, scores: Mapping[str, Array]) -> Array:
        """Stack the user's `scores` as (draws, blocks, parameters)."""
        columns = []
        for name, kind in self.model.parameters.items():
            if name not in scores:
                raise InputError(f"{self.model}.score gives nothing for {name}")
            shape = (draw_count, self.latent_shape[0], *(() if isinstance(kind, str) else kind[1:]))
            columns.append(
                np.atleast_3d(
                    self.broadcast_user_result(scores[name], shape, f"score, for {name},")
                )
            )
        return np.concatenate(columns, axis=2)

    _multimodality_cache = b"", False  # the bytes of the last θ, and the result there

    def has_multimodal_latent(self, theta: Array) -> bool:
        if self._multimodality_cache[0] != (key := theta.tobytes()):
            proposal = ModeMixtureProposal.from_problem(self, theta, None).with_missed_modes_added()
            self._multimodality_cache = key, proposal.is_multimodal
        return self._multimodality_cache[1]

    def laplace(self, theta: Array, warm_start: Any = None) -> Proposal:
        return ModeMixtureProposal.from_problem(self, theta, warm_start)

    def latent_labels(self) -> list[tuple[str, str, str]]:
        return [
            ("z", level, str(index))
            for level in self.block_labels
            for index in range(self.block_dimension)
        ]


class ExactUserProblem(UserProblem, ExactDraws):
    def draw(self, theta: Array, uniforms: Array) -> Array:
        chunks = self.collect_chunk_sizes_and_user_results("draw", theta, uniforms)
        return np.concatenate(
            [np.reshape(chunk, (draw_count, -1)) for draw_count, chunk in chunks]
        ).T
