"""The rows of a file or of a Hub data set, each under a name for its place in the source.

`datasets` reads the Hub and Parquet. Python's own modules read JSON and CSV, where `datasets` would
guess types: "2024-01-01" becomes a date, "007" and "7" one label, and in a chat that also has
content parts, "42" a number, while '"hi"' loses its quotes.

A file with an unknown ending is plain text for finetune_lm.py, CSV for the ranker, and else JSON.
Text may have a byte order mark. A CSV file's header is the first line with a column that the recipe
needs, and shows the separator: a comma, semicolon, tab or bar. A quote that is left open is an
error, except in a tab-separated file with a whole row on each line, where it is text.
"""

from __future__ import annotations

import argparse
import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Rows = dict[str, dict[str, Any]]

COMPRESSED = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FORMATS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".zst"], "archive"),
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "workbook"),
    ".parquet": "parquet",
}
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "?")
"""What spreadsheets, R, pandas and databases write for a missing value, in lower case."""
UNIT = re.compile(r"-?|\[.{1,12}\]|\(.{1,12}\)")
TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|average|mean):?", re.IGNORECASE)
AMOUNT = re.compile(r"[-+$€£]?\d[\d\s.,]*[%$€£]?|-")


def add_options(parser: argparse.ArgumentParser, what: str) -> None:
    add = parser.add_argument
    add("--data", type=Path, help=f"a file, or owner/name on the Hub; {what}")
    add("--encoding", default="utf-8-sig", help="of the file, such as utf-16 or cp1252")
    add("--subset", help="of a Hub data set that has several")
    add("--split", help="of a Hub data set: train by default, or such as 'train[:1000]'")


def format_of(options: argparse.Namespace, default: str) -> str:
    """By the name's ending. A name without a known one may be a Hub data set's."""
    path, name = options.data, Path(options.data.name.lower())
    ending = (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix
    is_file = path.exists() or ending in FORMATS or name.suffix in (".txt", *COMPRESSED)
    if not is_file and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix()):
        return "hub"
    if options.subset or options.split:
        sys.exit(f"error: --subset and --split are for Hub data sets, and {path} is a file")
    return FORMATS.get(ending, default)


def read_rows(options: argparse.Namespace, columns: Sequence[str], default: str) -> Rows:
    """A CSV file's header has one of `columns`. A text file is one row, in the first of them."""
    path, kind = options.data, format_of(options, default)
    if kind in ("archive", "workbook"):
        remedy = "unpack it" if kind == "archive" else "save its sheet as CSV"
        sys.exit(f"error: cannot read the {kind} {path}; {remedy}")
    if kind in ("hub", "parquet"):
        from helpers.arrow import read_table

        with naming_errors(
            f"{path}, which is no file here, from the Hub" if kind == "hub" else path
        ):
            table = read_table(options, kind == "hub")
        return {f"{path}, row {number}": row for number, row in enumerate(table, 1)}
    if "\0" in (text := read_text(options)):
        sys.exit(f"error: {path} has null bytes; save it as UTF-8 text, or give its --encoding")
    if kind == "csv":
        return parse_csv(text, path, columns)[0]
    return parse_json(text, path) if kind == "json" else {str(path): {columns[0]: text}}


def leave_out(rows: dict[str, Any], places: Sequence[str], cause: str) -> None:
    """Removes these rows, and says how many they were, why, and where the first ones are."""
    if places:
        count = "1 row is" if len(places) == 1 else f"{len(places)} rows are"
        where = "; ".join([*places[:3], "..."] if len(places) > 3 else places)
        print(f"note: {count} left out for {cause}: {where}")
    for place in places:
        del rows[place]


@contextlib.contextmanager
def naming_errors(source: object) -> Iterator[None]:
    """Each decompressor, Arrow and the Hub's client have exception classes of their own."""
    try:
        yield
    except UnicodeError as error:
        sys.exit(f"error: {source}: {error}; save it as UTF-8, or give its --encoding")
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        sys.exit(f"error: cannot read {source}: {error}{cause}")


def read_text(options: argparse.Namespace) -> str:
    path, opener = options.data, COMPRESSED.get(options.data.suffix.lower(), open)
    with naming_errors(path), opener(path, "rt", encoding=options.encoding) as file:
        return file.read()


