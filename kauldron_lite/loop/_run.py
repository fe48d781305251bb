"""The training loop. `Run.train` is the order of events.

The device runs straight to the next step at which the host needs the state: for callbacks, an
evaluation or a save. A row of metrics needs only a chunk's result, so the device does not wait.
"""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._triggers import AnyOf, Once
from kauldron_lite.callbacks import Refusal, Request, Rewind
from kauldron_lite.data import Stream
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._events import Events
from kauldron_lite.loop._executor import Chunk, Executor
from kauldron_lite.loop._job import Job, last_step_of, require_enough_data
from kauldron_lite.loop._observers import Observers
from kauldron_lite.loop._past import RunsPast
from kauldron_lite.loop._report import Reporter
from kauldron_lite.loop._rewind import agreed_wish, resolve_wish, rewind_workdir
from kauldron_lite.loop._saver import Saver
from kauldron_lite.loop._schedule import Attempt, Plan, Schedule
from kauldron_lite.loop._signals import WaitAbandoned
from kauldron_lite.loop._snapshot import EpochLoss, Snapshot
from kauldron_lite.loop._source import Block, DataSource
from kauldron_lite.loop._start import find_snapshot
from kauldron_lite.loop._workdir import Workdir
from kauldron_lite.step import Diagnosis, NonFiniteError

_log = logging.getLogger(__name__)


