"""From a config and its sweeps to the commands to run."""

import contextlib
import copy
import dataclasses
import logging
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from kauldron_lite._aliases import ALIASES
from kauldron_lite._errors import UserError, located
from kauldron_lite._paths import as_workdir
from kauldron_lite.evals import Evaluator, inline
from kauldron_lite.konfig import ConfigDict, ConfigFile, FlagText
from kauldron_lite.launch._job import Job
from kauldron_lite.launch._sweep import Point, config_args, name_of, points_of, to_json
from kauldron_lite.train import Trainer

Resolve = Callable[[ConfigFile, str, Mapping[str, str]], Trainer]
"""Makes a trainer as the commands do: of a file, a point in JSON, and the text of overrides."""


class Recipe(NamedTuple):
    """The flags of `kauldron-lite train`: `--cfg`, `--sweep_point`, and each `--cfg.PATH`."""

    cfg: str
    point: str
    texts: dict[str, str]

    def flags(self) -> list[str]:
        """As a command has them."""
        flags = [f"--cfg={self.cfg}", *["--compat"] * bool(ALIASES)]
        flags += [f"--sweep_point={self.point}"] * (self.point != "{}")
        return flags + [f"--cfg.{path}={text}" for path, text in self.texts.items()]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One workdir, the command that trains in it, and any command that evaluates beside that.

    Attributes:
        point: Its values, if it is a point of a sweep. The other attributes are for those.
        recipe: What a worker makes its trainer of.
        config: The `config.json` that it will have.
        metrics: The names of its metrics, or of their folders where only running tells more.
        has_sequel: Whether anything follows its last step, which a launch must see to.
        has_sharding: Whether its config says how to use the devices.
    """

    workdir: epath.Path
    job: Job
    train: list[str]
    watch: list[str] | None
    _: dataclasses.KW_ONLY
    point: Point | None = None
    recipe: Any = None
    config: str = ""
    metrics: Sequence[str] = ()
    has_sequel: bool = False
    has_sharding: bool = False

    @property
    def env(self) -> dict[str, str]:
        """The variables of its processes."""
        return os.environ | {name: str(value) for name, value in self.job.env_vars.items()}

    def __str__(self) -> str:
        lines = [str(self.workdir), f"  train: {shlex.join(self.train)}"]
        if self.watch:
            lines.append(f"  eval: {shlex.join(self.watch)}")
        if idle := self.job._without_effect:
            lines.append(f"  no effect: {', '.join(f'xm_job.{name}' for name in idle)}")
        return "\n".join(lines)


class Planner:
    """Makes the run of a point. It resolves the config, so that a mistake shows at once."""

    def __init__(self, cfg: str, overrides: Mapping[str, str], resolve: Resolve) -> None:
        self.file = ConfigFile(cfg)
        self._cfg, self._overrides, self._resolve = cfg, overrides, resolve

    def __call__(self, point: Point | None) -> Run:
        """With None there is no sweep, and the run is that of `train`."""
        recipe = self.recipe(point or {})
        with contextlib.nullcontext() if point is None else located(f"The point {name_of(point)}"):
            trainer = self._resolve(self.file, recipe.point, recipe.texts)
            run = unstarted_run(trainer, point)
        if point is not None:
            recipe = self.recipe(point, workdir=run.workdir)
        train = [sys.executable, "-m", "kauldron_lite.main", *recipe.flags()]
        watched = ",".join(watched_evaluators(trainer))
        # The launch itself tells the watcher when the trainer has failed.
        watch = [*train, f"--eval_names={watched}", "--timeout=inf"] if watched else None
        return dataclasses.replace(run, train=train, watch=watch, recipe=recipe)

    def recipe(self, point: Point, workdir: epath.Path | None = None) -> Recipe:
        """The flags that train a point, by default in the workdir of the whole sweep."""
        if fixed := point.keys() & {"workdir", *self._overrides}:
            raise UserError(f"The sweep cannot set {min(fixed)}, which the launch itself sets.")
        values = {path: value for path, value in point.items() if not isinstance(value, FlagText)}
        texts = {**self._overrides, **{path: point[path] for path in point if path not in values}}
        if workdir is not None:
            texts.pop("workdir", None)
            values["workdir"] = workdir
        return Recipe(self._cfg, to_json(values), texts)


def plan(
    cfg: str, overrides: Mapping[str, str], sweeps: Sequence[str], resolve: Resolve
) -> list[Run]:
    """A run for each point."""
    planner = Planner(cfg, overrides, resolve)
    runs = list(map(planner, points_of(planner.file, sweeps) if sweeps else [None]))
    warn_of_equal_points(runs)
    return runs


def warn_of_equal_points(runs: Sequence[Run]) -> None:
    """A flag or a later value can replace what a sweep has set, or the config that holds it."""
    firsts: dict[str, str] = {}
    for run in runs:
        args, name = config_args(run.point or {}), run.workdir.name
        if (first := firsts.setdefault(f"{args}{run.config.replace(name, '')}", name)) != name:
            logging.getLogger(__name__).warning(
                "The points %s and %s have the same config. Does another value, such as a --cfg "
                "flag, replace what they set?",
                first,
                name,
            )
            return


def unstarted_run(trainer: Trainer, point: Point | None) -> Run:
    """All of a run but the way to start it. A point's `trainer` has the sweep's workdir."""
    if trainer.workdir is None:
        raise UserError("A launch needs a workdir.")
    if not isinstance(job := trainer.xm_job or Job(), Job):
        raise UserError(f"xm_job must be a kxm.Job(...), not {job!r}.")
    run = Run(as_workdir(trainer.workdir), job, [], None)
    if point is None:
        return run
    config = copy.deepcopy(trainer.raw_cfg or ConfigDict())
    config["workdir"] = workdir = run.workdir / name_of(point)
    return dataclasses.replace(
        run,
        workdir=workdir,
        point=point,
        config=config.to_json(),
        metrics=_metric_names(trainer),
        has_sequel=bool(trainer.exporter or trainer.setup.eval_only or watched_evaluators(trainer)),
        has_sharding="sharding" in config,
    )


def watched_evaluators(trainer: Trainer) -> list[str]:
    """Those that run beside training, and not in it."""
    inside = trainer.evals if trainer.setup.eval_only else inline(trainer.evals)
    return [name for name in trainer.evals if name not in inside]


def _metric_names(trainer: Trainer) -> list[str]:
    names = [f"train/{tag}" for tag in trainer.trainstep.aux.tags()]
    for name, evaluator in trainer.evals.items():
        is_plain = type(evaluator).evaluate is Evaluator.evaluate
        tags = evaluator.aux.tags() if isinstance(evaluator, Evaluator) and is_plain else [""]
        names += [f"{name}/{tag}" for tag in tags]
    return names
