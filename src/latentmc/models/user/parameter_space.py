"""The boundaries of a user's model: a scale at 0, a probability at 0 or 1, a correlation at ±1.

A user's density need not exist on such a boundary, which is at infinity on the working scale. So
the likelihood is scanned on a grid towards it, with the other parameters fixed. If it converges,
the last scan point represents the boundary. If it increases at a constant rate up to the last
point, it is unbounded. No optimiser reaches a grid value by chance, so a parameter is on its
boundary if and only if it equals one.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from latentmc.models.continuous import ContinuousLatent
from latentmc.models.parameter_space import ParameterSpace
from latentmc.numerics import Array
from latentmc.numerics.tolerances import TOLERANCES

SCAN_STEP = math.log(10) / 2  # the grid is (k + SCAN_OFFSET)·SCAN_STEP on the working scale
SCAN_OFFSET = 1 / math.pi  # irrational, so that no round number is on the grid
UNIDENTIFIED_VALUE = 2.0**-100  # marks a correlation that a variance of 0 leaves unidentified
MAX_SCAN_POINTS = 20  # at smaller scales, rounding error dominates the density
MIN_BOUNDARY_STEPS = 4  # scan steps from its start, beyond which a parameter is near its boundary
SCAN_TOLERANCE = 1e-5  # a smaller change in log-likelihood between scan points is convergence
MIN_UNBOUNDED_GAIN = 0.4  # per step; one exactly fitted value gives SCAN_STEP, half for a variance
# A scan stops this far below its maximum. A restart allows more, as other parameters will adapt.
MAX_SCAN_DROP, MAX_RESTART_SCAN_DROP = 10, 40
RESCAN_DISTANCE = 0.02  # a scan that dropped is not repeated from a θ within this distance
# The information in a working parameter. Above the first, its boundary is over 5 SE away. Below
# the second, the sign of its gradient is unreliable.
MAX_SCAN_CURVATURE, FLAT_CURVATURE = 25, 0.05
MIN_RESTART_SE, RESTART_OFFSETS = 1.0, (-1.0, 1.0)  # on the working scale
INTERIOR_MARGIN = 1e-3  # for a scale, relative to its start
STRONG_CORRELATION = 1.5  # atanh 0.9
EVALUATION_ERRORS = (FloatingPointError, ValueError)  # user code may reject an extreme value
BOUNDARY_VALUES = {"positive": (0,), "probability": (0, 1), "correlation": (-1, 1)}
Index = int | np.integer


class BoundaryScan(NamedTuple):
    """The evaluated scan points, with the one nearest to the boundary last."""

    thetas: list[Array]
    logliks: list[float]
    converged: bool = False
    unbounded: bool = False


class BaseUserProblem(ContinuousLatent):
    """The members of a user's problem that its parameter space uses."""

    constraints: Array  # the name of each parameter's constraint
    initial_theta: Array

    @property
    def space(self) -> UserParameterSpace:
        return UserParameterSpace(self)

    @cached_property
    def last_theta_of_dropped_scans(self) -> dict[Index, Array]:
        """For each parameter, the last θ from which its scan dropped by `MAX_SCAN_DROP`."""
        return {}


