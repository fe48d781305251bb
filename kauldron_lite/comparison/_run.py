"""One run as it was read, and the runs that share a row of the table."""

import collections
import dataclasses
import math
import operator
from collections.abc import Sequence

from etils import epath

from kauldron_lite.comparison._reading import read_metrics, read_recoveries, read_status
from kauldron_lite.comparison._settings import read_settings

Point = tuple[int, float]
"""A step and a value."""

MAX_POINTS = 300
PICK = {"min": min, "max": max}


class Curve:
    """The little that is kept of one run's values of one metric."""

    def __init__(self, points: list[Point]) -> None:
        self.marks = {"final": points[-1]}
        if finite := [point for point in points if math.isfinite(point[1])]:
            self.marks |= {k: pick(finite, key=operator.itemgetter(1)) for k, pick in PICK.items()}
        size = math.ceil(len(points) / MAX_POINTS)
        groups = (
            points[i : min(i + size, len(points) - 1)] for i in range(1, len(points) - 1, size)
        )
        means = [(x[len(x) // 2][0], sum(value / len(x) for _, value in x)) for x in groups]
        self.points = [points[0], *means, *points[1:][-1:]]


class RunRecord:
    """What a workdir held at the moment of reading.

    Attributes:
        finals: The last value of each metric.
    """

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
        self.finals = {metric: points[metric][-1][1] for metric in points}
        for metric, value in self.finals.items():
            is_diverged = metric.endswith("/losses/total") and not math.isfinite(value)
            if is_diverged and self.status in ("finished", "stopped", "pruned"):
                self.status, self.remark = "failed", f"It diverged: {metric} ended as {value}."

    @property
    def counts(self) -> bool:
        """Whether its values can be the best, or go into a mean."""
        return self.status not in ("failed", "pruned")


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One run, or those that differ only in what is averaged over."""

    name: str
    runs: Sequence[RunRecord]

    @property
    def status(self) -> str:
        """A word if all agree, or else as in "2 finished, 1 failed"."""
        found = collections.Counter(run.status for run in self.runs).most_common()
        return ", ".join(f"{n} {word}" for word, n in found) if found[1:] else found[0][0]

    @property
    def step(self) -> int | None:
        """The step that all runs that count have reached."""
        runs = [run for run in self.runs if run.counts] or self.runs
        return min((run.step for run in runs if run.step is not None), default=None)

    @property
    def mark(self) -> str:
        """Why it cannot be the best: "failed" or "pruned", if any run is. Otherwise empty."""
        return min((run.status for run in self.runs if not run.counts), default="")
