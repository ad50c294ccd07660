"""The `performance` table: agreement with closed forms, and LaTeX output."""

import math
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from latentmc.pipeline.storage.latex import render_booktabs_table
from latentmc.pipeline.tables.performance import (
    MEASURE_COLUMNS,
    compute_counts_and_performance_measures,
)
from latentmc.pipeline.tables.results import filter_rows
from support import build_study, make_clustered_study

GROUP_COUNT, GROUP_SIZE, Z = 8, 4, stats.norm.ppf(0.975)
ONE_WAY_MODEL = {
    "name": "mixed",
    "formula": "y ~ 1 + (1|group)",
    "family": "gaussian",
    "size": GROUP_SIZE,
}


def build_one_way_performance(sd_group, directory, seed):
    truth = {"intercept": 4, "sd_group": sd_group, "sd_resid": 1}
    settings = make_clustered_study(
        {"n": [GROUP_COUNT]}, model=ONE_WAY_MODEL, truth=truth, replicates=800
    )
    results = build_study(settings, directory, seed, ["performance"])
    return results.load_table("performance").set_index("parameter")


@pytest.mark.slow
def test_one_way_performance_measures_match_closed_forms(tmp_path, seed):
    """With `sd_group` = 5, no estimate lies on the boundary.

    The intercept's Wald statistic then has a scaled t distribution, and `sd_resid` a scaled χ.
    """
    table = build_one_way_performance(5, tmp_path, seed)
    sd, df = math.sqrt((25 + 1 / GROUP_SIZE) / GROUP_COUNT), GROUP_COUNT - 1
    critical_value = Z * math.sqrt(df / GROUP_COUNT)
    power = stats.nct(df, 4 / sd).sf(critical_value) + stats.nct(df, -4 / sd).sf(critical_value)
    coverage = 1 - 2 * stats.t(df).sf(critical_value)
    expected = {"intercept": [0, sd, sd * math.sqrt(df / GROUP_COUNT), sd, coverage, power]}
    df = GROUP_COUNT * (GROUP_SIZE - 1)
    distribution, half_width = stats.chi(df, scale=df**-0.5), Z / math.sqrt(2 * df)
    coverage = distribution.cdf(1 / (1 - half_width)) - distribution.cdf(1 / (1 + half_width))
    rmse = math.sqrt(2 - 2 * distribution.mean())
    expected["sd_resid"] = [
        distribution.mean() - 1,
        distribution.std(),
        half_width / Z,
        rmse,
        coverage,
        1,
    ]
    for parameter, values in expected.items():
        row = table.loc[parameter]
        for name, value in zip(MEASURE_COLUMNS, values, strict=True):
            assert row[name] == pytest.approx(value, abs=4 * row[f"{name}_mcse"]), (parameter, name)


@pytest.mark.slow
def test_zero_variance_estimates_count_as_not_covered(tmp_path, seed):
    """The reference integrates the closed-form MLE and SE over a quantile grid of two χ² values."""
    row = build_one_way_performance(0.4, tmp_path, seed).loc["sd_group"]
    quantile_levels, df = (np.arange(600) + 0.5) / 600, GROUP_COUNT * (GROUP_SIZE - 1)
    within = stats.chi2(df).ppf(quantile_levels) / df
    between_quantiles = stats.chi2(GROUP_COUNT - 1).ppf(quantile_levels)[:, None]
    between = (1 + GROUP_SIZE * 0.4**2) * between_quantiles / GROUP_COUNT
    estimate = np.sqrt((between - within).clip(0) / GROUP_SIZE)
    difference_se = np.sqrt(2 * between**2 / GROUP_COUNT + 2 * within**2 / df)
    scaled_half_width = Z * difference_se / (2 * GROUP_SIZE)
    covered = (estimate > 0) & (np.abs(estimate - 0.4) * estimate <= scaled_half_width)
    assert row["boundary"] > 150
    assert row["coverage"] == pytest.approx(covered.mean(), abs=4 * row["coverage_mcse"])
    assert row["bias"] == pytest.approx(estimate.mean() - 0.4, abs=4 * row["bias_mcse"])


def test_performance_mcse_matches_sd_across_repeated_studies(rng):
    def simulate_performance():
        rows = {"estimate": rng.normal(1.5, 1, 200), "se": np.sqrt(rng.chisquare(9, 200) / 9)}
        return compute_counts_and_performance_measures(
            rows | {"truth": np.ones(200), "status": np.zeros(200, int)}
        )

    table = pd.DataFrame(simulate_performance() for _ in range(1500))
    for name in MEASURE_COLUMNS:
        assert table[f"{name}_mcse"].mean() == pytest.approx(table[name].std(), rel=0.1), name


def test_every_table_includes_custom_grid_axes(tmp_path):
    table_names = ["performance", "comparison", "leaderboard", "cost", "trust"]
    grid = {"truth.sd_group": [0.5, 2], "model.size": [3, 6]}
    settings = make_clustered_study(grid, tables=table_names)
    results = build_study(settings, tmp_path, table_names=table_names)
    for name in ["runs", "timings", "summary", *table_names]:
        pairs = results.load_table(name)[["truth.sd_group", "model.size"]].drop_duplicates()
        assert sorted(map(tuple, pairs.to_numpy())) == [(0.5, 3), (0.5, 6), (2, 3), (2, 6)], name
    rows = filter_rows(results.runs, parameter="sd_group")
    assert (rows["truth"] == rows["truth.sd_group"]).all()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(
    ("scenario_count", "label"), [(2, "auto"), (60, "a_b & 5% $x$"), (3, "Wm " * 20)]
)
def test_latex_table_compiles_without_overfull_boxes(scenario_count, label, tmp_path, rng):
    levels = [["x", "sd_group"], np.arange(scenario_count) / 2, [50, 2000], [label, "laplace"]]
    labels = ["truth.sd_group", "n", "algorithm"]
    table = pd.MultiIndex.from_product(levels, names=["parameter", *labels]).to_frame(index=False)
    for name in MEASURE_COLUMNS:
        table[name], table[f"{name}_mcse"] = rng.normal(size=len(table)), 0.0123
    latex = render_booktabs_table(
        table.assign(replicates=500), "parameter", labels, MEASURE_COLUMNS, "A note."
    )
    assert latex.count("(0.012)") == 6 * len(table)
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{latex}\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, "Overfull" in process.stdout) == (0, False), process.stdout


def test_boundary_fit_never_rejects_and_fit_without_se_has_no_interval():
    rows = {"estimate": np.array([1.0, 0.1, 9]), "se": np.array([np.nan, 1, np.nan])}
    row = compute_counts_and_performance_measures(
        rows | {"truth": np.zeros(3), "status": np.array([1, 0, 2])}
    )
    assert (row["rejection"], row["coverage"], row["with_interval"]) == (0, 0.5, 2)
