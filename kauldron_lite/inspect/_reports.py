"""A comparison for the terminal, for a spreadsheet and for a browser. In each, text stays text."""

import csv
import importlib.resources
import io
import itertools
import json
import math
import re
from typing import Any

from rich import box
from rich.console import Console
from rich.text import Text

from kauldron_lite._tables import rich_table
from kauldron_lite.inspect._comparison import MAX_POINTS, Column, Comparison, printable


def print_tables(comparison: Comparison) -> None:
    """Prints a row for each run. Columns that do not fit go on in another table."""
    console = Console()
    names = [Text(printable(run.name)) for run in comparison.runs]
    name_width = min(max(3, *(name.cell_len for name in names)), console.width // 2)
    for columns in comparison.progress + comparison.settings, comparison.results:
        for page in _pages(columns, comparison, console.width - name_width):
            header, *rows = zip([Text("run"), *names], *page, strict=True)
            table = rich_table(header, rows, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
            table.columns[0].width = name_width
            console.print(table, "")
    for note in comparison.notes():
        console.print(Text(printable(note)), soft_wrap=True)


def to_csv(comparison: Comparison) -> str:
    """A row for each run, with every value in full."""
    columns: list[list[Any]] = [["run", *(run.name for run in comparison.runs)]]
    columns += [[x.title, *x.values] for x in comparison.progress + comparison.settings]
    for x in comparison.results:
        columns += [[f"{x.title}:{x.kind}", *x.values], [f"{x.title}:{x.kind}_step", *x.steps]]
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_for_spreadsheet, row) for row in zip(*columns, strict=True))
    return file.getvalue()


def to_html(comparison: Comparison) -> str:
    """One page that needs no other file. Its script builds it from the data, as text nodes."""
    runs = comparison.runs
    data = {
        "runs": [printable(run.name) for run in runs],
        "columns": [
            {
                "header": _header(column),
                "kind": column.kind,
                "cells": _cells(column, comparison),
                "values": list(map(_for_script, column.values)),
            }
            for column in comparison.progress + comparison.settings + comparison.results
        ],
        "notes": list(map(printable, comparison.notes())),
        "charts": [
            {
                "title": printable(metric),
                "curves": [
                    [(step, _for_script(float(f"{value:.6g}"))) for step, value in curve.points]
                    if (curve := run.curves.get(metric))
                    else []
                    for run in runs
                ],
            }
            for metric in comparison.metrics
        ],
        "maxPoints": MAX_POINTS,
    }
    text = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", r"\u003c")
    page = importlib.resources.files("kauldron_lite.inspect") / "_page.html"
    return page.read_text(encoding="utf-8").replace("$DATA", text)


def _pages(columns: list[Column], comparison: Comparison, width: int) -> list[list[list[Text]]]:
    """Headers and cells, in lots that fit `width`. A metric's final and best stay together."""
    pages: list[list[list[Text]]] = []
    room = 0
    for _, group in itertools.groupby(columns, key=lambda column: column.title):
        texts = [
            [Text(_header(column)), *(Text.assemble(*x) for x in _cells(column, comparison))]
            for column in group
        ]
        needed = sum(2 + max(line.cell_len for x in cells for line in x.split()) for cells in texts)
        if needed > room:
            pages.append([])
            room = width
        pages[-1] += texts
        room -= needed
    return pages


def _header(column: Column) -> str:
    """The title over several lines, so that its column is narrow."""
    lines = re.split(r"(?<=/)" if column.kind else r"(?<=\.)(?<!^cfg\.)", printable(column.title))
    return "\n".join([*lines, column.kind]).strip()


def _cells(column: Column, comparison: Comparison) -> list[list[tuple[str, str]]]:
    """Each cell as pieces of text with their styles. A step is left out if it is the run's last."""
    cells = []
    for index, (run, text) in enumerate(zip(comparison.runs, column.texts(), strict=True)):
        is_best = column.best is not None and column.values[index] == column.best
        step = column.steps[index] if column.steps else None
        at = "" if step in (None, run.step) else f" @{step}"
        cells.append([(text, "bold" if is_best else ""), (at, "dim")])
    return cells


def _for_spreadsheet(value: Any) -> Any:
    """An apostrophe keeps text from being read as a formula, a number or a date."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if re.match(r" *[-=+@\d]", text) else text


def _for_script(value: Any) -> Any:
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else printable(value)
