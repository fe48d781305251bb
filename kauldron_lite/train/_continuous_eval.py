"""Continuous evaluation: a job that evaluates a run's checkpoints as they appear."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kauldron_lite._errors import UserError, located, suggest
from kauldron_lite._paths import is_remote
from kauldron_lite.checkpoints import Checkpointer, DamagedCheckpointError, MissingCheckpointError
from kauldron_lite.evals import (
    EvaluatorBase,
    Standalone,
    StandaloneLastCheckpoint,
    check_evaluators,
    need_optimizer,
    scalars_of,
)
from kauldron_lite.loop import Progress, Workdir, report_evaluation, runs_here
from kauldron_lite.sharding import all_reduce_max, exchange_bytes, is_primary
from kauldron_lite.state import TrainState
from kauldron_lite.train._classes import check_evaluated_classes
from kauldron_lite.train._experiment import Experiment

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_REMOTE_POLL_SECONDS = 10
_NO_STEP = -1


def choose_evaluators(trainer: Experiment, names: Any) -> dict[str, EvaluatorBase]:
    """The evaluators that an evaluation job runs: those named, or with None all standalone ones."""
    evals = trainer.evals
    allowed = [n for n in evals if trainer.setup.eval_only or isinstance(evals[n].run, Standalone)]
    names = allowed if names is None else [names] if isinstance(names, str) else list(names)
    advice = "run=kd.evals.StandaloneEveryCheckpoint() or kd.evals.StandaloneLastCheckpoint()"
    if not names:
        raise UserError(
            f"There is no evaluator to run. An evaluation job takes those with {advice}."
        )
    for name in names:
        if name not in evals:
            raise UserError(f"There is no evaluator {name!r}. {suggest(name, evals)}")
        if name not in allowed:
            raise UserError(
                f"evals.{name} runs inside training. For an evaluation job, set {advice}."
            )
    return {name: evals[name] for name in names}


class _Task:
    """An evaluator and the last step that it has done, which its folder keeps for a restart."""

    def __init__(self, evaluator: EvaluatorBase, workdir: Any) -> None:
        self.evaluator, self.done, self._starts_seen = evaluator, _NO_STEP, 0
        self._folder = Workdir(workdir and workdir / evaluator.name)
        self._only_last = isinstance(evaluator.run, StandaloneLastCheckpoint)

    @contextlib.contextmanager
    def started(self, starts: Sequence[int]) -> Iterator[None]:
        """Holds the folder, and drops whatever a killed job wrote past its last whole step."""
        writer = self.evaluator.writer
        self._folder.lock()
        try:
            is_known = bool(record := self._folder.read_json("evaluated.json"))
            record = record or {"step": writer.last_step()}
            self._starts_seen = record.get("starts", 0) if is_known else len(starts)
            self._note_done(_NO_STEP if record["step"] is None else record["step"])
            self.follow(starts)
            if self.done != _NO_STEP:
                _log.info("%s is already done up to step %d.", self.evaluator.name, self.done)
            writer.rewind(self.done)
            with contextlib.closing(writer):
                yield
        finally:
            self._folder.unlock()

    def follow(self, starts: Sequence[int]) -> None:
        """Drops its results past any step that training has gone back to since the last look."""
        step = min([self.done, *starts[self._starts_seen :]])
        self._starts_seen, is_void = len(starts), step < self.done
        self._note_done(step)
        if is_void:
            _log.info("Training was rewound, so %s drops its later results.", self.evaluator.name)
            self.evaluator.writer.rewind(step)

    def wants(self, step: int, last_step: int) -> bool:
        return step > self.done and (step == last_step or not self._only_last)

    def evaluate(self, state: TrainState, step: int, saved_steps: Sequence[int]) -> Any:
        name = self.evaluator.name
        missed = ", ".join(str(other) for other in saved_steps if self.done < other < step)
        if missed and not self._only_last:
            _log.warning("%s missed step %s: deleted before it could be read.", name, missed)
        with located(f"evals.{name}"):
            result = self.evaluator.evaluate(state, step)
        self.evaluator.writer.flush()
        self._note_done(step)
        report_evaluation(name, step, scalars_of(result))
        return result

    def _note_done(self, step: int) -> None:
        starts = {"starts": self._starts_seen} if self._starts_seen else {}
        self._folder.write("evaluated.json", json.dumps({"step": step} | starts))
        self.done = step


def drop_void_results(trainer: Experiment) -> None:
    """Cuts the standalone evaluators' results back after a rewind. A running job does its own."""
    for evaluator in trainer.evals.values():
        if isinstance(evaluator.run, Standalone) and (trainer.workdir / evaluator.name).exists():
            task = _Task(evaluator, trainer.workdir)
            with contextlib.suppress(UserError), task.started(Workdir(trainer.workdir).starts()):
                pass


