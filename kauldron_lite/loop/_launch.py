"""One launch of a run: take the workdir, find the snapshot, train, and say how it ended."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from etils import epath

from kauldron_lite._errors import UserError
from kauldron_lite.callbacks import Request
from kauldron_lite.data import classes_of
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._console import where_results_are
from kauldron_lite.loop._job import Job
from kauldron_lite.loop._record import Record
from kauldron_lite.loop._rewind import settled_record
from kauldron_lite.loop._run import Run
from kauldron_lite.loop._snapshot import Snapshot
from kauldron_lite.loop._start import find_snapshot
from kauldron_lite.loop._watchdog import Watchdog
from kauldron_lite.loop._workdir import Workdir
from kauldron_lite.sharding import barrier
from kauldron_lite.state import AuxiliariesState, TrainState

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The end of a launch that has raised nothing. With `is_complete` no other need follow."""

    state: TrainState
    aux: AuxiliariesState
    is_complete: bool


class Launcher:
    """Launches a run. If that has no checkpoints, it keeps what an interrupted launch reached."""

    def __init__(self, workdir: epath.Path | None) -> None:
        self._path = workdir
        self.kept: TrainState | None = None
        self.record = Record()  # Of the last launch, for a replay with no workdir.

    def launch(self, prepare: Callable[[], Job], given: TrainState | None) -> Outcome:
        """Trains the job that `prepare` checks: from `given`, the latest checkpoint or step 0."""
        workdir, clock = Workdir(self._path), Clock()
        with contextlib.ExitStack() as at_the_end:
            at_the_end.callback(workdir.unlock)
            with clock.on("start-up"):
                workdir.lock(create=False)  # A second writer is refused before anything slow,
                job = prepare()
                workdir.lock()  # and a config that fails its check leaves no folder behind.
                barrier("workdir taken")
                run, record = Run(job, workdir, clock), settled_record(job, workdir)
                launch = _Launch(run, workdir, find_snapshot(job, given or self.kept, record))
            for writer in job.writers:
                at_the_end.callback(writer.close)
            self.kept = None  # Up to here, a Ctrl-C would not have lost it.
            at_the_end.callback(self._keep, launch)
            with run.events.interrupts.deferred(), launch.reported():
                launch.train()
        run.events.interrupts.raise_if_any()
        aux = jax.device_get(run.reporter.aux)
        return Outcome(run.events.snapshot(), aux, launch.reason != "interrupted")

    def _keep(self, launch: "_Launch") -> None:
        run = launch.run
        self.record = run.progress.record
        is_interrupted = launch.reason == "interrupted" or run.events.interrupts.signal
        if is_interrupted and run.executor.is_valid and run.job.checkpointer.path(0) is None:
            self.kept = run.events.snapshot()


