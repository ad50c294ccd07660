"""Display names of the algorithms, starts and parameters that a config identifies by key."""

from typing import Any

ALGORITHM_DISPLAY_NAMES = {
    "mcml": "MCML",
    "iterated_mcml": "iterated MCML",
    "lee": "Lee's estimator",
    "geyer_thompson": "Geyer–Thompson",
    "younes": "Younes",
    "em": "EM",
    "sem": "SEM",
    "annealed": "annealed SEM",
    "mcem": "McCulloch",
    "booth_hobert": "Booth–Hobert",
    "levine_casella": "Levine–Casella",
    "levine_fan": "Levine–Fan",
    "caffo": "Caffo–Jank–Jones",
    "qmcem": "quasi-Monte Carlo EM",
    "quintana": "Quintana–Liu–del Pino",
    "saem": "SAEM",
    "gu_kong": "Gu–Kong",
    "genetic": "genetic MCEM",
    "gibbs": "posterior mean",
}
START_DISPLAY_NAMES = {
    "pilot": "a pilot estimate",
    "sem": "SEM's estimate",
    "bayes": "the posterior mean",
}
PARAMETER_SYMBOLS = {
    "theta": r"\theta",
    "w": "w",
    "p": "p",
    "mean": r"\mu",
    "lambda": r"\lambda",
    "sd": r"\sigma",
    "sigma": r"\sigma",
    "x": r"\beta",
}


def get_algorithm_display_name(algorithm: str) -> str:
    """Return the display name of `algorithm`; a user-defined label is returned unchanged."""
    return ALGORITHM_DISPLAY_NAMES.get(algorithm, algorithm)


def get_start_display_name(row: Any) -> str:
    """Return the display name of the start in `row`, from its `origin`, `alpha` and `phi`."""
    is_fixed = row["origin"] in ("truth", "fixed") and row["alpha"] == 0
    return START_DISPLAY_NAMES.get(row["origin"], "a fixed φ" if is_fixed else row["phi"])
