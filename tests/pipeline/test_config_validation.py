"""Invalid study settings are rejected during planning, with the key's path in the message."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentmc.pipeline.config import build_config
from latentmc.pipeline.studies.design import Design
from latentmc.pipeline.studies.plan import plan_study
from latentmc.pipeline.targets import WorkflowTargets
from latentmc.settings.errors import InputError
from support import SHIPPED_SETTINGS, make_gaussian_study, validate_study


def plan_jobs(settings):
    return plan_study(validate_study(settings), 1, "studies.mine").jobs


DIRECT_MCML = {"name": "mcml", "sample": "direct"}


@pytest.mark.parametrize(
    ("settings", "key_path", "message"),
    [
        (make_gaussian_study(replicats=3), "replicats", "did you mean 'replicates'"),
        (make_gaussian_study(model={"name": "gaussian", "rho": 1}), "model.rho", "less than 1"),
        (make_gaussian_study(model={"name": "gaussian", "roh": 0.5}), "model.roh", "allowed: "),
        (make_gaussian_study(model={"name": "gausian"}), "model", "did you mean 'gaussian'"),
        (make_gaussian_study({"s": [1, 0]}), "grid.s[1]", "greater than or equal to 1"),
        (make_gaussian_study({"s": [{"rate": "fast"}]}), "grid.s[0].rate", "finite number"),
        (make_gaussian_study({"s": []}), "grid.s", "at least one"),
        (make_gaussian_study({"n": [2.5]}), "grid.n[0]", "must be an integer"),
        (make_gaussian_study({"n": [True]}), "grid.n[0]", "number"),
        (make_gaussian_study({"algorithm": ["mcmml"]}), "grid.algorithm[0]", "did you mean 'mcml'"),
        (make_gaussian_study({"phi": [{"from": "nowhere"}]}), "grid.phi[0].from", "'mle'"),
        (
            make_gaussian_study({"phi": [{"from": "mle", "offset": {"mu": 1}}]}),
            "grid.phi[0]",
            "allowed: theta",
        ),
        (
            make_gaussian_study({"phi": [{"from": "truth", "offset": 500}]}),
            "grid.phi[0]",
            "outside",
        ),
        (make_gaussian_study(truth={"mu": 0}), "truth", "unknown parameter 'mu'"),
        (make_gaussian_study(truth={}), "truth", "needs a value for theta"),
        (make_gaussian_study(jobs_by=["rho"]), "jobs_by[0]", "'algorithm'"),
        (make_gaussian_study(figures=["figure9"]), "figures", "allowed: "),
        (make_gaussian_study(replicates=1e12), "grid", "the limit is"),
        (
            make_gaussian_study({"n": [500], "s": [{"rate": 1}], "algorithm": [DIRECT_MCML]}),
            "grid.",
            "1.4e+217",
        ),
        (make_gaussian_study({"n": [5000], "s": [{"rate": 1}]}), "grid.s[0]", "10^2171 draws"),
        (
            make_gaussian_study({"algorithm": ["mcml", DIRECT_MCML | {"label": "mcml"}]}),
            "grid",
            "two cells have the labels",
        ),
    ],
)
def test_invalid_setting_is_reported_with_key_path(settings, key_path, message):
    with pytest.raises(InputError) as exception_info:
        plan_jobs(settings)
    assert str(exception_info.value).startswith(f"studies.mine.{key_path}")
    assert message in str(exception_info.value)


def test_equivalent_number_formats_define_one_cell():
    grid = {"s": ["1e6", "1_000_000", 1000000, 1e6], "n": ["15", 15.0]}
    job_names = [job.name for job in plan_jobs(make_gaussian_study(grid))]
    assert job_names == [job.name for job in plan_jobs(make_gaussian_study({"s": 1000000}))]


def test_study_with_shipped_name_inherits_only_with_extends():
    with pytest.raises(InputError, match="extends: paper"):
        build_config(SHIPPED_SETTINGS, {"studies": {"paper": {"replicates": 3}}})
    redefined = build_config(SHIPPED_SETTINGS, {"studies": {"paper": make_gaussian_study()}})
    assert redefined.studies["paper"].claims == ()
    changes = {"extends": "paper", "grid": {"n": [7]}}
    config = build_config(SHIPPED_SETTINGS, {"studies": {"small": changes}})
    assert config.build == ("small",)
    assert config.studies["small"].grid[0].n == (7,)
    assert config.studies["small"].grid[0].s == config.studies["paper"].grid[0].s


@pytest.mark.parametrize("name", ["../up", "a b", "all", "a__all", "$(x)"])
def test_study_name_unsafe_as_path_or_rule_is_rejected(name):
    with pytest.raises(InputError, match="a name must start with a letter"):
        build_config(SHIPPED_SETTINGS, {"studies": {name: make_gaussian_study()}})


arbitrary_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-3, 50) | st.text(max_size=4),
    lambda children: (
        st.lists(children, max_size=2)
        | st.dictionaries(
            st.sampled_from(["name", "from", "rate", "power", "offset", "x"]), children
        )
    ),
    max_leaves=4,
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    st.sampled_from(["n", "s", "phi", "algorithm", "model", "truth", "grid", "batch"]),
    arbitrary_values,
)
def test_arbitrary_value_is_planned_or_rejected_with_key_path(key, value):
    is_axis = key in ("n", "s", "phi", "algorithm")
    study = make_gaussian_study({key: value}) if is_axis else make_gaussian_study() | {key: value}
    try:
        pipeline = WorkflowTargets(build_config(SHIPPED_SETTINGS, {"studies": {"mine": study}}), {})
        jobs, message = pipeline.get_jobs_by_name("mine"), None
    except InputError as error:
        jobs, message = {}, str(error)
    assert jobs or message.startswith("studies.mine.")
    for job in jobs.values():
        assert (
            Design.model_validate_json(job.settings_json).to_canonical_dict()
            == job.design.to_canonical_dict()
        )


def test_extended_study_inherits_model_and_rejects_incompatible_figures():
    study = {"extends": "paper", "model": {"rho": 0.5}}
    config = build_config(SHIPPED_SETTINGS, {"studies": {"mine": study}})
    assert str(config.studies["mine"].model) == "gaussian(rho=0.5)"
    with pytest.raises(InputError, match="'figure1' does not support the model volatility"):
        build_config(SHIPPED_SETTINGS, {"studies": {"mine": study | {"model": "volatility"}}})
