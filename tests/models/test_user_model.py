"""The example of docs/extending.md, and other user-defined models and components."""

import json
import shutil

import numpy as np
import pytest
import yaml
from scipy import special, stats

from latentmc import InputError, UserModel, fit
from latentmc.models import MODELS
from reference.likelihoods import assert_matches_mle, log_response_density, sum_by_group
from reference.user_models import NonCentredIntercept, RandomIntercept
from support import ROOT, Workflow, build_study, get_shared_path, make_gaussian_study, run_cli

EXAMPLE_PATH = ROOT / "examples" / "robust.py"
EXAMPLE_MODEL = f"{EXAMPLE_PATH}:RobustPoisson"


def test_example_model_fit_matches_quadrature(rng):
    data = MODELS.build(EXAMPLE_MODEL).simulate(np.array([0.5, 0.5, 0.5]), 40, rng)
    nodes = np.linspace(-12, 12, 1201)

    def compute_loglik(values):
        eta = (values[0] + values[1] * data["x"])[:, None] + nodes
        group_log_densities = sum_by_group(
            log_response_density("poisson", data["y"][:, None], eta), data["group"]
        )
        return special.logsumexp(
            group_log_densities + stats.t.logpdf(nodes, 4, scale=values[2]), axis=1, b=0.02
        ).sum()

    assert_matches_mle(fit(data, model=EXAMPLE_MODEL), compute_loglik)


@pytest.mark.slow
def test_example_study_reruns_when_model_file_changes(tmp_path):
    shutil.copytree(EXAMPLE_PATH.parent, tmp_path / "examples")
    workflow = Workflow(tmp_path)
    config = yaml.safe_load(EXAMPLE_PATH.with_suffix(".yaml").read_text())
    assert workflow.run(config, "robust")["estimate"] == 3
    runs = workflow.read_runs("robust").query("s == 4000")
    assert ((runs["estimate"] - runs["mle"]).abs() / runs["mle_se"]).median() < 0.1
    assert (tmp_path / "results" / "robust" / "accuracy.png").exists()
    (tmp_path / "examples" / "robust.py").write_text(EXAMPLE_PATH.read_text() + "# edited\n")
    assert workflow.run(config, "robust", "--dry-run")["estimate"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "tolerance"), [("auto", 0.05), ("qmcem", 0.15)])
def test_one_compartment_fit_matches_theophylline_reference(algorithm, tolerance, seed):
    reference = json.loads(get_shared_path("reference/fits.json").read_text())["theoph"]
    model = f"{EXAMPLE_PATH.with_name('theoph.py')}:OneCompartment"
    result = fit(get_shared_path("data/theoph.csv"), model=model, algorithm=algorithm, seed=seed)
    assert (result.status, result.loglik) == ("ok", pytest.approx(reference["loglik"], abs=0.1))
    for name, estimate, se, *_ in result.parameters.itertuples(index=False):
        assert estimate == pytest.approx(reference["estimate"][name], abs=tolerance * se)
        assert se == pytest.approx(reference["se"][name], rel=0.1)


class GroupedWithExactDraws(RandomIntercept):
    def draw(self, p, uniforms, data):
        variance = 1 / (4 / p.sigma**2 + 1 / p.tau**2)
        mean = variance * (data["y"] - p.mu).reshape(-1, 4).sum(axis=1) / p.sigma**2
        return stats.norm.ppf(uniforms, mean, np.sqrt(variance))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "algorithm"),
    [(RandomIntercept, "qmcem"), (NonCentredIntercept, "saem"), (GroupedWithExactDraws, "saem")],
)
def test_em_converges_despite_high_missing_information(model, algorithm, rng):
    """EM on z has a convergence rate above 0.999. The balanced design has a closed-form MLE."""
    y = rng.normal(rng.normal(1, 1, (12, 1)), 0.02, (12, 4))
    sigma = np.sqrt(y.var(axis=1, ddof=1).mean())
    mle = [y.mean(), np.sqrt(y.mean(axis=1).var() - sigma**2 / 4), sigma]
    data, start = {"y": y.ravel(), "g": np.arange(12).repeat(4)}, {"mu": -1, "sigma": 0.02}
    parameters = fit(data, model=model, algorithm=algorithm, start=start, seed=2).parameters
    assert ((parameters["estimate"] - mle).abs() < 0.15 * parameters["se"]).all()
    unaugmented = {"name": algorithm, "augmentation": "given"}
    result = fit(data, model=model, algorithm=unaugmented, start=start, draws=3000)
    assert result.status == "unconverged"


class NoisyPairs(UserModel):
    """Pairs of normal latent values, observed with unit noise about a mean linear in x."""

    parameters = {"level": "real", "slope": "real", "sd": "positive"}
    variables = ("a", "b", "x")

    def latent_shape(self, data):
        return len(data["x"]), 2

    def log_density(self, p, z, data):
        residuals = (
            np.column_stack([data["a"], data["b"]]) - (p.level + p.slope * data["x"])[:, None]
        )
        return (stats.norm.logpdf(z, 0, p.sd) + stats.norm.logpdf(residuals, z)).sum(axis=2)


def test_model_class_with_latent_pairs_and_large_scales_matches_closed_form(rng):
    x = rng.normal(size=30) * 1e5
    a, b = 300 + 2e-5 * x + rng.normal(0, 2, (2, 30))

    def compute_loglik(values):
        return stats.norm.logpdf([a, b], values[0] + values[1] * x, np.hypot(1, values[2])).sum()

    assert_matches_mle(fit({"a": a, "b": b, "x": x}, model=NoisyPairs), compute_loglik)


