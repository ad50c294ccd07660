"""Formatting of a fit as text, as HTML and as tables of rows."""

import html
import math
from typing import Any

import pandas as pd

COLUMN_FORMATS = {
    "estimate": "{:.6g}",
    "se": "{:.4g}",
    "mcse": "{:.2g}",
    "z": "{:.2f}",
    "p": "{:.2g}",
    "lower": "{:.4g}",
    "upper": "{:.4g}",
}


def _format_parameter_table(result: Any) -> pd.DataFrame:
    table = result.parameters.set_index("name").rename_axis(None)
    names = [
        name
        for name in COLUMN_FORMATS
        if name in table and (name not in "zp" or table[name].notna().any())
    ]
    return pd.DataFrame(
        {name: table[name].map(COLUMN_FORMATS[name].format, "ignore") for name in names}
    ).fillna("-")


def _format_status_line(result: Any) -> str:
    return f"status: {result.status}{' - ' if result.reason else ''}{result.reason}"


def format_likelihood_ratio_test(test: pd.Series) -> str:
    mcse_text = f" (Monte Carlo error {test.statistic_mcse:.2g})" if test.statistic_mcse else ""
    p = "" if math.isnan(test.p) else f", p = {test.p:.3g}"
    return f"likelihood ratio {test.statistic:.3f}{mcse_text} on {test.df} df{p}; {test.null}"


def _format_footer_lines(result: Any) -> list[str]:
    lines = []
    if math.isfinite(result.loglik):
        mcse_text = f" (Monte Carlo error {result.loglik_mcse:.2g})" if result.loglik_mcse else ""
        lines.append(f"log-likelihood {result.loglik:.3f}{mcse_text}, AIC {result.aic:.2f}")
    if result.test is not None:
        lines.append(format_likelihood_ratio_test(result.test))
    draws = f"{result.draws:,.0f} draws" if result.draws else "no draws"
    lines.append(f"{result.rows:,} rows, {draws}, {result.seconds:.2f} CPU s")
    if math.isfinite(result.ess):
        pareto_text = f", Pareto k {result.pareto_k:.2f}" if math.isfinite(result.pareto_k) else ""
        lines.append(f"effective sample size of the worst block {result.ess:,.0f}{pareto_text}")
    return [*lines, *result.notes]


def format_result_as_text(result: Any) -> str:
    return "\n".join(
        [
            _format_status_line(result),
            "",
            _format_parameter_table(result).to_string(),
            "",
            *_format_footer_lines(result),
        ]
    )


def format_result_as_html(result: Any) -> str:
    title = getattr(result.model, "formula", result.model)
    status = html.escape(_format_status_line(result))
    header = f"<code>{html.escape(str(title))}</code><br><b>{status}</b>"
    footer = "<br>".join(map(html.escape, _format_footer_lines(result)))
    return f"<div><p>{header}</p>{_format_parameter_table(result).to_html()}<p>{footer}</p></div>"


def add_row_number_column(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its 0-based index as a 1-based column `row`."""
    if table.empty:
        return table
    return table.set_axis(pd.Index(table.index + 1, name="row")).reset_index()


def concatenate_with_keys_as_column_names(
    tables: dict[str, pd.Series | pd.DataFrame],
) -> pd.DataFrame:
    named = (
        table.rename(name) if isinstance(table, pd.Series) else table.add_prefix(f"{name}_")
        for name, table in tables.items()
    )
    return pd.concat(named, axis=1)
