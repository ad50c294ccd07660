"""User models with multimodal latent values, or with a maximum on the boundary.

latentmc also loads this file by path, so it must not import from its own package.
"""

import numpy as np
from scipy.special import gammaln, xlogy

from latentmc import UserModel


def log_normal(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def log_student_t3(x, scale):
    return np.log(2 / (np.pi * np.sqrt(3) * scale)) - 2 * np.log1p((x / scale) ** 2 / 3)


class RandomIntercept(UserModel):
    """y = mu + effect + error. A fifth of the groups have `outliers` outlying rows each."""

    size: int = 2
    outliers: int = 0
    groups = ("g",)
    parameters = {"mu": "real", "tau": "positive", "sigma": "positive"}

    def log_error_density(self, residuals, p):
        return log_normal(residuals, 0, p.sigma)

    def log_density(self, p, z, data):
        row_terms = self.log_error_density(data["y"] - p.mu - z[:, data["g"]], p)
        return self.sum_by(row_terms, data["g"]) + log_normal(z, 0, p.tau)

    def generate(self, p, n, rng):
        y = rng.normal(p.mu + rng.normal(0, p.tau, (n, 1)), p.sigma, (n, self.size))
        y[: n // 5, : self.outliers] += rng.normal(0, 2, (n // 5, self.outliers))
        return {"y": y.ravel(), "g": np.arange(n).repeat(self.size)}


class NonCentredIntercept(RandomIntercept):
    def log_density(self, p, z, data):
        row_terms = self.log_error_density(data["y"] - p.mu - p.tau * z[:, data["g"]], p)
        return self.sum_by(row_terms, data["g"]) + log_normal(z, 0, 1)


class CentredIntercept(RandomIntercept):
    def log_density(self, p, z, data):
        return super().log_density(p, z - p.mu, data)


class StudentErrors(RandomIntercept):
    def log_error_density(self, residuals, p):
        return log_student_t3(residuals, p.sigma)


class ContaminatedErrors(RandomIntercept):
    """Errors are a normal mixture, so beyond a few sigma the gradient does not point to a mode."""

    def log_error_density(self, residuals, p):
        return np.logaddexp(
            np.log(0.9) + log_normal(residuals, 0, p.sigma),
            np.log(0.1) + log_normal(residuals, 0, 2),
        )


class MixturePrior(UserModel):
    """The prior is a mixture of two narrow normals, observed with unit noise."""

    parameters = {"weight": "probability", "means": ("real", 2)}

    def start(self, data):
        return {"means": np.quantile(data["y"], [0.2, 0.8])}

    def log_density(self, p, z, data):
        first, second = (log_normal(z, mean, 0.05) for mean in p.means)
        log_prior = np.logaddexp(np.log(p.weight) + first, np.log1p(-p.weight) + second)
        return log_prior + log_normal(data["y"], z, 1)

    def generate(self, p, n, rng):
        return {"y": rng.normal(np.where(rng.random(n) < p.weight, *p.means), np.hypot(1, 0.05))}


class SpikeAndSlab(UserModel):
    """The prior mixes a narrow and a wide normal, both with mean 0."""

    parameters = {"weight": "probability", "tau": "positive"}

    def log_density(self, p, z, data):
        spike, slab = log_normal(z, 0, 0.01), log_normal(z, 0, p.tau)
        log_prior = np.logaddexp(np.log(p.weight) + spike, np.log1p(-p.weight) + slab)
        return log_prior + log_normal(data["y"], z, 0.5)

    def generate(self, p, n, rng):
        return {"y": rng.normal(0, np.hypot(0.5, np.where(rng.random(n) < p.weight, 0.01, p.tau)))}


class SquaredLatents(UserModel):
    """Each of `value_count` latent values is observed twice, squared: 2^value_count modes."""

    value_count: int = 1
    parameters = {"tau": "positive", "sigma": "positive"}
    groups = ("g",)

    def latent_shape(self, data):
        return data["g"].max() + 1, self.value_count

    def log_density(self, p, z, data):
        y = data["y"].reshape(-1, self.value_count, 2)
        row_terms = log_normal(y, z[..., None] ** 2, p.sigma)
        return (row_terms.sum(axis=3) + log_normal(z, 0, p.tau)).sum(axis=2)

    def generate(self, p, n, rng):
        z = rng.normal(0, p.tau, (n * self.value_count, 1))
        y = rng.normal(z**2, p.sigma, (len(z), 2))
        return {"y": y.ravel(), "g": np.arange(n).repeat(2 * self.value_count)}


class StudentLines(UserModel):
    """One regression line per group, with t errors: each pair of points can give a mode."""

    parameters = {"tau": "positive", "sigma": "positive"}
    variables, groups = ("y", "x"), ("g",)

    def latent_shape(self, data):
        return data["g"].max() + 1, 2

    def log_density(self, p, z, data):
        residuals = data["y"] - z[:, data["g"], 0] - z[:, data["g"], 1] * data["x"]
        log_prior = log_normal(z, 0, p.tau).sum(axis=2)
        return self.sum_by(log_student_t3(residuals, p.sigma), data["g"]) + log_prior

    def generate(self, p, n, rng):
        g, x = np.arange(n).repeat(3), np.tile([-1.0, 0, 1], n) + rng.normal(0, 0.2, 3 * n)
        z = rng.normal(0, p.tau, (n, 2))[g]
        y = rng.normal(z[:, 0] + z[:, 1] * x, p.sigma)
        y[: 3 * (n // 5) : 3] += 3
        return {"y": y, "x": x, "g": g}


class ZeroInflatedPoisson(UserModel):
    """Poisson-lognormal counts, each replaced by 0 with probability 1 − `retention`."""

    parameters = {"mu": "real", "tau": "positive", "retention": "probability"}

    def log_density(self, p, z, data):
        y, mean = data["y"], np.exp(p.mu + z)
        log_poisson = np.log(p.retention) + xlogy(y, mean) - mean - gammaln(y + 1)
        log_zero = np.logaddexp(log_poisson, np.log1p(-p.retention))
        return np.where(y, log_poisson, log_zero) + log_normal(z, 0, p.tau)

    def generate(self, p, n, rng):
        counts = rng.poisson(np.exp(rng.normal(p.mu, p.tau, n)))
        return {"y": counts * (rng.random(n) < p.retention)}


class CorrelatedPairs(UserModel):
    """Two correlated latent values, each observed with unit noise."""

    scaled: bool = False
    parameters = {"sd": ("positive", 2), "rho": "correlation"}
    variables = ("a", "b")

    def latent_shape(self, data):
        return len(data["a"]), 2

    def log_density(self, p, z, data):
        u, v, residual_sd = z[..., 0], z[..., 1], np.sqrt(1 - p.rho**2)
        if self.scaled:
            log_prior = log_normal(z, 0, 1).sum(axis=2)
            u, v = p.sd[0] * u, p.sd[1] * (p.rho * u + residual_sd * v)
        else:
            v_mean = p.rho * p.sd[1] * u / p.sd[0]
            log_prior = log_normal(u, 0, p.sd[0]) + log_normal(v, v_mean, p.sd[1] * residual_sd)
        return log_prior + log_normal(data["a"], u, 1) + log_normal(data["b"], v, 1)

    def generate(self, p, n, rng):
        u, v = rng.multivariate_normal([0, 0], [[1, p.rho], [p.rho, 1]], n).T
        return {"a": rng.normal(p.sd[0] * u), "b": rng.normal(p.sd[1] * v)}


class SquaredIntercept(UserModel):
    """y ~ N(z², noise²) with z ~ N(centre, sd²) for each group, so z has two modes."""

    parameters = {"centre": "real", "sd": "positive", "noise": "positive"}
    variables = ("y",)
    groups = ("group",)

    def log_density(self, p, z, data):
        def log_pdf(x, mean, sd):
            return -(((x - mean) / sd) ** 2 + np.log(2 * np.pi * sd**2)) / 2

        row_terms = log_pdf(data["y"], z[:, data["group"]] ** 2, p.noise)
        return self.sum_by(row_terms, data["group"]) + log_pdf(z, p.centre, p.sd)
