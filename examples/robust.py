"""Poisson counts with a t-distributed effect for each group, robust to outlying groups."""

import numpy as np
from scipy.special import gammaln

from latentmc import UserModel


class RobustPoisson(UserModel):
    df: float = 4.0  # an option: {name: "examples/robust.py:RobustPoisson", df: 3}

    parameters = {"intercept": "real", "slope": "real", "scale": "positive"}
    variables = ("y", "x")
    groups = ("group",)

    def log_density(self, p, z, data):
        """Return the log density of each group. `z` and the result have shape (draws, groups)."""
        y, df = data["y"], self.df
        eta = p.intercept + p.slope * data["x"] + z[:, data["group"]]
        rows = y * eta - np.exp(eta) - gammaln(y + 1)
        constant = gammaln((df + 1) / 2) - gammaln(df / 2) - np.log(np.pi * df * p.scale**2) / 2
        effects = constant - (df + 1) / 2 * np.log1p((z / p.scale) ** 2 / df)
        return self.sum_by(rows, data["group"]) + effects

    def mean(self, p, z, data):
        """Return E[y | z], which predictions need."""
        return np.exp(p.intercept + p.slope * data["x"] + z[:, data["group"]])

    def respond(self, p, z, data, rng):
        """Draw y given `z`, which residuals need."""
        return rng.poisson(self.mean(p, z, data))

    def generate(self, p, n, rng):
        """Simulate `n` groups of five rows."""
        group, x = np.arange(n).repeat(5), rng.normal(size=5 * n)
        eta = p.intercept + p.slope * x + p.scale * rng.standard_t(self.df, n)[group]
        return {"y": rng.poisson(np.exp(eta)), "x": x, "group": group}
