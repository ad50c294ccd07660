"""Compiled log-likelihoods and gradients by the trapezoid rule, implemented without latentmc.

They are tested against likelihoods.py, and are fast enough for a global search. The step adapts to
the parameters: for an integrand of curvature at most 1/s², a step of h has a relative error of
about 2·exp(−2π²s²/h²). A gradient is the conditional mean of the complete-data score.

Latent values are standard normal. Row i has the predictor ηᵢ + cᵢ·u + dᵢ·v. Each `integrate_*`
function returns ℓ, without the terms that do not depend on the predictors, and its gradients with
respect to η, c and d.
"""

import math
from functools import partial
from typing import NamedTuple

import numba
import numpy as np

LOGIT, PROBIT, POISSON, VOLATILITY = range(4)
SQRT_2PI = math.sqrt(2 * math.pi)
TINY = 1e-300
jit = numba.njit(cache=True, error_model="numpy")


class TrapezoidRule(NamedTuple):
    step: float  # in units of s
    half_width: float  # in standard deviations
    max_nodes: int  # on each side of 0, in a product of two grids

    def make_grid(self, curvature, is_product=False):
        """Return nodes and their weights under the standard normal density."""
        max_nodes = self.max_nodes if is_product else 200 * self.max_nodes
        step = max(self.step / math.sqrt(max(curvature, 2.0)), self.half_width / max_nodes)
        half_count = math.ceil(self.half_width / step)
        nodes = step * np.arange(-half_count, half_count + 1)
        return nodes, step * np.exp(-(nodes**2) / 2) / SQRT_2PI


COARSE = TrapezoidRule(1.4, 5.5, 50)
FINE = TrapezoidRule(1.05, 7.0, 220)
FINER = TrapezoidRule(0.75, 8.5, 380)


class Responses(NamedTuple):
    family: int
    y: np.ndarray  # for volatility, the squared return
    trials: np.ndarray

    def bound_curvatures(self, cells):
        """Return each row's curvature for the step size, plus a margin divided over its cell."""
        row_bounds = [self.trials / 4, 0.7 * self.trials, self.y, 0.5][self.family]
        return row_bounds + [0.3, 0.3, 2.0, 1.5][self.family] / np.bincount(cells)[cells]


@jit
def log_ndtr(x):
    """Return log Φ(x) and its derivative."""
    if x < -30:
        ratio = -x / (1 - x**-2 + 3 * x**-4)
        return -x * x / 2 - math.log(ratio * SQRT_2PI), ratio
    if x > 8:
        return 0.0, 0.0
    cdf = math.erfc(-x / math.sqrt(2)) / 2
    return math.log(cdf), math.exp(-x * x / 2) / SQRT_2PI / cdf


@jit
def evaluate_row(family, y, trials, eta):
    """Return a row's log density and its derivative with respect to `eta`."""
    if family == LOGIT:
        odds = math.exp(-abs(eta))
        value = y * eta - trials * (max(eta, 0.0) + math.log(1 + odds))
        return value, y - trials * (1.0 if eta > 0 else odds) / (1 + odds)
    if family == PROBIT:
        value, slope = log_ndtr(eta if y else -eta)
        return value, slope if y else -slope
    if family == POISSON:
        mean = math.exp(min(eta, 200.0))
        if y:  # relative to the maximum, to avoid cancellation for a large count
            return y * (eta - math.log(y)) + (y - mean), y - mean
        return -mean, -mean
    ratio = y * math.exp(min(-eta, 200.0))
    return -(eta + ratio) / 2, (ratio - 1) / 2


@jit
def _evaluate_group(responses, members, eta, sd, u, slopes):
    """Return a group's log integrand at `u` and its derivative; write the rows' to `slopes`."""
    value, slope = -u * u / 2, -u
    for i in members:
        y, trials = responses.y[i], responses.trials[i]
        row_value, slopes[i] = evaluate_row(responses.family, y, trials, eta[i] + sd * u)
        value, slope = value + row_value, slope + sd * slopes[i]
    return value, slope


