"""The HTML report: captions, section order and rendering in a browser."""

import json
import os
import shutil
import subprocess

import pandas as pd
import pytest

from latentmc.pipeline import report
from latentmc.pipeline.build import build_output
from latentmc.pipeline.registry import FIGURES, TABLES
from latentmc.pipeline.tables.claims import write_combined_claims_table
from latentmc.settings.yaml_reader import read_yaml
from support import ROOT, build_study, make_gaussian_study

CAPTIONS = read_yaml(ROOT / "workflow" / "report" / "captions.yaml")
PROBE_SCRIPT = """<script>onload = () => document.title = JSON.stringify({
    images: [...document.images].filter(image => image.naturalWidth > 0).length,
    fetched: performance.getEntriesByType("resource").length,
    injected: document.querySelectorAll("marquee").length,
    escaped: document.body.innerText.split("<marquee>").length > 2})</script>"""


def test_every_figure_and_table_has_caption():
    assert set(CAPTIONS) >= {*TABLES, *FIGURES, "summary", "claims"}


def test_report_loads_no_external_resources_and_escapes_labels(tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs Chromium")
    directory, report_path = tmp_path / "mine", tmp_path / "report.html"
    grid = {"phi": [{"from": "mle", "label": "<marquee>"}]}
    results = build_study(make_gaussian_study(grid), directory)
    build_output(results, directory / "errors")
    settings = json.dumps({"titles": [["mine", "<marquee>"]], "captions": CAPTIONS})
    report.write_html_report(
        str(report_path),
        settings,
        str(directory / "summary.parquet"),
        str(directory / "errors.png"),
    )
    report_path.write_text(report_path.read_text() + PROBE_SCRIPT)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path / 'profile'}"] + ["no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags), report_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert '{"images":1,"fetched":0,"injected":0,"escaped":true}' in dom


@pytest.mark.slow
def test_report_orders_summary_before_claims_grouped_by_source(tmp_path):
    grid = {"n": [10, 100], "s": [1, 30, 1000, 1e5, 1e7], "algorithm": ["mcml", "em"]}
    grid["phi"] = [{"from": "truth", "offset": 0.1}]
    settings = make_gaussian_study(grid, replicates=60, data="fresh")
    contrast = {"column": "error", "below": 9, "of": {"s": 30}, "control": {"of": {"s": 1}}}
    sources = ["Jank 3.1", "Theorem 10", "Theorem 3, (14)", "Abstract", "Theorem 3"]
    claims = [
        contrast | {"source": source, "statement": "A", "among": {"n": 10, "algorithm": "mcml"}}
        for source in sources
    ]
    directory, report_path = tmp_path / "mine", tmp_path / "report.html"
    table_names = ["comparison", "leaderboard", "cost", "trust", "efficiency", "budget", "need"]
    results = build_study(settings, directory, 1, table_names, claims)
    figure_paths = [directory / name for name in ("headline", "own_errors", "ranking")]
    for figure_path in figure_paths:
        build_output(results, figure_path)
    write_combined_claims_table(str(tmp_path / "claims.parquet"), str(directory / "claims.parquet"))
    report_settings = json.dumps({"titles": [["mine", None]], "captions": CAPTIONS})
    report.write_html_report(
        str(report_path),
        report_settings,
        str(tmp_path / "claims.parquet"),
        *(f"{path}.png" for path in figure_paths),
    )
    html = report_path.read_text()
    expected_phrases = [
        "Which algorithm?", "the best is EM; the last is MCML", "How many draws?", "at n = 100",
        "When to trust", "Check the status", ">Abstract<", ">Theorem 3<", ">Theorem 10<", ">Jank",
    ]  # fmt: skip
    offsets = [html.index(phrase) for phrase in expected_phrases]
    assert (offsets, html.count('">Theorem 3</th>')) == (sorted(offsets), 1)
    assert len(pd.read_parquet(tmp_path / "claims.parquet")) == len(sources)
