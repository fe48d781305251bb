"""A DataFrame that shows all of itself. Importing this module needs pandas."""

import html
import numbers
from typing import Any

from kauldron_lite._errors import import_extra
from kauldron_lite._tables import format_table

pd: Any = import_extra("pandas", extra="notebook")


class Table(pd.DataFrame):
    """Where pandas would cut rows, columns and cells short, this shows every line of each."""

    def __repr__(self) -> str:
        rows = ([_spell(cell) for cell in row] for row in self.itertuples(index=False))
        right = [index for index, side in enumerate(self._sides()) if side == "right"]
        return format_table([str(name) for name in self.columns], rows, right=right)

    def _repr_html_(self) -> str:
        styles = [f"text-align:{x};vertical-align:top;white-space:pre" for x in self._sides()]

        def line(tag: str, row: Any) -> str:
            cells = zip(styles, map(html.escape, map(_spell, row)), strict=True)
            return "<tr>" + "".join(f'<{tag} style="{s}">{x}</{tag}>' for s, x in cells) + "</tr>"

        body = "".join(line("td", row) for row in self.itertuples(index=False))
        head = line("th", self.columns)
        return f'<table class="dataframe"><thead>{head}</thead><tbody>{body}</tbody></table>'

    def _sides(self) -> list[str]:
        return ["right" if dtype.kind in "iuf" else "left" for dtype in self.dtypes]


def _spell(cell: Any) -> str:
    if not isinstance(cell, numbers.Real):
        return str(cell)
    if pd.isna(cell):
        return "-"
    number = float(cell)
    return f"{number:,.0f}" if number.is_integer() and abs(number) < 2**53 else f"{number:.4g}"
