"""When the host is needed. It is arithmetic on steps, and touches no device."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, Self

from kauldron_lite._triggers import (
    AnyOf,
    EveryNEpochs,
    EveryNSeconds,
    EveryNSteps,
    HaltBounds,
    Once,
    Trigger,
)
from kauldron_lite.loop._job import Job

_NEVER = 2**31 - 1


class Attempt(NamedTuple):
    """An update at which the device has halted, and the callbacks that were due before it."""

    loss: float
    grad_norm: float | None
    callbacks: frozenset[str]
    is_refused: bool = False


class Plan(NamedTuple):
    """A stretch of updates that the device makes unattended.

    Attributes:
        stop: The step at which the host needs the state.
        rows: The steps on the way whose metrics are wanted.
        callbacks: Those that are due at the first update, which is then the only one.
        summaries: Whether that update's summaries are due.
        retry: Set if the device has halted at that update. It is now made whatever its values, or
            skipped if it is refused.
    """

    stop: int
    rows: Trigger
    bounds: HaltBounds
    callbacks: frozenset[str] = frozenset()
    summaries: bool = False
    retry: Attempt | None = None

    def precedes(self, other: "Plan") -> bool:
        """Whether it needs the host for something that `other` would run past."""
        is_observed = bool(self.callbacks or self.summaries)
        return is_observed or self.stop < other.stop or self.bounds != other.bounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The triggers of one launch.

    Attributes:
        last_step: Step N of the run. Data of unknown length tells it only when it ends.
        log_summaries_every: None if there are no summaries.
        final_evaluators: The evaluators that also run at step N.
        epochs: The steps that end an epoch, if anyone listens.
    """

    last_step: int | None
    stop_after_steps: int | None
    log_metrics_every: int
    log_summaries_every: int | None
    callbacks: Mapping[str, Trigger]
    evaluators: Mapping[str, Trigger]
    final_evaluators: frozenset[str]
    epochs: Trigger
    saves: Trigger

    @classmethod
    def of(cls, job: Job, callbacks: Mapping[str, Trigger], *, has_epochs: bool) -> Self:
        """The schedule of a job, whose last step is still to be set."""
        bind, runs = job.timeline.bind, {name: x.run for name, x in job.evaluators.items()}
        periodic = EveryNSteps | EveryNEpochs | EveryNSeconds
        return cls(
            last_step=None,
            stop_after_steps=job.stop_after_steps,
            log_metrics_every=job.log_metrics_every,
            log_summaries_every=job.log_summaries_every if job.trainstep.aux.summaries else None,
            callbacks=callbacks,
            evaluators={name: bind(run) for name, run in runs.items()},
            final_evaluators=frozenset(x for x in runs if isinstance(runs[x], periodic)),
            epochs=bind(EveryNEpochs(1)) if has_epochs and job.steps_per_epoch else AnyOf(),
            saves=job.checkpointer.when,
        )

    def next(self, step: int, *, limit: int | None = None) -> Plan:
        """The plan from `step` on, to step `limit` at the most."""
        due = frozenset(name for name, when in self.callbacks.items() if when.fires_at(step + 1))
        summaries = self._summaries.fires_at(step + 1)
        if due or summaries:
            return Plan(step + 1, self.rows, self.bounds(step), due, summaries)
        observed = self._observed.next_step(step + 1) or _NEVER
        stop = min(observed - 1, self._pauses.next_step(step) or _NEVER, limit or _NEVER)
        return Plan(stop, self.rows, self.bounds(step))

    def retry(self, step: int, attempt: Attempt) -> Plan:
        """The plan for the update from `step`, at which the device has halted."""
        due = frozenset(
            name
            for name, when in self.callbacks.items()
            if AnyOf([when]).fires_on(step + 1, attempt.loss, attempt.grad_norm)
        )
        summaries = self._summaries.fires_at(step + 1)
        return Plan(step + 1, self.rows, HaltBounds(), due, summaries, attempt)

    def bounds(self, step: int) -> HaltBounds:
        """What halts the device from `step` on."""
        return self._observed.bounds(step)

    def evaluators_at(self, step: int) -> list[str]:
        """Those that are due."""
        final = self.final_evaluators if step == self.last_step else ()
        return [
            name for name, run in self.evaluators.items() if name in final or run.fires_at(step)
        ]

    def is_over(self, step: int) -> bool:
        """Whether no update is to follow `step`."""
        return self.stop is not None and step >= self.stop

    @functools.cached_property
    def stop(self) -> int | None:
        """The last step of this launch, if it is known."""
        ends = (self.last_step, self.stop_after_steps)
        return min((step for step in ends if step is not None), default=None)

    @functools.cached_property
    def rows(self) -> Trigger:
        """The steps that get a train row."""
        return self._logging(self.log_metrics_every)

    @functools.cached_property
    def _summaries(self) -> Trigger:
        return self._logging(self.log_summaries_every) if self.log_summaries_every else AnyOf()

    @functools.cached_property
    def _observed(self) -> AnyOf:
        """The steps whose update something looks into, from the state before it."""
        return AnyOf([self._summaries, *self.callbacks.values()])

    @functools.cached_property
    def _pauses(self) -> Trigger:
        return AnyOf([*self.evaluators.values(), self.epochs, self.saves, Once(self.stop or 0)])

    def _logging(self, every: int) -> Trigger:
        return AnyOf([Once(1), EveryNSteps(every), Once(self.last_step or 0)])
