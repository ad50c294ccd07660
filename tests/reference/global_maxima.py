"""The global maximum of a case's likelihood and whether it is finite, found without latentmc.

Each likelihood is maximised with coarse quadrature from a grid of starts and on every boundary. The
best results are refined with fine quadrature, and a finer rule estimates the remaining error.

No finite maximum exists if a linear program finds that the covariates separate the responses; if a
binary likelihood is highest on a ray along which coefficients and standard deviations grow
together; or if a Gaussian likelihood is unbounded as the residual variance tends to 0.
"""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special, stats

from reference import compiled_likelihoods as compiled
from reference.compiled_likelihoods import COARSE, FINE, FINER
from reference.likelihoods import log_response_density, make_normal_grid

FINE_TOLERANCE = 1e-4  # resolution of a log-likelihood maximised with the fine rule
COARSE_TOLERANCE = 0.02  # and with the coarse rule
RIDGE_TOLERANCE = 1e-3  # a smaller margin over a degenerate alternative indicates a ridge
REFINE_MARGIN = 0.3  # a coarse maximum within this of the best is refined
OBJECTIVE_SCALE = 20  # divides the objective, to shorten the optimiser's first step
MAX_RESTARTS = 6  # with the fine rule, since L-BFGS-B can stall on a narrow, curved ridge
ATANH_ONE = 20.0  # tanh of this is 1


class GlobalMaximum(NamedTuple):
    kind: str  # "finite"; "none"; or "ridge", if fewer states or a distant point fit as well
    loglik: float = math.nan  # if there is no maximum, the highest value evaluated
    error: float = 0.0  # the change in `loglik` under a finer rule
    local_maximum_count: int = 0
    parameters: tuple = ()  # fixed effects, entries of Λ and shape; or in the model's order


class LocalMaximum(NamedTuple):
    value: float
    point: np.ndarray


def maximise_locally(objective, start, bounds, has_gradient, rule):
    def compute_loss(point):
        result = objective(point, rule)
        if has_gradient:
            return -result[0] / OBJECTIVE_SCALE, -result[1] / OBJECTIVE_SCALE
        return -result / OBJECTIVE_SCALE

    options = {"ftol": 1e-7 if rule is COARSE and has_gradient else 1e-10, "gtol": 1e-5}
    options |= {"maxls": 12, "maxfun": 100 if has_gradient else 1000, "maxcor": 20}
    solver = {"method": "L-BFGS-B", "jac": has_gradient or None, "bounds": bounds}
    maximum = LocalMaximum(-np.inf, np.clip(start, *np.transpose(bounds)))
    for _ in range(1 if rule is COARSE else MAX_RESTARTS):
        result = optimize.minimize(compute_loss, maximum.point, options=options, **solver)
        previous, maximum = maximum, LocalMaximum(-OBJECTIVE_SCALE * float(result.fun), result.x)
        if not maximum.value > previous.value + FINE_TOLERANCE / 10:
            break
    return maximum


def select_distinct(maxima):
    """Return the finite `maxima` in descending order, one for each distinct value."""
    selected = []
    for maximum in sorted((m for m in maxima if np.isfinite(m.value)), key=lambda m: -m.value):
        if not selected or maximum.value < selected[-1].value - COARSE_TOLERANCE:
            selected.append(maximum)
    return selected


def select_best(maxima):
    return max(maxima, key=lambda maximum: np.nan_to_num(maximum.value, nan=-np.inf))


