"""Sweeps and searches in this process, for scripts and notebooks."""

import copy
import dataclasses
import functools
import os
import traceback
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any

from kauldron_lite import konfig
from kauldron_lite._errors import UserError, brief, import_extra, located, require_kind
from kauldron_lite.callbacks import Callback
from kauldron_lite.launch._plan import Run, unstarted_run, warn_of_equal_points, watched_evaluators
from kauldron_lite.launch._points import Grid, Outcome, Pruner, Queue
from kauldron_lite.launch._progress import Progress
from kauldron_lite.launch._ranges import read_range
from kauldron_lite.launch._search import Goal, Search
from kauldron_lite.launch._sweep import Point, combinations, name_of, to_json
from kauldron_lite.launch._training import describe, training_in_turn
from kauldron_lite.train import Trainer

if TYPE_CHECKING:
    from pandas import DataFrame


def sweep(
    cfg: konfig.ConfigDict | str | os.PathLike[str],
    values: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    *,
    workdir: str | os.PathLike[str] | None = None,
) -> "DataFrame":
    """Trains a config once for each combination of values, and returns the results as a table.

    The points train in this process, one after another, each in a folder of its own. A second
    call only reads those that are finished. It needs the extra `notebook`.

    Args:
        cfg: A config that is not yet resolved, which stays as it is, or `FILE.py[:ARGS]`.
        values: The values for each path, as in `{"aux.lr": [0.1, 0.01], "seed": range(3)}`, of
            which every combination is trained. Or a list of points, each a dict by path.
        workdir: The sweep's folder. `None` takes the config's, or for a file `runs/<its name>`.

    Returns:
        One row for each point: its values, `status`, `step`, each final metric, and `workdir`.
        The metrics of a point that has failed are NaN.
    """
    import_extra("pandas", extra="notebook")
    planner = _Planner(cfg, workdir)
    if isinstance(values, Mapping):
        axes = [[{path: x} for x in _items(path, given)] for path, given in values.items()]
    else:
        axes = [_items("The points", values, are_points=True)]
    grid = Grid([planner(point) for point in combinations(axes)])
    warn_of_equal_points(grid.samples)
    _train_all(grid)
    by_run = {outcome.run: outcome for outcome in grid.outcomes}
    return _table([by_run[run] for run in grid.samples])


def search(
    cfg: konfig.ConfigDict | str | os.PathLike[str],
    ranges: Mapping[str, str | Iterable[Any]],
    *,
    trials: int,
    minimize: str | None = None,
    maximize: str | None = None,
    prune: bool = True,
    workdir: str | os.PathLike[str] | None = None,
) -> "DataFrame":
    """Looks for the values that give the best metric, with Optuna choosing the points.

    The points train as those of `sweep` do, and the same call, made again, resumes. It needs
    the extras `notebook` and `search`.

    Args:
        cfg: A config that is not yet resolved, or `FILE.py[:ARGS]`.
        ranges: For each path a list of choices, or "uniform(0, 0.5)", "log(1e-4, 1)", "int(1, 8)"
            or "logint(16, 1024)".
        trials: How many points to try, over all calls.
        minimize: The metric whose final value decides, such as "eval/losses/total".
        maximize: In place of `minimize`, a metric of which more is better.
        prune: Whether to stop a point whose evaluations are worse than the median.
        workdir: The search's folder. `None` takes the config's, or for a file `runs/<its name>`.

    Returns:
        The table of `sweep`, with the best point first.
    """
    import_extra("pandas", extra="notebook")
    require_kind("ranges", ranges, Mapping, "a dict such as {'aux.lr': 'log(1e-4, 1)'}")
    goal = Goal(trials=trials, minimize=minimize, maximize=maximize, prune=prune)
    space = {path: read_range(path, _range_or_choices(path, x)) for path, x in ranges.items()}
    found = Search(_Planner(cfg, workdir), space, goal)
    with found.opened():
        _train_all(found)
    found.report()
    return _table(found.ranked())