class ContinuousEvaluator:
    """Evaluates the checkpoints of the run in `source`. It writes only to evaluators' folders."""

    def __init__(
        self, trainer: Experiment, evaluators: Mapping[str, EvaluatorBase], source: Any
    ) -> None:
        is_own_run = not trainer.setup.eval_only
        self._checkpoints = trainer.checkpointer if is_own_run else Checkpointer(workdir=source)
        if source is None or self._checkpoints.path(0) is None:
            raise UserError("Continuous evaluation needs a workdir, and checkpoints to watch.")
        self._specs = specs = trainer.state_specs
        check_evaluated_classes(trainer, evaluators)
        check_evaluators(evaluators, specs)
        if not need_optimizer(evaluators, specs):
            self._specs = specs.replace(opt_state=None)
        self._run = Workdir(source)
        self._poll_seconds = _REMOTE_POLL_SECONDS if is_remote(source) else _POLL_SECONDS
        self._tasks = {name: _Task(x, trainer.workdir) for name, x in evaluators.items()}
        self._unreadable: set[int] = set()
        self._starts: list[int] = []
        self._last_sign: Any = None
        self._last_sign_time = 0.0

    def run(self, timeout: float | None) -> dict[str, Any]:
        """Returns each evaluator's last result, once training has ended."""
        results: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            _log.info("Watching %s for %s.", self._run.path, ", ".join(self._tasks))
            for task in self._tasks.values():
                stack.enter_context(task.started(self._read_starts()))
            while True:
                step, last_step, has_ended, is_silent = self._look(timeout)
                if step != _NO_STEP:
                    results |= self._evaluate(step, last_step)
                elif has_ended:
                    break
                elif is_silent:
                    raise UserError(self._last_words(timeout))
                else:
                    time.sleep(self._poll_seconds)
        if last_step == _NO_STEP:
            raise UserError(f"The run in {self._run.path} has ended without a checkpoint.")
        for name, task in self._tasks.items():
            if task.done > last_step:
                raise UserError(
                    f"The run ended at step {last_step}, so the results of {name!r} up to step "
                    f"{task.done} are another run's. Move its folder away, and start again."
                )
        _log.info("Training has ended, and its last checkpoint is evaluated.")
        return results

    def _look(self, timeout: float | None) -> list[int]:
        """The step that is due, the run's last step, and whether it has ended or gone silent."""
        has_ended = self._run.is_complete  # Read first: it is set only after the last save.
        if (starts := self._read_starts()) != self._starts:
            self._starts, self._unreadable = starts, set()
            for task in self._tasks.values():
                task.follow(starts)
        status, steps = self._run.status(), self._checkpoints.all_steps
        if (status, steps) != self._last_sign or runs_here(status):
            self._last_sign, self._last_sign_time = (status, steps), time.monotonic()
        is_silent = timeout is not None and time.monotonic() - self._last_sign_time > timeout
        last_step = steps[-1] if has_ended and steps else _NO_STEP
        readable = (step for step in steps if step == last_step or step not in self._unreadable)
        due = (s for s in readable if any(t.wants(s, last_step) for t in self._tasks.values()))
        view = [next(due, _NO_STEP), last_step, has_ended, is_silent]
        return all_reduce_max(
            view if is_primary() else [_NO_STEP] * len(view)
        )  # The first process decides.

    def _read_starts(self) -> list[int]:
        return json.loads(exchange_bytes(json.dumps(self._run.starts()).encode())[0])

    def _evaluate(self, step: int, last_step: int) -> dict[str, Any]:
        saved_steps: Sequence[int] = ()
        with contextlib.suppress(UserError):  # `restore` then says why, on every process alike.
            saved_steps = Progress.from_json(
                step, self._checkpoints.read_progress(step)
            ).saved_steps
        try:
            state = self._checkpoints.restore(self._specs, step=step, donate=False)
        except (MissingCheckpointError, DamagedCheckpointError) as error:
            if step == last_step:
                raise
            if isinstance(error, DamagedCheckpointError):
                _log.warning("%s It is left out.", error)
            self._unreadable.add(step)
            return {}
        due = {name: task for name, task in self._tasks.items() if task.wants(step, last_step)}
        return {name: task.evaluate(state, step, saved_steps) for name, task in due.items()}

    def _last_words(self, timeout: float | None) -> str:
        status = self._run.status()
        fate = (
            f"was last {status['state']!r} at step {status['step']}" if status else "never started"
        )
        return (
            f"The trainer of {self._run.path} {fate}, and has sent no heartbeat for "
            f"{timeout:g} seconds. Start this job again to resume."
        )
