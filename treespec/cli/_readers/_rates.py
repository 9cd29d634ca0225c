"""Acceptance rates, by rank or by depth and rank."""

import re
from reprlib import repr as brief
from typing import Any

from treespec.cli._readers._documents import (
    is_document,
    names_in,
    plain,
    value_of,
)
from treespec.cli._readers._tables import (
    INDEX,
    Column,
    number_in,
    one_column,
    read_cell,
    read_table,
)

_RATE = r"(.*[\W_])?(rates?|accept\w*|prob\w*|chance)( *\(.*\))?"
_RANK, _DEPTH = "ranks?|k", "depths?"
_EITHER = "(pos|position|step|level|head)s?"
_STATISTIC = "std|dev|var|err|mean|min|max|count|trials|miss|reject|total"
_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"]


def read_rates(text: str) -> list[Any]:
    """A list by rank, or one for each depth, under the key "rates" or in a table."""
    if is_document(text := plain(text)):
        rates = value_of(text, "rates", "rates")
        if type(rates) is not list:
            raise ValueError(f"rates must be a list, got {brief(rates)}")
        return rates
    columns, delimiter = read_table(text, "rates", f"{_RATE}|{_RANK}|{_DEPTH}")
    if delimiter == "," and not re.search(r'[.%"eE]', text) and re.search(r"^ *0,\d", text, re.M):
        raise ValueError("rates: write 0.6 for 0,6, or put semicolons between decimal commas")
    lines_are = {_take_labels(columns, axis) for axis in (_DEPTH, _RANK, INDEX)}
    if not lines_are & {_DEPTH, _RANK}:
        for column in columns:
            if re.fullmatch(_EITHER, column.name):
                raise ValueError(f"rates: {column.name} may be a rank or a depth; name it as one")
    is_by_rank = _DEPTH in lines_are or all(len(column.cells) == 1 for column in columns)
    columns, columns_are = _rate_columns(columns, is_by_rank)
    if len(columns) > 1 and _RANK in lines_are and columns_are != _DEPTH:
        raise ValueError("rates: with a line for each rank, name the columns depth1, depth2...")
    if len(columns) > 1 and _DEPTH in lines_are and columns_are == _DEPTH:
        raise ValueError("rates: both the lines and the columns are named as depths")
    grid = [list(column.cells.items()) for column in columns]
    rows = grid if columns_are == _DEPTH else [list(row) for row in zip(*grid, strict=True)]
    for row in rows:
        while len(row) > 1 and not row[-1][1]:  # A line may end early.
            row.pop()
    table = [[read_cell(cell, f"rates: line {line}") for line, cell in row] for row in rows]
    if _DEPTH in {*lines_are, columns_are} or (len(table) > 1 and len(columns) > 1):
        return table
    return [rate for row in table for rate in row]


def _take_labels(columns: list[Column], axis: str) -> str | None:
    """Removes the column that numbers the lines along that axis, by its name or as in "rank0"."""
    for at, column in enumerate(columns):
        cells = list(column.cells.values())
        labels = [re.fullmatch(rf"(?:{axis})[ _-]?(\d+)", each, re.I) for each in cells]
        is_index = axis == INDEX and at == 0 and not column.name and any(c.name for c in columns)
        if all(labels):
            cells = [label[1] for label in labels if label]
        elif not (re.fullmatch(axis, column.name) or (is_index and column.has_numbers)):
            continue
        first = int(number_in(cells[0]) == 1)
        if list(map(number_in, cells)) != list(range(first, first + len(cells))):
            raise ValueError(f"rates: the lines must count up from 0 or 1, got {brief(cells)}")
        del columns[at]
        return axis
    return None


def _rate_columns(columns: list[Column], is_by_rank: bool) -> tuple[list[Column], str | None]:
    """Those that hold rates, in order, and whether their names say that they are depths.

    `is_by_rank` says that the lines are not the ranks, and so the columns may be.
    """
    if columns and not any(column.name for column in columns):
        return columns, None
    series: dict[str, dict[int, Column]] = {}
    for column in columns:
        name = f"top{_ORDINALS.index(column.name)}" if column.name in _ORDINALS else column.name
        if found := re.fullmatch(r"(\D*)(\d{1,9})(?:st|nd|rd|th)?(\D*)", name):
            series.setdefault(found[1] + found[3], {})[int(found[2])] = column
    numeric = [column for column in columns if column.has_numbers]
    named = [column for column in numeric if re.fullmatch(_RATE, column.name)]
    if len(series) == 1:
        ((stem, numbered),) = series.items()
        is_named = {column.name for column in named} <= {c.name for c in numbered.values()}
        if not is_named and len(numbered) > 1 and re.search("top|rank|depth", stem):
            named += numbered.values()  # as likely as the column named `rate`
        elif is_named and (len(numbered) > 1 or numeric == [*numbered.values()]):
            if max(numbered) - min(numbered) >= len(numbered):
                raise ValueError(f"rates: the columns must count up, got {names_in(numeric)}")
            is_depth = "depth" in stem and len(numbered) > 1
            return [numbered[at] for at in sorted(numbered)], _DEPTH if is_depth else None
    if (
        numeric
        and not named
        and is_by_rank
        and not any(re.search(_STATISTIC, c.name) for c in numeric)
    ):
        return numeric, None
    return [one_column(named or numeric, "rates", "rate")], None
