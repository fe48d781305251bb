"""Where training is in its data."""

import dataclasses
from typing import NamedTuple

from kauldron_lite._types import Json


class Cursor(NamedTuple):
    """The position of the next unseen batch.

    Attributes:
        batches: Its number, from which its epoch follows. It equals the step until the batch size
            changes.
        batch_size: The size of the first batch, if that is known.
        examples: The examples of all epochs before it, if the pipeline has `Epochs`.
        state: What the pipeline's iterator says of its position.
        sizes_vary: Whether a batch that ends no epoch has had another size.
    """

    batches: int = 0
    batch_size: int | None = None
    examples: int | None = None
    state: Json = None
    sizes_vary: bool = False


class FromExample(int):
    """The `state` that makes `iter_from` start at an example, counted over all epochs."""


@dataclasses.dataclass(frozen=True)
class Epochs:
    """How epochs of `length` examples are cut into batches of `size`, from any example on.

    >>> epochs = Epochs(length=10, size=4)
    >>> epochs.advance(1, batches=1), epochs.advance(1, batches=2)
    (5, 10)

    Attributes:
        smallest: An epoch ends in a smaller batch if this many examples are left. None drops them.
    """

    length: int
    size: int
    smallest: int | None = None

    @property
    def batches_per_epoch(self) -> int:
        """At least one, so that data that is too small is refused by those who read it."""
        return max(self.batches_left(0), 1)

    def batches_left(self, examples: int) -> int:
        """The batches from an example to the end of its epoch."""
        full, rest = divmod(self.length - examples % self.length, self.size)
        return full + (rest >= (self.smallest or self.size))

    def advance(self, examples: int, batches: int) -> int:
        """The first example of the batch that comes so many batches later."""
        if (beyond := batches - self.batches_left(examples)) < 0:
            return examples + batches * self.size
        epochs, batches = divmod(beyond, self.batches_per_epoch)
        return (examples // self.length + 1 + epochs) * self.length + batches * self.size

    def batch_number(self, examples: int) -> int:
        """Numbers a batch so that every epoch ends at a multiple of `batches_per_epoch`."""
        return (examples // self.length + 1) * self.batches_per_epoch - self.batches_left(examples)

    def start(self, batch_number: int, state: Json) -> int:
        """The first example for `iter_from(batch_number, state)`."""
        return int(state) if isinstance(state, FromExample) else self.advance(0, batch_number)
