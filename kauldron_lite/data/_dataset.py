"""An iterable of batches, and the ways to derive one from another."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from kauldron_lite import sharding as shardings
from kauldron_lite._errors import UserError, require_count
from kauldron_lite.data._arrays import as_arrays, with_rows
from kauldron_lite.data._prefetcher import Prefetcher

_END = object()


class IterableDataset(abc.ABC):
    """An iterable of batches that can be read many times: the base class of pipelines.

    Its methods work on whole batches and return new iterables, for a notebook or a loop of your
    own. With several hosts, each yields its own shard of each batch.
    """

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """Yields the batches from the start."""

    def __len__(self) -> int:
        """The number of batches. It raises `TypeError` if that is infinite or unknown."""
        raise TypeError(f"This {type(self).__name__} is endless, or its length is unknown.")

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def endless(self) -> bool:
        """Whether the batches are known to repeat forever."""
        return False

    @functools.cached_property
    def element_spec(self) -> Any:
        """A tree of `jax.ShapeDtypeStruct` for the first global batch, over all hosts."""
        batch = next(iter(self), _END)
        if batch is _END:
            raise UserError(f"{type(self).__name__} yields no batch.")
        leaves = jax.tree.leaves(batch)
        if all(isinstance(x, jax.Array) and not x.is_fully_addressable for x in leaves):
            return with_rows(batch, lambda rows: rows)
        return with_rows(as_arrays(batch), lambda rows: rows * jax.process_count())

    def map(self, map_fn: Callable[[Any], Any]) -> "IterableDataset":
        """Applies a function to each batch.

        Args:
            map_fn: Takes a batch and returns the new one.
        """
        return Derived(lambda: map(map_fn, self), self.__len__, self.endless)

    def device_put(self, sharding: Any = None) -> "IterableDataset":
        """Puts each batch on the devices.

        Args:
            sharding: How to lay it out. None splits it along its first dimension.
        """
        sharding = shardings.FIRST_DIM if sharding is None else sharding
        return self.map(lambda batch: shardings.device_put(batch, sharding))

    def take(self, num_examples: int) -> "IterableDataset":
        """Keeps only the first batches.

        Args:
            num_examples: The most *batches* to yield. The name is Kauldron's.
        """
        require_count("The argument of take()", num_examples, least=0)
        return Derived(
            lambda: itertools.islice(self, num_examples),
            lambda: num_examples if self.endless else min(num_examples, len(self)),
        )

    def cache(self) -> "IterableDataset":
        """Keeps the batches of the first complete pass, and yields those from then on."""
        if self.endless:
            raise UserError("Endless data cannot be cached. Use take(n).cache().")
        passes: list[list[Any]] = []

        def record() -> Iterator[Any]:
            batches = []
            for batch in self:
                batches.append(batch)
                yield batch
            passes.append(batches)

        return Derived(lambda: passes[0] if passes else record(), self.__len__)

    def prefetch(self, buffer_size: int = 1) -> "IterableDataset":
        """Prepares batches ahead, in a thread.

        Args:
            buffer_size: The most batches to hold ready.
        """
        require_count("The argument of prefetch()", buffer_size)

        def read_ahead() -> Iterator[Any]:
            with contextlib.closing(Prefetcher(self, buffer_size)) as batches:
                yield from batches

        return Derived(read_ahead, self.__len__, self.endless)


def known_length(batches: Any) -> int | None:
    """How many batches there are, unless they are endless or do not say."""
    try:
        return len(batches)
    except TypeError:
        return None


class Derived(IterableDataset):
    """A data set given by a function for its batches and one for their number."""

    def __init__(
        self, batches: Callable[[], Iterable[Any]], length: Callable[[], int], endless: bool = False
    ) -> None:
        self._batches, self._length, self.endless = batches, length, endless

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches())

    def __len__(self) -> int:
        return self._length()
