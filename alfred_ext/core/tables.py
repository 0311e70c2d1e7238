"""CSV input in the dialects of spreadsheet programs, and CSV, TSV and JSON Lines output."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import is_stream, read_text, write_bytes

OutputFormat = Literal["csv", "tsv", "jsonl"]

_DELIMITERS = ",;\t"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_FORMAT_BY_SUFFIX: dict[str, OutputFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}


def read_table(
    path: Path, columns: Sequence[str], normalize_name: Callable[[str], str]
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the first row that has all `columns`, and (line number, cells) of each later non-empty row.

    `normalize_name` maps a header cell to a column name.
    """
    text = read_text(path, f"a table of {','.join(columns)}", allow_pipe=True)
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        header = None
        try:
            names = (list(map(normalize_name, cells)) for cells in reader)
            if header := next((cells for cells in names if set(columns) <= set(cells)), None):
                rows = ((reader.line_num, list(map(_unescape_cell, cells))) for cells in reader)
                if nonempty_rows := [(line, cells) for line, cells in rows if any(cells)]:
                    return header, nonempty_rows
                raise UserError(f"{path}: no rows below the header")
        except csv.Error as error:
            if header:
                raise UserError(
                    f"{path}, line {reader.line_num}: {error}; check its double quotes"
                ) from error
    raise UserError(f"{path}: no header row with the columns {', '.join(columns[:-1])} and {columns[-1]}")


def _unescape_cell(cell: str) -> str:
    """Strip `cell`, and remove the apostrophe that `encode_table` puts before a formula."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell


def select_output_format(output: Path, default: OutputFormat) -> OutputFormat:
    """Return the format that the suffix of `output` names, or `default` if it names none."""
    suffix = output.suffix.lower()
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    if suffix in ("", ".txt") or is_stream(output):
        return default
    raise UserError(
        f"--output {output}: cannot write the format {suffix}; "
        "use .csv, .tsv or .jsonl, or .parquet with `export`"
    )


def encode_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], output_format: OutputFormat = "csv"
) -> bytes:
    """Encode `rows`. In CSV and TSV, prefix an apostrophe to text that a spreadsheet would evaluate."""
    if output_format == "jsonl":
        return msgspec.json.Encoder().encode_lines(dict(zip(header, row, strict=True)) for row in rows)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if output_format == "tsv" else ",")
    writer.writerow(header)
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
            for cell in row
        )
    return text.getvalue().encode()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_bytes(path, encode_table(header, rows))
