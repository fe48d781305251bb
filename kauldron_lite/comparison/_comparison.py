"""What there is to say about several runs: the rows and columns of a table, and notes on it."""

import collections
import copy
import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any, Self

from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite.comparison._columns import Column, is_finite, result_column
from kauldron_lite.comparison._reading import find_runs
from kauldron_lite.comparison._run import Row, RunRecord
from kauldron_lite.comparison._settings import directions

_NO_RESULTS = ("perf_stats", "schedules")


class Comparison:
    """The runs under `paths`, as a table.

    Args:
        paths: Workdirs, or folders of them.
        shown: Patterns for the metrics to show. By default all.
        low: Patterns for the metrics of which less is better, and likewise `high`.
        sort: The metric to put the rows in order by, with ":best" for its best value.
        top: How many rows to keep.
        over: The paths in the config to average over.

    Attributes:
        lead: The column that the rows are sorted by, or else the one that matters most.
        repeats: For each setting whose values repeat those of one with a shorter path, that path.
    """

    def __init__(
        self,
        paths: Sequence[str],
        shown: Sequence[str] = (),
        low: Sequence[str] = (),
        high: Sequence[str] = (),
        *,
        sort: str | None = None,
        top: int | None = None,
        over: Sequence[str] = (),
    ) -> None:
        if top is not None:
            require_count("--top", top)
        self.runs = runs = [RunRecord(name, path) for name, path in find_runs(paths).items()]
        logged = sorted({metric for run in runs for metric in run.curves}, key=_results_first)
        self.metrics, self.has_chosen = _matching("--metrics", shown, logged) or logged, bool(shown)
        self._chosen = dict.fromkeys(_matching("--min", low, logged), "min")
        for metric in _matching("--max", high, logged):
            if self._chosen.setdefault(metric, "max") != "max":
                raise UserError(f"Both --min and --max match {metric!r}.")
        self._lead: tuple[str, str] | None = None
        self._lead = self._sort_key(sort, logged) if sort else self._default_key()
        if self._lead and self._lead[0] not in self.metrics:
            self.metrics.insert(0, self._lead[0])
        self._top, self._is_sorted = top, bool(sort or top)
        if top and not (self._lead and self._mode(self._lead[0])):
            raise UserError(
                "--top needs a metric with a direction. Give --sort, and --min or --max."
            )
        self.differing, self.repeats = list(self._differences()), dict[str, str]()
        firsts: dict[str, str] = {}
        for path in sorted(self.differing, key=len):
            values = repr([run.settings.get(path) for run in runs])
            if (first := firsts.setdefault(values, path)) != path:
                self.repeats[path] = first
        self._lay_out(over)

    def averaged_over(self, paths: Sequence[str]) -> Self:
        """The same runs, with a row for all that differ only in `paths`."""
        other = copy.copy(self)
        other._lay_out(paths)
        return other

    @property
    def distinct_settings(self) -> list[Column]:
        """The settings, less those that only repeat another."""
        return [x for x in self.settings if x.title.removeprefix("cfg.") not in self.repeats]

    @property
    def by_interest(self) -> list[str]:
        """The lead, and then the metrics as they were asked for or as they are likely to matter."""
        metrics = self.metrics if self.has_chosen else sorted(self.metrics, key=_by_interest)
        return sorted(metrics, key=lambda x: not (self._lead and x == self._lead[0]))

    def notes(self) -> Iterator[str]:
        """What the table cannot say."""
        runs = [run for row in self.rows for run in row.runs]
        for remark in dict.fromkeys(run.remark for run in runs if run.remark):
            first, *more = (run.name for run in runs if run.remark == remark)
            yield f"{first}{f' and {len(more)} more' if more else ''}: {remark}"
        yield from (f"{run.name}: {line}" for run in runs for line in run.recoveries)
        if empty := [run.name for run in runs if not run.curves]:
            yield f"Nothing in a metrics.jsonl yet: {', '.join(empty)}."
        if described := [run.name for run in runs if run.is_description]:
            yield (
                "Built in Python, so some differences do not show, such as an optimizer's "
                f"settings: {', '.join(described)}."
            )
        if unknown := [x for x in self.metrics if not (self._mode(x) or _results_first(x)[0])]:
            yield f"No best without a direction. Give --min or --max for: {', '.join(unknown)}."
        for first in dict.fromkeys(self.repeats.values()):
            others = ", ".join(f"cfg.{x}" for x in self.repeats if self.repeats[x] == first)
            yield f"The same as cfg.{first} in every run: {others}."

    def summary(self) -> str:
        """How many runs there are and how they have ended, and what the rows are."""
        words = [f"{len(self.runs)} run(s): {Row('', self.runs).status}."]
        if self.over:
            words.append(f"Each row is the mean ± standard deviation over {', '.join(self.over)}.")
        if self._is_sorted and self.lead:
            which = f"The top {len(self.rows)}" if self._top else "Sorted"
            words.append(f"{which} by {self.lead.kind} {self.lead.title}.")
        if self.lead and (best := self._best_row(self.lead)):
            place = best.name if self.over else best.runs[0].workdir
            words.append(f"The best{'' if self._is_sorted else ' ' + self.lead.title} is {place}")
        return " ".join(words)

    def _best_row(self, lead: Column) -> Row | None:
        """With `--top=1` it has no rival in the table."""
        score = lead.values[0] if self._top == 1 else lead.best
        pairs = zip(self.rows, lead.values, strict=True)
        return next((row for row, x in pairs if is_finite(x) and x == score and not row.mark), None)

    def _lay_out(self, over: Sequence[str]) -> None:
        self.over = [path.removeprefix("cfg.") for path in over]
        known = {path for run in self.runs for path in run.settings} | {"seed"}
        for path in self.over:
            if not any(_is_within(x, path) for x in known):
                hint = suggest(path, self.differing or known)
                raise UserError(f"--over={path}: no run's config has that. {hint}")
        gone = {self.repeats.get(x, x) for x in known for path in self.over if _is_within(x, path)}
        paths = [x for x in self.differing if self.repeats.get(x, x) not in gone]
        rows = self._groups(paths) if over else [Row(run.name, [run]) for run in self.runs]
        self.rows = rows = (self._in_order(rows) if self._is_sorted else rows)[: self._top]
        self.progress = [
            Column("status", [row.status for row in rows]),
            Column("step", [row.step for row in rows]),
        ]
        if over:
            self.progress.append(Column("n", [sum(x.counts for x in row.runs) for row in rows]))
        self.settings = [
            Column(f"cfg.{path}", [row.runs[0].settings.get(path) for row in rows])
            for path in paths
        ]
        self.results = [
            result_column(rows, metric, kind, mode, as_means=bool(over))
            for metric in self.metrics
            for mode in [self._mode(metric)]
            for kind in filter(None, ("final", mode))
        ]
        self.lead = next((x for x in self.results if (x.title, x.kind) == self._lead), None)

    def _groups(self, paths: Sequence[str]) -> list[Row]:
        groups = collections.defaultdict(list)
        for run in self.runs:
            values = [(x, run.settings.get(x)) for x in paths if x not in self.repeats]
            name = ",".join(f"{path}={value}" for path, value in values if value is not None)
            is_alone = not run.settings  # Nothing says which runs it is like.
            groups[run.name if is_alone else name or "default", run.is_description].append(run)
        return [Row(name, runs) for (name, _), runs in groups.items()]

    def _in_order(self, rows: list[Row]) -> list[Row]:
        """The best first. Pruned rows follow the sound ones, and failed ones come last."""
        assert self._lead
        mode = self._mode(self._lead[0])
        values = result_column(rows, *self._lead, mode, as_means=bool(self.over)).values

        def rank(pair: tuple[Row, Any]) -> tuple[Any, ...]:
            row, value = pair
            score = (value if mode == "min" else -value) if is_finite(value) else 0
            return row.mark == "failed", not is_finite(value), bool(row.mark), score

        return [row for row, _ in sorted(zip(rows, values, strict=True), key=rank)]

    def _sort_key(self, sort: str, logged: list[str]) -> tuple[str, str]:
        metric, *others = _matching("--sort", [sort.removesuffix(":best")], logged)
        if others:
            raise UserError(f"--sort={sort} matches several: {', '.join([metric, *others])}.")
        if not (mode := self._mode(metric)):
            raise UserError(f"Is lower or higher better? Add --min={metric} or --max={metric}.")
        return metric, mode if sort.endswith(":best") else "final"

    def _default_key(self) -> tuple[str, str] | None:
        ranked = sorted(self.by_interest, key=lambda x: (x not in self._chosen, not self._mode(x)))
        return (ranked[0], "final") if ranked else None

    def _differences(self) -> Iterator[str]:
        for path in sorted({path for run in self.runs for path in run.settings}):
            # A description and a config have different paths, which is no difference of the runs.
            kinds = {run.is_description for run in self.runs if path in run.settings}
            peers = [run for run in self.runs if run.settings and run.is_description in kinds]
            if len({repr(run.settings.get(path)) for run in peers}) > 1:
                yield path

    def _mode(self, metric: str) -> str | None:
        """Whether "min" or "max" is best, if the user says so or all the evidence agrees."""
        runs = [run for run in self.runs if metric in run.curves]
        votes = {vote for run in runs for vote in directions(metric, run.settings)}
        return self._chosen.get(metric, votes.pop() if votes in ({"min"}, {"max"}) else None)


def _is_within(path: str, parent: str) -> bool:
    return path == parent or path.startswith((f"{parent}.", f"{parent}["))


def _results_first(metric: str) -> tuple[bool, bool, str]:
    source, kind, *_ = metric.split("/")
    return kind in _NO_RESULTS, source == "train", metric


def _by_interest(metric: str) -> tuple[bool, ...]:
    """Evaluations before training, and the parts of a loss after its total and the metrics."""
    return *_results_first(metric)[:2], "/losses/" in metric and not metric.endswith("/total")


def _matching(flag: str, patterns: Sequence[str], names: list[str]) -> list[str]:
    found = []
    for pattern in patterns:
        matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise UserError(f"{flag}={pattern} matches no metric. {suggest(pattern, names)}")
        found += matches
    return list(dict.fromkeys(found))
