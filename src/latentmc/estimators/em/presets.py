"""The named variants of EM, as choices of the loop's slots."""

from typing import Any

from pydantic import create_model

from latentmc.estimators.em.loop import EM


def create_em_preset(class_name: str, docstring: str, **slots: Any) -> type[EM]:
    """Return a subclass of `EM` whose option defaults are `slots`."""
    validated = EM(**slots)
    fields: dict[str, Any] = {
        key: (EM.model_fields[key].rebuild_annotation(), getattr(validated, key)) for key in slots
    }
    return create_model(class_name, __base__=EM, __doc__=docstring, __module__=__name__, **fields)


ExactEM = create_em_preset(
    "ExactEM",
    "Dempster, Laird and Rubin's EM.",
    sampler="expectation",
    iteration={"name": "relative_change", "tolerance": 1e-7, "times": 1},
    most_iterations=10_000,
)
SEM = create_em_preset(
    "SEM",
    "Celeux and Diebolt's stochastic EM, with its ergodic average.",
    sampler="unweighted",
    average=True,
)
Gibbs = create_em_preset(
    "Gibbs",
    "The posterior mean under a noninformative prior.",
    maximisation="posterior_draw",
    average=True,
)
Annealed = create_em_preset(
    "Annealed", "Celeux and Diebolt's annealed SEM.", approximation="annealed"
)

# The published tolerances stop a slow EM far from the maximum, so these are tighter, and in units
# of the standard error.
RELATIVE_CHANGE_OPTIONS = {"name": "relative_change", "scale": "se", "tolerance": 0.003}

MCEM = create_em_preset(
    "MCEM", "Monte Carlo EM on McCulloch's schedule.", amount="schedule", most_iterations=110
)
BoothHobert = create_em_preset(
    "BoothHobert",
    "Automated Monte Carlo EM.",
    amount="booth_hobert",
    iteration=RELATIVE_CHANGE_OPTIONS,
)
LevineCasella = create_em_preset(
    "LevineCasella",
    "Monte Carlo EM on one reweighted chain, extended by a test on a subsample.",
    sampler="unweighted",
    amount={"name": "levine_casella", "k": 8},
    approximation="reweight",
    iteration=RELATIVE_CHANGE_OPTIONS,
    most_iterations=2000,
)
LevineFan = create_em_preset(
    "LevineFan",
    "Monte Carlo EM with chain lengths from a subsample's sandwich covariance.",
    sampler="unweighted",
    amount="levine_fan",
    iteration=RELATIVE_CHANGE_OPTIONS,
)
Caffo = create_em_preset(
    "Caffo",
    "Ascent-based Monte Carlo EM.",
    amount="ascent",
    iteration={"name": "q_difference", "tolerance": 5e-5},
)
QMCEM = create_em_preset(
    "QMCEM",
    "Jank's quasi-Monte Carlo EM.",
    points={"name": "sobol", "sets": 5},
    amount="qmc",
    augmentation="standardised",
    iteration=RELATIVE_CHANGE_OPTIONS | {"tolerance": 0.0015},
)
Quintana = create_em_preset(
    "Quintana",
    "Monte Carlo EM on one reweighted sample.",
    amount={"name": "fixed", "size": 10_000},
    approximation="reweight",
    iteration=RELATIVE_CHANGE_OPTIONS | {"tolerance": 0.001},
    most_iterations=2000,
)
SAEM = create_em_preset(
    "SAEM",
    "Stochastic approximation EM, with Polyak's average.",
    sampler="unweighted",
    amount={"name": "fixed", "size": 100},
    approximation={"name": "stochastic", "warm_up": 150},
    maximisation={"name": "auto", "steps": 1},
    augmentation="standardised",
    average=True,
    most_iterations=260,
)
GuKong = create_em_preset(
    "GuKong",
    "Stochastic approximation with Louis's information.",
    sampler="unweighted",
    amount={"name": "fixed", "size": 200},
    approximation="gu_kong",
    iteration={"name": "gradient", "tolerance": 2e-4},
    most_iterations=1000,
)
Genetic = create_em_preset(
    "Genetic",
    "Jank's genetic Monte Carlo EM.",
    amount={"name": "booth_hobert", "size": 20},
    iteration=RELATIVE_CHANGE_OPTIONS,
    convergence="genetic",
)