@jit
def integrate_one_effect(responses, curvatures, groups, eta, sd, rule):
    """Integrate each group's log-concave integrand outwards from its mode until negligible."""
    total, slopes = 0.0, np.zeros(len(eta))
    grad_eta, grad_c = np.zeros(len(eta)), np.zeros(len(eta))
    for group in range(groups.max() + 1):
        members = np.flatnonzero(groups == group)
        step = rule.step / math.sqrt(2 + sd**2 * curvatures[members].sum())
        low, high = -100.0, 100.0
        while high - low > step:
            mode = (low + high) / 2
            is_increasing = _evaluate_group(responses, members, eta, sd, mode, slopes)[1] > 0
            low, high = (mode, high) if is_increasing else (low, mode)
        log_max, mass = _evaluate_group(responses, members, eta, sd, low, slopes)[0], 0.0
        log_max = max(log_max, _evaluate_group(responses, members, eta, sd, high, slopes)[0])
        for direction in (-1, 1):
            u, decrease = low + max(direction, 0) * step, 0.0
            while decrease < rule.half_width**2 / 2 and abs(u) <= 100:
                decrease = log_max - _evaluate_group(responses, members, eta, sd, u, slopes)[0]
                weight = math.exp(-decrease)
                for i in members:
                    grad_eta[i] += weight * slopes[i]
                    grad_c[i] += weight * slopes[i] * u
                mass, u = mass + weight, u + direction * step
        grad_eta[members] /= mass
        grad_c[members] /= mass
        total += log_max + math.log(mass * step / SQRT_2PI)
    return total, grad_eta, grad_c


@jit
def _tabulate_cells(responses, cells, cell_count, eta, c, d, u, v):
    """Return the summed log density of each cell's rows at every (u, v)."""
    tables = np.zeros((cell_count, len(u), len(v)))
    for i in range(len(eta)):
        y, trials = responses.y[i], responses.trials[i]
        for a in range(len(u)):
            for b in range(len(v)):
                predictor = eta[i] + c[i] * u[a] + d[i] * v[b]
                tables[cells[i], a, b] += evaluate_row(responses.family, y, trials, predictor)[0]
    return tables


@jit
def _compute_scores(responses, cells, posterior, eta, c, d, u, v):
    scores = np.zeros((3, len(eta)))
    for i in range(len(eta)):
        y, trials = responses.y[i], responses.trials[i]
        for a in range(len(u)):
            for b in range(len(v)):
                weight = posterior[cells[i], a, b]
                if weight > 1e-11:
                    predictor = eta[i] + c[i] * u[a] + d[i] * v[b]
                    slope = weight * evaluate_row(responses.family, y, trials, predictor)[1]
                    scores[0, i] += slope
                    scores[1, i] += slope * u[a]
                    scores[2, i] += slope * v[b]
    return scores


