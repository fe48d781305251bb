"""From a config and its sweeps to the commands to run."""

import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence

from etils import epath

from kauldron_lite._aliases import ALIASES
from kauldron_lite._errors import UserError, located
from kauldron_lite._paths import as_workdir
from kauldron_lite.evals import inline
from kauldron_lite.konfig import ConfigDict, ConfigFile, FlagText
from kauldron_lite.launch._job import Job
from kauldron_lite.launch._sweep import Point, points_of
from kauldron_lite.train import Trainer

Resolve = Callable[[ConfigFile, str, Mapping[str, str]], Trainer]
"""Makes a trainer as the commands do: of a file, a point in JSON, and the text of overrides."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One workdir, the command that trains in it, and any command that evaluates beside that."""

    workdir: epath.Path
    job: Job
    train: list[str]
    watch: list[str] | None

    def __str__(self) -> str:
        lines = [str(self.workdir), f"  train: {shlex.join(self.train)}"]
        if self.watch:
            lines.append(f"  eval: {shlex.join(self.watch)}")
        if idle := self.job._without_effect:
            lines.append(f"  no effect: {', '.join(f'xm_job.{name}' for name in idle)}")
        return "\n".join(lines)


def plan(
    cfg: str, overrides: Mapping[str, str], sweeps: Sequence[str], resolve: Resolve
) -> list[Run]:
    """A run for each point. Each config is resolved, so that a mistake shows before any starts."""
    file, runs = ConfigFile(cfg), []
    for name, point in points_of(file, sweeps).items():
        if fixed := point.keys() & {"workdir", *overrides}:
            raise UserError(f"The sweep cannot set {min(fixed)}, which the launch itself sets.")
        values = {path: value for path, value in point.items() if not isinstance(value, FlagText)}
        texts = {**overrides, **{path: point[path] for path in point if path not in values}}
        with located(f"The point {name}") if sweeps else contextlib.nullcontext():
            trainer = resolve(file, _to_json(values), texts)
            if trainer.workdir is None:
                raise UserError("A launch needs a workdir.")
            if not isinstance(job := trainer.xm_job or Job(), Job):
                raise UserError(f"xm_job must be a kxm.Job(...), not {job!r}.")
        workdir = as_workdir(trainer.workdir)
        train = [sys.executable, "-m", "kauldron_lite.main", f"--cfg={cfg}"]
        train += ["--compat"] if ALIASES else []
        if sweeps:
            workdir /= name
            texts.pop("workdir", None)
            train.append(f"--sweep_point={_to_json(values | {'workdir': workdir})}")
        train += [f"--cfg.{path}={text}" for path, text in texts.items()]
        watched = ",".join(name for name in trainer.evals if name not in inline(trainer.evals))
        # The launch itself tells the watcher when the trainer has failed.
        watch = [*train, f"--eval_names={watched}", "--timeout=inf"]
        runs.append(
            Run(workdir, job, train, watch if watched and not trainer.setup.eval_only else None)
        )
    return runs


def _to_json(values: Point) -> str:
    text = ConfigDict(values).to_json(indent=None)
    if '{"__description__":' in text:
        raise UserError(
            "A sweep's values go to other processes, so they cannot be lambdas, arrays or classes "
            "of the config file. Let ConfigArgs choose those, and sweep '__args__.NAME'."
        )
    return text
