"""Render tables as LaTeX, escaping users' labels."""

import math
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import pandas as pd

_LATEX_ESCAPES = str.maketrans(
    {
        **{char: "\\" + char for char in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
        **{"−": "$-$", "√": r"$\surd$", "≥": r"$\geq$", "≤": r"$\leq$", "→": r"$\to$"},
        **{"∞": r"$\infty$", "⁻": "$^-$", "ξ": r"$\xi$", "φ": r"$\varphi$", "Γ": r"$\Gamma$"},
        **{"¼": "$1/4$", "½": "$1/2$", "×": r"$\times$", "±": r"$\pm$", "ℓ": r"$\ell$"},
        **{char: f"$_{digit}$" for digit, char in enumerate("₀₁₂₃₄₅₆₇₈₉")},
        **{char: f"$^{digit}$" for digit, char in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
        **{char: f"$\\{unicodedata.name(char).split()[-1].lower()}$" for char in "αβγδεθκμνρστ"},
    }
)
# The text area of the `article` class (narrower than most journals'), minus space for a caption.
PAGE_WIDTH_POINTS, PAGE_HEIGHT_POINTS = 345, 490
# The width of a digit and the height of a line, in points.
FONT_METRICS = {"footnotesize": (4.25, 9.5), "scriptsize": (3.99, 8.0), "tiny": (3.4, 6.0)}
BOLD_WIDTH_FACTOR = 1.3  # the width ratio of bold to regular text, rounded up
COLUMN_GAP_POINTS = 4
HEADING_HEIGHT_LINES = 1.4  # including the space above the heading
MAX_DECIMALS = 6


def escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(escape_latex, cells)) + r" \\"


def render_latex_table(lines: list[list[str]]) -> str:
    """Return `lines`, the header and then the rows, as a tabular that needs no LaTeX package."""
    header, *rows = map(_format_latex_row, lines)
    opening = rf"\begin{{tabular}}{{{'l' * len(lines[0])}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", "\\end{tabular}\n"])


def format_value_with_mcse(value: float, mcse: float, replicates: int) -> str:
    """Format "value (mcse)", with both rounded to the first significant digit of `mcse`.

    If that digit is 1, they get a second. `replicates` sets the precision if `mcse` is 0 or NaN.

    >>> format_value_with_mcse(-0.04312, 0.0218, 500), format_value_with_mcse(0.9481, 0.0099, 500)
    ('−0.04 (0.02)', '0.948 (0.010)')
    """
    if math.isnan(value):
        return ""
    unit = float(f"{mcse:.1e}") if mcse > 0 else max(abs(value), 1) / replicates
    decimals = -math.floor(math.log10(unit / 2)) if math.isfinite(unit) else 0
    if decimals > MAX_DECIMALS or not abs(value) < 1e6:
        texts = [f"{value:.2e}", f"{mcse:.0e}"]
    else:
        texts = [f"{round(x, decimals) + 0:.{max(decimals, 0)}f}" for x in (value, mcse)]
    return (texts[0] + ("" if math.isnan(mcse) else f" ({texts[1]})")).replace("-", "−")


def _format_label(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.6g}".replace("-", "−") if isinstance(value, float) else str(value)


def _estimate_text_width_in_digits(text: str) -> float:
    """Return the approximate width of `text`, in units of the width of a digit."""
    widths = (
        dict.fromkeys(" .,()ilft", 0.7) | dict.fromkeys("−+w", 1.55) | dict.fromkeys("mMW%@", 2)
    )
    return sum(widths.get(c, 1.45 if c.isupper() else 1.05 - 0.05 * c.isdigit()) for c in text)


def _estimate_table_width_in_points(lines: list[list[str]], font: str) -> float:
    """Return the approximate width of `lines` in points, at the size `font`."""
    widths = [
        max(map(_estimate_text_width_in_digits, column)) for column in zip(*lines, strict=True)
    ]
    return FONT_METRICS[font][0] * sum(widths) + COLUMN_GAP_POINTS * (len(widths) - 1)