def integrate_two_effects(responses, outer, inner, crossed, eta, c, d, rule):
    """Integrate over outer effects u and inner effects v, which are independent given u.

    An inner level occurs with one outer level or, if `crossed`, with the levels 2k and 2k + 1.
    """
    outer_per_block = 2 if crossed else 1
    cells, inner_count = outer_per_block * inner + outer % outer_per_block, inner.max() + 1
    blocks = np.zeros(inner_count, dtype=int)
    blocks[inner] = outer // outer_per_block
    curvatures = responses.bound_curvatures(cells)
    inner_curvature = 1 + np.bincount(inner, curvatures * d**2)
    outer_curvature = 1 + np.bincount(outer, curvatures * c**2)
    if not crossed:  # integrating over v reduces the curvature in u
        cross_curvature = np.bincount(inner, curvatures * c * d)
        outer_curvature -= np.bincount(blocks, cross_curvature**2 / inner_curvature)
    is_product = c.any() and (crossed or d.any())
    (u, u_weights), (v, v_weights) = (
        rule.make_grid(curvature.max(), is_product) if loading.any() else (np.zeros(1), np.ones(1))
        for curvature, loading in ((outer_curvature, c), (inner_curvature, d))
    )
    tables = _tabulate_cells(responses, cells, outer_per_block * inner_count, eta, c, d, u, v)
    log_maxima = tables.max(axis=2, keepdims=True)
    tables = np.exp(np.maximum(tables - log_maxima, -300, out=tables), out=tables)
    if crossed:
        left, right = tables[::2] * v_weights, tables[1::2]
        masses, prior = left @ right.mT, u_weights[:, None] * u_weights
        log_maxima = log_maxima[::2] + log_maxima[1::2].mT
    else:
        tables *= v_weights
        masses, prior = tables.sum(axis=2, keepdims=True), u_weights[:, None]
    log_masses = np.tensordot(np.eye(blocks.max() + 1)[:, blocks], np.log(masses) + log_maxima, 1)
    block_maxima = log_masses.max(axis=(1, 2), keepdims=True)
    joint = np.exp(log_masses - block_maxima) * prior
    totals = joint.sum(axis=(1, 2), keepdims=True)
    ratios = (joint / totals)[blocks] / masses
    if crossed:
        tables[::2], tables[1::2] = left * (ratios @ right), right * (ratios.mT @ left)
    else:
        tables *= ratios
    scores = _compute_scores(responses, cells, tables, eta, c, d, u, v)
    return (block_maxima + np.log(totals)).sum(), *scores