class GroupEffects:
    """Effects u for `outer` and v for `inner`, with the loadings c = C·λ and d = D·λ."""

    shape_starts, shape_limits = [()], []

    def __init__(self, structure, data):
        self.structure, self.outer = structure, data["g"]
        self.inner, ones = data.get("h", self.outer), np.ones(len(self.outer))
        x = data.get("x", ones)
        self.centre = x.mean() if structure == "slopes" else 0.0
        self.x_scale = math.sqrt(np.mean((x - self.centre) ** 2))
        z, zeros = (x - self.centre) / self.x_scale, 0 * ones
        c, d = {
            "slopes": ([ones, z, zeros], [zeros, zeros, z]),
            "uncorrelated": ([ones, zeros], [zeros, z]),
            "nested": ([ones, zeros], [zeros, ones]),
            "crossed": ([ones, zeros], [zeros, ones]),
        }.get(structure, ([ones], [zeros]))
        self.c, self.d, self.size = np.transpose(c), np.transpose(d), len(c)
        self._same_group = [labels[:, None] == labels for labels in (self.outer, self.inner)]

    def list_scale_starts(self):
        """Return start values of λ. An entry of 0 stays fixed, which selects a boundary."""
        if self.size == 1:
            return [[0.0], [0.05], [0.4], [1.5], [6.0]]
        if self.size == 2:
            boundary = [[0, 0], [0, 0.3], [0, 3], [0.3, 0], [3, 0]]
            return [*boundary, [0.1, 0.1], [1, 1], [4, 0.4], [0.4, 4], [5, 5]]
        angles = np.pi * (np.arange(4) + 0.3) / 4
        boundary = [[r * np.cos(a), r * np.sin(a), 0] for a in angles for r in (0.4, 3)]
        return [[0, 0, 0], *boundary, [0.2, 0.01, 0.2], [1, 0.5, 1], [4, -1, 4]]

    def parse_estimates(self, estimates):
        """Return λ and the shape from a fit's named `estimates`."""
        if self.structure == "slopes":
            rho = np.nan_to_num(estimates["corr_g_x"]).clip(-1, 1)
            first = np.array([estimates["sd_g"], 0.0])
            second = estimates["sd_g_x"] * np.array([rho, math.sqrt(1 - rho**2)])
            r = np.linalg.qr(np.array([first + self.centre * second, self.x_scale * second]).T)[1]
            return np.array([r[0, 0], r[0, 1], r[1, 1]]), ()
        if self.structure == "uncorrelated":
            return np.array([estimates["sd_g"], self.x_scale * estimates["sd_g_x"]]), ()
        return np.array([estimates[name] for name in ("sd_g", "sd_h")[: self.size]]), ()

    def compute_covariance(self, scales, shape):
        c, d = self.c @ scales, self.d @ scales
        return np.outer(c, c) * self._same_group[0] + np.outer(d, d) * self._same_group[1]

    def integrate(self, responses, eta, scales, shape, rule):
        """Return ℓ and its gradients with respect to η and (λ, shape)."""
        if self.size == 1:
            value, grad_eta, grad_c = compiled.integrate_one_effect(
                responses, responses.bound_curvatures(self.outer), self.outer, eta, scales[0], rule
            )
            return value, grad_eta, grad_c @ self.c
        c, d, crossed = self.c @ scales, self.d @ scales, self.structure == "crossed"
        value, grad_eta, grad_c, grad_d = compiled.integrate_two_effects(
            responses, self.outer, self.inner, crossed, eta, c, d, rule
        )
        return value, grad_eta, grad_c @ self.c + grad_d @ self.d


