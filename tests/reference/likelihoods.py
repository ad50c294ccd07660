"""Densities, log-likelihoods and their local maximisation, implemented without latentmc."""

import numpy as np
from scipy import optimize, special, stats


def log_response_density(family, y, eta, trials=1):
    if family == "poisson":
        return y * eta - np.exp(eta) - special.gammaln(y + 1)
    log_cdf = special.log_ndtr if family == "probit" else special.log_expit
    log_coefficient = np.log(special.comb(trials, y))
    return log_coefficient + y * log_cdf(eta) + (trials - y) * log_cdf(-eta)


def make_normal_grid(node_count=161, half_width=7):
    """Return equally spaced nodes and their log weights under the standard normal density."""
    nodes = np.linspace(-half_width, half_width, node_count)
    return nodes, stats.norm.logpdf(nodes) + np.log(nodes[1] - nodes[0])


def sum_by_group(values, groups):
    sums = np.zeros((groups.max() + 1, *values.shape[1:]))
    np.add.at(sums, groups, values)
    return sums


def integrate_by_group(log_densities, groups, log_weights):
    """Return the log integral over the last axis of each group's product of densities."""
    return special.logsumexp(sum_by_group(log_densities, groups) + log_weights, axis=-1)


def make_intercept_loglik(family, y, x, groups, trials=1):
    """Return the log-likelihood of a random-intercept model as a function of (β, sd)."""
    nodes, log_weights = make_normal_grid(801)  # large counts make a narrow posterior

    def loglik(values):
        eta = (x @ values[:-1])[:, None] + values[-1] * nodes
        log_densities = log_response_density(family, y[:, None], eta, trials)
        return integrate_by_group(log_densities, groups, log_weights).sum()

    return loglik


def make_nested_loglik(family, y, x, inner, outer_of_inner):
    """Return the log-likelihood of nested intercepts as a function of (β, outer sd, inner sd)."""
    nodes, log_weights = make_normal_grid(41, 5.5)

    def loglik(values):
        eta = (x @ values[:-2])[:, None, None] + values[-2] * nodes[:, None] + values[-1] * nodes
        log_densities = log_response_density(family, y[:, None, None], eta)
        inner_logliks = integrate_by_group(log_densities, inner, log_weights)
        return integrate_by_group(inner_logliks, outer_of_inner, log_weights).sum()

    return loglik


def make_ar1_loglik(log_density, times):
    """Return the log-likelihood as a function of (…, phi, sd_innov), by a forward filter.

    `log_density(values, u)` must return one row for each of `times`.
    """
    nodes, log_weights = make_normal_grid(101, 6)

    def loglik(values):
        phi, sd_innov = values[-2:]
        densities = np.exp(log_density(values, nodes * sd_innov / np.sqrt(1 - phi**2)))
        transitions = {
            lag: stats.norm.pdf(nodes, phi**lag * nodes[:, None], np.sqrt(1 - phi ** (2 * lag)))
            for lag in set(np.diff(times))
        }
        filtered, total = np.exp(log_weights), 0.0
        for density, lag in zip(densities, [0, *np.diff(times)], strict=True):
            predicted = filtered @ transitions[lag] * (nodes[1] - nodes[0]) if lag else filtered
            filtered = predicted * density
            total, filtered = total + np.log(filtered.sum()), filtered / filtered.sum()
        return total

    return loglik


def make_grid_loglik(model, data, half_width, node_count):
    """Return a user model's log-likelihood, integrated on a uniform grid in ±`half_width`."""
    shape = model.latent_shape(data)
    axis, dimension = np.linspace(-half_width, half_width, node_count), int(np.prod(shape[1:]))
    nodes = np.stack(np.meshgrid(*[axis] * dimension), axis=-1).reshape(-1, 1, *shape[1:])
    z = np.broadcast_to(nodes, (len(nodes), *shape))

    def loglik(values):
        log_weight = dimension * np.log(axis[1] - axis[0])
        log_densities = model.log_density(model.to_parameter_namespace(values), z, data)
        return special.logsumexp(log_densities + log_weight, axis=0).sum()

    return loglik


def find_local_mle(loglik, start, scales):
    """Return the MLE near `start`, its standard errors and its log-likelihood."""
    start, scales = np.asarray(start), np.asarray(scales)
    result = optimize.minimize(
        lambda z: -loglik(start + z * scales), 0 * start, method="BFGS", tol=1e-4
    )
    mle, steps = start + result.x * scales, np.diag(0.02 * scales)
    second_differences = [
        [
            loglik(mle + a + b) - loglik(mle + a - b) - loglik(mle - a + b) + loglik(mle - a - b)
            for a in steps
        ]
        for b in steps
    ]
    covariance = np.linalg.inv(-np.array(second_differences) / (4 * 0.02**2))
    return mle, np.sqrt(covariance.diagonal()) * scales, -result.fun


def assert_matches_mle(result, loglik):
    """Assert estimates within 0.05 SE, SEs within 10% and loglik within 0.1; return the MLE."""
    table = result.parameters
    assert result.status == "ok", result
    mle, se, max_loglik = find_local_mle(loglik, table["estimate"], table["se"])
    np.testing.assert_array_less(np.abs(table["estimate"] - mle) / se, 0.05)
    np.testing.assert_allclose(table["se"], se, rtol=0.1)
    assert abs(result.loglik - max_loglik) < 0.1
    return mle
