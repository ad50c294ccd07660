"""A custom likelihood in one file: adaptive Gauss–Hermite quadrature."""

import numpy as np
from scipy.special import logsumexp

from latentmc.likelihood.base import Deterministic
from latentmc.models.continuous import ContinuousLatent


class Hermite(Deterministic):
    nodes: int = 25  # 1 gives Laplace's approximation

    def serves(self, problem):
        return isinstance(problem, ContinuousLatent) and problem.scalars.sizes.max() == 1

    def log_likelihood(self, problem, theta):
        x, weights = np.polynomial.hermite_e.hermegauss(self.nodes)
        proposal = problem.laplace(theta)
        latent = proposal.latent(np.tile(x, (problem.scalars.count, 1)))
        return logsumexp(proposal.log_ratio(latent) + x**2 / 2, b=weights, axis=1)