def parse_json(text: str, path: Path) -> Rows:
    """One object a line, or one array of objects."""
    rows, number = {}, 1
    try:
        if text.lstrip().startswith("["):
            rows = {f"{path}, row {n}": row for n, row in enumerate(json.loads(text), 1)}
        else:
            for number, line in enumerate(text.split("\n"), 1):
                if line.strip():
                    rows[f"{path}, line {number}"] = json.loads(line)
    except json.JSONDecodeError as error:
        sys.exit(
            f"error: {path}, line {number + error.lineno - 1}: {error.msg}; "
            "expected one JSON object a line, or one array of objects"
        )
    for place, row in rows.items():
        if not isinstance(row, dict):
            sys.exit(f"error: {place}: expected a JSON object, got {row!r:.40}")
    return rows


def find_header(lines: list[str], path: Path, columns: Sequence[str]) -> tuple[int, str]:
    """The index of the first line with one of `columns` as a cell, and the separator there."""
    name = rf'[ "]*(?:{"|".join(map(re.escape, columns))})[ "]*'
    if lines and re.fullmatch(name, lines[0].strip(), re.IGNORECASE):
        return 0, "\t" if ".tsv" in path.suffixes else ","
    cell = re.compile(rf"(?:^|([,;\t|])){name}(?(1)(?:[,;\t|]|$)|([,;\t|]))", re.IGNORECASE)
    for index, line in enumerate(lines):
        if found := cell.search(line):
            separator = found[1] or found[2]
            widths = {len(re.findall(rf"[^{separator}\n]+", each)) for each in lines[: index + 1]}
            if index and len(widths) == 1:
                break  # This is a row of a table that has another header.
            if "".join(lines[:index]).strip():
                print(f"note: {path}: what stands above the header in line {index + 1} is left out")
            return index, separator
    sys.exit(
        f"error: {path} has no header with a column {' or '.join(map(repr, columns))}; "
        f"it starts with {''.join(lines[:1]).strip()[:80]!r}"
    )


def has_bare_quotes(lines: list[str]) -> bool:
    """Whether tab-separated `lines` are whole rows, with quotes that no CSV writer put there."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    if {len(cells) for cells in rows} != {max(len(rows[0]), 2)}:
        return False
    quoted = re.compile(r'"[^"]*(""[^"]*)*"')
    return any(cell[:1] == '"' and not quoted.fullmatch(cell) for cells in rows for cell in cells)


def parse_csv(
    text: str, path: Path, columns: Sequence[str], padded: bool = False
) -> tuple[Rows, str]:
    """Rows of strings, and the separator. If `padded`, spaces before a cell are no part of it."""
    lines = io.StringIO(text).readlines()
    start, separator = find_header(lines, path, columns)
    csv.field_size_limit(2**31 - 1)
    padded = padded or f"{separator} " in lines[start]
    quote = None if separator == "\t" and has_bare_quotes(lines[start:]) else '"'
    reader = csv.reader(
        lines[start:], delimiter=separator, quotechar=quote, skipinitialspace=padded, strict=True
    )
    table, line = {}, start + 1
    try:
        for cells in reader:
            table[f"{path}, line {line}"], line = cells, start + reader.line_num + 1
    except csv.Error as error:
        sys.exit(f"error: {path}, line {line}: {error}; look there for a stray quote")
    header = [cell.strip().lower() for cell in table[f"{path}, line {start + 1}"]]
    spelling = {column.lower(): column for column in columns}
    names = [spelling.get(name, name) for name in header]
    if len(set(names) - {""}) < sum(map(bool, names)):
        sys.exit(f"error: {path}, line {start + 1}: expected the columns' names each once")
    rows = {}
    for place, cells in table.items():
        stripped = [cell.strip().lower() for cell in cells]
        if any(stripped[len(header) :]):
            sys.exit(f"error: {place}: {len(cells)} cells for {len(header)} columns")
        if any(stripped) and stripped != header:
            rows[place] = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    leave_out_units_and_totals(rows)
    return rows, separator


def leave_out_units_and_totals(rows: Rows) -> None:
    """A spreadsheet may have a row of units below its header, and rows of totals at its end."""
    cells = {place: [c.strip() for c in row.values() if c.strip()] for place, row in rows.items()}
    units = [place for place in list(rows)[:1] if all(map(UNIT.fullmatch, cells[place]))]
    leave_out(rows, units, "holding units, not data")
    totals = list(itertools.takewhile(lambda place: is_total(cells[place]), reversed(rows)))
    leave_out(rows, totals[::-1], "holding totals, not data")


def is_total(cells: list[str]) -> bool:
    words = [cell for cell in cells if not AMOUNT.fullmatch(cell)]
    return len(cells) > len(words) == 1 and bool(TOTAL.fullmatch(words[0]))
