"""The Parquet format of results: schema, metadata, checksums and migration from format 1."""

import importlib.metadata
import json
import math
import os
import platform
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentmc.pipeline.storage.files import write_atomically
from latentmc.settings.errors import InputError
from latentmc.settings.plugins import extract_plugin_file_path

FORMAT_VERSION = 2
RECORDED_PACKAGES = ("latentmc", "numpy", "scipy", "numba", "pyarrow")
CELL_COLUMNS = ("model", "data", "n", "s", "s_rule", "phi", "algorithm")
FIRST_AXIS_INDEX = 2  # scenario axes, such as truth.sd, follow the column `data`

_STRING, _FLOAT64, _INT64 = pa.string(), pa.float64(), pa.int64()
RUNS_SCHEMA = pa.schema(
    {
        "model": _STRING,
        "data": _STRING,
        "n": _INT64,
        "s": _FLOAT64,
        "s_rule": _STRING,
        "phi": _STRING,
        "algorithm": _STRING,
        "replicate": _INT64,
        "parameter": _STRING,
        "estimate": _FLOAT64,
        "se": _FLOAT64,
        "mcse": _FLOAT64,
        "mle": _FLOAT64,
        "mle_se": _FLOAT64,
        "truth": _FLOAT64,
        "start": _FLOAT64,
        "status": _STRING,
        "reason": _STRING,
        "draws": _FLOAT64,
        "iterations": _INT64,
        "ess": _FLOAT64,
        "sampler": _STRING,
        "lower": _FLOAT64,
        "upper": _FLOAT64,
        "p_lr": _FLOAT64,
    }
)


def get_cell_label_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of `schema` that label a cell: `CELL_COLUMNS` and the scenario axes."""
    return list(schema.names[: schema.names.index("algorithm") + 1])


def infer_axis_fields(axes: Mapping[str, list[Any]]) -> list[pa.Field]:
    """Return a field for each scenario axis in `axes`, typed according to its labels."""

    def infer_type(labels: list[Any]) -> pa.DataType:
        types = set(map(type, labels))
        return _STRING if str in types else _INT64 if types == {int} else _FLOAT64

    return [pa.field(axis, infer_type(labels)) for axis, labels in axes.items()]


def insert_axis_fields(schema: pa.Schema, axes: list[pa.Field]) -> pa.Schema:
    fields = list(schema)
    return pa.schema([*fields[:FIRST_AXIS_INDEX], *axes, *fields[FIRST_AXIS_INDEX:]])


def insert_axis_columns(
    rows: pa.Table, axes: list[pa.Field], labels: Mapping[str, Any]
) -> pa.Table:
    """Return a cell's `rows` with a constant column for each of `axes`, taken from `labels`."""
    for index, axis in enumerate(axes, FIRST_AXIS_INDEX):
        rows = rows.add_column(
            index, axis, _build_arrow_array([labels[axis.name]] * len(rows), axis.type)
        )
    return rows


def build_arrow_table(columns: Mapping[str, Any], schema: pa.Schema) -> pa.Table:
    """Return `columns` as an Arrow table with `schema`, storing NaN as null."""
    arrays = [_build_arrow_array(columns[field.name], field.type) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def _build_arrow_array(values: Any, data_type: pa.DataType) -> pa.Array:
    # Built from buffers, because `pyarrow.array` imports pandas: a third of a small job's time.
    if data_type == _STRING:
        encoded = [text.encode() if isinstance(text, str) else b"" for text in values]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    else:
        numbers = np.ascontiguousarray(values, dtype=float if data_type == _FLOAT64 else np.int64)
        validity = np.packbits(~np.isnan(numbers), bitorder="little")
        buffers = [pa.py_buffer(validity), pa.py_buffer(numbers)]
    return pa.Array.from_buffers(data_type, len(values), buffers)


@cache
def get_versions_and_cpu_features() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in RECORDED_PACKAGES}
    simd = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    cpu = " ".join([platform.machine(), *simd])
    return versions | {"python": platform.python_version(), "cpu": cpu}