class _Launch:
    """Keeps the workdir true to a run, and tells everyone how it has ended.

    Attributes:
        reason: "finished", "stopped" or "interrupted" once that is known, and "error" until then.
    """

    def __init__(self, run: Run, workdir: Workdir, snapshot: Snapshot) -> None:
        run.restore(snapshot)  # Up to here, a launch that is refused has changed no file.
        self.run, self.reason, self._workdir = run, "error", workdir
        self._resumed_at = None if snapshot.is_new else snapshot.progress.step
        self._watchdog = Watchdog(
            run.job.patience,
            run.clock,
            workdir,
            run.events.interrupts,
            save=run.save_while_idle,
            write_status=lambda state: workdir.write_status(state, **self._facts()),
        )
        self._is_format_1 = snapshot.is_format_1
        earlier = (workdir.status() or {}).get("step")
        self._is_first = earlier is None and not snapshot.is_saved
        if snapshot.is_new and earlier:
            message = "%s had reached step %d but has no checkpoint: starting again."
            _log.warning(message, workdir.path, earlier)
        # With nothing to train, an old config that differs stays the true one.
        if workdir.path and (
            snapshot.is_new or not workdir.announce_changes(run.job.config_json())
        ):
            self._record_config()
        if snapshot.is_fork:  # Before its first checkpoint, which may come with nothing to train.
            run.progress.record.write(workdir)

    def train(self) -> None:
        """However training ends, the last save lands and callbacks are told."""
        run, events = self.run, self.run.events
        try:
            with contextlib.closing(run.source), contextlib.closing(run.reporter):
                run.train(self._on_work)
            self.reason = self._reason()
        except BaseException as error:
            self.reason = _reason_for(error)
            self._let_save_land()
            raise
        finally:
            events.is_over = True
            metrics, has_state = run.reporter.metrics or None, run.executor.is_valid
            events.fire("on_train_end", reason=self.reason, metrics=metrics, has_state=has_state)
            run.reporter.write_logged(run.progress.step)
        run.serve_requests()
        events.finish_saving()

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        """Keeps `status.json` true during the block and after it."""
        try:
            with self._workdir.heartbeat(self._facts), self._watchdog.watching():
                yield
        except BaseException as error:
            with contextlib.suppress(UserError):  # The first error matters more.
                text = f"{type(error).__name__}: {error}"
                self._workdir.write_status(_reason_for(error), **self._facts(), error=text)
            raise
        self._workdir.write_status(self.reason, **self._facts())
        if self.reason != "interrupted":
            step = self.run.progress.step
            self._workdir.write("train_complete.txt", f"{self.reason} at step {step}\n")
        _log.info("%s", self._closing_words())

    def _on_work(self) -> None:
        self._workdir.remove("train_complete.txt")
        self.run.progress.record.write(self._workdir)
        if not self._is_first:
            self._workdir.record_start(-1 if self._resumed_at is None else self._resumed_at)
        if self._resumed_at is not None:
            self._record_config()
        if (step := self.run.progress.step) == self.run.saver.step:
            _log.info("Resuming from step %d.", step)

    def _record_config(self) -> None:
        if self._workdir.path is not None:
            self._workdir.write("config.json", self.run.job.config_json())
            self._workdir.record_classes(classes_of(self.run.job.train_ds))
            if not self._is_format_1:
                self._workdir.record_element_spec(self.run.job.batch_spec)

    def _reason(self) -> str:
        events, schedule, step = self.run.events, self.run.schedule, self.run.progress.step
        is_ended = Request.STOP in events.requests or schedule.is_over(step)
        if events.is_interrupted or not is_ended:
            return "interrupted"
        is_finished = schedule.last_step is not None and step >= schedule.last_step
        return "finished" if is_finished else "stopped"

    def _let_save_land(self) -> None:
        """Waits for the save in the background, without hiding the error that ended training."""
        if self.run.events.interrupts.is_urgent or jax.process_count() > 1:
            return  # The user will not wait, or the others may never come to the barriers.
        try:
            self.run.events.finish_saving()
        except Exception as error:
            _log.warning("While stopping for an error, there was another: %s", error)

    def _facts(self) -> dict[str, Any]:
        return {
            "step": self.run.progress.step,
            "num_train_steps": self.run.schedule.last_step,
            "tags": list(self.run.job.tags),
        } | ({"stalled": complaint} if (complaint := self._watchdog.complaint) else {})

    def _closing_words(self) -> str:
        run, workdir = self.run, self._workdir.path
        step, stopper = run.progress.step, run.events.who_asked(Request.STOP)
        if self.reason == "interrupted":
            saved = " and saved" if step == run.job.checkpointer.latest_step else ""
            by = f" by {pauser}" if (pauser := run.events.who_asked(Request.PAUSE)) else ""
            return f"Interrupted{saved} at step {step}{by}. Train again to resume."
        if step == self._resumed_at and not run.has_rewound:
            done = f"stopped by {stopper}" if self.reason == "stopped" and stopper else self.reason
            words = f"This run is already {done}, at step {step}. Nothing was trained."
            words += " To start again, choose another workdir." * (workdir is not None)
        elif self.reason == "finished":
            words = f"Finished at step {step} after {run.clock}."
        else:
            words = f"Stopped at step {step} after {run.clock} by {stopper or 'stop_after_steps'}."
        return words if workdir is None else f"{words}\n{where_results_are(workdir)}"


def _reason_for(error: BaseException) -> str:
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
