"""Helpers for the grid filter tests, and a dense smoother that is independent of latentmc."""

import math

import numpy as np
from scipy import signal, stats

from latentmc.data.table import DataTable
from latentmc.likelihood.filter import GridFilterIntegrator
from latentmc.models import MODELS


def simulate_ar1(rng, n, phi, sd, series_count=1):
    noise = rng.normal(0, sd, (series_count, n))
    noise[:, 1:] *= math.sqrt(1 - phi**2)
    return signal.lfilter([1], [1, -phi], noise).ravel()


def evaluate_filter(problem, values=None, theta=None):
    theta = problem.working(np.array(values, dtype=float)) if theta is None else np.array(theta)
    return GridFilterIntegrator().likelihood(problem).at(theta, np.full(len(theta), 0.01))


def build_problem(data, formula, family):
    model = MODELS.build({"name": "mixed", "formula": formula, "family": family})
    return model.read(DataTable.from_source(data, model.columns))


def smooth_states(log_densities, nodes, initial_density, get_transition):
    """Return the log-likelihood, and the smoothed marginal on `nodes` at each time."""
    step = nodes[1] - nodes[0]
    densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
    marginals, loglik = [], log_densities.max(axis=1).sum()
    for t, density in enumerate(densities):
        marginal = (marginals[-1] @ get_transition(t) if t else initial_density) * density * step
        marginals, loglik = [*marginals, marginal / marginal.sum()], loglik + np.log(marginal.sum())
    backward = np.ones(len(nodes))
    for t in range(len(densities) - 1, 0, -1):
        backward = get_transition(t) @ (densities[t] * backward)
        backward /= backward.max()
        marginals[t - 1] = marginals[t - 1] * backward / (marginals[t - 1] @ backward)
    return loglik, np.array(marginals)


def smooth_ar1(log_densities, nodes, times, phi, sd):
    transitions = {
        lag: stats.norm.pdf(nodes, phi**lag * nodes[:, None], sd * np.sqrt(1 - phi ** (2 * lag)))
        for lag in set(np.diff(times))
    }
    initial_density = stats.norm.pdf(nodes, 0, sd)
    return smooth_states(
        log_densities, nodes, initial_density, lambda t: transitions[times[t] - times[t - 1]]
    )


def normal_logpdf(z, mean, sd):
    return -0.5 * ((z - mean) / sd) ** 2 - np.log(sd * math.sqrt(2 * math.pi))
