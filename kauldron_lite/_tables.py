"""Tables as text. A cell is shown as it is, never read as markup."""

import io
from collections.abc import Container, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Row = Sequence[str | Text]


def format_table(header: Row, rows: Iterable[Row], *, right: Container[int] = ()) -> str:
    """A table in ASCII rules, as wide as its cells: folded, shapes and paths cannot be read.

    Args:
        header: The name of each column.
        rows: The cells, which may have several lines.
        right: The indices of the columns to align right.

    >>> print(format_table(["name", "count"], [["bias", "10"], ["kernel", "640"]], right=[1]))
    name   | count
    -------|------
    bias   |    10
    kernel |   640
    """
    text = io.StringIO()
    console = Console(file=text, width=2**20, color_system=None, force_jupyter=False)
    console.print(rich_table(header, rows, right=right, box=box.MARKDOWN))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def rich_table(
    header: Row, rows: Iterable[Row], *, right: Container[int] = (), **style: Any
) -> Table:
    """The same for a terminal, which folds it to its width. `style` is for `rich.table.Table`."""
    table = Table(show_edge=False, pad_edge=False, **style)
    for index, name in enumerate(map(_literal, header)):
        table.add_column(name, justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_literal, row))
    return table


def _literal(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(cell)