class CorrelatedField:
    """One effect, whose correlation is phi^distance or exp(−distance / range).

    The shape is atanh phi or log range.
    """

    size = 1

    def __init__(self, structure, data):
        self.is_temporal = structure == "ar1"
        coordinates = ("g", "t") if self.is_temporal else ("east", "north")
        sites = np.column_stack([data[name] for name in coordinates])
        self.distances = np.linalg.norm(sites[:, None] - sites, axis=2)
        if self.is_temporal:
            self.distances[data["g"][:, None] != data["g"]] = np.inf
        # The Markov chain representation, which is exact if the sites are on a line.
        _, first_rows, self.times = np.unique(sites, axis=0, return_index=True, return_inverse=True)
        lags = np.append(np.inf, self.distances[first_rows[1:], first_rows[:-1]])
        self.lags, self.lag_indices = np.unique(lags, return_inverse=True)
        if self.is_temporal:
            self.shape_starts = [(-2.5,), (-0.7,), (0.2,), (1.0,), (2.5,)]
            self.shape_limits = [(-ATANH_ONE,), (ATANH_ONE,)]
        else:
            distances = self.distances[self.distances > 0]
            log_min, log_max = math.log(distances.min()), math.log(distances.max())
            self.shape_starts = [(s,) for s in np.linspace(log_min - 0.5, log_max, 4)]
            self.shape_limits, self.log_min_distance = [(log_min - 6,)], log_min

    def list_scale_starts(self):
        return [[0.0], [0.4], [3.0]]

    def get_shape_bounds(self, limit):
        """Limit neighbours' correlation to about tanh(`limit`). Grids grow as exp(`limit`)."""
        if self.is_temporal:
            return -limit, limit
        return self.log_min_distance - 6, self.log_min_distance + 2 * limit

    def parse_estimates(self, estimates):
        if not self.is_temporal:
            return np.array([estimates["sd_spatial"]]), (math.log(max(estimates["range"], 1e-300)),)
        phi = estimates["phi"]
        if abs(phi) == 1:  # the parameters then do not determine the marginal standard deviation
            return np.array([math.nan]), (phi * ATANH_ONE,)
        return np.array([estimates["sd_innov"] / math.sqrt(1 - phi**2)]), (math.atanh(phi),)

    def _compute_correlations(self, distances, shape):
        if not self.is_temporal:
            return np.exp(-distances / math.exp(shape))
        linked = np.isfinite(distances)
        steps = np.where(linked, distances, 0).astype(int)
        return linked * (math.tanh(shape) ** np.arange(steps.max() + 1))[steps]

    def compute_covariance(self, scales, shape):
        return scales[0] ** 2 * self._compute_correlations(self.distances, shape[0])

    def integrate(self, responses, eta, scales, shape, rule):
        step = 1e-6
        rhos, perturbed = (self._compute_correlations(self.lags, shape[0] + h) for h in (0, step))
        value, grad_eta, grad_c, change = compiled.integrate_chain(
            responses, self.times, self.lag_indices, rhos, perturbed, eta, scales[0], rule
        )
        return value, grad_eta, np.array([grad_c.sum(), change / step])


class MixedLikelihood:
    """A point holds β if `includes_beta` (otherwise it is profiled out), asinh λ and the shape."""

    has_gradient = True
    max_scale = 0.0  # the upper bound on λ
    includes_beta = False

    def __init__(self, structure, data):
        self.y = np.asarray(data["y"], dtype=float)
        self.x = np.column_stack([np.ones(len(self.y)), *([data["x"]] if "x" in data else [])])
        terms_class = CorrelatedField if structure in ("ar1", "spatial") else GroupEffects
        self.terms = terms_class(structure, data)
        beta_count = self.x.shape[1] if self.includes_beta else 0
        self.scale_slice = slice(beta_count, beta_count + self.terms.size)

    def get_coefficients(self, estimates):
        return np.array([estimates[name] for name in ("intercept", "x")[: self.x.shape[1]]])

    def maximise_from(self, start, rule, max_scale=None, fixed_index=None):
        """Maximise locally from `start`, staying on its boundary if it is on one."""
        max_scale = math.asinh(max_scale or self.max_scale)
        scales, shape = start[self.scale_slice], tuple(start[self.scale_slice.stop :])
        bounds = [(-np.inf, np.inf)] * self.scale_slice.start
        bounds += [(-max_scale, max_scale) if s else (0, 0) for s in scales]
        if shape in self.terms.shape_limits or (shape and not scales.any()):
            bounds.append((shape[0], shape[0]))
        elif shape:
            bounds.append(self.terms.get_shape_bounds(self.get_shape_limit(rule)))
        if fixed_index is not None:
            bounds[fixed_index] = start[fixed_index], start[fixed_index]
        if all(low == high for low, high in bounds):
            return LocalMaximum(self.evaluate_objective(start, rule), start)
        return maximise_locally(self.evaluate_objective, start, bounds, self.has_gradient, rule)

    def maximise_from_each(self, starts, rule):
        return [self.maximise_from(start, rule) for start in starts]

    def list_starts(self, scale_starts):
        """Return the starts in the interior of the parameter space, and those on its boundary."""
        interior, boundary, shapes = [], [], self.terms.shape_starts + self.terms.shape_limits
        for scales, shape in itertools.product(scale_starts, shapes):
            if any(scales) or shape == shapes[0]:
                is_interior = all(scales) and shape not in self.terms.shape_limits
                (interior if is_interior else boundary).append(np.append(np.arcsinh(scales), shape))
        return interior, boundary

    def unpack_covariance(self, point):
        """Return the λ and the shape of `point`."""
        return np.sinh(point[self.scale_slice]), point[self.scale_slice.stop :]

    def move_off_boundary(self, point):
        """Return `point` moved slightly into the interior."""
        point = point.copy()
        point[self.scale_slice] += 0.05 * (point[self.scale_slice] == 0)
        if isinstance(self.terms, CorrelatedField):
            shapes = self.terms.shape_starts
            point[-1] = np.clip(point[-1], shapes[0][0] - 1, shapes[-1][0] + 1)
        return point

    def evaluate_estimates(self, estimates, rule):
        scales, shape = self.terms.parse_estimates(estimates)
        if not np.isnan(scales).any():
            loglik = self.compute_loglik(estimates, scales, shape, rule)
            return loglik, self.pack_estimates(estimates, scales, shape)

        def compute_loss(log_sd):
            return -self.compute_loglik(estimates, np.exp([log_sd]), shape, rule)

        best = min(np.linspace(-9, 4, 27), key=compute_loss)
        result = optimize.minimize_scalar(compute_loss, bounds=(best - 0.5, best + 0.5))
        return -result.fun, self.pack_estimates(estimates, np.exp([result.x]), shape)