class _Planner:
    def __init__(self, cfg: Any, workdir: Any) -> None:
        kinds = konfig.ConfigDict | str | os.PathLike
        require_kind(
            "cfg", cfg, kinds, "a config that is not yet resolved, or the path of its file"
        )
        self._cfg = os.fspath(cfg) if isinstance(cfg, os.PathLike) else copy.deepcopy(cfg)
        self._workdir = workdir

    def __call__(self, point: Point) -> Run:
        if "workdir" in point:
            raise UserError("The sweep cannot set workdir. Each point gets a folder in it.")
        with located(f"The point {name_of(point)}"):
            run = unstarted_run(self._trainer(point, self._workdir), point)
        return dataclasses.replace(run, recipe=functools.partial(self._trainer, point, run.workdir))

    def _trainer(self, point: Point, workdir: Any) -> Trainer:
        # A file is read afresh, so that no point finds what another has done to its globals.
        if isinstance(self._cfg, str):
            cfg = (file := konfig.ConfigFile(self._cfg)).build(copy.deepcopy(point))
            workdir = workdir or cfg.get("workdir") or f"runs/{file.path.stem}"
        else:
            konfig.apply_overrides(cfg := copy.deepcopy(self._cfg), copy.deepcopy(point))
            if "callbacks" in cfg:  # A real one would take its progress from point to point.
                for name in list(cfg.callbacks):
                    if isinstance(callback := cfg.callbacks[name], Callback):
                        cfg.callbacks[name] = copy.deepcopy(callback)
        if workdir is not None:
            cfg["workdir"] = workdir
        trainer = konfig.resolve(cfg)
        require_kind("The config", trainer, Trainer, "a kd.train.Trainer(...)")
        return trainer


def _range_or_choices(path: str, given: Any) -> str | list[Any]:
    match given:
        case str():
            return given
        case tuple((int() | float() as low, int() | float() as high)):
            raise UserError(
                f"{path}={given} could be a range or two choices. Write the text "
                f"'uniform({low}, {high})' or 'log({low}, {high})', or the list [{low}, {high}]."
            )
    # A set of strings has another order in each process, and a resumed study would refuse that.
    return _items(path, sorted(given, key=repr) if isinstance(given, Set) else given)


def _items(place: str, given: Any, *, are_points: bool = False) -> list[Any]:
    """Values as JSON gives them back, so that a point has the same name in every process."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UserError(f"{place} must be given a list, not {brief(given)}.")
    points = combinations([given if are_points else ({place: x} for x in given)])
    loaded = [konfig.ConfigDict.from_json(to_json(point)) for point in points]
    return [{path: x[path] for path in x} if are_points else x[place] for x in loaded]


def _train_all(grid: Grid) -> None:
    def train(run: Run, pruner: Pruner | None) -> str | None:
        try:
            train_here(run.recipe, run.point or {}, pruner)
            if run.has_sequel and watched_evaluators(trainer := run.recipe()):
                trainer.continuous_eval(timeout=0)
        except Exception as error:
            if not isinstance(error, UserError):
                traceback.print_exc()
            return describe(error)
        return None

    progress = Progress(grid.size, are_points_quiet=True)
    with progress.shown(), training_in_turn(quiet=True) as train_here:
        Queue(grid, progress, signals=[]).work(train)
    progress.say(progress.summary())


def _table(outcomes: list[Outcome]) -> "DataFrame":
    from kauldron_lite._dataframe import Table

    def value(x: Any) -> Any:
        if isinstance(x, konfig.FlagText):  # A number that a search has drawn.
            return int(x) if x.lstrip("-").isdecimal() else float(x)
        return x if isinstance(x, str | int | float | None) else repr(x)

    rows = [
        {path: value(x) for path, x in (outcome.run.point or {}).items()}
        | {"status": outcome.status, "step": outcome.step}
        for outcome in outcomes
    ]
    names = {name for x in outcomes for name in x.finals}
    names = {name for name in names if name.split("/")[1] not in ("perf_stats", "schedules")}
    for row, outcome in zip(rows, outcomes, strict=True):
        finals = {} if outcome.status == "failed" else outcome.finals
        for name in sorted(names, key=lambda name: (name.startswith("train/"), name)):
            row[name] = finals.get(name, float("nan"))
        row["workdir"] = str(outcome.run.workdir)
    return Table(rows)
