"""A search: Optuna proposes each point from those before it, and stops poor ones early."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import math
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import tqdm

from kauldron_lite import konfig
from kauldron_lite._errors import UserError, import_extra, require_count, suggest
from kauldron_lite._paths import is_remote
from kauldron_lite.comparison import printable
from kauldron_lite.launch._plan import Run, warn_of_equal_points
from kauldron_lite.launch._points import Grid, Outcome, Pruner
from kauldron_lite.launch._ranges import Space
from kauldron_lite.launch._sweep import MAX_POINTS, Point

_log = logging.getLogger(__name__)
_UNFINISHED = ("pruned", "interrupted", "killed", "stalled", "failed")
_STUDY = "search"
_JOURNAL = "study.jsonl"
_RANDOM_TRIALS = 5  # Before the sampler learns from results.
_WHOLE_TRIALS = 3  # Before any is pruned.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Goal:
    """What a search is after, and how many points it may try in all its launches."""

    trials: int
    minimize: str | None = None
    maximize: str | None = None
    prune: bool = True

    def __post_init__(self) -> None:
        require_count("The number of trials", self.trials)
        if self.trials > MAX_POINTS:
            raise UserError(f"A search has up to {MAX_POINTS} trials, not {self.trials}.")
        if (self.minimize is None) == (self.maximize is None):
            raise UserError(
                "A search needs one metric, either to minimize or to maximize, such as "
                "eval/losses/total."
            )

    @property
    def metric(self) -> str:
        """Its full name."""
        return str(self.maximize if self.minimize is None else self.minimize)

    @property
    def direction(self) -> str:
        """As Optuna spells it."""
        return "maximize" if self.minimize is None else "minimize"


class Search(Grid):
    """Its `samples` are points at the ends of each range, so that a mistake shows at once.

    Attributes:
        folder: Holds the study, and a workdir for each point.
    """

    def __init__(self, planner: Callable[[Point], Run], space: Space, goal: Goal) -> None:
        if not space:
            raise UserError("A search needs a range, such as log(1e-4, 1) for 'aux.lr'.")
        # In a notebook without widgets it would warn about a bar that is not ours.
        with warnings.catch_warnings(action="ignore", category=tqdm.TqdmWarning):
            self._optuna = import_extra("optuna", extra="search")
        count = max(len(x.samples) for x in space.values())
        columns = (itertools.islice(itertools.cycle(x.samples), count) for x in space.values())
        points = (dict(zip(space, row, strict=True)) for row in zip(*columns, strict=True))
        super().__init__([planner(point) for point in points])
        warn_of_equal_points(self.samples)
        self.size, self.folder = goal.trials, self.samples[0].workdir.parent
        self._planner, self._space, self._goal = planner, space, goal
        self._trials: dict[Run, Any] = {}
        for run in self.samples:
            if not any(f"{goal.metric}/".startswith(f"{x.rstrip('/')}/") for x in run.metrics):
                raise self._no_metric(run.metrics)
        if is_remote(self.folder):
            raise UserError(f"A search keeps its study on a file system, not in {self.folder}.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the study for a block: a new one, or the one that the folder has."""
        log = self._optuna.logging
        with contextlib.ExitStack() as stack:
            stack.callback(log.set_verbosity, log.get_verbosity())
            log.set_verbosity(logging.WARNING)
            # Optuna's own lock would outlive a kill.
            lock = filelock.FileLock(
                os.fspath(self.folder / ".study_lock"), timeout=0, thread_local=False
            )
            try:
                stack.enter_context(lock)
                self._open(pathlib.Path(self.folder, _JOURNAL), lock)
            except filelock.Timeout:
                raise UserError(f"Another launch is searching in {self.folder}.") from None
            except (OSError, json.JSONDecodeError) as error:
                raise UserError(f"Cannot use {self.folder / _JOURNAL}: {error}") from None
            yield

    def __iter__(self) -> Iterator[Run]:
        """Each trial so far, of which any that a kill has cut short goes on. Then new ones."""
        study, storage = self._study, self._storage
        for number in range(self.size):
            # Seeded for each trial, a search makes the same choices however often it is resumed.
            study.sampler = self._optuna.samplers.TPESampler(
                seed=number, n_startup_trials=_RANDOM_TRIALS
            )
            if number >= len(trials := study.get_trials(deepcopy=False)):
                trial = study.ask()
            elif trials[number].state.is_finished():
                trial = trials[number]
            else:
                study_id = storage.get_study_id_from_name(_STUDY)
                trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
                trial = self._optuna.Trial(study, trial_id)
            point = {path: x.draw(trial, path) for path, x in self._space.items()}
            try:
                run = self._planner(point)
            except Exception as error:  # The ends of the ranges were fine, but this mix is not.
                _log.warning("Passing over %s. %s", point, error)
                self._tell(trial, "failed")
            else:
                self._trials[run] = trial
                yield run

    def is_settled(self, run: Run) -> bool:
        is_repeat = any(x.run.workdir == run.workdir for x in self.outcomes)
        return is_repeat or not self._is_open(self._trials[run]) or super().is_settled(run)

    def pruner(self, run: Run) -> Pruner | None:
        return Pruner(self._goal.metric, functools.partial(self._prunes, self._trials[run]))

    def conclude(self, outcome: Outcome) -> None:
        trial, value = self._trials.pop(outcome.run), outcome.finals.get(self._goal.metric)
        if outcome.status not in _UNFINISHED:
            if value is None:
                raise self._no_metric(outcome.finals)
            if not math.isfinite(value):
                outcome = dataclasses.replace(outcome, status="failed")
        super().conclude(outcome)
        if outcome.status != "interrupted":
            self._tell(trial, outcome.status, value)

    def ranked(self) -> list[Outcome]:
        """Each point once: the best first, then those that have not run to their end."""
        sign = 1 if self._goal.direction == "minimize" else -1

        def rank(outcome: Outcome) -> tuple[int, float]:
            value = sign * outcome.finals.get(self._goal.metric, math.nan)
            tier = _UNFINISHED.index(outcome.status) if outcome.status in _UNFINISHED else -1
            return tier, value if math.isfinite(value) else math.inf

        return sorted({x.run.workdir: x for x in self.outcomes}.values(), key=rank)

    def report(self) -> Outcome:
        """Prints the best point, and returns it."""
        if not (ranked := self.ranked()) or (best := ranked[0]).status in _UNFINISHED:
            raise UserError(f"No trial in {self.folder} has run to its end.")
        values = ", ".join(f"{path}={value}" for path, value in (best.run.point or {}).items())
        steps, metric = sum(x.step or 0 for x in ranked), self._goal.metric
        print(f"The best of {len(ranked)} point(s), which took {steps:,} steps in all:")
        print(printable(f"  {values}: {metric} {best.finals[metric]:.5g}, in {best.run.workdir}"))
        return best

    def _is_open(self, trial: Any) -> bool:
        return isinstance(trial, self._optuna.Trial)

    def _tell(self, trial: Any, status: str, value: float | None = None) -> None:
        if self._is_open(trial):
            trial.set_user_attr("status", status)
            # The sampler ignores a failed trial, so it would keep proposing rates that diverge.
            pruned = {"state": self._optuna.trial.TrialState.PRUNED}
            self._study.tell(trial, **pruned if status in _UNFINISHED else {"values": value})

    def _prunes(self, trial: Any, step: int, value: float) -> bool:
        earlier = self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
        if step < max(earlier, default=0):  # A resumed point repeats what it has already passed.
            return False
        if step not in earlier:
            trial.report(value, step)
        return self._goal.prune and trial.should_prune()

    def _open(self, journal: pathlib.Path, lock: Any) -> None:
        optuna, goal = self._optuna, self._goal
        if journal.exists():  # A last line that was cut short would spoil the next.
            os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        backend = optuna.storages.journal.JournalFileBackend(str(journal), lock_obj=lock)
        self._storage = optuna.storages.JournalStorage(backend)
        config = konfig.ConfigDict.from_json(self.samples[0].config)
        del config["workdir"]  # The folder may be moved.
        ranges = {path: str(x) for path, x in self._space.items()}
        terms = konfig.ConfigDict({goal.direction: goal.metric, "ranges": ranges}).to_json()
        given = {"terms": terms, "config": config.to_json()}
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=_STUDY,
            direction=goal.direction,
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_WHOLE_TRIALS),
            load_if_exists=True,
        )
        saved = self._study.user_attrs.get("search", given)
        changes = [x for part in given for x in konfig.differences(saved[part], given[part])]
        states = {trial.state.name for trial in self._study.trials}
        if changes and "COMPLETE" in states:
            lines = "".join(f"\n  {key}: {old} -> {new}" for key, old, new in changes)
            raise UserError(
                f"{self.folder} holds another search, whose trials would not compare. "
                f"Choose another workdir, or undo this:{lines}"
            )
        if changes or (states == {"PRUNED"} and len(self._study.trials) >= self.size):
            journal.unlink()  # It has no result, as after a mistake that has now been mended.
            self._open(journal, lock)
        elif not self._study.user_attrs:
            self._study.set_user_attr("search", given)
        self.size = max(self.size, len(self._study.trials))

    def _no_metric(self, names: Any) -> UserError:
        metric = self._goal.metric
        return UserError(f"The run has no metric {metric!r}. {suggest(metric, names)}")