class UserParameterSpace(ParameterSpace[BaseUserProblem]):
    @property
    def natural_bounds(self) -> Array:
        bounds = [BOUNDARY_VALUES.get(name, (-np.inf,)) for name in self.problem.constraints]
        return np.array([(*pair, np.inf)[:2] for pair in bounds])

    def _find_at_bound_mask(self, theta: Array) -> Array:
        constraints = self.problem.constraints
        on_grid = np.abs((theta / SCAN_STEP - SCAN_OFFSET + 0.5) % 1 - 0.5) < 1e-11
        at_bound = (constraints != "positive") & (np.abs(theta) > self.problem.upper - 1e-6)
        return (constraints != "real") & (on_grid | at_bound)

    def _find_unidentified_mask(self, theta: Array) -> Array:
        is_marked = np.isclose(theta, UNIDENTIFIED_VALUE, rtol=1e-9, atol=0)
        return (self.problem.constraints == "correlation") & is_marked

    def _get_nearest_natural_bound(self, theta: Array, j: Index) -> float:
        return BOUNDARY_VALUES[self.problem.constraints[j]][
            self._get_sign_towards_boundary(theta, j) > 0
        ]

    def _get_sign_towards_boundary(self, theta: Array, j: Index) -> int:
        return 1 if self.problem.constraints[j] != "positive" and theta[j] > 0 else -1

    def find_boundary_mask(self, theta: Array) -> Array:
        return self._find_at_bound_mask(theta) | self._find_unidentified_mask(theta)

    def describe_boundary(self, theta: Array) -> str:
        messages = [
            f"{self.names[j]} is estimated at {self._get_nearest_natural_bound(theta, j)}"
            for j in np.flatnonzero(self._find_at_bound_mask(theta))
        ]
        unidentified = np.flatnonzero(self._find_unidentified_mask(theta))
        return "; ".join(messages + [f"{self.names[j]} then has no effect" for j in unidentified])

    def find_natural_boundary_mask(self, values: Array) -> Array:
        try:
            return self.find_boundary_mask(self.problem.working(values))
        except ValueError:  # a divergent estimate is on no boundary
            return np.zeros(len(values), dtype=bool)

    def snap_to_boundary(self, values: Array) -> Array:
        theta = self.problem.working(values)
        values = np.where(self._find_unidentified_mask(theta), 0, values)
        for j in np.flatnonzero(self._find_at_bound_mask(theta)):
            values[j] = self._get_nearest_natural_bound(theta, j)
        return values

    def move_to_interior(self, values: Array) -> Array:
        """Return `values` moved off any boundary by `INTERIOR_MARGIN`, as a valid start."""
        values, initial_theta = np.array(values, dtype=float), self.problem.initial_theta
        for j, constraint in enumerate(self.problem.constraints):
            if values[j] in BOUNDARY_VALUES.get(constraint, ()):
                scale = math.exp(initial_theta[j]) if constraint == "positive" else 1
                values[j] += INTERIOR_MARGIN * (-1 if values[j] == 1 else scale)
        return values

    def find_possibly_divergent_mask(self, theta: Array) -> Array:
        constraints, increased = self.problem.constraints, theta > self.problem.initial_theta
        return (constraints == "real") | ((constraints == "positive") & increased)

    def find_near_boundary_mask(self, theta: Array) -> Array:
        """Return a mask of the coordinates over `MIN_BOUNDARY_STEPS` steps towards a boundary."""
        constraints, decrease = self.problem.constraints, self.problem.initial_theta - theta
        distances = np.where(constraints == "positive", decrease, np.abs(theta))
        return (constraints != "real") & (distances > MIN_BOUNDARY_STEPS * SCAN_STEP)

    def describe_degeneracy(self, theta: Array) -> str:
        for j in np.flatnonzero(self.find_near_boundary_mask(theta)):
            if self._scan_to_boundary(theta, j).unbounded:
                bound = self._get_nearest_natural_bound(theta, j)
                return f"the likelihood rises without bound as {self.names[j]} goes to {bound}"
        return ""

    def find_boundary_candidates(self, theta: Array, curvatures: Array) -> list[Array]:
        """Return interior points that improve on a boundary, followed by boundary points."""
        constraints, fixed = self.problem.constraints, self.find_boundary_mask(theta)
        interior, boundary = [], []
        for j in np.flatnonzero((constraints != "real") & (curvatures < MAX_SCAN_CURVATURE)):
            if fixed[j] or curvatures[j] < FLAT_CURVATURE:
                interior += self._find_better_interior_theta(theta, j)
            if (
                np.abs(theta - self.problem.last_theta_of_dropped_scans.get(j, np.inf)).max()
                < RESCAN_DISTANCE
            ):
                continue
            scan = self._scan_to_boundary(theta, j)
            if self._reaches_boundary(scan, j):
                boundary += [] if fixed[j] else scan.thetas[-1:]
            elif scan.converged and constraints[j] == "correlation" and np.delete(fixed, j).any():
                marked = _copy_with_entry(theta, j, UNIDENTIFIED_VALUE)
                boundary += [] if theta[j] == UNIDENTIFIED_VALUE else [marked]
        return interior + boundary

    def generate_restarts(self, theta: Array, standard_errors: Array) -> list[Array]:
        """Reset boundary coordinates, move to reachable boundaries, and offset coordinates."""
        is_real, fixed = self.problem.constraints == "real", self.find_boundary_mask(theta)
        starts = [np.where(fixed, self.problem.initial_theta, theta)] if fixed.any() else []
        for j in np.flatnonzero(~is_real & ~fixed & (standard_errors > MAX_SCAN_CURVATURE**-0.5)):
            scan = self._scan_to_boundary(theta, j, MAX_RESTART_SCAN_DROP)
            if self._reaches_boundary(scan, j):
                starts.append(scan.thetas[-1])
        # Multimodality in z often implies it in θ. So does a symmetry, which gives a large SE.
        imprecise = is_real & (standard_errors > MIN_RESTART_SE)
        for j in np.flatnonzero(~fixed & (imprecise | self.problem.has_multimodal_latent(theta))):
            starts += [_copy_with_entry(theta, j, theta[j] + offset) for offset in RESTART_OFFSETS]
        return starts

    def _iter_scan_thetas_and_logliks(
        self, theta: Array, j: Index, direction: int
    ) -> Iterator[tuple[Array, float]]:
        """Yield each scan point and its log-likelihood, from the start to the working bound."""
        problem, proposal = self.problem, None
        is_scale = problem.constraints[j] == "positive"
        first = round(problem.initial_theta[j] / SCAN_STEP) if is_scale else 0
        with suppress(*EVALUATION_ERRORS):
            for k in range(first, first + direction * MAX_SCAN_POINTS, direction):
                value = np.clip((k + SCAN_OFFSET) * SCAN_STEP, problem.lower[j], problem.upper[j])
                point = _copy_with_entry(theta, j, value)
                proposal = problem.laplace(point, proposal)
                yield point, proposal.total_log_target_at_mode
                if abs(point[j]) == problem.upper[j]:
                    return

    def _scan_to_boundary(
        self, theta: Array, j: Index, max_drop: float = MAX_SCAN_DROP
    ) -> BoundaryScan:
        """Scan coordinate `j` from its start towards its boundary, with the others fixed."""
        thetas, logliks = [], []
        for point, loglik in self._iter_scan_thetas_and_logliks(
            theta, j, self._get_sign_towards_boundary(theta, j)
        ):
            thetas.append(point)
            logliks.append(loglik)
            if loglik < max(logliks) - MAX_SCAN_DROP:
                self.problem.last_theta_of_dropped_scans[j] = theta
            if loglik < max(logliks) - max_drop:
                return BoundaryScan(thetas, logliks)
            if len(logliks) > MIN_BOUNDARY_STEPS and abs(loglik - logliks[-2]) < SCAN_TOLERANCE:
                return BoundaryScan(thetas, logliks, converged=True)
        if len(logliks) <= MIN_BOUNDARY_STEPS:
            return BoundaryScan(thetas, logliks)
        unbounded = bool((np.diff(logliks)[-4:-1] > MIN_UNBOUNDED_GAIN).all())
        converged = self.problem.constraints[j] != "positive" and not unbounded
        return BoundaryScan(thetas, logliks, converged, unbounded)

    def _scan_logliks_away_from_boundary(self, theta: Array, j: Index) -> list[tuple[Array, float]]:
        """Return the scan points in the opposite direction, up to a drop of `MAX_SCAN_DROP`."""
        evaluations = []
        for point, loglik in self._iter_scan_thetas_and_logliks(
            theta, j, -self._get_sign_towards_boundary(theta, j)
        ):
            evaluations.append((point, loglik))
            if loglik < evaluations[0][1] - MAX_SCAN_DROP:
                break
        return evaluations

    def _reaches_boundary(self, scan: BoundaryScan, j: Index) -> bool:
        """Return whether `scan` reaches a boundary; a constant likelihood in `j` has none."""
        if not scan.converged or np.ptp(scan.logliks) > TOLERANCES.negligible_loglik_change:
            return scan.converged or scan.unbounded
        logliks = [
            loglik for _, loglik in self._scan_logliks_away_from_boundary(scan.thetas[-1], j)
        ]
        return bool(np.ptp(logliks + scan.logliks) > TOLERANCES.negligible_loglik_change)

    def _find_better_interior_theta(self, theta: Array, j: Index) -> list[Array]:
        """Return the best scan point, moved off the grid, if its likelihood exceeds `theta`'s.

        A scale of 0 leaves its correlations unidentified, so each is also tried with both signs.
        """
        constraints, evaluations = self.problem.constraints, []
        correlations = np.flatnonzero(
            (constraints == "correlation") & (constraints[j] == "positive")
        )
        variants = product(correlations, (-STRONG_CORRELATION, STRONG_CORRELATION))
        for start in [theta, *(_copy_with_entry(theta, k, value) for k, value in variants)]:
            scan = self._scan_to_boundary(start, j)
            evaluations += [*zip(scan.thetas, scan.logliks, strict=True)]
            evaluations += self._scan_logliks_away_from_boundary(start, j)
        with suppress(*EVALUATION_ERRORS):
            best, loglik = max(evaluations, key=lambda evaluation: evaluation[1])
            if (
                loglik
                > self.problem.laplace(theta).total_log_target_at_mode
                + 2 * TOLERANCES.negligible_loglik_change
            ):
                return [_copy_with_entry(best, j, best[j] * 0.999)]
        return []


def _copy_with_entry(theta: Array, j: Index, value: float) -> Array:
    return np.where(np.arange(len(theta)) == j, value, theta)