@jit
def _build_transition_band(u, rho, half_width):
    """Return the first index and the transition probabilities of each node's band."""
    step, sd = u[1] - u[0], math.sqrt(1 - rho**2)
    width = min(len(u), 2 * math.ceil(half_width * sd / step) + 1) if rho else 0  # 0: independent
    offsets, transitions = np.empty(len(u), np.int64), np.ones((len(u), width))
    for a in range(len(u)):
        offsets[a] = min(max(round((rho * u[a] - u[0]) / step) - width // 2, 0), len(u) - width)
        for b in range(width if sd else 0):
            z = (u[offsets[a] + b] - rho * u[a]) / sd
            transitions[a, b] = math.exp(-z * z / 2) * step / sd / SQRT_2PI if abs(z) < 20 else 0.0
    return offsets, transitions


@numba.njit(cache=True, error_model="numpy", fastmath={"reassoc"})
def _run_forward_backward(densities, u, prior, rhos, lag_indices, half_width, smooth):
    """Return ℓ and the posterior. Times t − 1 and t have correlation `rhos[lag_indices[t]]`."""
    bands = [_build_transition_band(u, rho, half_width) for rho in rhos]
    posterior, total = np.zeros(densities.shape), 0.0
    for t in range(len(densities)):
        current, (offsets, transitions) = posterior[t], bands[lag_indices[t]]
        if rhos[lag_indices[t]] == 0:
            current += prior
        else:
            for a in range(len(u)):
                weight = posterior[t - 1, a]
                if weight > 1e-30:
                    band, row_weights = current[offsets[a] :], transitions[a]
                    for b in range(len(row_weights)):
                        band[b] += weight * row_weights[b]
        current *= densities[t]
        current += TINY**0.5 * prior
        total += math.log(current.sum())
        current /= current.sum()
    backward = np.ones(len(u))
    for t in range(len(densities) - 1 if smooth else 0, 0, -1):
        weighted, (offsets, transitions) = backward * densities[t], bands[lag_indices[t]]
        backward[:] = 1.0
        for a in range(len(u) if rhos[lag_indices[t]] else 0):
            band, row_weights, mass = weighted[offsets[a] :], transitions[a], 0.0
            for b in range(len(row_weights)):
                mass += row_weights[b] * band[b]
            backward[a] = mass + TINY**0.5
        backward /= backward.max()
        posterior[t - 1] *= backward
        posterior[t - 1] /= posterior[t - 1].sum()
    return total, posterior


def integrate_chain(responses, times, lag_indices, rhos, perturbed_rhos, eta, sd, rule):
    """Run a grid filter. The last result is the change in ℓ from `rhos` to `perturbed_rhos`."""
    curvatures, max_rho = np.bincount(times, responses.bound_curvatures(times)), np.abs(rhos).max()
    if max_rho == 1:  # a series then has one latent value
        curvature = 1 + sd**2 * np.bincount(np.cumsum(rhos[lag_indices] == 0), curvatures).max()
    else:
        curvature = sd**2 * curvatures.max() + (1 + max_rho**2) / (1 - max_rho**2)
    u, prior = rule.make_grid(curvature)
    loadings = np.full(len(eta), sd), np.zeros(len(eta)), u, np.zeros(1)
    log_densities = _tabulate_cells(responses, times, len(lag_indices), eta, *loadings)[:, :, 0]
    log_maxima = log_densities.max(axis=1, keepdims=True)
    densities = np.exp(np.maximum(log_densities - log_maxima, -300))
    run_filter = partial(_run_forward_backward, densities, u, prior)
    value, posterior = run_filter(rhos, lag_indices, rule.half_width, True)
    change = run_filter(perturbed_rhos, lag_indices, rule.half_width, False)[0] - value
    grad_eta, grad_c, _ = _compute_scores(responses, times, posterior[:, :, None], eta, *loadings)
    return value + log_maxima.sum(), grad_eta, grad_c, change


@jit
def run_baum_welch(
    y, is_start, is_poisson, initial, transitions, means, sds, known_sd, max_steps, initial_only
):
    """Run EM for a hidden Markov model in place, and return ℓ without its constant terms.

    For a mixture, `is_start` is true in every row.
    """
    n, k = len(y), len(initial)
    densities, filtered, backward = np.ones((n, k)), np.empty((n, k)), np.empty(k)
    totals, weighted, previous = np.empty(n), np.empty(k), -np.inf
    for step in range(max_steps + 1):
        value, log_scales = 0.0, np.log(np.maximum(means if is_poisson else sds, TINY))
        for t in range(n):
            for j in range(k):
                if np.isnan(y[t]):
                    densities[t, j] = 1.0
                elif is_poisson:
                    densities[t, j] = math.exp(y[t] * log_scales[j] - means[j])
                else:
                    densities[t, j] = math.exp(-(((y[t] - means[j]) / sds[j]) ** 2) / 2) / sds[j]
                prior = initial[j] if is_start[t] else 0.0
                for i in range(0 if is_start[t] else k):
                    prior += filtered[t - 1, i] * transitions[i, j]
                filtered[t, j] = prior * densities[t, j]
            totals[t] = filtered[t].sum()
            for j in range(k):
                filtered[t, j] /= totals[t]
            value += math.log(totals[t])
        if step == max_steps or not value > previous + 1e-10:
            return value
        previous, backward[:] = value, 1.0
        start_counts, pair_counts = np.zeros(k), np.full((k, k), TINY)
        moments = np.full((3, k), TINY)
        for t in range(n - 1, -1, -1):
            for j in range(k):
                weight = filtered[t, j] * backward[j]
                weighted[j] = backward[j] * densities[t, j] / totals[t]
                start_counts[j] += weight * is_start[t]
                for power in range(0 if np.isnan(y[t]) else 3):
                    moments[power, j] += weight
                    weight *= y[t]
            for i in range(k):
                backward[i] = 1.0 if is_start[t] else 0.0
                for j in range(0 if is_start[t] else k):
                    backward[i] += transitions[i, j] * weighted[j]
                    pair_counts[i, j] += filtered[t - 1, i] * transitions[i, j] * weighted[j]
        initial[:] = start_counts / start_counts.sum()
        if not initial_only:
            transitions[:] = pair_counts / pair_counts.sum(axis=1).reshape(k, 1)
            means[:] = moments[1] / moments[0]
            if not known_sd:
                sds[:] = np.sqrt(np.maximum(moments[2] / moments[0] - means**2, 1e-12))
    return value
