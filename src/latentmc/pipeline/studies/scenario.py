"""The data-generating process of a study, and its reproducible random streams."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from latentmc.models.base import Model
from latentmc.numerics import Array


def to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def compute_json_hash(value: Any) -> str:
    return hashlib.sha256(to_canonical_json(value).encode()).hexdigest()


class RandomStream:
    """A factory of independent generators, one per replicate, seeded by `coordinates` alone."""

    def __init__(self, *coordinates: Any) -> None:
        self.entropy = np.frombuffer(
            bytes.fromhex(compute_json_hash(coordinates))[:16], dtype="<u4"
        )

    def __call__(self, replicate: int) -> np.random.Generator:
        seeds = np.random.SeedSequence(self.entropy, spawn_key=(replicate,))
        return np.random.Generator(np.random.PCG64(seeds))


@dataclass(frozen=True)
class Scenario:
    """A generating model, its true parameters and a sample size."""

    seed: int
    model: Model
    truth: dict[str, float]
    data_mode: Literal["fixed", "fresh"]
    n: int

    @cached_property
    def true_parameter_vector(self) -> Array:
        return self.model.to_parameter_vector(self.truth)

    def create_random_stream(self, purpose: str, *coordinates: Any) -> RandomStream:
        """Return the stream for `purpose` and `coordinates`, ignoring the model's `label`."""
        model = self.model.to_canonical_dict(include_labels=False)
        return RandomStream(
            self.seed, purpose, model, self.truth, self.data_mode, self.n, *coordinates
        )

    def simulate_data_set(self, replicate: int, purpose: str = "data") -> Any:
        """Simulate the data of `replicate`, from a stream that is the same for all algorithms."""
        return self.model.simulate(
            self.true_parameter_vector, self.n, self.create_random_stream(purpose)(replicate)
        )
