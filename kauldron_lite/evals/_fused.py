"""Many small batches of an evaluation in one transfer and one dispatch."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._types import Batch
from kauldron_lite.data import KeyedChain, batch_size_of
from kauldron_lite.sharding import ShardingStrategy
from kauldron_lite.state import AuxiliariesState, TrainState
from kauldron_lite.step import (
    Batches,
    Program,
    Stack,
    is_slow_in_loop,
    layout_of,
    operations,
    size_of,
    stack_batches,
)

_MAX_BATCHES = 64
_MAX_BYTES = 4 * 2**20  # Of the batches and their states together.


class Result(NamedTuple):
    """What one batch gave."""

    number: int
    get_batch: Callable[[], Any]
    aux: AuxiliariesState


class FusedSteps:
    """Runs `step(number, state, batch)` in a device loop, on one process.

    Each batch still gives a state of its own, so the host merges exactly what it would have.
    Only batches like the first are looped over, so that odd ones compile one plain program each.
    """

    def __init__(
        self,
        step: Program,
        loop: Program,
        transform: KeyedChain | None,
        sharding: ShardingStrategy,
    ) -> None:
        self._step, self._loop, self._transform, self._sharding = step, loop, transform, sharding
        self._looped: tuple[Any, int] | None = None  # A layout, and how many go in a dispatch.

    def dispatches(self, state: TrainState, batches: Iterable[Any]) -> Iterator[Iterable[Result]]:
        """Queues each dispatch as it is reached. Reading its results waits for it."""
        number, new_stack = 0, functools.partial(self._new_stack, state)
        groups = stack_batches(batches, new_stack, max_batches=_MAX_BATCHES, max_bytes=_MAX_BYTES)
        for stack, start, stop in (span for group, _ in groups for span in group):
            if stack.length > 1:
                numbers = np.array([number - start, start, stop], np.int32)
                group = stack.on_device.transformed(self._transform, number - start)
                states = self._loop(numbers, state, group)
                yield _unstack(states, group, number - start, range(start, stop))
                number += stop - start
            elif batch_size_of(stack[0]):
                batch = transformed(self._transform, number, self._sharding.put_batch(stack[0]))
                yield alone(number, batch, self._step(np.int32(number), state, batch))
                number += 1

    def _new_stack(self, state: TrainState, batch: Batch) -> Stack:
        self._looped = self._looped or (layout_of(batch), self._length(state, batch))
        layout, length = self._looped
        return Stack(batch, max(length, 1) if layout_of(batch) == layout else 1, self._sharding)

    def _length(self, state: TrainState, batch: Batch) -> int:
        if not (size := size_of(batch)):
            return 1
        ahead = self._transform.chain.traced(batch) if self._transform else ()
        batch = transformed(self._transform, 0, self._sharding.put_batch(batch))
        traced = self._step.plain.trace(np.int32(0), state, batch)
        if is_slow_in_loop(operations([ahead, traced.jaxpr]), self._sharding.platform):
            return 1
        return min(_MAX_BYTES // (size + size_of(traced.out_info)), _MAX_BATCHES)


def looped(step: Program, sharding: ShardingStrategy, options: dict[str, Any]) -> Program:
    """The `loop` of `FusedSteps`."""
    return Program(functools.partial(_loop, step.plain), sharding, **options)


def transformed(transform: KeyedChain | None, number: int, batch: Batch) -> Batch:
    """Batch `number` after a pipeline's `batch_transforms`."""
    return transform.after(number)(batch) if transform else batch


def alone(number: int, batch: Batch, aux: AuxiliariesState) -> list[Result]:
    """The results of a dispatch of one batch."""
    return [Result(number, lambda: batch, aux)]


def _loop(step: Any, span: jax.Array, state: TrainState, group: Batches) -> AuxiliariesState:
    first, start, stop = span

    def run(position: Any) -> AuxiliariesState:
        return step(first + position, state, group.at(position))

    def record(position: jax.Array, states: AuxiliariesState) -> AuxiliariesState:
        return jax.tree.map(lambda all_, one: all_.at[position].set(one), states, run(position))

    length = len(jax.tree.leaves(group)[0])
    specs = jax.eval_shape(run, first)
    blank = jax.tree.map(lambda spec: jnp.zeros((length, *spec.shape), spec.dtype), specs)
    return jax.lax.fori_loop(start, stop, record, blank)


def _unstack(
    states: AuxiliariesState, group: Batches, first: int, positions: range
) -> Iterator[Result]:
    leaves, structure = jax.tree.flatten(jax.device_get(states))
    for position in positions:
        aux = jax.tree.unflatten(structure, [leaf[position, ...] for leaf in leaves])
        yield Result(first + position, functools.partial(group.take, position), aux)
