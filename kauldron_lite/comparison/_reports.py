"""A comparison for the terminal and for a spreadsheet. In both, text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.text import Text

from kauldron_lite._tables import rich_table
from kauldron_lite.comparison._columns import Column, printable
from kauldron_lite.comparison._comparison import Comparison

Block = list[list[Text]]
"""Columns that stay together, each a header and its cells."""


def print_tables(comparison: Comparison) -> None:
    """Prints one row a run, with the metrics that fit. Those that were asked for always show."""
    console, rows, metrics = Console(), comparison.rows, comparison.by_interest

    def block(*columns: Column) -> Block:
        return [[Text(x.header), *(Text.assemble(*c) for c in x.cells(rows))] for x in columns]

    results = [block(*(x for x in comparison.results if x.title == name)) for name in metrics]
    blocks = [*map(block, comparison.progress + comparison.distinct_settings), *results[:1]]
    names = [Text("run"), *(Text(printable(row.name)) for row in rows)]
    name_width = min(max(name.cell_len for name in names), console.width // 2)
    room = console.width + 2 - sum(map(_width, blocks))  # The last column has no gap after it.
    # A sweep's names only repeat its settings, if those tell the rows apart.
    looks = set(zip(*(map(str, x.cells(rows)) for x in comparison.distinct_settings), strict=True))
    is_named = not all("=" in row.name for row in rows) or len(looks) < len(rows)
    is_named |= not comparison.over and room >= name_width + 2
    room -= (name_width + 2) * is_named
    left_out: list[str] = []
    for metric, result in zip(metrics[1:], results[1:], strict=True):
        if comparison.has_chosen or (_width(result) <= room and not left_out):
            blocks.append(result)
            room -= _width(result)
        else:
            left_out.append(metric)
    first = [names] if is_named or room < 0 else []
    for page in _pages(blocks, console.width + 2 - (name_width + 2) * len(first)):
        header, *lines = zip(*first, *page, strict=True)
        table = rich_table(header, lines, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
        table.columns[0].width = name_width if first else None
        console.print(table, "")
    more = [f"{len(left_out)} more metric(s) did not fit: see --metrics, --csv or --html."]
    for note in *comparison.notes(), *more * bool(left_out), comparison.summary():
        console.print(Text(printable(note)), soft_wrap=True)


def to_csv(comparison: Comparison) -> str:
    """A line for each row, with every value in full."""
    columns: list[list[Any]] = [["run", *(row.name for row in comparison.rows)]]
    columns += [[x.title, *x.values] for x in comparison.progress + comparison.settings]
    for x in comparison.results:
        parts: dict[str, Sequence[Any]] = {"": x.values, "_step": x.steps}
        if comparison.over:
            parts = {"_mean": x.values, "_std": x.deviations, "_count": x.counts}
        columns += [[f"{x.title}:{x.kind}{end}", *values] for end, values in parts.items()]
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_for_spreadsheet, row) for row in zip(*columns, strict=True))
    return file.getvalue()


def _width(block: Block) -> int:
    return sum(2 + max(line.cell_len for x in cells for line in x.split()) for cells in block)


def _pages(blocks: list[Block], width: int) -> list[Block]:
    """The columns, in lots that fit `width`."""
    pages: list[Block] = []
    room = 0
    for block in blocks:
        if _width(block) > room:
            pages.append([])
            room = width
        pages[-1] += block
        room -= _width(block)
    return pages


def _for_spreadsheet(value: Any) -> Any:
    """An apostrophe keeps text from being read as a formula, a number or a date."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if re.match(r" *[-=+@\d]", text) else text
