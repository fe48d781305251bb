"""Keeps the device busy: queues chunks of updates, and collects their results a chunk behind."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._memory import release_free_memory
from kauldron_lite._triggers import HaltBounds
from kauldron_lite._types import PyTree
from kauldron_lite.callbacks import Guard
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._schedule import Plan
from kauldron_lite.loop._source import Block
from kauldron_lite.sharding import all_reduce_max
from kauldron_lite.state import AuxiliariesState, TrainState, as_number
from kauldron_lite.step import (
    MAX_CHUNK,
    ChunkArgs,
    ChunkProgram,
    ChunkResult,
    require_same_specs,
    specs_of,
)

_IN_FLIGHT = 2
_CHUNK_SECONDS = 0.15  # Two chunks pass before an interrupt takes hold.
# Every dispatch maps its temporary memory afresh, which can take a quarter of a slow step's time.
_FEWEST_STEPS, _MOST_SECONDS = 8, 1.0
_GROWTH = 8


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Updates that the device has made.

    Attributes:
        result: Describes the last attempt, which after a halt is the update to come.
        losses: One for each update, and likewise `tokens` and, under a guard, `grad_norms`.
        aux: The losses and metrics of the last update, if the plan asked for them.
    """

    block: Block
    result: ChunkResult
    losses: np.ndarray
    tokens: np.ndarray | None
    grad_norms: np.ndarray | None
    aux: AuxiliariesState | None

    @property
    def stop(self) -> int:
        """The step that it reached."""
        return int(self.result.step)

    @property
    def loss(self) -> float:
        """The loss of the last attempt."""
        return float(self.result.loss)

    @property
    def grad_norm(self) -> float | None:
        """The gradient norm of the last attempt. After a float16 overflow there is none."""
        overflowed = self.result.is_finite and not self.result.applied
        if self.grad_norms is not None and len(self.grad_norms) and not self.result.halted:
            overflowed = overflowed and math.isnan(self.grad_norms[-1])  # Or else it was refused.
        return None if overflowed or self.result.grad_norm is None else float(self.result.grad_norm)

    @property
    def lr(self) -> float | None:
        """The rate of the last update, if one was applied and the rate is known."""
        rate = self.result.metrics.lr
        return float(rate) if rate is not None and self.result.applied else None

    @functools.cached_property
    def row(self) -> dict[str, float]:
        """The losses, metrics and schedules of the last update, by tag."""
        assert self.aux is not None
        gauges = self.result.metrics.gauges
        return self.aux.scalars() | {tag: as_number(tag, value) for tag, value in gauges.items()}


class _Queued(NamedTuple):
    """A chunk in flight: one dispatch for each run of batches of one shape."""

    block: Block
    layouts: list[Hashable]
    args: list[ChunkArgs]
    results: list[ChunkResult]