class GaussianLikelihood(MixedLikelihood):
    """y ~ N(Xβ, sd_resid²·(I + K(λ))), with β and sd_resid profiled out."""

    has_gradient, max_scale = False, 1e4

    def get_shape_limit(self, rule):
        return 9.0

    def _profile_out_beta(self, point):
        matrix = self.terms.compute_covariance(*self.unpack_covariance(point))
        matrix.flat[:: len(matrix) + 1] += 1
        cholesky = linalg.cholesky(matrix, lower=True, check_finite=False)
        augmented = np.column_stack([self.x, self.y])
        whitened = linalg.solve_triangular(cholesky, augmented, lower=True, check_finite=False)
        beta, rss = np.linalg.lstsq(whitened[:, :-1], whitened[:, -1])[:2]
        variance = rss[0] / len(cholesky)
        value = -len(cholesky) / 2 * math.log(2 * math.pi * math.e * variance)
        return value - np.log(cholesky.diagonal()).sum(), beta, math.sqrt(variance)

    def evaluate_objective(self, point, rule):
        return self._profile_out_beta(point)[0]

    def compute_loglik(self, estimates, scales, shape, rule):
        noise = estimates["sd_resid"] ** 2 * np.eye(len(self.y))
        cholesky = linalg.cholesky(self.terms.compute_covariance(scales, shape) + noise, lower=True)
        residuals = self.y - self.x @ self.get_coefficients(estimates)
        whitened = linalg.solve_triangular(cholesky, residuals, lower=True)
        return stats.norm.logpdf(whitened).sum() - np.log(cholesky.diagonal()).sum()

    def pack_estimates(self, estimates, scales, shape):
        resid = max(estimates["sd_resid"], np.abs(scales).max() / self.max_scale)
        return np.append(np.arcsinh(scales / resid), shape)

    def find_global_maximum(self, extra_starts=()):
        scales = self.terms.list_scale_starts()
        interior, boundary = self.list_starts([*scales, 10 * np.array(scales[-1])])
        maxima = self.maximise_from_each(interior, FINE)
        maximum_count = len(select_distinct(maxima))
        maxima += self.maximise_from_each([*boundary, *extra_starts], FINE)
        starts = [self.move_off_boundary(m.point) for m in select_distinct(maxima)[:2]]
        maxima += self.maximise_from_each(starts, FINE)
        # The boundary at which the residual variance is 0.
        starts = [self._rescale_point(m.point, self.max_scale) for m in select_distinct(maxima)[:3]]
        value, point = select_best(maxima + self.maximise_from_each(starts, FINE))
        extrapolated = self._profile_out_beta(self._rescale_point(point, 10 * self.max_scale))[0]
        kind = "none" if extrapolated > value + 1 else "finite"
        _, beta, resid = self._profile_out_beta(point)
        scales, shape = self.unpack_covariance(point)
        parameters = (*beta, *resid * scales, *shape, resid)
        return GlobalMaximum(kind, value, 0.0, maximum_count, parameters)

    def _rescale_point(self, point, max_scale):
        scales, shape = self.unpack_covariance(point)
        scales *= max_scale / (np.abs(scales).max() or 1)
        return np.append(np.arcsinh(scales), shape)


