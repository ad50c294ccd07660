"""Results that earlier versions stored in formats 1 and 2 can be loaded, verified and replayed."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from latentmc.estimators.search import newton as search
from latentmc.pipeline.build import build_output
from latentmc.pipeline.storage import store
from latentmc.pipeline.tables.results import Results
from support import FIXTURES, build_study, make_gaussian_study, run_cli


@pytest.fixture(autouse=True)
def copy_stored_results(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored", tmp_path / "stored"))


def reword_reasons(path):
    """Change each non-empty `reason` in the result file `path`, and update its checksums."""
    file, metadata = store.open_result_file_with_metadata(path)
    table = file.read()
    reasons = [reason and f"Reworded: {reason}" for reason in table["reason"].to_pylist()]
    assert any(reasons)
    index = table.schema.get_field_index("reason")
    table = table.set_column(index, table.field(index), pa.array(reasons, table.field(index).type))
    store.write_result_file(path, table.schema, [table], metadata)


def test_verify_reproduces_format1_results():
    code, output = run_cli("verify", "version1", "--all")
    assert (code, output.count("reproduced")) == (0, 5), output
    # Only the rows of levine_casella and levine_fan need the Monte Carlo tolerance.
    assert "(12 rows only" in output


def test_verify_reproduces_format2_results():
    code, output = run_cli("verify", "version2", "--all")
    assert (code, output.count("reproduced")) == (0, 5), output
    assert "rows only" not in output


@pytest.mark.parametrize(
    ("directory", "shift_in_se"),
    [("version1/by_auto", 0.05), ("version2/by_auto", 0.001), ("version2/simulated", 0.001)],
)
def test_verify_fails_when_estimate_is_shifted(directory, shift_in_se, monkeypatch):
    assign_status = search.finalise_mc_error_and_status

    def shift_estimate(*arguments):
        fit = assign_status(*arguments)
        return replace(fit, theta=fit.theta + shift_in_se * fit.covariance.diagonal() ** 0.5)

    monkeypatch.setattr(search, assign_status.__name__, shift_estimate)
    code, output = run_cli("verify", directory)
    assert (code, "DIFFERS" in output, "estimate: stored" in output) == (1, True, True), output


def test_verify_ignores_reason_when_source_has_changed():
    reword_reasons(Path("version2/exact/runs.parquet"))
    code, output = run_cli("verify", "version2/exact", "--all")
    assert (code, "reproduced" in output) == (0, True), output


def test_verify_compares_reason_when_source_is_unchanged():
    build_study(make_gaussian_study({"s": [10]}), Path("current"))
    assert run_cli("verify", "current")[0] == 0
    reword_reasons(Path("current/runs.parquet"))
    code, output = run_cli("verify", "current")
    assert (code, "reason: stored 'Reworded" in output) == (1, True), output


@pytest.mark.parametrize(
    ("directory", "references"),
    [
        ("version1/exact", {"exact"}),
        ("version1/simulated", {"auto"}),
        ("version2/exact", {"exact"}),
        ("version2/simulated", {"quadrature"}),
        ("version2/profiled", {""}),
    ],
)
def test_stored_study_loads_all_rows_and_builds_summary(directory, references):
    results, stored = Results(Path(directory)), pd.read_parquet(f"{directory}/runs.parquet")
    pd.testing.assert_frame_equal(results.runs.drop(columns="error"), stored, check_exact=True)
    assert set(results.metadata["references"]) == references
    build_output(results, Path(directory, "summary"))
    assert set(pd.read_parquet(f"{directory}/summary.parquet")["reference"]) == references


EM_CELL = {"model": "logit_normal", "phi": "default", "algorithm": "booth_hobert"}


@pytest.mark.parametrize(
    ("directory", "cell"),
    [
        ("version1/simulated", EM_CELL),
        ("version2/simulated", EM_CELL),
        ("version2/profiled", {"truth.sd_group": 1, "replicate": 1}),
    ],
)
def test_replay_reproduces_stored_estimate(directory, cell):
    flags = [f"--{'at=' if '.' in key else ''}{key}={value}" for key, value in cell.items()]
    code, output = run_cli("replay", directory, *flags)
    assert code == 0, output
    stored = pd.read_parquet(f"{directory}/runs.parquet").query("parameter == 'sd_group'")
    row = stored.loc[(stored[list(cell)] == pd.Series(cell)).all(axis=1)].iloc[-1]
    replayed = next(line for line in output.splitlines() if line.startswith("sd_group")).split()
    assert float(replayed[2]) == pytest.approx(row["estimate"], abs=row["se"] / 1000)