class Executor:
    """Owns the state, which every chunk donates to the next.

    Attributes:
        state: The state after the last queued chunk.
        step: The step of the last collected chunk.
        queued: The step that the queued chunks will reach.
    """

    def __init__(
        self, program: ChunkProgram, max_length: int | str, guard: Guard, clock: Clock
    ) -> None:
        self._program, self._guard, self._clock = program, guard, clock
        self._in_flight: collections.deque[_Queued] = collections.deque()
        self._flops: dict[Hashable, Callable[[], int]] = {}  # For each layout that has compiled
        self._updates: collections.Counter[Hashable] = collections.Counter()
        most = MAX_CHUNK if program.fused else 1
        self._max_length = most if isinstance(max_length, str) else min(max_length, most)
        self._length, self._busy_since, self._stop = 1, 0.0, 0

    def reset(self, state: TrainState) -> None:
        """Drops what is in flight, and takes `state` over."""
        self._in_flight.clear()
        self.state, self._is_lent = state, False
        self.step = self.queued = int(state.step)

    def free(self) -> None:
        """Gives the state's memory back, so that another can be read into it."""
        for leaf in () if self._is_lent else jax.tree.leaves(self.state):
            leaf.delete()

    def try_out(self, block: Block, step: int) -> tuple[float, float]:
        """The loss and gradient norm that the weights would give in the update from `step`."""
        x, now = next(block.between(step, step + 1)), self._own().step
        state = self.state.replace(step=jax.device_put(np.int32(step), now.sharding))
        args = ChunkArgs(x.first, step, step + 1, measure=False, force=False)
        state, result = self._program(state, x.batches, args, HaltBounds(loss_above=-math.inf))
        self.state = state.replace(step=now)
        if not result.is_finite:
            return math.inf, math.inf
        return float(result.loss), float(result.grad_norms[0])

    def run(self, plan: Plan, block_from: Callable[[int], Block | None]) -> Iterator[Chunk]:
        """Yields each chunk while the next is running. When it ends, the device is idle.

        It ends at the plan's stop, at a halt, or where `block_from` has no more batches.
        """
        self._stop = plan.stop
        while True:
            while len(self._in_flight) < _IN_FLIGHT and self.queued < self._stop:
                if (block := block_from(self.queued)) is None:
                    self.stop_early()
                elif self.queued < self._stop:  # `block_from` may have called `stop_early`.
                    self._queue(plan, block)
            if not self._in_flight:
                return
            yield self._collect()

    def stop_early(self) -> None:
        """Lets `run` end with the chunks that are in flight."""
        self._stop = self.queued

    @property
    def is_valid(self) -> bool:
        """Whether `state` is that of `step` and can be read, also after an error."""
        leaves = jax.tree.leaves(self.state)
        return self.queued == self.step and not any(leaf.is_deleted() for leaf in leaves)

    def flops(self) -> int:
        """The model's FLOPs in the updates of this launch."""
        return sum(count * self._flops[layout]() for layout, count in self._updates.items())

    def snapshot(self) -> TrainState:
        """The state, for someone who may keep it. The next chunk then works on a copy."""
        assert not self._in_flight
        self._is_lent = True
        return self.state

    def replace_state(self, state: Any) -> None:
        """Goes on from `state`, which stays the caller's."""
        if not isinstance(state, TrainState):
            raise UserError(f"replace_state takes a TrainState, not a {type(state).__name__}.")
        require_same_specs(self.state, state, culprit="replace_state")
        if int(state.step) != self.step:
            raise UserError(f"replace_state cannot move the step from {self.step} to {state.step}.")
        self.state, self._is_lent = placed_like(self.state, state), True

    @contextlib.contextmanager
    def compiling_meanwhile(self, block: Block) -> Iterator[None]:
        """Compiles in another thread. The first chunk reports it if that fails."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            with self._clock.on("compilation"):
                pool.submit(self._program.lower(self.state, block.segments[0].batches).compile)
            yield
            with self._clock.on("compilation"):
                pool.shutdown()

    def _own(self) -> TrainState:
        if self._is_lent:
            self.state, self._is_lent = copy_of(self.state), False
        return self.state

    def _queue(self, plan: Plan, block: Block) -> None:
        measured = min(plan.stop, plan.rows.next_step(self.queued) or plan.stop)
        stop = min(measured, self.queued + self._length)
        stop, bounds = min(stop, self._guard.next_review(self.queued) or stop), plan.bounds
        if self._guard.is_active:
            bounds = HaltBounds.tightest([bounds, self._guard.bounds(self.queued)])
        chunk, refuse = _Queued(block, [], [], []), bool(plan.retry and plan.retry.is_refused)
        for x in block.between(self.queued, stop):
            args = ChunkArgs(x.first, x.start, x.stop, x.stop == measured, bool(plan.retry), refuse)
            is_new = (layout := x.batches.layout) not in self._flops
            with self._clock.on("compilation") if is_new else contextlib.nullcontext():
                self.state, result = self._program(self._own(), x.batches, args, bounds)
            if is_new:
                specs = specs_of(self.state), specs_of(x.batches)
                self._flops[layout] = functools.cache(
                    functools.partial(self._program.flops, *specs)
                )
                release_free_memory()
            chunk.layouts.append(layout)
            chunk.args.append(args)
            chunk.results.append(result)
            self.queued = x.stop
        if not self._in_flight:
            self._busy_since = time.perf_counter()
        self._in_flight.append(chunk)

    def _collect(self) -> Chunk:
        block, layouts, args, results = self._in_flight.popleft()
        last = jax.device_get(results[-1])
        if last.halted:  # Every dispatch after the first to halt has done nothing.
            results = results[: next(i for i, x in enumerate(results) if x.halted) + 1]
            last = jax.device_get(results[-1])
            self._in_flight.clear()
            self.queued = self._stop = int(last.step)
        if last.error is not None and (problem := last.error.get()):
            raise UserError(f"A check failed at step {args[-1].stop}: {problem}")
        stop = int(last.step)
        columns = jax.device_get([(x.losses, x.tokens, x.grad_norms) for x in results[:-1]])
        counts = [min(x.stop, stop) - x.start for x in args]
        for layout, count in zip(layouts, counts, strict=True):
            self._updates[layout] += max(count, 0)
        losses, tokens, norms = jax.tree.map(
            lambda *parts: np.concatenate([x[:n] for x, n in zip(parts, counts, strict=False)]),
            *columns,
            (last.losses, last.tokens, last.grad_norms),
        )
        self._fit_length(stop - self.step)
        self.step = stop
        is_measured = args[-1].measure and not last.halted
        return Chunk(block, last, losses, tokens, norms, last.metrics.aux if is_measured else None)

    def _fit_length(self, count: int) -> None:
        """Lengthens or shortens chunks towards `_CHUNK_SECONDS`. It changes no result."""
        now = time.perf_counter()
        seconds, self._busy_since = now - self._busy_since, now
        if count and self._max_length > 1:
            rate = count / (seconds + 1e-9)
            wanted = max(rate * _CHUNK_SECONDS, min(_FEWEST_STEPS, rate * _MOST_SECONDS))
            fitting = int(min(wanted, self._length * _GROWTH))
            self._length = -all_reduce_max([-max(min(fitting, self._max_length), 1)])[0]


def placed_like(model: PyTree, state: TrainState) -> TrainState:
    """`state` in the shardings of `model`."""
    return jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, model))


copy_of = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
