"""The built-in tables, claims and figures, by their config keys."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

TABLE_SUFFIXES: tuple[str, ...] = (".parquet", ".csv", ".md", ".tex")
FIGURE_SUFFIXES = (".pdf", ".png")


class OutputSpec(NamedTuple):
    """The function that computes a table, claims or a figure from a study's `Results`."""

    function_path: str  # module:function relative to this package, or a user's FILE.py:function
    input_tables: tuple[str, ...] = ()  # the tables that it reads
    supported_models: tuple[str, ...] = ()  # empty means all models
    supports_scenario_axes: bool = False  # for figures; every table supports axes such as truth.sd
    arguments: tuple[str, ...] = ()  # passed after the `Results`
    suffixes: tuple[str, ...] = TABLE_SUFFIXES


def load_function(function_path: str) -> Callable[..., Any]:
    """Import and return `function_path`, a `module:function`. Source hashes do not follow it."""
    return pkgutil.resolve_name(f"latentmc.pipeline.{function_path}")


_make_figure_spec = partial(OutputSpec, suffixes=FIGURE_SUFFIXES)
_make_scenario_figure_spec = partial(_make_figure_spec, supports_scenario_axes=True)
_make_dot_plot_spec = partial(
    _make_figure_spec, "figures.comparison:plot_measures_by_algorithm", ("comparison",)
)
_make_line_plot_spec = partial(
    _make_figure_spec, "figures.comparison:plot_measures_against", ("comparison",)
)
GAUSSIAN_ONLY = ("gaussian",)