def is_separated(x, y, max_y):
    """Return whether some direction of β increases one row's density and decreases none."""
    signs = (y == max_y).astype(float) - (y == 0)
    signed, interior = signs[signs != 0, None] * x[signs != 0], x[signs == 0]
    if not len(signed):
        return False
    constraints = -signed, np.zeros(len(signed)), interior, np.zeros(len(interior))
    return -optimize.linprog(-signed.sum(axis=0), *constraints, (-1, 1)).fun > 1e-6


class QuadratureLikelihood(MixedLikelihood):
    """A non-Gaussian family. If binary, β = γ·√(1 + |λ|²/3), so that γ is constant on a ray."""

    includes_beta = True

    def __init__(self, structure, family, data):
        super().__init__(structure, data)
        y, trials = self.y, np.asarray(data.get("m", np.ones(len(self.y))), dtype=float)
        self.is_binary = family in ("logit", "probit", "binomial")
        self.max_y = trials if self.is_binary else np.inf
        if family == "volatility":
            code, y, self.constant = compiled.VOLATILITY, y**2, -len(y) * math.log(2 * math.pi) / 2
            self.centre = np.log(y).mean() + 1.27  # −E log ε²
        elif family == "poisson":
            code, self.constant = compiled.POISSON, stats.poisson.logpmf(y, y).sum()
            self.centre = np.log(y + 0.5).mean()
        else:
            code = compiled.PROBIT if family == "probit" else compiled.LOGIT
            self.constant = (stats.binom.logpmf(y, trials, 0.5) + trials * math.log(2)).sum()
            self.centre = 0.0
        self.responses = compiled.Responses(code, y, trials)
        # The likelihood can stay above 0 as λ grows only if every y is 0 or `trials`.
        self.can_saturate = self.is_binary and bool(((y == 0) | (y == trials)).all())
        self.max_scale = 60 if structure in ("intercept", "pairs") else 25
        self.max_scale /= 1.7 if family == "probit" else 1  # the same on the logistic scale
        r = np.linalg.qr(self.x)[1]
        self.basis = np.linalg.inv(r) * r[0, 0]

    def get_shape_limit(self, rule):
        return 3.8 if rule is COARSE else 5.5

    def get_coefficients(self, estimates):
        if "sigma" in estimates:
            return np.array([2 * math.log(estimates["sigma"])])
        return super().get_coefficients(estimates)

    def _compute_beta_scale(self, scales):
        return math.sqrt(1 + self.is_binary * (scales @ scales) / 3)

    def _unpack_point(self, point):
        scales, shape = self.unpack_covariance(point)
        beta = self.basis @ point[: self.scale_slice.start] * self._compute_beta_scale(scales)
        return beta, scales, shape

    def _pack_point(self, beta, scales, shape):
        gamma = np.linalg.solve(self.basis, beta) / self._compute_beta_scale(scales)
        return np.concatenate([gamma, np.arcsinh(scales), shape])

    def pack_estimates(self, estimates, scales, shape):
        return self._pack_point(self.get_coefficients(estimates), scales, shape)

    def compute_loglik(self, estimates, scales, shape, rule):
        return self.evaluate_objective(self.pack_estimates(estimates, scales, shape), rule)[0]

    def evaluate_objective(self, point, rule):
        beta, scales, shape = self._unpack_point(point)
        eta, beta_scale = self.x @ beta, self._compute_beta_scale(scales)
        value, grad_eta, grad_terms = self.terms.integrate(self.responses, eta, scales, shape, rule)
        grad_scales = grad_terms[: len(scales)]  # a view
        grad_scales += self.is_binary * (grad_eta @ eta) * scales / (3 * beta_scale**2)
        grad_scales *= np.cosh(point[self.scale_slice])
        grad_gamma = grad_eta @ self.x @ self.basis * beta_scale
        return value + self.constant, np.append(grad_gamma, grad_terms)

    def _get_largest_scale(self, point):
        return np.sinh(np.abs(point[self.scale_slice]).max())

    def _extrapolate_ray(self, point, factor):
        beta, scales, shape = self._unpack_point(point)
        return self._pack_point(factor * beta, factor * scales, shape)

    def _compute_ray_margin(self, maximum):
        """Return by how much `maximum` exceeds the best point with twice its largest λ."""
        if not self.can_saturate or self._get_largest_scale(maximum.point) < 0.5:
            return math.inf
        start = self._extrapolate_ray(maximum.point, 2)
        if (margin := maximum.value - self.evaluate_objective(start, FINE)[0]) > REFINE_MARGIN:
            return margin
        fixed_index = self.scale_slice.start + np.abs(start[self.scale_slice]).argmax()
        extrapolated = self.maximise_from(start, FINE, 3 * self.max_scale, fixed_index)
        return maximum.value - extrapolated.value

    def find_global_maximum(self, extra_starts=()):
        is_volatility = self.responses.family == compiled.VOLATILITY
        if not is_volatility and is_separated(self.x, self.y, self.max_y):
            return GlobalMaximum("none")
        interior, boundary = self.list_starts(self.terms.list_scale_starts())
        gamma = np.linalg.solve(self.basis, self.centre * np.eye(len(self.basis))[0])
        maxima = [self.maximise_from(np.append(gamma, start), COARSE) for start in interior]
        maximum_count = len(select_distinct(maxima))
        on_boundary = [self.maximise_from(np.append(gamma, start), COARSE) for start in boundary]
        starts = [self.move_off_boundary(m.point) for m in select_distinct(on_boundary)[:2]]
        maxima += self.maximise_from_each(starts, COARSE)
        for maximum in select_distinct(maxima + on_boundary)[:3] if self.can_saturate else ():
            if 0 < (scale := self._get_largest_scale(maximum.point)) < 0.99 * self.max_scale:
                farthest = self._extrapolate_ray(maximum.point, self.max_scale / scale)
                maxima.append(self.maximise_from(farthest, COARSE))
        threshold = select_best(maxima + on_boundary).value - REFINE_MARGIN
        small = [m for m in maxima if self._get_largest_scale(m.point) <= self.max_scale / 4]
        large = [m for m in maxima if self._get_largest_scale(m.point) > self.max_scale / 4]
        candidates = [m for part in (small, large, on_boundary) for m in select_distinct(part)[:2]]
        starts = [m.point for m in candidates if m.value > threshold]
        maxima = self.maximise_from_each([*starts, *extra_starts], FINE)
        best = select_best(maxima)
        margin = self._compute_ray_margin(best)
        if margin > RIDGE_TOLERANCE and self._get_largest_scale(best.point) > 0.99 * self.max_scale:
            best = self.maximise_from(best.point, FINE, 2 * self.max_scale)  # the bound was active
            margin = self._compute_ray_margin(best)
        ties = [m.point for m in maxima if m.value > best.value - FINE_TOLERANCE]
        is_tied = any(self._get_largest_scale(point) < 0.5 for point in ties)
        is_ridge = margin > FINE_TOLERANCE / 10 or is_tied
        kind = "finite" if margin > RIDGE_TOLERANCE else "ridge" if is_ridge else "none"
        error = abs(self.evaluate_objective(best.point, FINER)[0] - best.value)
        parameters = tuple(np.concatenate(self._unpack_point(best.point)))
        return GlobalMaximum(kind, best.value, error, maximum_count, parameters)


