"""A custom estimator and figure for the study in laplace_bias.yaml."""

import numpy as np
import pandas as pd
import seaborn as sns
from scipy.special import expit


def pooled(data):
    """Fit a logistic regression that ignores the groups, by Newton's method."""
    x, beta = np.column_stack([np.ones(len(data)), data["x"]]), np.zeros(2)
    for _ in range(8):
        probability = expit(x @ beta)
        covariance = np.linalg.inv((x.T * probability * (1 - probability)) @ x)
        beta += covariance @ (x.T @ (data["y"] - probability))
    se = np.sqrt(covariance.diagonal())
    return pd.DataFrame({"name": ["intercept", "x"], "estimate": beta, "se": se})


def my_figure(runs):
    """Plot the estimates of sd_group in the scenarios with 200 groups."""
    rows = runs.query("parameter == 'sd_group' and n == 200").dropna(subset="estimate")
    return sns.catplot(
        rows, kind="box", x="model.size", y="estimate", hue="algorithm", col="truth.sd_group",
        showfliers=False, sharey=False, height=2.2,
    )  # fmt: skip
