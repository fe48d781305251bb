"""Consecutive batches, stacked so that they travel to the devices together."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from kauldron_lite._types import Batch, PyTree
from kauldron_lite.data import KeyedChain
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.step._trees import specs_of


class Batches(NamedTuple):
    """Batches of one shape on the device, stacked on a leading axis.

    With `examples`, `stacked` holds only indices into them. `transform` is keyed for position 0.
    """

    stacked: PyTree
    examples: Batch | None = None
    transform: KeyedChain | None = None

    @property
    def layout(self) -> Hashable:
        """Equal for batches that one compiled program can take."""
        leaves, structure = jax.tree.flatten(self)
        return structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]

    def at(self, position: Any) -> Batch:
        """One batch, inside a program."""
        batch = jax.tree.map(
            lambda x: jax.lax.dynamic_index_in_dim(x, position, keepdims=False), self.stacked
        )
        if self.examples is not None:
            batch = jax.tree.map(lambda x: x.at[batch].get(mode="promise_in_bounds"), self.examples)
        return self.transform.after(position)(batch) if self.transform else batch

    def transformed(self, transform: KeyedChain | None, first: int) -> Self:
        """With a pipeline's transforms. `first` is the number of the batch at position 0."""
        return self._replace(transform=transform and transform.after(first))

    def take(self, position: int) -> Batch:
        """One batch, for the host to hand on."""
        return _batch_at(self, np.int32(position))


_batch_at = jax.jit(Batches.at)


class Stack:
    """Room on the host for `length` batches like `batch`.

    What stays unfilled is padding, so that all stacks of a shape share a compiled program.
    """

    def __init__(self, batch: Batch, length: int, sharding: ShardingStrategy) -> None:
        self.count, self.length, self.batch_bytes = 0, length, size_of(batch)
        self._sharding = sharding
        specs, self._structure = jax.tree.flatten(specs_of(batch))
        self._arrays = [np.empty((length, *spec.shape), spec.dtype) for spec in specs]

    def add(self, batch: Batch) -> None:
        """Copies `batch`, whose source may then reuse its arrays."""
        for array, leaf in zip(self._arrays, jax.tree.leaves(batch), strict=True):
            array[self.count] = leaf
        self.count += 1

    def __getitem__(self, position: int) -> Batch:
        return jax.tree.unflatten(self._structure, [x[position, ...] for x in self._arrays])

    @functools.cached_property
    def on_device(self) -> Batches:
        """The first use starts the transfer."""
        stacked = jax.tree.unflatten(self._structure, self._arrays)
        return Batches(self._sharding.put_batch(stacked, stacked=True))


class Span(NamedTuple):
    """Consecutive batches that lie side by side in a stack."""

    stack: Stack
    start: int
    stop: int


def stack_batches(
    batches: Iterable[Batch],
    new_stack: Callable[[Batch], Stack],
    *,
    max_batches: int,
    max_bytes: int,
    max_seconds: float = math.inf,
    on_group: Callable[[list[Span]], None] = lambda group: None,
) -> Iterator[tuple[list[Span], bool]]:
    """Groups batches, with a stack for each shape. Yields each group, and whether it is the last.

    The batches before a failure of their source are still yielded. `on_group` is shown each group
    as it begins, and may watch it grow.
    """
    group: list[Span] = []
    stacks: dict[Hashable, Stack] = {}
    count, size, deadline = 0, 0, math.inf
    try:
        for batch in batches:
            stack = stacks.get(layout := layout_of(batch))
            added = size_of(batch) if stack is None else stack.batch_bytes
            is_full = count == max_batches or size + added > max_bytes
            if group and (is_full or time.monotonic() > deadline):
                yield group, False
                group, stacks, stack, count, size = [], {}, None, 0, 0
            if not group:
                deadline = time.monotonic() + max_seconds
                on_group(group)
            if stack is None or stack.count == stack.length:
                stack = stacks[layout] = new_stack(batch)
            stack.add(batch)
            start = group.pop().start if group and group[-1].stack is stack else stack.count - 1
            group.append(Span(stack, start, stack.count))
            count, size = count + 1, size + added
    except (Exception, KeyboardInterrupt):
        if group:
            yield group, False
        raise
    if group:
        yield group, True


def layout_of(batch: Batch) -> Hashable:
    """Equal for batches of the same structure, shapes and types. Quicker than their specs."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, *[(leaf.shape, leaf.dtype) for leaf in map(np.asarray, leaves)]


def size_of(tree: PyTree) -> int:
    """The bytes that the arrays of `tree`, or those that its specs describe, take on a device."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(specs_of(tree)))
