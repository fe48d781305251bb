"""The columns of a comparison, and their text."""

import dataclasses
import math
import re
import statistics
from collections.abc import Sequence

from kauldron_lite.comparison._reading import shared_length
from kauldron_lite.comparison._run import PICK, Row
from kauldron_lite.comparison._settings import Value

_MAX_TEXT = 48


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A value for each row, or None.

    Attributes:
        kind: For a metric, "final", "min" or "max".
        mode: Whether its "min" or "max" is best, if that is known.
        steps: Where each run had its value.
        deviations: If the values are means, the sample's standard deviation, and likewise `counts`.
    """

    title: str
    values: Sequence[Value | None]
    kind: str = ""
    mode: str | None = None
    best: float | None = None
    steps: Sequence[int | None] = ()
    deviations: Sequence[float | None] = ()
    counts: Sequence[int] = ()

    @property
    def header(self) -> str:
        """The title over several lines, so that the column is narrow."""
        lines = re.split(r"(?<=/)" if self.kind else r"(?<=\.)(?<!^cfg\.)", printable(self.title))
        return "\n".join([*lines, self.kind]).strip()

    def cells(self, rows: Sequence[Row]) -> list[list[tuple[str, str]]]:
        """Each cell as pieces of text with their styles."""
        cells = []
        for index, (row, text) in enumerate(zip(rows, self._texts(), strict=True)):
            is_best = self.best is not None and self.values[index] == self.best and not row.mark
            style = "bold" if is_best else "red" * (self.title == "status" and row.mark == "failed")
            cells.append([(text, style), (self._remark(index, row), "dim")])
        return cells

    def _remark(self, index: int, row: Row) -> str:
        """The deviation, with any count that is not the row's. Or any step that is not the last."""
        if self.counts:
            deviation, count = self.deviations[index], self.counts[index]
            is_usual = count in (0, sum(run.counts for run in row.runs))
            return ("" if deviation is None else f" ±{deviation:.2g}") + f" n={count}" * (
                not is_usual
            )
        step = self.steps[index] if self.steps else None
        return "" if step in (None, row.step) else f" @{step}"

    def _texts(self) -> list[str]:
        """The values in short. Of long texts, the part where they start to differ."""
        if self.kind:
            return [
                "" if x is None else f"{x:{'d' if type(x) is int else '.5g'}}" for x in self.values
            ]
        texts = [printable("" if value is None else value) for value in self.values]
        long = {text for text in texts if len(text) > _MAX_TEXT}
        start = max(0, shared_length(long) - 20) if len(long) > 1 else 0
        texts = [f"…{text[start:]}" if start and text in long else text for text in texts]
        return [text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…" for text in texts]


def result_column(
    rows: Sequence[Row], metric: str, kind: str, mode: str | None, *, as_means: bool
) -> Column:
    """A metric's final or best value in each row. Means leave out failed and pruned runs."""
    marks = [
        [
            run.curves[metric].marks[kind]
            for run in row.runs
            if metric in run.curves and kind in run.curves[metric].marks
            if run.counts or not as_means
        ]
        for row in rows
    ]
    samples = [[value for _, value in own] for own in marks]
    values = [(sum(x) / len(x) if as_means else x[0]) if x else None for x in samples]
    rivals = [x for x, row in zip(values, rows, strict=True) if is_finite(x) and not row.mark]
    best = PICK[mode](rivals) if mode and rivals and len(rows) > 1 else None  # type: ignore[type-var]
    column = Column(metric, values, kind, mode, best)
    if not as_means:
        return dataclasses.replace(column, steps=[own[0][0] if own else None for own in marks])
    deviations = [
        statistics.stdev(x) if x[1:] and all(map(is_finite, x)) else None for x in samples
    ]
    return dataclasses.replace(column, deviations=deviations, counts=list(map(len, samples)))


def is_finite(value: object) -> bool:
    """Whether it is a number, and neither NaN nor infinite."""
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def printable(value: object) -> str:
    r"""Text with its control characters spelled out.

    >>> print(printable("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
