"""Tables of numbers, as spreadsheets and data frames save them and as people type them."""

import csv
import re
from collections.abc import Iterator
from itertools import takewhile
from reprlib import repr as brief
from typing import NamedTuple

from treespec.cli._readers._documents import names_in
from treespec.core._literals import read_number

MAX_LINES = 70_000
MAX_CELLS = 2_000_000
MAX_NAME = 200  # The patterns for names backtrack, so they get no more.
INDEX = "index|unnamed: 0"  # what data frames call theirs

# A spreadsheet's #N/A is a cell.
_COMMENTED = re.compile(r"([-+.,%\deE ]*+)(?:#(?!N/A|[A-Z/0]+[!?])|//)")
_NUMERIC = re.compile(r"[-+]?\.?\d")


Rows = list[tuple[int, list[str]]]  # each after the number of its line


class Column(NamedTuple):
    name: str  # in lower case; "" without a header
    cells: dict[int, str]  # by line

    @property
    def has_numbers(self) -> bool:
        return any(map(_NUMERIC.match, self.cells.values()))


def read_table(text: str, what: str, known: str) -> tuple[list[Column], str]:
    """The columns, and the delimiter. The header is the line that has a `known` name."""
    lines = text.count("\n")
    if lines > MAX_LINES or lines + max(map(text.count, "\t;|, ")) > MAX_CELLS:
        raise ValueError(f"{what} may have at most {MAX_LINES} lines and {MAX_CELLS} cells")

    def numbers_with(delimiter: str) -> int:
        rows = _rows(text[:20_000], delimiter, what)
        return sum(number_in(cell) is not None for _, row in rows for cell in row)

    delimiter = max([each for each in "\t;|, " if each in text] or ",", key=numbers_with)
    rows = list(_rows(text, delimiter, what))
    header, rows = _split_header(rows, known, has_fractions="." in text)
    header = [" ".join(name[:MAX_NAME].lower().split()) for name in header]
    if not rows:
        raise ValueError(f"{what}: found no numbers in {brief(text)}")
    width = max(len(row) for _, row in rows)
    if width * len(rows) > MAX_CELLS:
        raise ValueError(f"{what} may have at most {MAX_CELLS} cells")
    columns = [
        Column("".join(header[at : at + 1]), {line: "".join(r[at : at + 1]) for line, r in rows})
        for at in range(width)
    ]
    for column in columns[len(header) :] if header else ():
        for line, cell in column.cells.items():
            if _NUMERIC.match(cell):
                raise ValueError(
                    f"{what}: line {line} has more numbers than the header has names; write 0.6 "
                    "for 0,6 and 1020 for 1,020, or put semicolons between decimal commas"
                )
    return columns, delimiter


def number_in(cell: str) -> float | None:
    """A comma that did not end its cell is a decimal comma."""
    number = read_number(cell.removesuffix("%").strip().replace(",", "."))
    return number / 100 if number and cell.endswith("%") else number


def read_cell(cell: str, where: str) -> float:
    if (number := number_in(cell)) is None:
        raise ValueError(f"{where}: expected a number, got {brief(cell)}")
    return number


def _rows(text: str, delimiter: str, what: str) -> Iterator[tuple[int, list[str]]]:
    """Without comments or empty cells at its end."""
    lines = (line.rstrip() + "\n" for line in text.split("\n"))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            row = []
            for cell in map(str.strip, cells):
                commented = _COMMENTED.match(cell)
                row.append(commented[1].strip() if commented else cell)
                if commented:
                    break
            while row and not row[-1]:
                row.pop()
            if row:
                yield reader.line_num, row
    except csv.Error as error:
        raise ValueError(f"{what}: line {reader.line_num}: {error}") from None


def _split_header(rows: Rows, known: str, has_fractions: bool) -> tuple[list[str], Rows]:
    """A line of one cell is a title. Above a header with a known name, titles may hold numbers."""
    headers = [
        at
        for at, (_, row) in enumerate(rows[:20])
        if len(row) > 1
        and not _has_numbers(row)
        and any(re.fullmatch(known, cell[:MAX_NAME], re.I) for cell in row)
    ]
    rows = rows[max(headers, key=lambda at: len(rows[at][1]), default=0) :]
    words = [row for _, row in takewhile(lambda row: not _has_numbers(row[1]), rows)]
    header, rows = next((row for row in words if len(row) > 1), []), rows[len(words) :]
    if not header and has_fractions and len(rows) > 1 and _counts_columns(rows[0][1]):
        return rows[0][1], rows[1:]
    return header, rows


def _has_numbers(row: list[str]) -> bool:
    """A failed measurement counts, or its line would be dropped as a title."""
    return any(
        re.match(r"(?i)[-+]?\.?\d(?!st|nd|rd|th)|(nan|inf|#?n/?a|null)$|#\S+[!?]$", c) for c in row
    )


def _counts_columns(row: list[str]) -> bool:
    """Whether this is the header that a data frame gives unnamed columns."""
    names = row[1:] if row[0] == "" else row
    return names == [str(index) for index in range(len(names))]


def one_column(columns: list[Column], what: str, name: str) -> Column:
    if not columns:
        raise ValueError(f"{what}: found no column of numbers for the {name}")
    if len(columns) > 1:
        raise ValueError(f"{what}: the {name} could be {names_in(columns)}; keep one, named {name}")
    return columns[0]