class UserModelLikelihood:
    """The likelihood of a user model with one latent value per group, on a dense grid."""

    def __init__(self, structure, data):
        self.is_robust = structure == "robust"
        self.y, self.x, self.groups = data["y"][:, None], data.get("x"), data["group"]

    def evaluate_objective(self, point, rule):
        if self.is_robust:  # the sinh substitution covers the heavy tails of the t density
            s = np.linspace(-6, 6, round(700 / rule.step))
            log_weights = stats.t.logpdf(np.sinh(s), 4) + np.log(np.cosh(s) * (s[1] - s[0]))
            eta = np.minimum((point[0] + point[1] * self.x)[:, None] + point[2] * np.sinh(s), 50)
            log_densities = log_response_density("poisson", self.y, eta)
        else:
            node_count = round(120 * rule.half_width / rule.step)
            nodes, log_weights = make_normal_grid(node_count, rule.half_width)
            residuals = (self.y - (point[0] + point[1] * nodes) ** 2) / math.exp(point[2])
            log_densities = -(residuals**2 + math.log(2 * math.pi)) / 2 - point[2]
        group_starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        sums = np.add.reduceat(log_densities, group_starts) + log_weights
        log_maxima = sums.max(axis=1, keepdims=True)
        masses = np.exp(np.maximum(sums - log_maxima, -50)).sum(axis=1)
        return log_maxima.sum() + np.log(masses).sum()

    def evaluate_estimates(self, estimates, rule):
        point = np.array(list(estimates.values()))
        point[2] = point[2] if self.is_robust else math.log(point[2])
        return self.evaluate_objective(point, rule), point

    def find_global_maximum(self, extra_starts=()):
        if self.is_robust:
            if is_separated(np.column_stack([self.x**0, self.x]), self.y[:, 0], np.inf):
                return GlobalMaximum("none")
            starts = [[math.log(self.y.mean()), 0, scale] for scale in (0, 0.1, 0.5, 2)]
        else:
            size = math.sqrt(abs(self.y.mean()))
            fractions = [(1, 0), (1, 0.1), (0.9, 0.4), (0.4, 0.9), (0, 1)]
            starts = [[size * a, size * b, math.log(self.y.std() / 2)] for a, b in fractions]
        objective = self.evaluate_objective
        maximise = partial(maximise_locally, objective, bounds=[(-15, 15)] * 3, has_gradient=False)
        maxima = select_distinct(maximise(start, rule=COARSE) for start in starts)
        starts = [m.point for m in maxima if m.value > maxima[0].value - REFINE_MARGIN]
        value, point = select_best(maximise(start, rule=FINE) for start in [*starts, *extra_starts])
        return GlobalMaximum("finite", value, abs(objective(point, FINER) - value), 1, tuple(point))