class Run:
    """The parts of one launch. `restore` puts them at a step, and `train` goes on from there.

    Attributes:
        failure: What the data raised, or why a rewind is not possible. The run still saves.
    """

    def __init__(self, job: Job, workdir: Workdir, clock: Clock) -> None:
        self.job, self.workdir, self.clock, self.has_rewound = job, workdir, clock, False
        self.executor = Executor(job.program, job.steps_per_dispatch, job.guard, clock)
        self.saver, self.reporter = Saver(job.checkpointer, clock), Reporter(job, clock)
        self.events = events = Events(job, self.executor, self.saver, self.reporter, clock)
        self.observers = Observers(job, self.executor, events, self.reporter, clock)
        stream = Stream(job.train_ds, job.source_spec)
        self.source = DataSource(stream, job.sharding, events.snapshot)
        has_epochs = events.hears("on_epoch_begin", "on_epoch_end")
        self.schedule = Schedule.of(job, events.callbacks.triggers, has_epochs=has_epochs)
        self.failure: BaseException | None = None
        self._diagnosis = Diagnosis(job.trainstep)
        self._is_idle, self._idle_lock = False, threading.Lock()

    def restore(self, snapshot: Snapshot) -> None:
        """Goes on from `snapshot`. One that does not fit is refused before any file changes."""
        job, stream, old = self.job, self.source.stream, snapshot.progress
        cursor = stream.seek(old.cursor)
        tokens_seen = old.tokens_seen if old.step else 0
        self.progress = self.events.progress = dataclasses.replace(
            old,
            cursor=cursor,
            data_kind=stream.kind,
            num_examples=job.train_ds.num_examples,
            tokens_seen=tokens_seen if job.trainstep.tokens else None,
            epoch_loss=old.epoch_loss if cursor.batches == old.cursor.batches else EpochLoss(),
        )
        self._is_new, self._is_epoch_cut = snapshot.is_new, stream.cuts_epoch_short(old.cursor)
        self._feed()
        self.events.callbacks.load_state_dicts(old.callbacks, is_rewind=self.has_rewound)
        job.guard.start(old.step)
        if snapshot.is_fork and not snapshot.is_saved:
            self.events.request(Request.SAVE)  # The other run may move on, or delete that step.
        elif (
            job.can_rewind and not snapshot.is_saved and (review := job.guard.next_review(old.step))
        ):
            saves = AnyOf([job.checkpointer.when, Once(review)])  # So that it has a way back.
            self.schedule = dataclasses.replace(self.schedule, saves=saves)
        for timer in job.timeline.timers:
            timer.step = -1
        self.executor.reset(snapshot.state)
        self.saver.reset(snapshot)
        self.reporter.reset(old.step, is_new=snapshot.is_new)

    def train(self, on_work: Callable[[], None]) -> None:
        """Trains until the last step or a stop, and saves. Calls `on_work` if there is any."""
        events, executor, reporter = self.events, self.executor, self.reporter
        events.fire("on_train_begin", batch_number=None)
        events.vote()
        self._rewind_if_asked()
        if has_work := self._goes_on(look_ahead=not self._is_new):
            on_work()
            reporter.show(executor.step, self.schedule.stop)
        if self._is_new:
            with self._compiling_meanwhile() if has_work else contextlib.nullcontext():
                self._evaluate()
        elif self._is_epoch_cut:
            self._close_step()
            events.request(Request.SAVE)  # So that no resume closes it again.
        self.serve_requests()

        while self._goes_on() or self._winds_up():
            if (epoch := self._epoch_to_begin()) is not None:
                events.fire("on_epoch_begin", epoch=epoch, batch_number=None)
                self.serve_requests()
                continue

            plan = self._plan()
            is_moving = plan is not None
            while plan:
                observed = self.observers.begin_step(plan, self._block_from)  # on_step_begin
                if not plan.retry:  # Callbacks may have moved them.
                    plan = plan._replace(bounds=self.schedule.bounds(executor.step))
                for chunk in executor.run(plan, self._block_from):
                    self._record(chunk)
                    if chunk.result.halted:
                        break
                    self.observers.end_step(chunk, observed)  # on_step_end
                    reporter.write_row(is_due=self.schedule.rows.fires_at(chunk.stop))
                    events.vote()
                    if self._needs_host_before(plan):
                        executor.stop_early()
                plan = self._retry(plan, chunk) if chunk.result.halted else None

            if not self._rewind_if_asked() and is_moving:
                self._close_step()  # on_eval_batch, on_eval_end, on_epoch_end
                self.serve_requests(after_update=True)

        if self.failure:
            raise self.failure

    def serve_requests(self, *, after_update: bool = False) -> None:
        """Evaluates if a callback has asked. Then rewinds, or saves if that is asked for or due."""
        events, step = self.events, self.executor.step
        events.vote()
        if Request.EVALUATE in events.requests and Request.REWIND not in events.requests:
            self._evaluate()
            events.vote()
        if after_update and self._finds_data_ended():
            self.reporter.write_row(is_due=True)
            self._evaluate()
            events.vote()
        self.reporter.write_logged(step)
        is_due = Request.SAVE in events.requests or (
            after_update and self.schedule.saves.fires_at(step)
        )
        if not self._rewind_if_asked() and is_due:
            self._save(if_finite=self.job.guard.is_active and not events.is_over)
            events.vote()
            self._rewind_if_asked()

    def _winds_up(self) -> bool:
        """Saves the last step. Returns whether a callback that hears of it rewinds."""
        events = self.events
        if self.executor.step or not (self.failure or events.is_interrupted):
            self._save()
        events.finish_saving()  # on_checkpoint_save
        events.vote()
        return self._rewind_if_asked() and (self._goes_on() or self._winds_up())

    def _rewind_if_asked(self) -> bool:
        """Changes the workdir, and then goes on as a new launch would."""
        job, events = self.job, self.events
        if Request.REWIND not in events.requests:
            return False
        wish = agreed_wish(events.wish)
        events.finish_saving()
        events.vote()
        events.take(Request.REWIND)
        try:
            with self.clock.on("rewinding"):
                rewind = resolve_wish(job, self.progress.record, wish, events.peek_state)
        except UserError as error:
            if wish.by_guard:
                raise
            events.wish, self.failure = wish, error
            return False
        events.take(Request.SAVE | Request.EVALUATE)
        events.wish, self.failure, self.has_rewound = None, None, True
        with self.clock.on("rewinding"):
            self.reporter.flush(self.progress.step)
            record = rewind_workdir(job, self.workdir, self.progress.record, rewind)
            self.executor.free()
            self.restore(find_snapshot(job, None, record))
        self.reporter.show_again(self.progress.step, self.schedule.stop)
        return True

    def _feed(self) -> None:
        """Starts the data at this step, past any batches that a rewind has ruled out here."""
        job, progress = self.job, self.progress
        step, skips, ds = progress.step, progress.record.skips, job.train_ds
        job.timeline.lead = lead = progress.cursor.batches + skips.get(step, 0) - step
        last, end = (last_step_of(ds, steps, lead=lead) for steps in (job.num_train_steps, None))
        if skips and last is not None and end is not None and end < last:
            _log.warning("With the skipped batches gone, train_ds ends at step %d.", last := end)
        self._end_at(last)
        require_enough_data(ds, stop := self.schedule.stop, lead=lead)
        self._next_feed = min((x for x in skips if x > step), default=None)
        peek = last is None
        if self._next_feed is not None and (stop is None or self._next_feed < stop):
            stop, peek = self._next_feed, False
        self.source.seek(progress.cursor, step, stop, skip=skips.get(step, 0), peek=peek)
        progress.epoch_loss = EpochLoss() if step in skips else progress.epoch_loss

    def _goes_on(self, *, look_ahead: bool = True) -> bool:
        """Whether an update is to follow, as far as that can be told without drawing too early."""
        step, events = self.executor.step, self.events
        if step == self._next_feed:
            self._feed()
        if self.failure or events.is_stopping or self.schedule.is_over(step):
            return False
        return not (look_ahead and self.source.reads_ahead) or bool(self._block_from(step))

    def _plan(self) -> Plan | None:
        step = self.executor.step
        if not self.source.reads_ahead:  # The draw follows every event of the step before.
            self.events.announce_save(wait=True)
        if (block := self._block_from(step)) is None:
            return None
        limits = (self._next_feed, None if self.source.reads_ahead else block.stop)
        return self.schedule.next(step, limit=min(filter(None, limits), default=None))

    def _retry(self, plan: Plan, chunk: Chunk) -> Plan | None:
        """The device has halted before an update that was not finite, or exceeded the bounds.

        Returns the plan to make or to refuse it, or None if the guard asks for a rewind.
        """
        step, problem = chunk.stop + 1, None
        self.events.announce_save(wait=True)
        if not chunk.result.is_finite:
            what = "gradient" if math.isfinite(chunk.loss) else f"loss ({chunk.loss})"
            cause = self._diagnosis(self.executor.state, chunk.block.batch(chunk.stop))
            problem = f"The {what} is not finite at step {step}. {cause}"
        past = RunsPast(self.job, self.progress, self.source, self.executor)
        values = np.array([chunk.loss, chunk.grad_norm], float)
        try:
            verdict = self.job.guard.judge(step, values, problem, past)
            if problem and not isinstance(verdict, Rewind):
                self.events.callbacks.on_non_finite(step, problem, is_refused=bool(verdict))
        except Exception as error:
            if isinstance(error, NonFiniteError) or jax.process_count() == 1:
                self._save_finite_work()
            raise
        if isinstance(verdict, Rewind):
            self.events.wish = verdict._replace(from_step=chunk.stop)
            self.events.requests |= Request.REWIND  # Every process has come to the same verdict.
            return None
        if past.has_moved_data:
            self._next_feed = step
        if reason := verdict or problem:
            refusal = Refusal(step, past.next_batch, reason)
            self.progress.record = self.progress.record.with_refusal(refusal)
            self.progress.record.write(self.workdir)
        attempt = Attempt(chunk.loss, chunk.grad_norm, plan.callbacks, is_refused=bool(reason))
        return self.schedule.retry(chunk.stop, attempt)

    def _needs_host_before(self, plan: Plan) -> bool:
        """Whether a request, a signal or a timer has come since `plan` was made."""
        queued, events = self.executor.queued, self.events
        is_asked = bool(events.requests) or events.is_interrupted
        return queued < plan.stop and (is_asked or self.schedule.next(queued).precedes(plan))

    def _block_from(self, step: int) -> Block | None:
        """The batches from `step` on. With None the data has ended or failed, which is noted."""
        try:
            with self.clock.on("data wait"):
                is_busy = self.executor.queued != self.executor.step
                if is_busy and self.source.is_late(step):
                    return None  # The chunks in flight come in first, so that a stall can be saved.
                with self._idling(not is_busy), self.events.interrupts.waiting():
                    block = self.source.block_from(step)
            self.reporter.bar.note_waiting(self.clock)
        except WaitAbandoned:
            self.events.vote()
            return None
        except (Exception, KeyboardInterrupt) as error:
            if self.events.interrupts.is_urgent or jax.process_count() > 1:
                raise
            self.failure = error
            return None
        if self.schedule.last_step is None and (block is None or block.ends_data):
            self._end_at(block.stop if block else step)
            self.executor.stop_early()
        elif block is None:
            stop = self.schedule.stop
            self.failure = UserError(f"train_ds ended after {step} batches, short of step {stop}.")
        return block

    @contextlib.contextmanager
    def _idling(self, is_idle: bool) -> Iterator[None]:
        self._is_idle = is_idle
        try:
            yield
        finally:
            with self._idle_lock:
                self._is_idle = False

    def save_while_idle(self) -> bool:
        """For the watchdog's thread: saves if the loop only waits for data, and holds it there."""
        with self._idle_lock:
            is_new = self._is_idle and self.progress.step not in (0, self.saver.step)
            if is_new and self.job.checkpointer.path(0):
                self._start_saving()
                self.job.checkpointer.wait_until_finished()
                return True
        return False

    def _finds_data_ended(self) -> bool:
        """Data of unknown length that is not read ahead shows its end only by the next draw."""
        if self.source.reads_ahead or self.schedule.last_step is not None:
            return False
        is_empty = not self.job.train_ds.endless and not self._block_from(self.executor.step)
        return is_empty and self.schedule.last_step is not None

    def _end_at(self, last_step: int | None) -> None:
        self.schedule = dataclasses.replace(self.schedule, last_step=last_step)

    def _compiling_meanwhile(self) -> contextlib.AbstractContextManager[None]:
        """Not on an accelerator, where XLA picks kernels by timing them."""
        is_possible = self.source.is_resident and self.job.sharding.platform == "cpu"
        if is_possible and (block := self._block_from(self.executor.step)):
            return self.executor.compiling_meanwhile(block)
        return contextlib.nullcontext()

    def _record(self, chunk: Chunk) -> None:
        self.clock.move("steps")
        if len(chunk.losses):
            cursor = chunk.block.cursor(chunk.stop)
            self.progress.add(chunk.losses, chunk.tokens, cursor, self.job.timeline)
            self.reporter.add_chunk(chunk)
            if chunk.grad_norms is not None:
                self.job.guard.observe(np.stack([chunk.losses, chunk.grad_norms], 1), cursor)
            self.source.release(chunk.stop)
        self.events.announce_save(wait=False)
        if self.saver.is_overdue:
            self.events.request(Request.SAVE)

    def _epoch_to_begin(self) -> int | None:
        """The epoch of the next update, if that is its first and nobody has been told."""
        place = self.job.timeline.place_of(self.executor.step + 1)
        is_first = place and place[1] == 0 and self.events.hears("on_epoch_begin")
        if not (place and is_first) or place[0] < self.progress.epochs_begun:
            return None
        self.progress.epochs_begun = place[0] + 1
        return place[0]

    def _evaluate(self) -> None:
        """Runs the evaluators that are due, or all if a callback has asked."""
        is_asked, step = self.events.take(Request.EVALUATE), self.executor.step
        self.observers.evaluate(
            self.job.evaluators if is_asked else self.schedule.evaluators_at(step)
        )

    def _close_step(self) -> None:
        """Evaluates. An epoch that ends here is told with its mean loss and those results."""
        self._evaluate()
        if not self.schedule.epochs.fires_at(self.executor.step):
            return
        mean = self.progress.epoch_loss.mean(self.job.steps_per_epoch)
        metrics = {} if mean is None else {"train/losses/total": mean}
        metrics |= {k: v for k, v in self.reporter.metrics.items() if not k.startswith("train/")}
        self.events.fire("on_epoch_end", loss=mean, metrics=metrics)

    def _save_finite_work(self) -> None:
        """Saves the step before an update that ends the run. It may be sick, so none is deleted."""
        if self.progress.step not in (0, self.saver.step):
            self._save(is_before_error=True, if_finite=True)
            self.events.finish_saving()

    def _save(self, *, is_before_error: bool = False, if_finite: bool = False) -> None:
        """Starts a checkpoint of this step. Only a request saves a step again.

        A state that is not finite is an error, unless `if_finite` leaves it to a guard or an error.
        """
        self.events.announce_save(wait=True)
        if self.events.take(Request.SAVE) or self.saver.step != self.progress.step:
            ignored = [NonFiniteError] if if_finite else []
            with self.clock.on("saving"), contextlib.suppress(*ignored):
                self._start_saving(is_before_error=is_before_error)

    def _start_saving(self, *, is_before_error: bool = False) -> None:
        progress, back = self.progress, self.job.guard.way_back_to
        self.reporter.flush(progress.step)
        progress.callbacks = self.events.callbacks.state_dicts()
        progress.callbacks |= self.observers.before_step if is_before_error else {}
        self.saver.save(
            self.executor.state,
            progress,
            self.reporter.metrics,
            way_back_to=back and max(back, progress.record.earliest_step),
            rotates=not (is_before_error or self.events.wish),
        )