VECTOR_MODEL_SOURCE = """
import numpy as np
from scipy import stats
from latentmc import UserModel

class Lines(UserModel):
    parameters = {"beta": ("real", 2), "sd": ("positive", 2)}
    variables, groups = ("y", "x"), ("g",)

    def start(self, data):
        return {"beta": np.polyfit(data["x"], data["y"], 1)[::-1], "sd": 0.5}

    def compute_residuals(self, p, z, data):
        return data["y"] - p.beta[0] - p.beta[1] * data["x"] - z[:, data["g"]]

    def log_density(self, p, z, data):
        row_log_densities = stats.norm.logpdf(self.compute_residuals(p, z, data), 0, p.sd[1])
        return self.sum_by(row_log_densities, data["g"]) + stats.norm.logpdf(z, 0, p.sd[0])

    def score(self, p, z, data):
        e = self.compute_residuals(p, z, data) / p.sd[1]
        level, slope, noise = (self.sum_by(v, data["g"]) for v in (e, e * data["x"], e**2 - 1))
        beta, sd = np.dstack([level, slope]), np.dstack([(z / p.sd[0]) ** 2 - 1, noise])
        return {"beta": beta / p.sd[1], "sd": sd / p.sd}

    def generate(self, p, n, rng):
        g, x = np.arange(n).repeat(4), rng.normal(size=4 * n)
        mean = p.beta @ [x**0, x] + rng.normal(0, p.sd[0], n)[g]
        return {"y": rng.normal(mean, p.sd[1]), "x": x, "g": g}
"""


def test_vector_parameters_work_in_fits_checks_and_studies(rng, tmp_path):
    (tmp_path / "lines.py").write_text(VECTOR_MODEL_SOURCE)
    name, truth = f"{tmp_path}/lines.py:Lines", {"beta": [1, 2], "sd_0": 1.5, "sd_1": 0.5}
    model = MODELS.build(name)
    data = model.simulate(model.to_parameter_vector(truth), 15, rng)

    def compute_loglik(values):
        residuals = (data["y"] - values[0] - values[1] * data["x"]).reshape(-1, 4)
        covariance = values[2] ** 2 + values[3] ** 2 * np.eye(4)
        return stats.multivariate_normal.logpdf(residuals, cov=covariance).sum()

    result = fit(data, model=name, start={"beta": np.array([1, 2]), "sd_1": 1})
    assert_matches_mle(result, compute_loglik)
    assert list(result.parameters["name"]) == ["beta_0", "beta_1", "sd_0", "sd_1"]
    assert run_cli("check", name, "--truth", "{beta: [1, 2]}")[0] == 0
    grid = {"algorithm": ["auto"], "phi": [{"from": "truth", "offset": {"beta": [0.1, 0]}}]}
    runs = build_study(
        make_gaussian_study(grid | {"s": [1e4]}, model=name, truth=truth, replicates=1), tmp_path
    ).runs
    assert list(runs["truth"]) == [1, 2, 1.5, 0.5]
    with pytest.raises(InputError, match="unknown parameter 'beta_2'"):
        fit(data, model=name, start={"beta": [1, 2, 3]})


@pytest.mark.parametrize(
    "declaration", [{}, {"b": ("real", 0)}, {"b": ("reel", 2)}, {"b": ("real", 2), "b_1": "real"}]
)
def test_invalid_parameter_declaration_is_rejected(declaration):
    class Declared(NoisyPairs):
        parameters = declaration

    with pytest.raises(InputError, match=r"Declared\.parameters"):
        fit({"a": [1, 2], "b": [1, 2], "x": [1, 2]}, model=Declared)


INCORRECT_SCORE_SOURCE = """
    def score(self, p, z, data):
        residuals = data["y"] - np.exp(p.intercept + p.slope * data["x"] + z[:, data["group"]])
        sums = [self.sum_by(residuals * x, data["group"]) for x in (1, data["x"])]
        return {"intercept": sums[0], "slope": sums[1], "scale": -1 / p.scale}
"""
SOURCE_MUTATIONS = [
    (lambda code: code, ""),
    (lambda code: code.replace("+ effects", ".sum(axis=1)"), "it must return"),
    (lambda code: code.replace('data["x"] + z', 'data["dose"] + z'), "KeyError: 'dose' (line 19)"),
    (lambda code: code.replace("+ effects", "+ effects[:, ::-1]"), "another block's log density"),
    (lambda code: code.replace(" * p.scale**2", ""), "the score of scale is not zero on average"),
    (
        lambda code: code + INCORRECT_SCORE_SOURCE,
        "the score disagrees with differences of the log density in scale",
    ),
    (
        lambda code: code + "    def draw(self, p, u, data): return u - 0.5",
        "own draws do not follow",
    ),
]


@pytest.mark.parametrize(("mutate_source", "message"), SOURCE_MUTATIONS)
def test_check_command_reports_model_errors(mutate_source, message, tmp_path):
    (tmp_path / "model.py").write_text(mutate_source(EXAMPLE_PATH.read_text()))
    exit_code, output = run_cli("check", f"{tmp_path}/model.py:RobustPoisson")
    assert (exit_code, message in output) == (int(bool(message)), True), output


def test_custom_component_and_algorithm_run_in_study_grid(tmp_path):
    plugin_path = ROOT / "examples" / "parts.py"
    algorithms = [
        {"name": "mcem", "amount": {"name": f"{plugin_path}:Doubling", "size": 4}},
        f"{plugin_path}:StayPut",
    ]
    runs = build_study(
        make_gaussian_study({"s": [124], "algorithm": algorithms}), tmp_path / "out"
    ).runs.groupby("algorithm")
    assert runs["iterations"].max().to_dict() == {"StayPut": 1, "mcem(amount=Doubling(size=4))": 5}
    assert set(runs.get_group("StayPut")["status"]) == {"unconverged"}
