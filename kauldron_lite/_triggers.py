"""Triggers: how logging, evaluation, saving and callbacks say when they need the host."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kauldron_lite._errors import UserError, require_count, require_positive
from kauldron_lite._inherit import Inheriting, inherit, is_filled

_LOOK_AHEAD = 1000


class HaltBounds(NamedTuple):
    """Bounds that the device checks at every update. It halts before one that exceeds them."""

    loss_above: float = math.inf
    loss_below: float = -math.inf
    grad_norm_above: float = math.inf
    grad_norm_below: float = -math.inf

    @classmethod
    def tightest(cls, several: Iterable["HaltBounds"]) -> "HaltBounds":
        """The bounds that are exceeded whenever one of `several` is."""
        columns = zip(cls(), *several, strict=True)
        return cls(*(pick(x) for pick, x in zip((min, max, min, max), columns, strict=True)))


class Trigger(abc.ABC):
    """Base of the rules that say at which steps a callback, hook or evaluator runs.

    Between those steps the device trains without returning to Python.
    """

    @abc.abstractmethod
    def fires_at(self, step: int) -> bool:
        """Whether to run at a step. It is called ahead of time and repeatedly, so it must be pure.

        Args:
            step: The number of updates made.
        """

    def next_step(self, after: int) -> int | None:
        """The next step that may fire, or None if none will. Override it to avoid a search.

        Args:
            after: The step to search from, which is itself left out.
        """
        ahead = range(after + 1, after + _LOOK_AHEAD)
        return next(filter(self.fires_at, ahead), ahead.stop)


class ValueTrigger(Trigger):
    """A trigger that may also fire by an update's loss or gradient norm."""

    @abc.abstractmethod
    def bounds(self, step: int) -> HaltBounds:
        """The values past which updates from `step` on may fire, although `fires_at` says no."""

    @abc.abstractmethod
    def fires_on(self, step: int, loss: float, grad_norm: float | None) -> bool:
        """Whether an update that halted the device with these values fires."""


@dataclasses.dataclass(frozen=True)
class EveryNSteps(Trigger):
    """Fires at steps 0, n, 2n and so on.

    Attributes:
        n: The number of steps between two firings.
        skip_first: Leaves step 0 out.

    Examples:
        >>> EveryNSteps(100).next_step(after=250)
        300
    """

    n: int
    skip_first: bool = False

    def __post_init__(self) -> None:
        require_count("EveryNSteps.n", self.n)

    def fires_at(self, step: int) -> bool:
        return step % self.n == 0 and not (step == 0 and self.skip_first)

    def next_step(self, after: int) -> int:
        return (after // self.n + 1) * self.n


@dataclasses.dataclass(frozen=True)
class EveryNEpochs(Trigger, Inheriting):
    """Fires at the last step of every n-th epoch.

    Attributes:
        n: The number of epochs between two firings.
        steps_per_epoch: The length of an epoch.
    """

    n: int = 1
    steps_per_epoch: int = dataclasses.field(default=inherit("steps_per_epoch"), kw_only=True)

    def __post_init__(self) -> None:
        require_count("EveryNEpochs.n", self.n)
        if self.steps_per_epoch is None:
            raise UserError("EveryNEpochs needs a train_ds that knows the length of its epoch.")
        if is_filled(self.steps_per_epoch):
            require_count("EveryNEpochs.steps_per_epoch", self.steps_per_epoch)

    def fires_at(self, step: int) -> bool:
        return self._in_steps().fires_at(step)

    def next_step(self, after: int) -> int:
        return self._in_steps().next_step(after)

    def _in_steps(self) -> EveryNSteps:
        self._require_filled("steps_per_epoch")
        return EveryNSteps(self.n * self.steps_per_epoch, skip_first=True)


@dataclasses.dataclass(frozen=True)
class EveryNSeconds(Trigger):
    """Fires by the clock, at a step soon after the time has passed.

    All processes choose the same step, and the choice does not change the weights.

    Attributes:
        n: The seconds since the call of `train()`, or since the last firing ended.
    """

    n: float

    def __post_init__(self) -> None:
        require_positive("EveryNSeconds.n", self.n)

    def fires_at(self, step: int) -> bool:
        raise UserError(
            "EveryNSeconds has steps only in train(), as an evaluator's `run` or as the `when` of "
            "a callback or hook."
        )


@dataclasses.dataclass(frozen=True)
class Once(Trigger):
    """Fires at one step.

    Attributes:
        step: That step.
    """

    step: int

    def __post_init__(self) -> None:
        require_count("Once.step", self.step, least=0)

    def fires_at(self, step: int) -> bool:
        return step == self.step

    def next_step(self, after: int) -> int | None:
        return self.step if self.step > after else None


@dataclasses.dataclass(frozen=True)
class AnyOf(ValueTrigger, Inheriting):
    """The steps of any of several triggers. With none it never fires."""

    triggers: Sequence[Trigger] = ()

    def fires_at(self, step: int) -> bool:
        return any(trigger.fires_at(step) for trigger in self.triggers)

    def next_step(self, after: int) -> int | None:
        steps = (trigger.next_step(after) for trigger in self.triggers)
        return min((step for step in steps if step is not None), default=None)

    def bounds(self, step: int) -> HaltBounds:
        return HaltBounds.tightest(trigger.bounds(step) for trigger in self._by_value())

    def fires_on(self, step: int, loss: float, grad_norm: float | None) -> bool:
        return any(trigger.fires_on(step, loss, grad_norm) for trigger in self._by_value())

    def _by_value(self) -> list[ValueTrigger]:
        return [trigger for trigger in self.triggers if isinstance(trigger, ValueTrigger)]
