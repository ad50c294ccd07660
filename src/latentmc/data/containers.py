"""Conversion of files and data frames to one form: column names and Arrow arrays."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from latentmc.data.delimited import read_delimited
from latentmc.numerics import Array
from latentmc.settings.errors import InputError

MAX_ROW_COUNT = 5_000_000
MAX_FILE_BYTES = 2 * 10**9
# The names that R, pandas and Arrow give to a column of row names.
ROW_NAME_COLUMN_PATTERN = r"|Unnamed: 0|__index_level_\d+__"


class RawTable(NamedTuple):
    column_names: list[str]
    get_column: Callable[[int], pa.Array]  # lazy, so an unused column may have any type
    row_numbers: Array  # as shown in error messages
    decimal_comma: bool = False
    notes: Sequence[str] = ()

    @property
    def column_names_except_index(self) -> list[str]:
        return [
            name
            for name in self.column_names
            if not re.fullmatch(ROW_NAME_COLUMN_PATTERN, name.strip())
        ]


def load_raw_table(source: Any, required_columns: Sequence[str]) -> RawTable:
    """Load the path, table or mapping `source`. `required_columns` locate a text file's header."""
    try:
        if isinstance(source, str | Path):
            return _read_table_file(Path(source).expanduser(), required_columns)
        if isinstance(source, Mapping) and any(map(_is_arrow_compatible, source.values())):
            columns = {
                k: pa.chunked_array(v) if _is_arrow_compatible(v) else v for k, v in source.items()
            }
            return _convert_arrow_table(pa.table(columns))
        return (
            _convert_arrow_table(pa.table(source))
            if _is_arrow_compatible(source)
            else _convert_via_pandas(source)
        )
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(f"cannot be read as a table: {error}") from None


def _is_arrow_compatible(source: Any) -> bool:
    has_protocol = hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_array__")
    return has_protocol and not isinstance(source, pd.DataFrame | pd.Series)


def _convert_via_pandas(source: Any) -> RawTable:
    if isinstance(source, Mapping):  # object dtype keeps integers exact in a list with None
        lists = {k: np.array(v, object) for k, v in source.items() if isinstance(v, list | tuple)}
        source = {**source, **lists}
    frame = pd.DataFrame(source)
    if frame.index.names == [None] and frame.index.dtype.kind == "O":  # row names
        frame = frame.rename_axis("")
    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return _convert_dataframe(
        frame.reset_index(index) if index else frame, _make_row_numbers_within_limit(len(frame))
    )


def _make_row_numbers_within_limit(row_count: int) -> Array:
    """Return 1, …, `row_count`. Raise `InputError` if that exceeds `MAX_ROW_COUNT`."""
    if row_count > MAX_ROW_COUNT:
        raise InputError(f"has over {MAX_ROW_COUNT:,} rows, which is the limit")
    return np.arange(1, row_count + 1)


def _read_table_file(path: Path, required_columns: Sequence[str]) -> RawTable:
    too_large = InputError(f"is larger than {MAX_FILE_BYTES / 1e9:g} GB, which is the limit")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    if path.suffix.lower() in (".parquet", ".pq"):
        return _convert_arrow_table(pq.read_table(path))
    content = bytearray()
    with pa.input_stream(path) as stream:  # decompresses by file extension
        while len(content) <= MAX_FILE_BYTES and (chunk := stream.read(2**22)):
            content += chunk
    if len(content) > MAX_FILE_BYTES:
        raise too_large
    frame, separator, notes = read_delimited(content, required_columns, MAX_ROW_COUNT + 1)
    _make_row_numbers_within_limit(len(frame))
    return _convert_dataframe(frame, frame.index.to_numpy())._replace(
        decimal_comma=separator == ";", notes=notes
    )


def _convert_arrow_table(table: pa.Table) -> RawTable:
    row_numbers, metadata = (
        _make_row_numbers_within_limit(len(table)),
        table.schema.pandas_metadata or {},
    )
    for index in metadata.get("index_columns", ()):  # a RangeIndex is stored only as metadata
        if isinstance(index, dict) and index["name"] not in (None, *table.column_names):
            values = np.arange(index["start"], index["stop"], index["step"])
            table = table.append_column(str(index["name"]), pa.array(values))
    column_metadata = metadata.get("columns", ())
    categorical = {c["field_name"] for c in column_metadata if c["pandas_type"] == "categorical"}

    def get_column(column_index: int) -> pa.Array:
        field, array = table.field(column_index), table.column(column_index)
        level_type = field.type.value_type if pa.types.is_dictionary(field.type) else None
        if isinstance(level_type or field.type, pa.BaseExtensionType):  # such as pandas's periods
            return _convert_dataframe(
                table.select([column_index]).to_pandas(ignore_metadata=True), row_numbers
            ).get_column(0)
        if level_type == pa.string_view():
            array = array.cast(pa.dictionary(pa.int32(), pa.large_string()))
        array = array.combine_chunks()
        # A polars Categorical has levels in order of appearance; only an Enum declares an order.
        is_polars_categorical = any(
            key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ()
        )
        if is_polars_categorical or (level_type == pa.string_view() and not field.type.ordered):
            return _encode_with_sorted_levels(array.dictionary_decode())
        # Parquet keeps the levels only of a categorical of text.
        if field.name in categorical and not pa.types.is_dictionary(field.type):
            return _encode_with_sorted_levels(array)
        return array

    return RawTable(table.column_names, get_column, row_numbers)


def _encode_with_sorted_levels(array: pa.Array) -> pa.DictionaryArray:
    levels = array.unique().drop_null().to_pylist()
    levels.sort(key=lambda level: level.casefold() if isinstance(level, str) else level)
    return pa.array(pd.Categorical(array.to_pandas(integer_object_nulls=True), levels))


def _convert_dataframe(frame: pd.DataFrame, row_numbers: Array) -> RawTable:
    def get_column(column_index: int) -> pa.Array:
        series = frame.iloc[:, column_index]
        # Levels that are objects, such as the intervals of pd.cut, are converted to strings.
        if series.dtype == "category" and series.cat.categories.dtype.kind not in "iufb":
            series = series.cat.rename_categories(series.cat.categories.astype(str))
        if isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype):
            series = series.astype("string")
        try:
            array = pa.array(series, from_pandas=True)
        except pa.ArrowException, OverflowError, TypeError:  # mixed types
            array = pa.array(series.astype("string"), from_pandas=True)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array

    return RawTable([str(name) for name in frame.columns], get_column, row_numbers)
