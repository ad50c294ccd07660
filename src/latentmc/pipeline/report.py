"""The self-contained HTML report: key findings, then every claim, figure and table."""

import base64
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from latentmc.pipeline.papers.key_findings import KEY_FINDINGS
from latentmc.pipeline.storage.files import write_text_atomically
from latentmc.pipeline.storage.render import format_shown_columns_with_mcse
from latentmc.pipeline.tables.claims import strip_equation_numbers

MAX_DISPLAYED_ROWS = 300
CLAIM_COLUMNS = [
    *["statement", "quantity", "target", "ours", "verdict"],
    *["control", "in_control", "control_verdict", "study"],
]

REPORT_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>latentmc report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
figure { margin: 1.5rem 0 }
figcaption { max-width: 48rem; margin: .4rem 0 }
img { max-width: 100% }
.scroll { overflow: auto; max-height: 26rem; border: 1px solid #ccc }
table { border-collapse: collapse; font-size: 13px; width: 100% }
th, td { padding: .2rem .6rem; text-align: left; border-bottom: 1px solid #e4e4e4 }
th { position: sticky; top: 0; background: #f2f2f2 }
.claims { overflow-x: auto }
.claims th[colspan] { position: static; background: #dde6ee; padding-top: .5rem }
.claims td { white-space: normal }
.claims td:nth-child(-n + 2) { min-width: 15rem }
.answer { font-size: 1.1rem; max-width: 48rem }
.short { white-space: nowrap }
.differs { background: #fbd9c5 }
.undecided { background: #fdf3d0 }
</style>
{% macro render_row(verdict, row) %}
<tr class="{{ verdict }}">{% for cell in row %}
<td{{ " class=short" if cell|length < 20 }}>{{ cell }}</td>
{% endfor %}</tr>
{% endmacro %}
{% macro render_item(item) %}
<figure>
<figcaption><b>{{ item.file }}.</b> {{ item.caption }} {{ item.note }}</figcaption>
{% if item.image %}
<img alt="{{ item.caption }}" width="{{ item.width }}" src="data:image/png;base64,{{ item.image }}">
{% else %}
<div class="scroll"><table>
<tr>{% for name in item.header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for verdict, row in item.rows %}{{ render_row(verdict, row) }}{% endfor %}
</table></div>
{% endif %}
</figure>
{% endmacro %}
<h1>latentmc report</h1>
{% for question, sentence, item in findings %}
<h2>{{ question }}</h2>
<p class="answer">{{ sentence }}</p>
{{ render_item(item) }}
{% endfor %}
{% if claims %}
<h2>The claims, by theorem</h2>
<p>{{ claims.caption }} Claims: {{ claims.note }}. Controls: {{ claims.controls }}.</p>
<div class="claims"><table>
<tr>{% for name in claims.header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for heading, rows in claims.groups %}
<tr><th colspan="{{ claims.header|length }}">{{ heading }}</th></tr>
{% for verdict, row in rows %}{{ render_row(verdict, row) }}{% endfor %}
{% endfor %}
</table></div>
{% endif %}
<h2>Every study</h2>
<nav><ul>
{% for name, title in titles %}<li><a href="#{{ name }}">{{ title or name }}</a></li>{% endfor %}
</ul></nav>
{% for name, title in titles %}
<h2 id="{{ name }}">{{ title or name }}</h2>
{% for item in items if item.directory == name %}{{ render_item(item) }}{% endfor %}
{% endfor %}
</html>
"""


def _build_report_item(file: Path, root: Path, captions: dict[str, str]) -> dict[str, Any]:
    """Return the template variables for `file`, a PNG figure or a Parquet table under `root`."""
    stem = file.relative_to(root).with_suffix("")
    caption = captions.get(str(stem), captions.get(file.stem))
    item = {"file": str(stem), "directory": str(stem.parent), "caption": caption}
    if file.suffix == ".png":
        png = file.read_bytes()
        width = int.from_bytes(png[16:20]) * 2 // 3  # from the PNG header
        return item | {"image": base64.b64encode(png).decode(), "width": width}
    table = pd.read_parquet(file)
    header, *rows = format_shown_columns_with_mcse(table.head(MAX_DISPLAYED_ROWS))
    verdicts = table.get("verdict", pd.Series([""] * len(rows)))
    note = _format_verdict_counts(verdicts)
    if len(table) > MAX_DISPLAYED_ROWS:
        note = f"First {MAX_DISPLAYED_ROWS} of {len(table):,} rows; the CSV file has all rows."
    return item | {"header": header, "rows": list(zip(verdicts, rows, strict=False)), "note": note}


def _format_verdict_counts(verdicts: pd.Series) -> str:
    return ", ".join(f"{verdict}: {n}" for verdict, n in verdicts.value_counts().items() if verdict)


def _iter_questions_answers_and_figures(
    items: list[dict[str, Any]], root: Path
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield (question, sentence, figure) for each key finding that the results support.

    Each comes from the first study that has its figure, and is omitted if that study is too small.
    """
    for finding in KEY_FINDINGS:
        for item in [x for x in items if x["file"].endswith(f"/{finding.figure_name}")][:1]:
            table = pd.read_parquet(root / item["directory"] / f"{finding.table_name}.parquet")
            if sentence := finding.summarise_table(table):
                yield finding.question, sentence, item


def _build_claims_section(file: Path, caption: str) -> dict[str, Any]:
    """Return the template variables for the claims table in `file`, grouped by source."""
    table = pd.read_parquet(file)
    margins = [f" ± {x:.3g}" if x > 0 else "" for x in table["margin"]]
    table["target"] = table["relation"] + table["paper"].map(" {:.3g}".format) + margins
    table.attrs["shown"] = CLAIM_COLUMNS
    header, *rows = format_shown_columns_with_mcse(table)
    lines = zip(table["source"].map(strip_equation_numbers), table["verdict"], rows, strict=True)
    return {
        "controls": _format_verdict_counts(table["control_verdict"]),
        "caption": caption,
        "note": _format_verdict_counts(table["verdict"]),
        "header": header,
        "groups": [(key, [x[1:] for x in group]) for key, group in groupby(lines, lambda x: x[0])],
    }


def write_html_report(output: str, settings: str, *files: str) -> None:
    """Write the report of `files` to `output`. `settings` is JSON with captions and titles."""
    options, root = json.loads(settings), Path(output).parent
    figures_first = sorted(map(Path, files), key=lambda file: file.suffix != ".png")
    items = [_build_report_item(file, root, options["captions"]) for file in figures_first]
    claims = None
    if any(item["file"] == "claims" for item in items):
        claims = _build_claims_section(root / "claims.parquet", options["captions"]["claims"])
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(REPORT_TEMPLATE)
    html = template.render(
        findings=list(_iter_questions_answers_and_figures(items, root)),
        titles=options["titles"],
        items=items,
        claims=claims,
    )
    write_text_atomically(Path(output), html)