class ColumnChecksums:
    """Running CRCs of each column's values, independent of how the rows are split into tables."""

    def __init__(self) -> None:
        self.crc_by_column: dict[str, list[int]] = defaultdict(lambda: [0, 0])

    def add_rows(self, rows: pa.Table) -> None:
        for name, chunks in zip(rows.column_names, rows.columns, strict=True):
            column = pa.concat_arrays(chunks.chunks)  # a copy, which starts at offset 0
            validity, data, *text = column.buffers()
            if text:
                offsets = np.frombuffer(data, np.int32, len(column) + 1)
                buffers: list[Any] = [np.diff(offsets), text[0][: offsets[-1]]]
            else:
                mask = np.ones(len(column), dtype=np.uint8)
                if column.null_count:
                    bits = np.frombuffer(validity, np.uint8)
                    mask = np.unpackbits(bits, count=len(column), bitorder="little")
                buffers = [mask, np.frombuffer(data, np.int64, len(column)) * mask]
            self.crc_by_column[name] = [
                zlib.crc32(memoryview(buffer), crc)
                for buffer, crc in zip(buffers, self.crc_by_column[name], strict=True)
            ]


def iter_checksum_errors(file: pq.ParquetFile, metadata: dict[str, Any]) -> Iterator[str]:
    """Yield a message for each column of `file` that fails its checksum in `metadata`."""
    checksums = ColumnChecksums()
    for group in range(file.num_row_groups):
        checksums.add_rows(file.read_row_group(group))
    for name, checksum in metadata["checksums"].items():
        if checksums.crc_by_column[name] != checksum:
            yield f"column {name} was altered after it was written; verify --all locates the rows"


def format_untrusted_code_message(metadata: dict[str, Any]) -> str:
    """List the Python files and commands in `metadata`, which run only with --run-code."""
    settings = json.dumps([metadata.get(key) for key in ("study", "designs", "settings")])
    pairs = re.findall(r'("command": )?("(?:[^"\\]|\\.)*")', settings)
    named = {
        json.loads(text) if command else extract_plugin_file_path(json.loads(text))
        for command, text in pairs
    }
    references = ", ".join(map(repr, sorted(filter(None, named))))
    return f"recomputing would run {references}; if you trust that code, add --run-code"


def write_result_file(
    path: Path, schema: pa.Schema, row_groups: Iterable[pa.Table], metadata: dict[str, Any]
) -> None:
    """Write each table of `row_groups` as one row group, and then `metadata` with checksums.

    `metadata` is read last, so a generator of `row_groups` may add to it.
    """
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(
            temporary_path, schema, write_page_checksum=True, store_schema=False
        ) as writer,
    ):
        checksums = ColumnChecksums()
        for group in row_groups:
            writer.write_table(group, row_group_size=max(1, len(group)))
            checksums.add_rows(group)
        record = {
            "format_version": FORMAT_VERSION,
            "versions": get_versions_and_cpu_features(),
            **metadata,
            "checksums": checksums.crc_by_column,
        }
        writer.add_key_value_metadata({"latentmc": json.dumps(record)})


def open_result_file_with_metadata(path: Path) -> tuple[pq.ParquetFile, dict[str, Any]]:
    """Return the result file at `path`, and its metadata migrated to the current format."""
    file = pq.ParquetFile(os.fspath(path), page_checksum_verification=True)
    metadata = json.loads((file.metadata.metadata or {}).get(b"latentmc", "{}"))
    if not metadata:
        raise InputError(f"{path} has no latentmc metadata: latentmc did not write it")
    if metadata.get("format_version") == 1:
        return file, _migrate_format1_metadata_in_place(metadata)
    if metadata.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has result format {metadata.get('format_version')}; "
            f"this version of latentmc reads formats up to {FORMAT_VERSION}"
        )
    return file, metadata


def _migrate_format1_metadata_in_place(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add the reference method to `metadata`, in place. The columns need no migration.

    In format 1, `auto` computed the reference MLE of every model without a closed form.
    """
    closed_forms = ("gaussian", "normal_mixture", "normal_hmm", "poisson_hmm")
    single_settings = (metadata[key] for key in ("study", "design", "settings") if key in metadata)
    for settings in [*single_settings, *metadata.get("designs", ())]:
        settings["reference"] = "auto"
    if "designs" in metadata:
        metadata["references"] = [
            "exact" if design["model"]["name"] in closed_forms else "auto"
            for design in metadata["designs"]
            for _ in range(math.prod(len(design[axis]) for axis in ("n", "s", "phi", "algorithm")))
        ]
    return metadata
