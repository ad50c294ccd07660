"""A drug's concentration after one oral dose, in the one-compartment model.

    conc = dose·ka / (V·(ka − k)) · (exp(−k·time) − exp(−ka·time)) + N(0, sigma²),   k = CL / V

Each subject has an absorption rate ka, a volume V and a clearance CL, whose logarithms are
independent normals. The parameters of those names are the medians.
"""

import numpy as np

from latentmc import UserModel

TIMES = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])


def log_normal(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def compute_concentration(z, data):
    """Return each row's mean. `z` has shape (…, subjects, 3): log ka, log V and log CL."""
    ka, volume, clearance = np.moveaxis(np.exp(z), -1, 0)
    k, time = clearance / volume, data["time"]
    amplitude, k, ka = np.take([ka / (volume * (ka - k)), k, ka], data["subject"], axis=-1)
    return data["dose"] * amplitude * (np.exp(-k * time) - np.exp(-ka * time))


class OneCompartment(UserModel):
    parameters = dict.fromkeys(["ka", "V", "CL", "sd_ka", "sd_V", "sd_CL", "sigma"], "positive")
    variables = ("conc", "dose", "time")
    groups = ("subject",)

    def latent_shape(self, data):
        return data["subject"].max() + 1, 3

    def start(self, data):
        """Start with ka > k, since swapping the two rates gives the same curves."""
        peak = data["conc"].argmax()
        volume = data["dose"][peak] / data["conc"][peak]
        medians = {"ka": 3 / data["time"][peak], "V": volume, "CL": 2 * volume / data["time"].max()}
        return medians | {"sd_ka": 0.3, "sd_V": 0.3, "sd_CL": 0.3, "sigma": data["conc"].std() / 2}

    def latent_start(self, p, data):
        """Start at the medians, since at z = 0 the two rates are equal and the formula is 0/0."""
        return np.log([p.ka, p.V, p.CL])

    def log_density(self, p, z, data):
        rows = log_normal(data["conc"], compute_concentration(z, data), p.sigma)
        effects = log_normal(z, np.log([p.ka, p.V, p.CL]), np.array([p.sd_ka, p.sd_V, p.sd_CL]))
        return self.sum_by(rows, data["subject"]) + effects.sum(axis=2)

    def generate(self, p, n, rng):
        """Simulate `n` subjects, each measured at `TIMES`."""
        subject = np.arange(n).repeat(len(TIMES))
        dose = rng.uniform(3, 6, n)[subject]
        data = {"subject": subject, "dose": dose, "time": np.tile(TIMES, n)}
        z = rng.normal(np.log([p.ka, p.V, p.CL]), [p.sd_ka, p.sd_V, p.sd_CL], (n, 3))
        return data | {"conc": rng.normal(compute_concentration(z, data), p.sigma)}
