"""Conditions under which a hook fires. One on a value that is unknown does not."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from kauldron_lite._errors import UserError, require_count
from kauldron_lite._triggers import HaltBounds, Trigger


@dataclasses.dataclass(frozen=True)
class StepRange(Trigger):
    """Fires at every step of a range.

    Attributes:
        start: The first step.
        end: The last step, which is included. None continues to the end of training.
    """

    start: int
    end: int | None = None

    def __post_init__(self) -> None:
        require_count("StepRange.start", self.start, least=0)
        if self.end is not None:
            require_count("StepRange.end", self.end, least=self.start)

    def fires_at(self, step: int) -> bool:
        return self.start <= step and (self.end is None or step <= self.end)

    def next_step(self, after: int) -> int | None:
        step = max(after + 1, self.start)
        return step if self.fires_at(step) else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Threshold:
    """A value is above or below a bound.

    Attributes:
        above: Fires for higher values. Give either this or `below`.
        below: Fires for lower values. For a band, give the hook two conditions.
    """

    above: float | None = None
    below: float | None = None

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.above, self.below) if bound is not None]
        if len(bounds) != 1 or not isinstance(bounds[0], int | float) or math.isnan(bounds[0]):
            raise UserError(f"{type(self).__name__} takes one number, as `above` or as `below`.")

    def _holds(self, value: float | None) -> bool:
        above, below = self._bounds()
        return value is not None and (value > above or value < below)

    def _bounds(self) -> tuple[float, float]:
        above = math.inf if self.above is None else self.above
        return above, -math.inf if self.below is None else self.below


class Loss(Threshold):
    """Fires when the step's total loss crosses a bound. The device checks it at every step."""

    def _halt_bounds(self) -> HaltBounds:
        return HaltBounds(*self._bounds())


class GradNorm(Threshold):
    """Fires when the step's gradient norm crosses a bound. The device checks it at every step."""

    def _halt_bounds(self) -> HaltBounds:
        return HaltBounds(math.inf, -math.inf, *self._bounds())


class Memory(Threshold):
    """Fires while the memory in use, in MiB, is past a bound.

    It is read between chunks of steps, not at every step.
    """


@dataclasses.dataclass(frozen=True)
class Metadata:
    """Fires while `manager.metadata[key] == value`.

    Attributes:
        key: The entry of the manager's `metadata`.
        value: What it must equal.
    """

    key: str
    value: Any

    def _holds(self, metadata: Mapping[str, Any]) -> bool:
        return self.key in metadata and metadata[self.key] == self.value


Condition = Trigger | Loss | GradNorm | Memory | Metadata
