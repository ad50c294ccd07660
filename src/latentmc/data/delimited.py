"""Reading of delimited text, with detection of the header line and the separator."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from latentmc.data.column import normalise_unicode_and_strip
from latentmc.settings.errors import InputError

SEPARATORS = "\t;,| "  # in order of preference, for ties
MAX_HEADER_SEARCH_LINES = 50


class DelimitedHeader(NamedTuple):
    line_index: int  # counted from 0
    separator: str
    column_names: list[str]


class ColumnNameIndex:
    """A hash index from normalised column names to column indices."""

    def __init__(self, column_names: Sequence[str]) -> None:
        self._indices_by_name: dict[str, list[int]] = {}
        self._indices_by_casefolded_name: dict[str, list[int]] = {}
        for index, name in enumerate(map(normalise_unicode_and_strip, column_names)):
            self._indices_by_name.setdefault(name, []).append(index)
            self._indices_by_casefolded_name.setdefault(name.casefold(), []).append(index)

    def find_indices(self, name: str) -> list[int]:
        """Return the indices of the columns called `name`, ignoring case if none is exact."""
        name = normalise_unicode_and_strip(name)
        return self._indices_by_name.get(name) or self._indices_by_casefolded_name.get(
            name.casefold(), []
        )


def read_delimited(
    content: bytearray, required_columns: Sequence[str], max_rows: int
) -> tuple[pd.DataFrame, str, list[str]]:
    """Parse `content`, and return a frame of strings, the separator, and notes for the user.

    The frame is indexed by spreadsheet row number and has at most `max_rows` rows. The header is
    the line that best matches `required_columns`.
    """
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text; save it as CSV UTF-8, TSV or Parquet") from None
    header_index, separator, column_names = _detect_header_line_and_separator(
        text, required_columns
    )
    text = text.split("\n", header_index)[-1]
    if len(column_names) == 1:  # pandas quotes a lone empty cell, to tell it from a blank line
        text = re.sub(r'^""$', "NA", text, flags=re.MULTILINE)
    try:
        frame = pd.read_csv(
            io.StringIO(text), sep=separator, header=None, dtype=str,
            names=range(len(column_names) + 1), index_col=False, na_filter=False,
            skip_blank_lines=False, skipinitialspace=True, nrows=max_rows + 1,
        )  # fmt: skip
    except pd.errors.ParserError as error:
        hint = (
            f" (lines are counted from the header, line {header_index + 1})" if header_index else ""
        )
        message = f"has a row that does not fit its header: {error}".strip()
        raise InputError(message + hint) from None
    if len(frame) < text.count("\n") + (not text.endswith("\n")) and len(frame) <= max_rows:
        _check_quotes_are_closed(text, separator, header_index)
    frame = frame.set_axis(frame.index + header_index + 1).iloc[1:]
    non_empty = frame.apply(lambda column: column.str.strip() != "")
    frame, overflow = frame[non_empty.any(axis=1)], non_empty[len(column_names)]
    if (
        separator == " "
        and (incomplete := non_empty.any(axis=1) & ~non_empty[len(column_names) - 1]).any()
    ):
        raise InputError(
            f"row {incomplete.idxmax()} lacks a cell; between spaces, write NA for a missing value"
        )
    if not overflow.any():
        return frame.drop(columns=len(column_names)).set_axis(column_names, axis=1), separator, []
    if overflow.sum() == len(frame) and _is_row_name_column(frame[0]):
        note = "each row has one more cell than the header, so the first is used as its name"
        return frame.set_axis(["", *column_names], axis=1), separator, [note]
    raise InputError(f"row {overflow.idxmax()} has more cells than the header")


def _check_quotes_are_closed(text: str, separator: str, line_offset: int) -> None:
    """Raise `InputError` for malformed quoting in `text`, which starts at line `line_offset` + 1.

    A quoted cell may span lines, so two unmatched quotes would silently merge the rows between.
    """
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    last_valid_line = 0
    try:
        for _ in reader:
            last_valid_line = reader.line_num
    except csv.Error:
        raise InputError(
            f'line {line_offset + last_valid_line + 1} has a " that is not closed'
        ) from None


def _is_row_name_column(values: pd.Series) -> bool:
    """Return whether `values` can be the row names of R's write.table: unique, not all decimals."""
    return len(values) > 1 and values.is_unique and not values.str.fullmatch(r"-?\d*[.,]\d+").all()


def _detect_header_line_and_separator(
    text: str, required_columns: Sequence[str]
) -> DelimitedHeader:
    """Return the line and separator of `text` that match the most `required_columns`."""

    def split_line(line: str, separator: str) -> list[str]:
        return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])

    def rank_header(header: DelimitedHeader) -> tuple[int, bool, int]:
        name_index = ColumnNameIndex(header.column_names)
        match_count = sum(bool(name_index.find_indices(name)) for name in required_columns)
        if header.separator == " " and match_count < len(required_columns):  # probably a title line
            match_count = 0
        return match_count, header.separator != " ", len(header.column_names)

    lines = text[:1_000_000].split("\n")[:MAX_HEADER_SEARCH_LINES]
    headers = [
        DelimitedHeader(line_index, separator, split_line(line, separator))
        for line_index, line in enumerate(lines)
        for separator in SEPARATORS
    ]
    best = max(headers, key=rank_header)
    if not best.column_names:
        raise InputError("is empty")
    return best
