"""What a run keeps of its refused updates and rewinds, and what the loop asks of a guard."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kauldron_lite._triggers import HaltBounds
from kauldron_lite.data import Cursor


class Refusal(NamedTuple):
    """An update that was thrown away. It still counts as a step.

    Attributes:
        batch: The number of its batch.
        is_abandoned: Whether a rewind has since gone back past it.
    """

    step: int
    batch: int
    reason: str
    is_abandoned: bool = False


class Rewind(NamedTuple):
    """A run went back from `from_step` to `step`, and there passed over `skip_batches` batches.

    Attributes:
        checkpoint: The step that was restored. From there the run repeats itself up to `step`.
        first_batch: The number of the first batch that was passed over.
        earliest_step: The earliest step that the guard may go back to from then on.
    """

    step: int
    skip_batches: int
    reason: str
    by_guard: bool = False
    from_step: int = 0
    checkpoint: int = 0
    first_batch: int = 0
    earliest_step: int = 0


class Past(Protocol):
    """The side of the loop from which a guard learns whether the weights or the data are sick."""

    rewinds: Sequence[Rewind]
    cursor: Cursor  # After the last update.
    next_batch: int  # The number of the batch at which the device has halted.

    def earliest_step(self) -> int | None:
        """The first step that a rewind can reach. None if the run stores no checkpoints."""

    def measure(self, step: int, cursor: Cursor, count: int) -> np.ndarray:
        """The `[count, 2]` losses and gradient norms of today's weights in updates of that time."""


class Guard:
    """Decides which updates count. This one lets all through.

    No answer may depend on where chunks were cut, or on which checkpoints happen to exist.

    Attributes:
        is_active: If so, it also answers for updates that are not finite.
    """

    is_active = False

    def start(self, step: int) -> None:
        """The run goes on from `step`. Callbacks have their states back."""

    def next_review(self, step: int) -> int | None:
        """The first step after `step` that no chunk may cross."""
        return None

    def bounds(self, step: int) -> HaltBounds:
        """What halts a chunk from `step` on. One chunk before it may still be running."""
        return HaltBounds()

    def observe(self, values: np.ndarray, cursor: Cursor) -> None:
        """Takes the `[n, 2]` losses and gradient norms of a chunk, which has reached `cursor`."""

    def judge(
        self, step: int, values: np.ndarray, problem: str | None, past: Past
    ) -> Rewind | str | None:
        """The device has halted before the update that makes `step`, with this loss and norm.

        Returns a rewind, the reason to refuse the update, or None to let it be made. `problem`
        is set if it is not finite.
        """
        return None

    @property
    def way_back_to(self) -> int | None:
        """The earliest step that it may yet rewind to."""
        return None
