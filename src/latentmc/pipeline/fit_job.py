"""The rule `fit`: fit one entry under `fits`, and write its result files."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from latentmc.fits.display import format_likelihood_ratio_test
from latentmc.fits.fitting import fit_from_settings
from latentmc.fits.result import FitResult
from latentmc.fits.settings import FitSettings
from latentmc.pipeline.storage import store
from latentmc.pipeline.storage.files import (
    compute_file_hash,
    write_atomically,
    write_text_atomically,
)
from latentmc.pipeline.storage.render import write_formula_escaped_csv, write_table_files
from latentmc.pipeline.storage.source_hash import compute_source_hash
from latentmc.status import Status

FIT_SCHEMA = pa.schema(
    [
        store.RUNS_SCHEMA.field(name)
        for name in ("parameter", "estimate", "se", "mcse", "status", "reason")
    ]
    + [(name, pa.float64()) for name in ("loglik", "loglik_mcse", "draws")]
)


def build_fit_table(result: FitResult) -> pa.Table:
    """Return the contents of fit.parquet, with one row per parameter."""
    fields = result.to_dict()
    table = result.parameters.rename(columns={"name": "parameter"})
    return store.build_arrow_table(
        table.assign(**{name: fields[name] for name in FIT_SCHEMA.names[4:]}), FIT_SCHEMA
    )


def build_fit_provenance(data_path: str, settings: FitSettings) -> dict[str, Any]:
    """Return the metadata of fit.parquet: the data's path and hash, settings and source hash."""
    return {
        "data": data_path,
        "data_sha256": compute_file_hash(Path(data_path)),
        "settings": settings.to_canonical_dict(),
        "source": compute_source_hash([__name__], settings),
    }


def fit_and_write_outputs(
    output_directory: str, data_path: str, settings_json: str, new_data_path: str = ""
) -> None:
    """Fit the data in `data_path`, and predict the rows in `new_data_path` if it is given."""
    directory, settings = Path(output_directory), FitSettings.model_validate_json(settings_json)
    metadata = build_fit_provenance(data_path, settings)
    result = fit_from_settings(data_path, settings)
    tables = result.build_effect_and_per_row_tables() | {
        "trace": result.trace,
        "block_ess": result.block_ess,
        "covariance": result.covariance.reset_index(names="(parameter)"),
        "new_predictions": pd.DataFrame(),
    }
    if new_data_path and result.status is not Status.FAILED:
        tables["new_predictions"] = result.build_per_row_output_table("predictions", new_data_path)
    store.write_result_file(
        directory / "fit.parquet", FIT_SCHEMA, [build_fit_table(result)], metadata
    )
    write_text_atomically(directory / "fit.json", json.dumps(result.to_dict(), indent=2) + "\n")
    write_table_files(
        result.get_parameters_with_intervals().assign(status=result.status.value),
        directory / "estimates",
    )
    write_table_files(_build_fit_summary_table(result, data_path), directory / "about")
    if not result.status.is_reliable:
        print(f"The fit {directory.name} is {result.status}: {result.reason}")
    for name, table in tables.items():
        write_formula_escaped_csv(table, directory / f"{name}.csv")
        with write_atomically(directory / f"{name}.parquet") as temporary_path:
            table.to_parquet(temporary_path, index=False)


def _build_fit_summary_table(result: FitResult, data_path: str) -> pd.DataFrame:
    """Return the table `about`, which summarises the fit as (item, value) rows."""
    items = {
        "data": data_path,
        "model": result.model,
        "algorithm": result.settings.algorithm,
        "status": result.status.value,
        "reason": result.reason,
        "rows": result.rows,
        "log-likelihood": f"{result.loglik:.3f}",
        "AIC": f"{result.aic:.2f}",
    }
    if result.test is not None:
        items["test"] = format_likelihood_ratio_test(result.test)
    items["notes"] = "; ".join(result.notes)
    return pd.DataFrame({"item": list(items), "value": map(str, items.values())})
