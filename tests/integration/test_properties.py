"""Seeded property tests of the settings, the formulas and the weights."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special

from latentmc import InputError, fit
from latentmc.data.formula.terms import Formula
from latentmc.estimators import ALGORITHMS
from latentmc.estimators.em import AMOUNTS, ITERATIONS, MAXIMISATIONS
from latentmc.models.families import FAMILIES
from latentmc.numerics import compute_weights_and_log_total
from latentmc.sampling import POINT_SETS, SAMPLERS
from latentmc.sampling.weights import compute_effective_sample_size_by_block
from support import simulate_grouped_data

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

SLOT_REGISTRIES = {"amount": AMOUNTS, "iteration": ITERATIONS, "maximisation": MAXIMISATIONS}
SLOT_REGISTRIES |= {"points": POINT_SETS, "sampler": SAMPLERS}


@seeded
@given(
    st.sampled_from(["em", "sem", "saem", "qmcem", "caffo", "genetic"]),
    st.fixed_dictionaries(
        {},
        optional={
            key: st.sampled_from(list(registry.targets))
            for key, registry in SLOT_REGISTRIES.items()
        }
        | {"size": st.integers(1, 200), "average": st.booleans()},
    ),
)
def test_algorithm_round_trips_through_canonical_settings(name, options):
    algorithm = ALGORITHMS.build({"name": name} | options)
    assert ALGORITHMS.build(algorithm.to_canonical_dict()) == algorithm


COLUMN_NAMES = st.text("abvf01 _.$é", min_size=1, max_size=4).map(str.strip)
COLUMN_NAMES = COLUMN_NAMES.filter(lambda name: name not in ("", "."))


@seeded
@given(st.lists(COLUMN_NAMES, min_size=4, max_size=4, unique=True))
def test_formula_preserves_quoted_column_names(names):
    formula = Formula("`{}` ~ `{}` + (1|`{}`/`{}`)".format(*names))
    assert formula.columns == names
    right_side = formula.expand_right_hand_side()
    assert [[node.token for node in term.factors] for term in right_side.random] == [
        names[2:3],
        names[2:],
    ]
    assert [node.token for (node,) in right_side.fixed.terms] == [names[1]]


TOKENS = ["x", "g", "1", "0", *"+-*:|()", "(1|g)", "I(", "^2", "log(", ",", "/"]
TERMS = ["x", "1", "I(x^2)", "log(g + 1)", "(x)"]
# Random tokens rarely form a valid formula, so sums of valid terms are generated as well.
EXPRESSIONS = st.one_of(
    st.lists(st.sampled_from(TOKENS), max_size=6).map(" ".join),
    st.lists(st.sampled_from(TERMS), min_size=1, max_size=3).map(" + ".join),
)


def test_random_formulas_are_fitted_or_raise_input_error():
    data = simulate_grouped_data(np.random.default_rng(1), groups=8, size=6)
    is_fitted = {}

    @settings(seeded, max_examples=300)
    @given(EXPRESSIONS)
    def check_formula(expression):
        try:
            is_valid = fit(data, f"eta ~ {expression} + (1|g)", family="gaussian").rows == 48
            is_fitted[expression] = True
        except InputError as error:
            is_valid, is_fitted[expression] = bool(str(error)), False
        assert is_valid

    check_formula()
    assert 0.1 < np.mean(list(is_fitted.values())) < 0.9


@seeded
@given(arrays(float, (2, 9), elements=st.floats(-800, 800)), st.floats(-1e6, 1e6))
def test_normalised_weights_are_shift_invariant_with_bounded_ess(log_weights, constant):
    weights, log_sums = compute_weights_and_log_total(log_weights)
    np.testing.assert_allclose(
        compute_weights_and_log_total(log_weights + constant)[0], weights, atol=1e-8
    )
    np.testing.assert_allclose(log_sums, special.logsumexp(log_weights, axis=1), atol=1e-12)
    sizes = compute_effective_sample_size_by_block(weights)
    assert (sizes >= 1 / weights.max(axis=1) - 1e-9).all()
    assert (sizes <= 9 + 1e-9).all()


@seeded
@given(st.floats(-60, 60), st.integers(0, 7))
def test_row_kernels_match_scipy(eta, y):
    def compute_log_pmf(log_cdf):
        return math.log(math.comb(7, y)) + y * log_cdf(eta) + (7 - y) * log_cdf(-eta)

    expected = {
        ("binomial", "logit"): compute_log_pmf(special.log_expit),
        ("binomial", "probit"): compute_log_pmf(special.log_ndtr),
        ("poisson",): y * eta - math.exp(eta) - math.lgamma(y + 1),
    }
    for options, value in expected.items():
        family = FAMILIES.build(dict(zip(("name", "link"), options, strict=False)))
        response = family.response(np.full(3, float(y)), np.full(3, 7.0), np.zeros(3))
        values, slopes, curvatures = response.compute_row_terms(
            response.offset + eta + [0, -1e-4, 1e-4]
        )
        assert values[0] + response.constant[0] == pytest.approx(value, rel=1e-12, abs=1e-11)
        assert slopes[0] == pytest.approx((values[2] - values[1]) / 2e-4, rel=1e-6, abs=1e-6)
        assert curvatures[0] == pytest.approx((slopes[1] - slopes[2]) / 2e-4, rel=1e-6, abs=1e-6)
