"""Brings training batches to the devices, many at a time and ahead of the loop."""

import bisect
import collections
import copy
import dataclasses
import functools
import itertools
import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._types import Batch
from kauldron_lite.data import Cursor, Prefetcher, Stream
from kauldron_lite.sharding import ShardingStrategy, all_reduce_max
from kauldron_lite.state import TrainState
from kauldron_lite.step import MAX_CHUNK, Batches, Span, Stack, size_of, specs_of, stack_batches

_BLOCK_BYTES = 16 * 2**20
_SHORT_STACK_BYTES = 2**18  # Padding to this is all that a rare shape can waste in a block.
_BLOCK_SECONDS = 0.1  # A slow source hands over what it has after this long.
_BLOCKS_AHEAD = 3
_RESIDENT_SHARE = 0.25  # Of a device's memory.
_RESIDENT_BYTES_ON_CPU = 2 * 2**30  # Over all CPU devices, since each holds a copy.


class Segment(NamedTuple):
    """Batches of one shape, for the updates that start from steps `start` to `stop - 1`."""

    start: int
    stop: int
    batches: Batches
    first: int  # The step that position 0 of `batches` stands for.


@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive segments that reached the devices together.

    Attributes:
        cursor_after: The cursor after so many of its batches.
    """

    segments: list[Segment]
    cursor_after: Callable[[int], Cursor]
    ends_data: bool = False

    @property
    def start(self) -> int:
        """The step that its first update starts from."""
        return self.segments[0].start

    @property
    def stop(self) -> int:
        """The step that its last update reaches."""
        return self.segments[-1].stop

    def between(self, start: int, stop: int) -> Iterator[Segment]:
        """The parts of its segments that lead from step `start` to step `stop`."""
        index = bisect.bisect(self.segments, start, key=lambda segment: segment.stop)
        for segment in itertools.takewhile(lambda x: x.start < stop, self.segments[index:]):
            yield segment._replace(start=max(segment.start, start), stop=min(segment.stop, stop))

    def batch(self, step: int) -> Batch:
        """The batch of the update that starts from `step`."""
        segment = next(self.between(step, step + 1))
        return segment.batches.take(step - segment.first)

    def cursor(self, step: int) -> Cursor:
        """Where a run that resumes at `step` goes on."""
        return self.cursor_after(step - self.start)


class _Draft:
    """The block that is being filled. Its lock is free only while a batch is being drawn."""

    def __init__(self, start: int) -> None:
        self.start, self.lock = start, threading.Lock()
        self.spans: list[Span] = []
        self.cursors: collections.deque[Cursor] = collections.deque()
        self.lock.acquire()

    def batches(self, pairs: Iterator[tuple[Batch, Cursor]]) -> Iterator[Batch]:
        while True:
            self.lock.release()
            try:
                pair = next(pairs, None)
            finally:
                self.lock.acquire()
            if pair is None:
                return
            self.cursors.append(pair[1])
            yield pair[0]

    def begin(self, spans: list[Span]) -> None:
        self.spans = spans

    def finish(self, spans: list[Span]) -> Block:
        block = self._block(spans)
        for _ in range(block.stop - self.start):
            self.cursors.popleft()
        self.start, self.spans = block.stop, []
        return block

    def so_far(self, *, less: int) -> Block | None:
        """For another thread: the batches but the last `less`, if the source keeps it waiting."""
        if not self.lock.acquire(blocking=False):
            return None
        try:
            spans = [x._replace(stack=copy.copy(x.stack)) for x in self.spans]
            spans[-1:] = [
                x._replace(stop=x.stop - less) for x in spans[-1:] if x.stop - less > x.start
            ]
            return self._block(spans) if spans else None
        finally:
            self.lock.release()

    def _block(self, spans: Sequence[Span]) -> Block:
        segments, step = [], self.start
        for stack, start, stop in spans:
            segments.append(Segment(step, step + stop - start, stack.on_device, step - start))
            step = segments[-1].stop
        cursors = dict(zip(range(1, step - self.start + 1), self.cursors, strict=False))
        return Block(segments, cursors.__getitem__)


class DataSource:
    """The blocks of a stream. `get_state` serves one that makes its batches from the weights.

    Attributes:
        is_resident: Whether the examples stay on the devices, so that a block is only indices.
        reads_ahead: If not, a block is drawn at the moment that it is asked for.
    """

    def __init__(
        self, stream: Stream, sharding: ShardingStrategy, get_state: Callable[[], TrainState]
    ) -> None:
        self.stream, self._sharding, self._get_state = stream, sharding, get_state
        self.is_resident = stream.examples is not None and _fits(stream.examples, sharding)
        self.reads_ahead = stream.lookahead is None
        self._held: list[Block] = []
        self._blocks: Iterator[Block] = iter(())

    def seek(self, cursor: Cursor, start: int, stop: int | None, *, skip: int, peek: bool) -> None:
        """Feeds steps `start` to `stop`, from `skip` batches after `cursor`.

        With `peek` it reads one batch past `stop`, to tell whether the data ends there.
        """
        if isinstance(self._blocks, Prefetcher):
            self._blocks.close(timeout=None)  # Its source may be one object with one position.
        self._held, cursor = [], self.stream.skip(cursor, skip, self._get_state)
        self._lead = cursor.batches - start  # A batch's number, less its step.
        self._draft: _Draft | None = None
        self._may_end = peek  # Then a batch is used only once it is known whether it is the last.
        if self.is_resident:
            self._blocks = self._indexed(cursor, start, stop)
        elif self.reads_ahead:
            self._blocks = Prefetcher(self._streamed(cursor, start, stop, peek), _BLOCKS_AHEAD)
        else:
            self._blocks = self._on_demand(cursor, start)

    def revisit(
        self, cursor: Cursor, start: int, stop: int, *, skip: int
    ) -> Iterator[tuple[Block, int]]:
        """Each of those steps with its block. Then it has only what it held, until a `seek`."""
        held = self._held
        self.seek(cursor, start, stop, skip=skip, peek=False)
        yield from ((block, x) for x in range(start, stop) if (block := self.block_from(x)))
        self._held = held

    def block_from(self, step: int) -> Block | None:
        """The block for the update that starts from `step`, or None if the data has ended."""
        while self.is_late(step):
            pass
        if held := self._held_for(step):
            return held
        block = next(self._blocks, None)
        _require_hosts_alike(block, step)
        return block and self._hold(block)

    def is_late(self, step: int) -> bool:
        """Whether the block for `step` takes over a second to come. Several hosts cannot tell.

        Batches that were drawn before the source went silent are not kept waiting.
        """
        if not isinstance(self._blocks, Prefetcher) or jax.process_count() > 1:
            return False
        if self._held_for(step):
            return False
        while self._blocks.is_ready(timeout=1):
            if (block := self._blocks.peek()) is None or block.stop > step:
                return False
            next(self._blocks)  # Its batches were all used while it was a draft.
        part = self._draft and self._draft.so_far(less=self._may_end)
        if part and part.start <= step < part.stop:
            self._hold(part)
        return not self._held_for(step)

    def release(self, step: int) -> None:
        """Lets go of the blocks before `step`. Until then the loop can go back to them."""
        self._held = [block for block in self._held if block.stop > step]

    def close(self) -> None:
        """Stops reading."""
        if isinstance(self._blocks, Prefetcher):
            self._blocks.close()

    def _hold(self, block: Block) -> Block:
        if transform := self.stream.transform:
            segments = [
                x._replace(batches=x.batches.transformed(transform, x.first + self._lead))
                for x in block.segments
            ]
            block = dataclasses.replace(block, segments=segments)
        self._held.append(block)
        return block

    def _held_for(self, step: int) -> Block | None:
        return next((held for held in self._held if held.start <= step < held.stop), None)

    def _indexed(self, cursor: Cursor, step: int, stop: int | None) -> Iterator[Block]:
        stream, put = self.stream, self._sharding.put_replicated
        examples, size = put(stream.examples), stream.batch_size
        most = _stack_length(4 * size, _BLOCK_BYTES)
        while len(rows := stream.indices(cursor, most if stop is None else min(most, stop - step))):
            length = most if rows.shape[1] == size else _stack_length(rows[0].nbytes)
            padded = np.zeros((length, rows.shape[1]), np.int32)
            padded[: len(rows)] = rows
            segment = Segment(step, step + len(rows), Batches(put(padded), examples), first=step)
            yield Block([segment], functools.partial(stream.advance, cursor))
            step, cursor = segment.stop, stream.advance(cursor, len(rows))

    def _streamed(
        self, cursor: Cursor, start: int, stop: int | None, peek: bool
    ) -> Iterator[Block]:
        pairs = self.stream.read(cursor, self._get_state)
        wanted = itertools.islice(pairs, None if stop is None else max(stop - start, 0))
        # Several hosts must cut their blocks alike, so they cannot go by the clock.
        seconds = _BLOCK_SECONDS if jax.process_count() == 1 else math.inf
        for block, is_last in self._stacked(wanted, start, seconds):
            ends_data = is_last and (block.stop != stop or (peek and next(pairs, None) is None))
            yield dataclasses.replace(block, ends_data=ends_data)

    def _on_demand(self, cursor: Cursor, step: int) -> Iterator[Block]:
        pairs, count = self.stream.read(cursor, self._get_state), (self.stream.lookahead or 0) + 1
        for pair in pairs:
            drawn = itertools.chain([pair], itertools.islice(pairs, count - 1))
            for block, _ in self._stacked(drawn, step, math.inf):
                yield block
                step = block.stop

    def _stacked(
        self, pairs: Iterator[tuple[Batch, Cursor]], step: int, seconds: float
    ) -> Iterator[tuple[Block, bool]]:
        draft = self._draft = _Draft(step)
        limits = {"max_batches": MAX_CHUNK, "max_bytes": _BLOCK_BYTES}
        for spans, is_last in stack_batches(
            draft.batches(pairs),
            self._new_stack,
            **limits,
            max_seconds=seconds,
            on_group=draft.begin,
        ):
            yield draft.finish(spans), is_last

    def _new_stack(self, batch: Batch) -> Stack:
        """Its length is part of the program, so it follows from the shape and never from timing."""
        size = size_of(batch)
        is_usual = self.reads_ahead and size * jax.process_count() == self._usual_bytes
        length = _stack_length(size, _BLOCK_BYTES if is_usual else _SHORT_STACK_BYTES)
        return Stack(batch, length, self._sharding)

    @functools.cached_property
    def _usual_bytes(self) -> int:
        return size_of(self.stream.batch_spec)


def usual_batches(stream: Stream, sharding: ShardingStrategy, memory: int | None) -> Batches:
    """The specs of a block of whole batches. `memory` is that of a device that is not here."""
    batch, examples, room = stream.batch_spec, None, _BLOCK_BYTES
    layouts, size = sharding.batch_shardings(batch), size_of(batch) // jax.process_count()
    if stream.examples is not None and _fits(stream.examples, sharding, memory):
        batch, layouts = jax.ShapeDtypeStruct((stream.batch_size,), np.int32), sharding.replicated
        examples = jax.tree.map(lambda x: x.update(sharding=layouts), specs_of(stream.examples))
        size = size_of(batch)
    elif stream.lookahead is not None:
        room = _SHORT_STACK_BYTES

    def stacked(spec: Any, layout: Any) -> jax.ShapeDtypeStruct:
        layout = layout.update(spec=(None, *layout.spec)) if layout.spec else layout
        return spec.update(shape=(_stack_length(size, room), *spec.shape), sharding=layout)

    return Batches(jax.tree.map(stacked, batch, layouts), examples, stream.transform)


def _stack_length(batch_bytes: int, room: int = _SHORT_STACK_BYTES) -> int:
    return min(max(room // max(batch_bytes, 1), 1), MAX_CHUNK)


def _fits(examples: Batch, sharding: ShardingStrategy, limit: int | None = None) -> bool:
    devices: set[Any] = sharding.replicated.addressable_devices
    limit = limit or (next(iter(devices)).memory_stats() or {}).get("bytes_limit")
    room = limit * _RESIDENT_SHARE if limit else _RESIDENT_BYTES_ON_CPU / len(devices)
    return size_of(examples) <= room


def _require_hosts_alike(block: Block | None, step: int) -> None:
    if jax.process_count() == 1:
        return
    segments = block.segments if block else []
    shapes = [(x.stop, [y.shape for y in jax.tree.leaves(x.batches)]) for x in segments]
    mark = zlib.crc32(repr((shapes, block and block.ends_data)).encode())
    if all_reduce_max([mark, -mark]) != [mark, -mark]:
        raise UserError(
            f"From step {step} on, the processes' train_ds differ in the number or size of their "
            "batches. Give each the same number of whole batches, as drop_remainder=True does."
        )
