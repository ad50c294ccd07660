"""Counts of a population whose logarithm follows Ricker's model of density dependence."""

import numpy as np
from scipy.special import gammaln

from latentmc import StateSpaceModel


def log_normal(z, mean, sd):
    return -0.5 * ((z - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


class Ricker(StateSpaceModel):
    """The state is the log population size, and `effort` is the fraction that is counted."""

    parameters = {"rate": "positive", "capacity": "positive", "sd": "positive"}
    variables = ("y", "effort")

    def log_first(self, p, z, data):
        return log_normal(z, np.log(p.capacity), 1.0)

    def log_transition(self, p, z, previous, data):
        return log_normal(z, previous + p.rate * (1 - np.exp(previous) / p.capacity), p.sd)

    def log_observation(self, p, z, data):
        y, log_mean = data["y"], z + np.log(data["effort"])
        return y * log_mean - np.exp(log_mean) - gammaln(y + 1)

    def start(self, data):
        return {"rate": 0.5, "capacity": np.nanmean(data["y"] / data["effort"]), "sd": 0.3}

    def generate(self, p, n, rng):
        z = [rng.normal(np.log(p.capacity), 1.0)]
        for _ in range(n - 1):
            z.append(rng.normal(z[-1] + p.rate * (1 - np.exp(z[-1]) / p.capacity), p.sd))
        effort = rng.uniform(0.5, 1, n)
        return {"y": rng.poisson(effort * np.exp(z)), "effort": effort}