TABLES = {
    "summary": OutputSpec("tables.summary:build_summary_table"),
    "performance": OutputSpec("tables.performance:build_performance_table"),
    "asymptotics": OutputSpec(
        "papers.gaussian_example:build_scaled_error_iqr_table", supported_models=GAUSSIAN_ONLY
    ),
    "efficiency": OutputSpec("papers.efficiency:build_efficiency_table"),
    "gamma": OutputSpec("papers.gamma:build_log_gamma_statistics_table"),
    "budget": OutputSpec("papers.required_draws:build_planned_draws_table"),
    "need": OutputSpec(
        "papers.required_draws:build_required_draws_table", ("efficiency", "budget")
    ),
    "tails": OutputSpec("papers.required_draws:build_mean_median_squared_error_table"),
    "sem_law": OutputSpec(
        "papers.sem:build_sem_error_moments_table", supported_models=GAUSSIAN_ONLY
    ),
    "error_limit": OutputSpec(
        "papers.open_questions:build_median_error_and_limit_table", supported_models=GAUSSIAN_ONLY
    ),
    "comparison": OutputSpec("tables.comparison:build_algorithm_comparison_table"),
    "leaderboard": OutputSpec("tables.leaderboard:build_leaderboard_table", ("comparison",)),
    "cost": OutputSpec("tables.leaderboard:build_cost_to_target_error_table"),
    "trust": OutputSpec("tables.leaderboard:build_accuracy_by_reliability_table"),
}
CLAIMS = {
    "gaussian_example": OutputSpec(
        "papers.gaussian_example:iter_gaussian_example_claims", ("asymptotics",)
    ),
    "theorems1_2": OutputSpec("papers.gaussian_example:iter_theorems1_2_claims", ("asymptotics",)),
    "sem": OutputSpec("papers.sem:iter_sem_claims", ("sem_law",)),
    "theorem3": OutputSpec("papers.gamma:iter_theorem3_claims", ("gamma",)),
    "theorems4_5": OutputSpec("papers.efficiency:iter_theorems4_5_claims", ("efficiency",)),
    "theorem6": OutputSpec("papers.gamma:iter_theorem6_claims", ("gamma",)),
    "theorem7": OutputSpec("papers.efficiency:iter_theorem7_claims", ("efficiency",)),
    "headline": OutputSpec("papers.headline:iter_required_draws_growth_claims", ("need",)),
    "open_questions": OutputSpec(
        "papers.open_questions:iter_open_question_claims", ("error_limit", "efficiency")
    ),
}
# The spec of any claim that is defined in a study's config.
CONTRAST_SPEC = OutputSpec("tables.contrasts:iter_contrast_claims", ("comparison",))
FIGURES = {
    "errors": _make_scenario_figure_spec("figures.general:plot_error_quartiles", ("summary",)),
    "accuracy": _make_scenario_figure_spec(
        "figures.general:plot_median_error_or_rmse", ("summary",)
    ),
    "nested_loop": _make_scenario_figure_spec(
        "figures.performance:plot_performance_nested_loop", ("performance",)
    ),
    "lollipop": _make_scenario_figure_spec(
        "figures.performance:plot_performance_lollipop", ("performance",)
    ),
    "zipper": _make_scenario_figure_spec(
        "figures.performance:plot_coverage_zipper", ("performance",)
    ),
    "wald_and_profile": _make_scenario_figure_spec(
        "figures.performance:plot_wald_and_lr_coverage_and_size", ("performance",)
    ),
    "figure1": _make_figure_spec(
        "papers.figures.gaussian_example:plot_scaled_error_boxplots", ("asymptotics",)
    ),
    "figure2": _make_figure_spec("papers.figures.gaussian_example:plot_unscaled_error_boxplots"),
    "sem_against_mcml": _make_figure_spec(
        "papers.figures.theorems:plot_sem_moments_and_rmse_against_mcml", ("sem_law",)
    ),
    "gamma_growth": _make_figure_spec("papers.figures.theorems:plot_gamma_growth", ("gamma",)),
    "phase_diagram": _make_figure_spec(
        "papers.figures.theorems:plot_error_heatmap_by_n_and_budget_rate", ("efficiency",)
    ),
    "normality": _make_figure_spec(
        "papers.figures.theorems:plot_standardised_error_qq", ("efficiency",)
    ),
    "converging_starts": _make_figure_spec(
        "papers.figures.theorems:plot_gamma_and_rmse_by_start_rate", ("gamma", "efficiency")
    ),
    "headline": _make_figure_spec(
        "papers.figures.headline:plot_required_draws_and_rmse", ("need", "efficiency")
    ),
    "direct_contrast": _make_figure_spec(
        "papers.figures.headline:plot_required_draws_and_rmse", ("need", "efficiency")
    ),
    "random_starts": _make_figure_spec(
        "papers.figures.headline:plot_planned_draws_quartiles", ("budget",)
    ),
    "far_maxima": _make_figure_spec(
        "papers.figures.headline:plot_mean_and_median_squared_error", ("tails",)
    ),
    "half_delta": _make_figure_spec(
        "papers.figures.theorems:plot_error_by_budget_rate", ("error_limit",)
    ),
    "same_data_starts": _make_figure_spec(
        "papers.figures.theorems:plot_mle_distance_and_risk_by_start", ("efficiency",)
    ),
    "by_dimension": _make_line_plot_spec(arguments=("model_index", "variance_a_draw", "draws")),
    "update_variance": _make_dot_plot_spec(arguments=("variance",)),
    "by_budget": _make_line_plot_spec(arguments=("s", "error", "iterations")),
    "by_model": _make_line_plot_spec(arguments=("model_index", "error", "variance")),
    "iterations": _make_dot_plot_spec(arguments=("iterations", "error")),
    "early_stops": _make_dot_plot_spec(arguments=("near", "error", "draws")),
    "best_mode": _make_dot_plot_spec(arguments=("near",)),
    "final_errors": _make_dot_plot_spec(arguments=("error",)),
    "ascents": _make_dot_plot_spec(arguments=("closer", "draws")),
    "convergence": _make_figure_spec(
        "figures.comparison:plot_median_error_by_budget", ("comparison",)
    ),
    "by_length": _make_line_plot_spec(arguments=("n", "ess_share")),
    "ranking": _make_figure_spec("figures.comparison:plot_cost_ranking", ("leaderboard", "cost")),
    "own_errors": _make_figure_spec(
        "figures.comparison:plot_near_mle_rate_and_mcse_coverage", ("trust",)
    ),
}
# Loaded by name, so that a table neither imports Matplotlib nor hashes the plotting source.
FIGURE_WRITER = "figures.writer:write_figure"
