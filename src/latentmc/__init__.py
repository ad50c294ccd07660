"""Monte Carlo maximum likelihood and stochastic EM for latent-variable models."""

import importlib
from pathlib import Path
from typing import Any

# Imported on first use, so that the command line and every job start quickly.
_PUBLIC_MODULES = {
    "InputError": "settings.errors",
    "StateSpaceModel": "models.user.state_space",
    "UserModel": "models.user.model",
    "compare": "fits.comparison",
    "fit": "fits.fitting",
    "plan_draws": "theory.budget",
}
__all__ = [
    "InputError",
    "StateSpaceModel",
    "UserModel",
    "compare",
    "fit",
    "plan_draws",
    "snakefile",
]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'latentmc' has no attribute '{name}'")
    return getattr(importlib.import_module(f"latentmc.{_PUBLIC_MODULES[name]}"), name)


def snakefile() -> Path:
    """Return the path of the Snakefile, in the installed package or at the root of a checkout."""
    packaged = Path(__file__).parent / "packaged" / "Snakefile"
    return packaged if packaged.exists() else Path(__file__).parents[2] / "Snakefile"
