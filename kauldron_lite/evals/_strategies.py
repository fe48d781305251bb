"""When an evaluator runs, beyond the triggers that the whole loop shares."""

import abc
import dataclasses
from typing import Any

from kauldron_lite._triggers import Trigger


class RunStrategy(Trigger):
    """Base for a rule of your own on which steps to evaluate inside training."""

    @abc.abstractmethod
    def should_eval_in_train(self, step: int) -> bool:
        """Whether to evaluate at a step. It is called ahead of time, so it must be pure.

        Args:
            step: The number of updates made.
        """

    def fires_at(self, step: int) -> bool:
        return self.should_eval_in_train(step)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Standalone(Trigger):
    """Never fires inside training: a separate job evaluates checkpoints. See `continuous_eval`.

    Attributes:
        job_group: Accepted for Kauldron's configs. It has no effect.
        platform: Accepted for Kauldron's configs. It has no effect.
    """

    job_group: str | None = None
    platform: Any = None

    def fires_at(self, step: int) -> bool:
        return False

    def next_step(self, after: int) -> None:
        return None


class StandaloneEveryCheckpoint(Standalone):
    """A separate job, `kauldron-lite eval`, evaluates each checkpoint as it appears."""


class StandaloneLastCheckpoint(Standalone):
    """A separate job, `kauldron-lite eval`, evaluates the last checkpoint once training ends."""