class FiniteStateLikelihood:
    """The likelihood of a mixture or hidden Markov model, maximised by EM from many starts.

    With unknown standard deviations the global maximum is, as documented, the best local one whose
    smallest sd is at least `MIN_SD_RATIO` times its largest.
    """

    START_COUNT, MAX_CANDIDATES, MIN_SD_RATIO = 600, 30, 0.05
    SCREENING_STEPS, MAX_STEPS = 40, 5000

    def __init__(self, case):
        model, self.is_hmm = case.options["model"], case.structure == "hmm"
        labels = case.data.get("g", np.arange(len(case.data["y"])))
        order = np.argsort(labels, kind="stable")
        self.y, self.is_start = case.data["y"][order], np.diff(labels[order], prepend=-1) > 0
        self.observed, self.state_count = self.y[~np.isnan(self.y)], model["components"]
        self.is_poisson = case.family == "poisson"
        self.known_sd = self.is_poisson or "sd" in model
        self.constant = -len(self.observed) * math.log(2 * math.pi) / 2
        if self.is_poisson:
            self.constant = -special.gammaln(self.observed + 1).sum()

    def _run_em(self, point, steps, initial_only=False):
        point = tuple(np.array(part, dtype=float) for part in point)
        data = self.y, self.is_start, self.is_poisson
        value = compiled.run_baum_welch(*data, *point, self.known_sd, steps, initial_only)
        return LocalMaximum(value + self.constant, point)

    def evaluate_estimates(self, estimates, rule):
        k, values = self.state_count, np.array(list(estimates.values()))
        transitions, initial = np.eye(k), np.full(k, 1 / k)
        if self.is_hmm:
            transitions[transitions == 0], values = np.split(values, [k * (k - 1)])
            transitions[np.diag_indices(k)] = np.maximum(2 - transitions.sum(axis=1), 0)
        else:
            initial, values = np.append(values[: k - 1], 1 - values[: k - 1].sum()), values[k - 1 :]
        point = initial, transitions, values[:k], np.ones(k) if self.known_sd else values[k:]
        # The initial distribution is not reported. The likelihood is concave in it.
        return self._run_em(point, self.MAX_STEPS if self.is_hmm else 0, initial_only=True)

    def _is_nondegenerate(self, maximum):
        sds = maximum.point[3]
        return sds.min() >= self.MIN_SD_RATIO * sds.max() and np.isfinite(maximum.value)

    def _refine_starts(self, starts):
        """Run EM to convergence from each of `starts`, and return the non-degenerate maxima."""
        maxima = (self._run_em(start, self.MAX_STEPS) for start in starts)
        return list(filter(self._is_nondegenerate, maxima))

    def _find_local_maxima(self, k, start_count):
        rng, sample_sd, maxima = np.random.default_rng(0), self.observed.std(), []
        for _ in range(start_count):
            transitions = rng.dirichlet(np.ones(k), k) + rng.choice([0, 0, 3, 20]) * np.eye(k)
            uniform_means = rng.uniform(self.observed.min(), self.observed.max(), k)
            means = np.where(rng.random(k) < 0.7, rng.choice(self.observed, k), uniform_means)
            sds = np.ones(k) if self.known_sd else sample_sd * np.exp(rng.uniform(-3, 0, k))
            means += self.is_poisson * 0.3 * rng.random(k)
            transitions /= transitions.sum(axis=1, keepdims=True)
            point = rng.dirichlet(np.full(k, 3)), transitions, means, sds
            maxima.append(self._run_em(point, self.SCREENING_STEPS))
        candidates = select_distinct(filter(self._is_nondegenerate, maxima))[: self.MAX_CANDIDATES]
        return self._refine_starts(m.point for m in candidates)

    def find_global_maximum(self, extra_starts=()):
        maxima = self._find_local_maxima(self.state_count, self.START_COUNT)
        maxima += self._refine_starts(extra_starts)
        reduced_maxima = self._find_local_maxima(self.state_count - 1, self.START_COUNT // 10)
        reduced = select_best([*reduced_maxima, LocalMaximum(-np.inf, ())])
        value, point = select_best([*maxima, reduced])
        if not point:  # every EM run ended at a degenerate component
            return GlobalMaximum("none", value)
        parameters = tuple(np.concatenate([part.ravel() for part in point]))
        kind = "ridge" if value < reduced.value + RIDGE_TOLERANCE else "finite"
        return GlobalMaximum(kind, value, 0.0, len(select_distinct(maxima)), parameters)


def build_likelihood(case):
    """Return the reference likelihood of `case`.

    It has `find_global_maximum(extra_starts)`, and `evaluate_estimates(estimates, rule)`, which
    returns the log-likelihood and a point that can serve as a start.
    """
    if case.structure in ("mixture", "hmm"):
        return FiniteStateLikelihood(case)
    if case.structure in ("robust", "squared"):
        return UserModelLikelihood(case.structure, case.data)
    if case.family == "gaussian":
        return GaussianLikelihood(case.structure, case.data)
    data = case.data
    if case.family == "volatility":
        times = np.array([np.sum(data["g"][:row] == g) for row, g in enumerate(data["g"])])
        data = {key: column[~np.isnan(data["y"])] for key, column in (data | {"t": times}).items()}
    return QuadratureLikelihood(case.structure, case.family, data)