def render_booktabs_table(
    table: pd.DataFrame, block: str, labels: list[str], measures: list[str], notes: str
) -> str:
    """Return `table` as booktabs tabulars, one a page, with a heading for each value of `block`.

    `block`, `labels` and `measures` name columns, and `notes` is the footnote. If the table is
    wider than the page, the first labels move into the headings.
    """
    table = pd.concat(group for _, group in table.groupby(block, sort=False))
    short_names = [name.partition(".")[2] or name.removesuffix("_rule") for name in labels]
    names = short_names if len(set(short_names)) == len(short_names) else labels
    lines = [[*names, *(name.replace("_se", " SE").replace("rmse", "RMSE") for name in measures)]]
    for row in table.to_dict("records"):
        numbers = (
            format_value_with_mcse(row[m], row[f"{m}_mcse"], row["replicates"]) for m in measures
        )
        lines.append([*(_format_label(row[name]) for name in labels), *numbers])
    layouts = [
        (moved_count, font) for moved_count in range(len(labels)) for font in list(FONT_METRICS)[:2]
    ]
    layouts += [(len(labels) - 1, "tiny"), (len(labels), "scriptsize"), (len(labels), "tiny")]
    feasible = (
        (moved_count, font)
        for moved_count, font in layouts
        if _estimate_table_width_in_points([line[moved_count:] for line in lines], font)
        < PAGE_WIDTH_POINTS
    )
    moved_count, font = next(feasible, layouts[-1])
    header, *rows = lines
    scenarios = (
        ", ".join(map("{} = {}".format, header[:moved_count], row[:moved_count], strict=True))
        for row in rows
    )
    headings = [
        f"{name}, where {scenario}" if scenario else str(name)
        for name, scenario in zip(table[block], scenarios, strict=True)
    ]
    alignment = "l" * (len(labels) - moved_count) + "r" * len(measures)
    pages = _iter_table_pages(headings, [row[moved_count:] for row in rows], font)
    tabulars = [_render_booktabs_tabular(alignment, header[moved_count:], page) for page in pages]
    opening = rf"\begingroup\{font}\setlength{{\tabcolsep}}{{{COLUMN_GAP_POINTS / 2:g}pt}}"
    body = "\n\\par\\bigskip\n".join(tabulars)
    closing = rf"\par\smallskip\noindent {escape_latex(notes)}\par\endgroup"
    return "\n".join([r"% Needs \usepackage{booktabs}", opening, body, closing, ""])


def _iter_table_pages(headings: list[str], rows: list[list[str]], font: str) -> Iterator[list[str]]:
    """Yield each page's LaTeX lines, splitting a heading's `rows` only if they exceed a page."""
    digit_width, line_height = FONT_METRICS[font]
    max_lines, used_lines, page = PAGE_HEIGHT_POINTS // line_height - 3, 0.0, list[str]()
    for heading, pairs in groupby(zip(headings, rows, strict=True), lambda pair: pair[0]):
        group_rows = [row for _, row in pairs]
        char_width = (
            BOLD_WIDTH_FACTOR * digit_width * _estimate_text_width_in_digits(heading) / len(heading)
        )
        wrapped = textwrap.wrap(heading, int(PAGE_WIDTH_POINTS / char_width))
        title = [
            rf"\multicolumn{{{len(group_rows[0])}}}{{@{{}}l}}{{\bfseries {escape_latex(x)}}} \\"
            for x in wrapped
        ]
        max_rows = max(1, int(max_lines - HEADING_HEIGHT_LINES * len(title)))
        for chunk in (
            group_rows[start : start + max_rows] for start in range(0, len(group_rows), max_rows)
        ):
            line_count = HEADING_HEIGHT_LINES * len(title) + len(chunk)
            if page and used_lines + line_count > max_lines:
                yield page
                used_lines, page = 0.0, []
            page += [r"\addlinespace[2pt]", *title] if page else title
            page += map(_format_latex_row, chunk)
            used_lines += line_count
    yield page


def _render_booktabs_tabular(alignment: str, header: list[str], rows: list[str]) -> str:
    opening = rf"\noindent\begin{{tabular}}{{@{{}}{alignment}@{{}}}}"
    body = [r"\toprule", _format_latex_row(header), r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([opening, *body, r"\end{tabular}"])
