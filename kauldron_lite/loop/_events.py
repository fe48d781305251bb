"""Tells callbacks what happens, and gathers what they and the other processes ask for."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kauldron_lite._errors import UserError
from kauldron_lite.callbacks import Dispatcher, Request, Rewind
from kauldron_lite.data import Stream
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._executor import Executor
from kauldron_lite.loop._job import Job
from kauldron_lite.loop._report import Reporter
from kauldron_lite.loop._rewind import LATEST
from kauldron_lite.loop._saver import Saver
from kauldron_lite.loop._signals import Interrupts
from kauldron_lite.loop._snapshot import Progress
from kauldron_lite.sharding import all_reduce_max
from kauldron_lite.state import TrainState, with_progress


class Events:
    """The `Controls` that callbacks act on.

    Attributes:
        requests: What all processes have agreed on, and the loop has not yet served.
        is_interrupted: Whether they have agreed that a signal has come.
        progress: The run's, which contexts report.
        wish: The rewind that this process has asked for. Until it is met, no checkpoint is deleted.
        is_over: Whether it is too late for one.
    """

    progress: Progress

    def __init__(
        self, job: Job, executor: Executor, saver: Saver, reporter: Reporter, clock: Clock
    ) -> None:
        self._job, self._executor, self._saver = job, executor, saver
        self._reporter, self._clock = reporter, clock
        self.callbacks, self.interrupts = Dispatcher(job.callbacks, job), Interrupts()
        self.requests = self._asked = Request.NONE
        self.is_interrupted = self.is_over = False
        self.wish: Rewind | None = None
        self._reasons: dict[Request, str] = {}
        self._speaker = ""

    def fire(self, event: str, *, among: Collection[str] | None = None, **fields: Any) -> None:
        """Calls `event`, after any `on_checkpoint_save`, so that their order never varies."""
        names = [x for x in self.callbacks.listeners[event] if among is None or x in among]
        if not names:
            return
        if event != "on_train_end":  # After an error, the save may never land.
            self.announce_save(wait=True)
        fields = {"step": self.progress.step, "tokens_seen": self.progress.tokens_seen} | fields
        fields["rewinds"] = self.progress.record.rewinds
        if fields["step"] and (place := self._job.timeline.place_of(fields["step"])):
            fields = {"epoch": place[0], "batch_number": place[1]} | fields
        with self._clock.on("callbacks"):
            self.callbacks.call(event, names, self, **self._job.context_fields, **fields)

    def announce_save(self, *, wait: bool) -> None:
        """Fires `on_checkpoint_save` once a save is durable, and raises if it has failed."""
        if saved := self._saver.poll(wait=wait and self.hears("on_checkpoint_save")):
            self.fire("on_checkpoint_save", **saved._asdict(), has_state=False)

    def finish_saving(self) -> None:
        """Waits until the last save is durable."""
        with self._clock.on("saving"):
            self._job.checkpointer.wait_until_finished()
        self.announce_save(wait=True)

    def hears(self, *events: str) -> bool:
        """Whether any callback listens to one of `events`."""
        return any(self.callbacks.listeners[event] for event in events)

    def vote(self) -> None:
        """Shares requests, timers and signals between the processes, so that all act alike."""
        timers, step, now = self._job.timeline.timers, self._executor.step, self._clock.elapsed
        mine = [x in self._asked for x in Request] + [x.poll(step, now) for x in timers]
        signal, *votes = all_reduce_max([self.interrupts.signal, *mine])
        self._asked = Request.NONE
        for request, is_asked in zip(Request, votes, strict=False):
            self.requests |= request if is_asked else Request.NONE
        for timer, is_due in zip(timers, votes[len(Request) :], strict=True):
            timer.step = self._executor.queued + 1 if is_due else timer.step
        if signal:  # A signal that came during the vote waits for the next one.
            self.interrupts.signal = self.interrupts.signal or signal
            self.is_interrupted = True

    @property
    def is_stopping(self) -> bool:
        """Whether the processes have agreed to end this launch."""
        return self.is_interrupted or bool(self.requests & (Request.STOP | Request.PAUSE))

    def who_asked(self, request: Request) -> str | None:
        """The callback behind a waiting request, and its reason."""
        elsewhere = "a callback in another process"
        return self._reasons.get(request, elsewhere) if request in self.requests else None

    def take(self, request: Request) -> bool:
        """Whether `request` was waiting. It then counts as served."""
        was_waiting, self.requests = bool(request & self.requests), self.requests & ~request
        return was_waiting

    def request(self, what: Request, reason: str | None = None) -> None:
        self._asked |= what
        self._reasons[what] = f"callbacks.{self._speaker}" + (f": {reason}" if reason else "")

    def request_rewind(self, step: int | None, skip_batches: int) -> None:
        if self.is_over:
            raise UserError("Training has ended. To rewind now, call trainer.rewind(step).")
        Stream(self._job.train_ds, self._job.batch_spec).require_rereading()
        step, reason = LATEST if step is None else int(step), f"callbacks.{self._speaker} asked."
        self.wish = Rewind(step, int(skip_batches), reason, from_step=self.progress.step)
        self.request(Request.REWIND)

    @contextlib.contextmanager
    def speaking(self, name: str) -> Iterator[None]:
        self._speaker = name
        with self.interrupts.absorbed():
            yield

    def peek_state(self) -> TrainState:
        return self._executor.state

    def snapshot(self) -> TrainState:
        return with_progress(self._executor.snapshot(), copy.copy(self.progress))

    def replace_state(self, state: TrainState) -> None:
        self._executor.replace_state(state)

    def log(self, step: int, values: Mapping[str, Any]) -> dict[str, float]:
        return self._reporter.log(step, values)

    def train_seconds(self) -> float:
        return self._clock.training

    def train_flops(self) -> int:
        return self._executor.flops()
