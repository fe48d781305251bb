"""Sees each point of a sweep to its end, once, whoever else is working on the sweep."""

import collections
import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import filelock

from kauldron_lite import konfig
from kauldron_lite._errors import UserError
from kauldron_lite._paths import is_remote
from kauldron_lite.comparison import RunRecord
from kauldron_lite.launch._plan import Run
from kauldron_lite.launch._progress import Progress
from kauldron_lite.loop import Workdir

_POLL_SECONDS = 0.05


class Pruner(NamedTuple):
    """After each evaluation, `prunes(step, value)` says whether the point is to stop."""

    metric: str
    prunes: Callable[[int, float], bool]


Train = Callable[[Run, Pruner | None], str | None]
"""Trains a point. If that fails, it says why."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a point has ended: its status as `compare` gives it, and each final metric."""

    run: Run
    status: str
    remark: str = ""
    step: int | None = None
    finals: dict[str, float] = dataclasses.field(default_factory=dict)


class Grid:
    """Points that are all known at the start. A search overrides the methods."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.samples, self.size = runs, len(runs)
        self.outcomes: list[Outcome] = []

    def __iter__(self) -> Iterator[Run]:
        return iter(self.samples)

    def is_settled(self, run: Run) -> bool:
        """Whether this point only has to be read."""
        return is_finished(run)

    def pruner(self, run: Run) -> Pruner | None:
        """What may stop this point early."""
        return None

    def conclude(self, outcome: Outcome) -> None:
        """Takes note of a point's end."""
        self.outcomes.append(outcome)


class Queue:
    """Hands the points out to the threads that call `work`, until `signals` has any."""

    def __init__(self, grid: Grid, progress: Progress, signals: list[int]) -> None:
        self._grid, self._progress, self._signals = grid, progress, signals
        self._fresh, self._held_by_others = iter(grid), collections.deque[tuple[Run, float]]()
        self._lock, self._is_broken = threading.Lock(), False

    def work(self, train: Train) -> None:
        """Trains point after point. Those that another process holds are left for last."""
        try:
            while not (self._signals or self._is_broken):
                with self._lock:
                    run, since = next(self._fresh, None), None
                    if run is None and self._held_by_others:
                        run, since = self._held_by_others.popleft()
                if run is None:
                    return
                if since:
                    time.sleep(_POLL_SECONDS)
                self._attempt(run, train, since)
        except BaseException:
            self._is_broken = True
            raise

    def _attempt(self, run: Run, train: Train, held_since: float | None) -> None:
        with _claim(run) as is_mine:
            if not is_mine:
                if not held_since:
                    self._progress.say(f"{run.workdir} is being trained by another process.")
                self._held_by_others.append((run, held_since or time.time()))
                return
            if is_old := self._grid.is_settled(run) or _has_failed_since(run, self._progress.began):
                outcome = _read_outcome(run)
            else:
                outcome = self._train(run, train)
        if not self._signals:
            with self._lock:
                self._grid.conclude(outcome)
                self._progress.end(outcome.run, outcome.status, outcome.remark, is_old=is_old)

    def _train(self, run: Run, train: Train) -> Outcome:
        began, pruner = time.time(), self._grid.pruner(run)
        old_end = run.point is not None and _end_of(run)
        self._progress.begin(run)
        if pruner:
            pruner = pruner._replace(prunes=functools.partial(self._locked, pruner.prunes))
        if not (error := train(run, pruner)):
            if old_end and old_end == _end_of(run) and _has_changed(run):
                self._progress.say(
                    f"Warning: {run.workdir} had finished with another config, and its results "
                    "are still those. To train it from scratch, choose another workdir."
                )
            return _read_outcome(run)
        if run.point is not None and not self._signals:
            _record_failure(run, error, began)
        return dataclasses.replace(_read_outcome(run), status="failed", remark=error)

    def _locked(self, prunes: Callable[[int, float], bool], step: int, value: float) -> bool:
        with self._lock:
            return prunes(step, value)


def is_finished(run: Run) -> bool:
    """Whether this point has been trained to its end, with this very config."""
    if run.point is None or run.has_sequel:
        return False
    return Workdir(run.workdir).is_complete and not _has_changed(run)


def _end_of(run: Run) -> str | None:
    return Workdir(run.workdir).read("train_complete.txt")


def _has_changed(run: Run) -> bool:
    try:
        old = Workdir(run.workdir).config() or run.config
        return old != run.config and bool(konfig.differences(old, run.config))
    except UserError:  # It is damaged, which its trainer will mend.
        return True


def _has_failed_since(run: Run, began: float) -> bool:
    """In another launch, that is. A point that failed earlier gets a new try."""
    status = Workdir(run.workdir).status() if run.point is not None else None
    return bool(status and status["state"] == "error" and status["updated"] >= began)


@contextlib.contextmanager
def _claim(run: Run) -> Iterator[bool]:
    """Whether this point is ours for the block. The system frees the claims of a dead launcher."""
    with contextlib.ExitStack() as stack:
        try:
            if run.point is not None and is_remote(run.workdir):
                Workdir(run.workdir).require_no_remote_trainer()
            elif run.point is not None:
                stack.enter_context(filelock.FileLock(os.fspath(run.workdir / ".claim"), timeout=0))
                if (lock := run.workdir / ".lock").exists():  # A trainer outlives its launcher.
                    filelock.FileLock(os.fspath(lock), timeout=0).acquire().lock.release()
            is_mine = True
        except (filelock.Timeout, UserError):
            is_mine = False
        except OSError as error:
            raise UserError(f"Cannot write to the workdir {run.workdir}: {error}") from None
        yield is_mine


def _record_failure(run: Run, error: str, began: float) -> None:
    """A trainer that was killed, or failed its checks, has not said so in its workdir."""
    workdir = Workdir(run.workdir)
    with contextlib.suppress(UserError), contextlib.ExitStack() as stack:
        status = workdir.status() or {"state": "running", "step": 0}
        if workdir.is_complete or (status["state"] != "running" and status["updated"] >= began):
            return
        workdir.lock()
        stack.callback(workdir.unlock)
        if workdir.config() is None:
            workdir.write("config.json", run.config)
        workdir.write_status("error", step=status["step"], error=error)


def _read_outcome(run: Run) -> Outcome:
    if run.point is None:
        return Outcome(run, "finished")
    try:
        record = RunRecord(run.workdir.name, run.workdir)
    except UserError as error:
        return Outcome(run, "failed", str(error))
    return Outcome(run, record.status, record.remark, record.step, record.finals)
