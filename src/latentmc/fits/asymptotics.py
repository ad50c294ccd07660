"""Wald intervals, and the null distribution of the likelihood-ratio statistic.

With d fewer parameters the statistic is χ²_d. If q of them are variances at the boundary 0, its
distribution is (Self and Liang, 1987)

    Σₖ C(q, k)·2^−q·χ²_(d − q + k),    k = 0, …, q.

For q = 1 this is asymptotically exact, also for a slope whose correlations are removed with it
(Stram and Lee, 1994). For q > 1 it is exact if the estimates are independent, else approximate.
"""

import math

import numpy as np
import pandas as pd
from scipy.special import chdtrc, expit, logit

from latentmc.numerics import Array


@np.errstate(all="ignore")
def compute_transformed_wald_intervals(
    parameters: pd.DataFrame, bounds: Array, z_critical: float
) -> pd.DataFrame:
    """Return delta-method intervals within `bounds`, which has shape (parameters, 2).

    Intervals are symmetric on the log scale for one finite bound, and on the logit scale for two.
    """
    estimate, (low, high) = parameters["estimate"].to_numpy(), bounds.T
    offsets = np.outer([-z_critical, z_critical], parameters["se"])
    fraction = (estimate - low) / (high - low)
    logit_limits = low + (high - low) * expit(
        logit(fraction) + offsets / (high - low) / fraction / (1 - fraction)
    )
    log_limits = low + (estimate - low) * np.exp(offsets / (estimate - low))
    lower, upper = np.select(
        [np.isfinite(high), np.isfinite(low)], [logit_limits, log_limits], estimate + offsets
    )
    return parameters[["name"]].assign(lower=lower, upper=upper)


def compute_chi2_mixture_weights(df: int, boundary_count: int) -> dict[int, float]:
    """Return {degrees of freedom: weight} for d = `df` and q = `boundary_count`."""
    counts = range(boundary_count + 1)
    return {
        df - boundary_count + k: math.comb(boundary_count, k) / 2**boundary_count for k in counts
    }


def compute_lrt_p_value(statistic: float, df: int, boundary_count: int) -> float:
    if statistic <= 0:
        return 1.0
    weights = compute_chi2_mixture_weights(df, boundary_count).items()
    return float(sum(weight * chdtrc(k, statistic) for k, weight in weights if k))
