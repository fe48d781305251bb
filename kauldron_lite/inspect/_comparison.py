"""What there is to say about several runs: the columns of a table, notes on it, and curves."""

import collections
import dataclasses
import fnmatch
import math
import operator
from collections.abc import Iterator, Sequence

from etils import epath

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.inspect._runs import (
    find_runs,
    read_metrics,
    read_recoveries,
    read_status,
    shared_length,
)
from kauldron_lite.inspect._settings import Value, directions, read_settings

Point = tuple[int, float]
"""A step and a value."""

MAX_POINTS = 300
_MAX_TEXT = 48
_PICK = {"min": min, "max": max}
_NO_RESULTS = ("perf_stats", "schedules")


@dataclasses.dataclass(frozen=True)
class Column:
    """A value for each run, or None. A metric's is "final", "min" or "max", and has steps."""

    title: str
    values: Sequence[Value | None]
    kind: str = ""
    steps: Sequence[int | None] = ()
    best: float | None = None

    def texts(self) -> list[str]:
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


class Curve:
    """The little that is kept of one run's values of one metric."""

    def __init__(self, points: list[Point]) -> None:
        self.marks = {"final": points[-1]}
        if finite := [point for point in points if math.isfinite(point[1])]:
            self.marks |= {k: pick(finite, key=operator.itemgetter(1)) for k, pick in _PICK.items()}
        size = math.ceil(len(points) / MAX_POINTS)
        groups = (
            points[i : min(i + size, len(points) - 1)] for i in range(1, len(points) - 1, size)
        )
        means = [(x[len(x) // 2][0], sum(value / len(x) for _, value in x)) for x in groups]
        self.points = [points[0], *means, *points[1:][-1:]]


class Run:
    """What a workdir held at the moment of reading."""

    def __init__(self, name: str, workdir: epath.Path) -> None:
        self.name, self.workdir = name, workdir
        self.status, step, self.remark = read_status(workdir)
        self.settings, self.is_description = read_settings(workdir)
        self.recoveries = read_recoveries(workdir)
        points = collections.defaultdict(list)
        for row in read_metrics(workdir):
            at = int(row.pop("step"))
            step = max(step or 0, at)  # The status of a live or killed run lags behind its rows.
            for metric, value in row.items():
                points[metric].append((at, value))
        self.step, self.curves = step, {metric: Curve(points[metric]) for metric in points}


class Comparison:
    """The runs under `paths`. The other arguments are patterns for the names of metrics."""

    def __init__(
        self, paths: Sequence[str], shown: Sequence[str], low: Sequence[str], high: Sequence[str]
    ) -> None:
        self.runs = runs = [Run(name, workdir) for name, workdir in find_runs(paths).items()]
        logged = sorted({metric for run in runs for metric in run.curves}, key=_results_first)
        self.metrics = _matching("--metrics", shown, logged) or logged
        self._chosen = dict.fromkeys(_matching("--min", low, logged), "min")
        for metric in _matching("--max", high, logged):
            if self._chosen.setdefault(metric, "max") != "max":
                raise UserError(f"Both --min and --max match {metric!r}.")
        self.progress = [
            Column("status", [run.status for run in runs]),
            Column("step", [run.step for run in runs]),
        ]
        self.settings = list(self._differences())
        self.results = [column for metric in self.metrics for column in self._results(metric)]

    def notes(self) -> Iterator[str]:
        """What the table cannot say."""
        yield from (f"{run.name}: {run.remark}" for run in self.runs if run.remark)
        yield from (f"{run.name}: {line}" for run in self.runs for line in run.recoveries)
        if empty := [run.name for run in self.runs if not run.curves]:
            yield f"Nothing in a metrics.jsonl yet: {', '.join(empty)}."
        if described := [run.name for run in self.runs if run.is_description]:
            yield (
                "Built in Python, so some differences do not show, such as an optimizer's "
                f"settings: {', '.join(described)}."
            )
        if unknown := [x for x in self.metrics if not (self._mode(x) or _results_first(x)[0])]:
            yield f"No best without a direction. Give --min or --max for: {', '.join(unknown)}."

    def _differences(self) -> Iterator[Column]:
        for path in sorted({path for run in self.runs for path in run.settings}):
            # A description and a config have different paths, which is no difference of the runs.
            kinds = {run.is_description for run in self.runs if path in run.settings}
            peers = [run for run in self.runs if run.settings and run.is_description in kinds]
            if len({repr(run.settings.get(path)) for run in peers}) > 1:
                yield Column(f"cfg.{path}", [run.settings.get(path) for run in self.runs])

    def _mode(self, metric: str) -> str | None:
        """Whether "min" or "max" is best, if the user says so or all the evidence agrees."""
        runs = [run for run in self.runs if metric in run.curves]
        votes = {vote for run in runs for vote in directions(metric, run.settings)}
        return self._chosen.get(metric, votes.pop() if votes in ({"min"}, {"max"}) else None)

    def _results(self, metric: str) -> Iterator[Column]:
        mode = self._mode(metric)
        marks = [run.curves[metric].marks if metric in run.curves else {} for run in self.runs]
        for kind in filter(None, ("final", mode)):
            steps, values = zip(*(mark.get(kind, (None, None)) for mark in marks), strict=True)
            finite = [value for value in values if value is not None and math.isfinite(value)]
            best = _PICK[mode](finite) if mode and len(finite) > 1 else None
            yield Column(metric, values, kind, steps, best)


def printable(value: object) -> str:
    r"""Text with its control characters spelled out.

    >>> print(printable("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def _results_first(metric: str) -> tuple[bool, bool, str]:
    source, kind, *_ = metric.split("/")
    return kind in _NO_RESULTS, source == "train", metric


def _matching(flag: str, patterns: Sequence[str], names: list[str]) -> list[str]:
    found = []
    for pattern in patterns:
        matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise UserError(f"{flag}={pattern} matches no metric. {suggest(pattern, names)}")
        found += matches
    return list(dict.fromkeys(found))
