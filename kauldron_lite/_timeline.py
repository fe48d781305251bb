"""Turns triggers that go by epochs or by the clock into triggers that go by the step."""

import dataclasses

from kauldron_lite._inherit import fill
from kauldron_lite._triggers import AnyOf, EveryNEpochs, EveryNSeconds, Trigger


class Timer(Trigger):
    """An `EveryNSeconds` in one launch. Once it is due, the loop sets the `step` that it fires."""

    def __init__(self, seconds: float) -> None:
        self.step = -1
        self._seconds, self._since = seconds, 0.0

    def poll(self, step: int, now: float) -> bool:
        """Whether it is due, `now` seconds into the launch. Its own event's time is left out."""
        if step <= self.step:
            self._since = now
        return now - self._since >= self._seconds

    def fires_at(self, step: int) -> bool:
        return step == self.step

    def next_step(self, after: int) -> int | None:
        return self.step if self.step > after else None


@dataclasses.dataclass
class Timeline:
    """How the steps of one launch relate to its data and to the clock.

    Attributes:
        lead: The number of the next batch, less the step.
        timers: Those that `bind` has made.
    """

    steps_per_epoch: int | None
    lead: int = 0
    timers: list[Timer] = dataclasses.field(default_factory=list)

    def bind(self, trigger: Trigger) -> Trigger:
        """`trigger` in steps of this launch."""
        if isinstance(trigger, EveryNSeconds):
            self.timers.append(Timer(trigger.n))
            return self.timers[-1]
        if isinstance(trigger, EveryNEpochs):
            return ByBatch(fill(trigger, self), self)
        if isinstance(trigger, AnyOf):
            return AnyOf([self.bind(member) for member in trigger.triggers])
        return trigger

    def place_of(self, step: int) -> tuple[int, int] | None:
        """The epoch of the update that makes `step`, and its batch's number in that epoch."""
        is_known = self.steps_per_epoch and step + self.lead > 0
        return divmod(step + self.lead - 1, self.steps_per_epoch or 1) if is_known else None


@dataclasses.dataclass(frozen=True)
class ByBatch(Trigger):
    """The steps at which the data has reached a batch number that `trigger` names."""

    trigger: Trigger
    timeline: Timeline

    def fires_at(self, step: int) -> bool:
        return self.trigger.fires_at(step + self.timeline.lead)

    def next_step(self, after: int) -> int | None:
        number = self.trigger.next_step(after + self.timeline.lead)
        return None if number is None else number - self.timeline.lead
