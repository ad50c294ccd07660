"""Generators of small, ill-conditioned data sets. A case's number selects its kind and seed."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy import special

SDS = (0, 0.1, 0.3, 0.5, 1, 1, 2, 3, 5, 8)
CORRELATIONS = (-1, -0.98, -0.7, 0, 0, 0.5, 0.9, 0.99, 1)
PHIS = (-0.999, -0.95, -0.6, 0, 0.3, 0.6, 0.8, 0.9, 0.97, 0.999)
# A large count makes a posterior too narrow for a grid shared by several latent values. With a
# single intercept each group has a separate grid, so the limit is much higher.
MAX_SHARED_GRID_COUNT, MAX_COUNT = 60, 1e9
ROBUST_MODEL = f"{Path(__file__).parents[2] / 'examples' / 'robust.py'}:RobustPoisson"
SQUARED_MODEL = f"{Path(__file__).with_name('user_models.py')}:SquaredIntercept"


@dataclass
class Case:
    structure: str
    family: str
    data: dict
    options: dict  # keyword arguments of `latentmc.fit`


def draw_covariate(rng, n):
    """Draw a covariate that is normal, skewed, binary or not centred."""
    choices = [rng.normal(size=n), rng.exponential(size=n), rng.permutation(n) % 2.0]
    return [*choices, choices[0], 4 + choices[0]][rng.integers(5)].round(3)


def draw_group_labels(rng, max_groups, max_rows, min_extra_rows=3):
    """Draw tiny, equal or unbalanced groups, with rows − groups ≥ `min_extra_rows`."""
    while True:
        group_count = int(np.exp(rng.uniform(np.log(3), np.log(max_groups + 1))))
        sizes = [
            rng.integers(1, 4, group_count),
            np.full(group_count, rng.integers(2, 7)),
            np.ceil(rng.lognormal(0.5, 1.3, group_count)).astype(int),
        ][rng.integers(3)]
        if max(8, group_count + min_extra_rows) <= sizes.sum() <= max_rows:
            return np.arange(group_count).repeat(sizes)


def draw_group_effects(rng, labels):
    return rng.choice(SDS) * rng.normal(size=labels.max() + 1)[labels]


def draw_intercept_design(rng, family):
    g = draw_group_labels(rng, 40, 120)
    return "(1|g)", {"g": g}, draw_group_effects(rng, g)


def draw_paired_design(rng, family):
    """Draw matched pairs with a strong treatment effect, which often have no finite MLE."""
    g = np.arange(rng.integers(6, 30)).repeat(2)
    x = np.arange(len(g)) % 2.0
    latent = rng.choice([1, 3, 8]) * rng.normal(size=len(g))[g] + rng.choice([1, 3]) * (x - 0.5)
    return "(1|g)", {"g": g, "x": x}, latent


def draw_slopes_design(rng, family, correlated=True):
    g = draw_group_labels(rng, *((25, 80) if family == "gaussian" else (12, 45)), min_extra_rows=8)
    x, (u, v) = draw_covariate(rng, len(g)), rng.normal(size=(2, g.max() + 1))[:, g]
    x = x if len(set(zip(g, x, strict=True))) > g.max() + 2 else rng.normal(size=len(g)).round(3)
    rho = rng.choice(CORRELATIONS) if correlated else 0
    slope = rng.choice(SDS) / 2 * (rho * u + np.sqrt(1 - rho**2) * v)
    return "(x|g)" if correlated else "(x||g)", {"g": g, "x": x}, rng.choice(SDS) * u + slope * x


def draw_nested_design(rng, family):
    while True:
        h = draw_group_labels(rng, *((30, 80) if family == "gaussian" else (18, 50)))
        g = np.cumsum(rng.random(h.max() + 1) < 0.4)[h]
        if 2 <= g.max() - g.min() < h.max() - 1:
            latent = draw_group_effects(rng, g) + draw_group_effects(rng, h)
            return "(1|g) + (1|h)", {"g": g - g.min(), "h": h}, latent


def draw_crossed_design(rng, family):
    """Draw a table with empty cells. For quadrature, it has blocks with two levels of g each."""
    if family == "gaussian":
        g, h = np.indices(rng.integers([2, 4], [7, 12])).reshape(2, -1)
    else:
        block, g, h = np.indices((rng.integers(1, 4), 2, rng.integers(4, 8))).reshape(3, -1)
        g, h = 2 * block + g, (h.max() + 1) * block + h
    while True:
        copies = rng.choice(3, len(g), p=[0.2, 0.6, 0.2])
        has_all_levels = all(np.bincount(labels, copies).all() for labels in (g, h))
        if has_all_levels and (copies > 0).sum() >= g.max() + h.max() + 3:
            g, h = g.repeat(copies), h.repeat(copies)
            latent = draw_group_effects(rng, g) + draw_group_effects(rng, h)
            return "(1|g) + (1|h)", {"g": g, "h": h}, latent


def draw_normal_chain(rng, correlations):
    """Draw a standard normal Markov chain whose values t − 1 and t have `correlations[t]`."""
    path = rng.normal(size=len(correlations))
    for t, rho in enumerate(correlations[1:], 1):
        path[t] = rho * path[t - 1] + np.sqrt(1 - rho**2) * path[t]
    return path


def draw_series_times(rng, row_count):
    """Draw labels and times of one or more series of unequal lengths, some with skipped times."""
    g = np.sort(rng.integers(rng.choice([1, 1, 3, 8]), size=row_count))
    g[:4] = g[0]
    time_steps = rng.choice([1, 2, 5], row_count, p=[[1, 0, 0], [0.75, 0.2, 0.05]][rng.integers(2)])
    time_steps[:4] = 1
    t = time_steps.cumsum()
    return np.unique(g, return_inverse=True)[1], t - t[np.searchsorted(g, g)] + 1


def draw_ar1_process(rng, g, t):
    correlations = np.append(0, (np.diff(g) == 0) * rng.choice(PHIS) ** np.abs(np.diff(t)))
    return rng.choice(SDS) * draw_normal_chain(rng, correlations)


def draw_ar1_design(rng, family):
    g, t = draw_series_times(rng, rng.integers(12, 70))
    rows = np.arange(len(t)).repeat(rng.choice([1, 1, 2]) if len(t) < 40 else 1)
    term = "ar1(t|g)" if g.any() else "ar1(t)"
    return term, {"g": g[rows], "t": t[rows]}, draw_ar1_process(rng, g, t)[rows]


def draw_spatial_design(rng, family):
    """Draw sites in the plane or, for quadrature, on a line, where the field is a Markov chain."""
    site_count = rng.integers(8, 45 if family == "gaussian" else 25)
    if family == "gaussian":
        sites = rng.random((site_count, 2)) ** rng.choice([1, 3]) * 10
    else:
        sites = np.outer(rng.choice([1, 2, 3, 8], site_count).cumsum(), [3, 4]) / 8
    distances = np.linalg.norm(sites[:, None] - sites, axis=2)
    cholesky = np.linalg.cholesky(np.exp(-distances / rng.choice([0.1, 1, 3, 10, 100])))
    rows = np.arange(site_count).repeat(rng.integers(1, rng.choice([2, 4]), site_count))
    latent = rng.choice(SDS) * cholesky @ rng.normal(size=site_count)
    return "spatial(east, north)", {"east": sites[rows, 0], "north": sites[rows, 1]}, latent[rows]


DESIGN_GENERATORS = {  # (rng, family) -> formula term, data columns, latent value of each row
    "intercept": draw_intercept_design,
    "pairs": draw_paired_design,
    "slopes": draw_slopes_design,
    "uncorrelated": partial(draw_slopes_design, correlated=False),
    "nested": draw_nested_design,
    "crossed": draw_crossed_design,
    "ar1": draw_ar1_design,
    "spatial": draw_spatial_design,
}


def draw_response(rng, family, eta, trials):
    if family == "gaussian":
        return (eta + rng.choice([1, 1, 1, 0.1]) * rng.normal(size=len(eta))).round(4)
    if family == "poisson":
        return rng.poisson(np.exp(np.minimum(eta, 30)))
    return rng.binomial(trials, (special.ndtr if family == "probit" else special.expit)(eta))


def build_mixed_case(structure, family, data, term):
    response = "cbind(y, m - y)" if family == "binomial" else "y"
    options = {"formula": f"{response} ~ {'x' if 'x' in data else 1} + {term}", "family": family}
    if family in ("logit", "probit"):
        options |= {"family": "bernoulli", "link": family}
    return Case(structure, family, data, options)


def make_mixed_generator(structure, *families):
    def draw_case(rng):
        family, is_scalar = str(rng.choice(families)), structure in ("intercept", "pairs")
        while True:
            term, data, latent = DESIGN_GENERATORS[structure](rng, family)
            n = len(latent)
            if "x" not in data and rng.random() < 0.6:
                data["x"] = draw_covariate(rng, n)
            x = data.get("x", np.zeros(n))
            eta = rng.choice([-2, -0.5, 0, 1]) + rng.choice([0, 0.5, 1]) * (x - x.mean()) + latent
            if family == "binomial":
                data["m"] = rng.integers(1, rng.choice([4, 50 if is_scalar else 10]), n) + 1
            data["y"] = y = draw_response(rng, family, eta, data.get("m", 1))
            max_count = MAX_COUNT if is_scalar else MAX_SHARED_GRID_COUNT
            if np.ptp(y) and (family != "poisson" or y.max() <= max_count):
                return build_mixed_case(structure, family, data, term)

    return draw_case


def has_two_maxima(family, y, g, trials):
    """Return whether sd = 0 and some sd > 0 are both local maxima, by a normal approximation."""
    sizes, sums = np.bincount(g), np.bincount(g, y)
    means, variances = sums / sizes, 1 / sizes
    if family != "gaussian":
        denominators = sizes if family == "poisson" else trials * sizes - sums + 0.5
        means = np.log((sums + 0.5) / denominators)
        variances = 1 / (sums + 0.5) + (family == "binomial") / denominators
    variances = variances + np.append(0, np.geomspace(0.02, 8, 40))[:, None] ** 2
    centres = (means / variances).sum(axis=1) / (1 / variances).sum(axis=1)
    deviance = ((means - centres[:, None]) ** 2 / variances).sum(axis=1)
    if family == "gaussian":
        deviance = len(y) * np.log(deviance + ((y - means[g]) ** 2).sum())
    profile = -(np.log(variances).sum(axis=1) + deviance) / 2
    is_increasing = np.diff(profile) > 0
    has_both = not is_increasing[0] and is_increasing.any()
    return has_both and abs(profile[1:][is_increasing].max() - profile[0]) < 2


def make_two_maxima_generator(*families):
    """Return a generator of cases whose large groups agree and whose small groups do not."""

    def draw_case(rng):
        family = str(rng.choice(families))
        while True:
            large, small = rng.integers(15, 50, rng.integers(1, 4)), rng.integers(1, 4, 6)
            sizes = np.append(large, small[: rng.integers(2, 7)])
            g = np.arange(len(sizes)).repeat(sizes)
            eta = rng.normal(0, np.where(sizes > 3, 0.1, 2))[g] + rng.choice([-1, 0, 1])
            data = {"g": g} | ({"m": np.full(len(g), 4)} if family == "binomial" else {})
            data["y"] = y = draw_response(rng, family, eta, 4)
            if has_two_maxima(family, y, g, 4):
                return build_mixed_case("intercept", family, data, "(1|g)")

    return draw_case


def pad_missing_times(g, t, y):
    """Return one row for every time, with NaN at skipped times and the series interleaved."""
    table = np.full((t.max(), g.max() + 1), np.nan)
    table[t - 1, g] = y
    last_times = np.array([t[g == label].max() for label in range(g.max() + 1)])
    times, labels = np.nonzero(np.arange(t.max())[:, None] < last_times)
    return {"y": table[times, labels], "g": labels}


def draw_volatility_case(rng):
    """Draw returns that are never exactly 0, which would make the likelihood unbounded."""
    g, t = draw_series_times(rng, rng.choice([20, 40, 80, 200]))
    y = rng.choice([0.01, 1]) * np.exp(draw_ar1_process(rng, g, t) / 2) * rng.normal(size=len(t))
    options = {"model": "volatility"} | ({"series": "g"} if g.any() else {})
    return Case("ar1", "volatility", pad_missing_times(g, t, y), options)


def draw_normal_emissions(rng, name, states, state_count):
    """Draw y given `states`, and return it with model options. Half of the models fix sd at 1."""
    is_sd_known = rng.random() < 0.5
    means = rng.choice([0.5, 2, 3, 6]) * rng.normal(size=state_count)
    sds = np.ones(state_count) if is_sd_known else rng.choice([0.3, 1, 1, 2], state_count)
    model = {"name": name, "components": state_count} | ({"sd": 1} if is_sd_known else {})
    return rng.normal(means[states], sds[states]), model


def draw_mixture_case(rng):
    state_count, row_count = int(rng.choice([2, 2, 3])), rng.choice([25, 60, 150])
    states = rng.choice(state_count, row_count, p=rng.dirichlet(np.full(state_count, 1.5)))
    y, model = draw_normal_emissions(rng, "normal_mixture", states, state_count)
    return Case("mixture", "gaussian", {"y": y}, {"model": model})


def draw_hmm_case(rng):
    count, family = int(rng.choice([2, 2, 3])), str(rng.choice(["gaussian", "poisson"]))
    g, t = draw_series_times(rng, rng.choice([30, 60, 150]))
    transitions = rng.dirichlet(np.ones(count), count) + rng.choice([0, 2, 20]) * np.eye(count)
    states = [rng.integers(count)]
    for _ in t[1:]:
        states.append(rng.choice(count, p=transitions[states[-1]] / transitions[states[-1]].sum()))
    y, model = draw_normal_emissions(rng, "normal_hmm", states, count)
    if family == "poisson":
        y = rng.poisson(rng.choice([0, 0.5, 2, 4, 9, 30], count, replace=False)[states])
        model = {"name": "poisson_hmm", "components": count}
    if not np.ptp(y):
        return draw_hmm_case(rng)
    return Case("hmm", family, pad_missing_times(g, t, y), {"model": model, "series": "g"})


def draw_robust_case(rng):
    """Draw counts with t-distributed group effects, for the model in examples/robust.py."""
    while True:
        g = draw_group_labels(rng, 20, 50)
        x = rng.normal(size=len(g)).round(3)
        latent = rng.choice([0, 0.2, 0.5, 1, 2]) * rng.standard_t(4, g.max() + 1)[g]
        y = draw_response(rng, "poisson", rng.choice([-1, 1]) + 0.5 * x + latent, 1)
        if 0 < y.max() <= MAX_SHARED_GRID_COUNT:
            return Case("robust", "poisson", {"y": y, "x": x, "group": g}, {"model": ROBUST_MODEL})


def draw_squared_case(rng):
    """Draw data for a user model whose latent values have two modes."""
    g = draw_group_labels(rng, 20, 50, min_extra_rows=6)
    z = rng.normal(rng.choice([0.3, 1, 2]), rng.choice([0.3, 1]), g.max() + 1)
    y = rng.normal(z[g] ** 2, rng.choice([0.3, 1]))
    return Case("squared", "gaussian", {"y": y, "group": g}, {"model": SQUARED_MODEL})


DISCRETE_FAMILIES = ("logit", "probit", "binomial", "poisson")
CASE_KINDS = {  # name -> percentage of the cases, generator
    "gaussian_intercept": (6, make_mixed_generator("intercept", "gaussian")),
    "gaussian_two_maxima": (5, make_two_maxima_generator("gaussian")),
    "gaussian_slopes": (5, make_mixed_generator("slopes", "gaussian")),
    "gaussian_uncorrelated": (4, make_mixed_generator("uncorrelated", "gaussian")),
    "gaussian_nested": (4, make_mixed_generator("nested", "gaussian")),
    "gaussian_crossed": (4, make_mixed_generator("crossed", "gaussian")),
    "gaussian_ar1": (6, make_mixed_generator("ar1", "gaussian")),
    "gaussian_spatial": (4, make_mixed_generator("spatial", "gaussian")),
    "discrete_intercept": (13, make_mixed_generator("intercept", *DISCRETE_FAMILIES)),
    "discrete_two_maxima": (4, make_two_maxima_generator("binomial", "poisson")),
    "discrete_pairs": (3, make_mixed_generator("pairs", "logit", "probit")),
    "discrete_slopes": (4, make_mixed_generator("slopes", *DISCRETE_FAMILIES)),
    "discrete_uncorrelated": (3, make_mixed_generator("uncorrelated", *DISCRETE_FAMILIES)),
    "discrete_nested": (4, make_mixed_generator("nested", *DISCRETE_FAMILIES)),
    "discrete_crossed": (4, make_mixed_generator("crossed", *DISCRETE_FAMILIES)),
    "discrete_ar1": (7, make_mixed_generator("ar1", *DISCRETE_FAMILIES)),
    "discrete_spatial": (3, make_mixed_generator("spatial", *DISCRETE_FAMILIES)),
    "volatility": (5, draw_volatility_case),
    "mixture": (4, draw_mixture_case),
    "hmm": (4, draw_hmm_case),
    "user_robust": (2, draw_robust_case),
    "user_two_modes": (2, draw_squared_case),
}
KIND_CYCLE = [kind for kind, (percentage, _) in CASE_KINDS.items() for _ in range(percentage)]


def get_case_kind(number):
    return KIND_CYCLE[number % len(KIND_CYCLE)]


def generate_case(number):
    return CASE_KINDS[get_case_kind(number)][1](np.random.default_rng(number))
