"""A pipeline as training reads it: from a cursor, which each batch moves on."""

import dataclasses
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._types import Batch
from kauldron_lite.data._arrays import without_text
from kauldron_lite.data._cursor import Cursor, FromExample
from kauldron_lite.data._in_memory import InMemoryPipeline
from kauldron_lite.data._iterable import IterablePipeline
from kauldron_lite.data._on_policy import OnPolicyPipeline, draw, require_structure
from kauldron_lite.data._pipeline import Pipeline
from kauldron_lite.state import TrainState

_log = logging.getLogger(__name__)


class Stream:
    """The batches of `ds`, less their text. The first of them is like `batch_spec`.

    `is_look_stale` says that callbacks may change the source between the look at its shapes and
    the first update.
    """

    def __init__(self, ds: Pipeline, batch_spec: Batch, *, is_look_stale: bool = False) -> None:
        self._is_look_stale = is_look_stale
        self.ds, self.batch_spec, self._epochs = ds, batch_spec, ds._epochs
        self.batch_size = self._epochs.size if self._epochs else batch_size_of(batch_spec)

    @property
    def kind(self) -> str:
        """The same for two pipelines that can read each other's `Cursor.state`."""
        source: Any = self.ds.source if isinstance(self.ds, IterablePipeline) else self.ds
        is_named = inspect.isroutine(source) or inspect.isclass(source)
        return (source if is_named else type(source)).__qualname__

    @property
    def lookahead(self) -> int | None:
        """How many batches may be drawn before their step. None leaves that to the loop."""
        if isinstance(self.ds, IterablePipeline):
            return self.ds.lookahead
        return 0 if isinstance(self.ds, OnPolicyPipeline) else None

    @property
    def examples(self) -> Batch | None:
        """Every example, if the batches are nothing but the rows that `indices` names."""
        if isinstance(self.ds, InMemoryPipeline) and not self.ds._loaded.per_batch:
            return without_text(self.ds.examples)
        return None

    def seek(self, cursor: Cursor) -> Cursor:
        """The cursor of the same example in this pipeline, whose batch size may be another."""
        then, now, epochs = cursor.batch_size, self.batch_size, self._epochs
        if epochs and (cursor.state is None or then in (None, now)):
            examples = cursor.examples
            if examples is None:
                examples = dataclasses.replace(epochs, size=then or now).advance(0, cursor.batches)
            examples = epochs.advance(examples, 0)
            return Cursor(epochs.batch_number(examples), now, examples, cursor.state)
        if cursor.batches and then not in (None, now):
            self._allow_batch_size(cursor)
        return Cursor(cursor.batches, now, None, cursor.state)

    def advance(self, cursor: Cursor, batches: int) -> Cursor:
        """The cursor so many batches later, as far as counting tells."""
        examples = cursor.examples
        if self._epochs and examples is not None:
            examples = self._epochs.advance(examples, batches)
        return Cursor(cursor.batches + batches, cursor.batch_size, examples)

    def indices(self, cursor: Cursor, count: int) -> np.ndarray:
        """The rows of up to `count` global batches of one size, as int32 `[n, batch]`."""
        assert isinstance(self.ds, InMemoryPipeline) and cursor.examples is not None
        return self.ds._indices(cursor.examples, count)

    def read(
        self, cursor: Cursor, get_state: Callable[[], TrainState]
    ) -> Iterator[tuple[Batch, Cursor]]:
        """This host's share of each batch from `cursor` on, with the cursor after it."""
        batches = self._open(cursor, get_state)
        get_position = getattr(batches, "get_state", lambda: None)
        sizes = {self.batch_size}
        for batch in map(without_text, batches):
            cursor = self.advance(cursor, 1)._replace(state=get_position())
            sizes.add(batch_size_of(batch) * jax.process_count())
            # One smaller size is an epoch's last batch. With more, there is no batch size.
            if not self._epochs and (len(sizes) > 2 or max(sizes) > self.batch_size):
                cursor = cursor._replace(batch_size=None)
            yield batch, cursor

    def _open(self, cursor: Cursor, get_state: Callable[[], TrainState]) -> Iterator[Batch]:
        if isinstance(self.ds, OnPolicyPipeline):
            return self._on_policy(self.ds, cursor.batches, get_state)
        is_early = self._is_look_stale and self.lookahead is not None and not cursor.batches
        if is_early and isinstance(self.ds, IterablePipeline):
            self.ds._reader.look_again()
        state = cursor.state
        if self._epochs and cursor.examples not in (None, self._epochs.advance(0, cursor.batches)):
            state = FromExample(cursor.examples or 0)
        return self.ds.iter_from(cursor.batches, state)

    def _on_policy(
        self, ds: OnPolicyPipeline, first: int, get_state: Callable[[], TrainState]
    ) -> Iterator[Batch]:
        for number in itertools.count(first):
            batch = without_text(draw(ds, get_state(), number))
            require_structure(batch, self.batch_spec, number)
            yield batch

    def _allow_batch_size(self, cursor: Cursor) -> None:
        change = f"train_ds has batches of {self.batch_size}, but had {cursor.batch_size} so far"
        if cursor.state is None and not isinstance(self.ds, OnPolicyPipeline):
            raise UserError(
                f"{change}. This {type(self.ds).__name__} can only skip whole batches, so it "
                "cannot go on at the next unseen example. Go back to that batch size (to save "
                "memory, set num_microbatches), or use a new workdir and take the weights along "
                "with kd.ckpts.PartialKauldronLoader."
            )
        if cursor.state is not None and not self.ds._state_counts_examples:
            _log.warning(
                "%s. It goes on from its own saved state, which is the next unseen example only "
                "if that state counts examples, not batches.",
                change,
            )


def batch_size_of(batch: Batch) -> int:
    """The length of the first array that has one."""
    return next((shape[0] for shape in map(np.shape, jax.tree.leaves(batch)) if shape), 1)


def require_a_batch(ds: Pipeline) -> None:
    """Refuses arrays that are smaller than one batch."""
    if isinstance(ds, InMemoryPipeline):
        ds._require_a_batch()
