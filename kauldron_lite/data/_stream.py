"""A pipeline as training reads it: from a cursor, which each batch moves on."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._types import Batch
from kauldron_lite.data._arrays import batch_size_of, without_text
from kauldron_lite.data._cursor import Cursor, FromExample
from kauldron_lite.data._in_memory import InMemoryPipeline
from kauldron_lite.data._iterable import IterablePipeline
from kauldron_lite.data._on_policy import OnPolicyPipeline, draw, require_structure
from kauldron_lite.data._pipeline import Pipeline, keyed_chain_of, untransformed
from kauldron_lite.data._skipping import note_skipped
from kauldron_lite.state import TrainState

_log = logging.getLogger(__name__)


class Stream:
    """The batches of `ds`, less their text. The first of them is like `batch_spec`.

    Attributes:
        transform: The pipeline's `batch_transforms`, if any. The reader is to apply them.
    """

    def __init__(self, ds: Pipeline, batch_spec: Batch) -> None:
        self.ds, self.transform = untransformed(ds), keyed_chain_of(ds)
        self.batch_spec, self._epochs = batch_spec, self.ds._epochs
        self.batch_size = self._epochs.size if self._epochs else batch_size_of(batch_spec)

    @property
    def kind(self) -> str:
        """The same for two pipelines that can read each other's `Cursor.state`."""
        if isinstance(self.ds, IterablePipeline) and self.ds._reader.kind:
            return self.ds._reader.kind
        return type(self.ds).__qualname__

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
        if epochs and (examples := self._examples_before(cursor)) is not None:
            examples = epochs.advance(examples, 0)
            return Cursor(epochs.batch_number(examples), now, examples, cursor.state)
        if cursor.batches and then not in (None, now):
            self._allow_batch_size(cursor)
        return cursor._replace(batch_size=now, examples=None)

    def cuts_epoch_short(self, cursor: Cursor) -> bool:
        """Whether `seek` finds too few examples left in the epoch for a batch of the new size."""
        examples, epochs = self._examples_before(cursor), self._epochs
        return bool(epochs and examples and epochs.advance(examples, 0) != examples)

    def advance(self, cursor: Cursor, batches: int) -> Cursor:
        """The cursor so many batches later, as far as counting tells."""
        examples = cursor.examples
        if self._epochs and examples is not None:
            examples = self._epochs.advance(examples, batches)
        return cursor._replace(batches=cursor.batches + batches, examples=examples, state=None)

    def skip(self, cursor: Cursor, batches: int, get_state: Callable[[], TrainState]) -> Cursor:
        """The cursor so many batches later. A source with a position of its own must read them."""
        if cursor.state is None:
            return self.advance(cursor, batches) if batches else cursor
        pairs = itertools.islice(self.read(cursor, get_state), batches) if batches else ()
        for _, later in pairs:
            cursor = later
            note_skipped()
        return cursor

    def require_rereading(self) -> None:
        """Refuses a source that cannot go back within one launch."""
        source = self.ds.source if isinstance(self.ds, IterablePipeline) else None
        has_position = hasattr(source, "load_state_dict") or hasattr(source, "set_state")
        if isinstance(source, Iterator) and not has_position:
            raise UserError(
                "train_ds cannot go back to earlier batches, since its source is an iterator. Pass "
                "a function that returns a new one: `source=make_batches`, not "
                "`source=make_batches()`."
            )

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
        for batch in map(without_text, batches):
            cursor = self.advance(cursor, 1)._replace(state=get_position())
            is_usual = batch_size_of(batch) * jax.process_count() == self.batch_size
            if not (is_usual or self._ends_epoch(cursor)):
                cursor = cursor._replace(sizes_vary=True)
            yield batch, cursor

    def _ends_epoch(self, cursor: Cursor) -> bool:
        return bool(length := self.ds.steps_per_epoch) and cursor.batches % (length or 1) == 0

    def _examples_before(self, cursor: Cursor) -> int | None:
        size = cursor.batch_size or self.batch_size
        if not self._epochs or (cursor.state is not None and size != self.batch_size):
            return None
        if cursor.examples is not None:
            return cursor.examples
        return dataclasses.replace(self._epochs, size=size).advance(0, cursor.batches)

    def _open(self, cursor: Cursor, get_state: Callable[[], TrainState]) -> Iterator[Batch]:
        if isinstance(self.ds, OnPolicyPipeline):
            return self._on_policy(self.ds, cursor.batches, get_state)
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
        skips = cursor.state is None and not isinstance(self.ds, OnPolicyPipeline)
        if skips and cursor.sizes_vary:
            _log.warning(
                "train_ds starts with a batch of %d, but started with one of %d. Its first %d "
                "batches are skipped, which may not be the examples that were seen.",
                *(self.batch_size, cursor.batch_size, cursor.batches),
            )
        elif skips:
            raise UserError(
                f"{change}. This {type(self.ds).__name__} can only skip whole batches, so it "
                "cannot resume at the next unseen example. Go back to that batch size (to save "
                "memory, set num_microbatches), or use a new workdir and load the weights "
                "with kd.ckpts.PartialKauldronLoader."
            )
        elif cursor.state is not None and not self.ds._state_counts_examples:
            _log.warning(
                "%s. It resumes from its own saved state, which is the next unseen example only "
                "if that state counts examples, not batches.",
                change,
            )


def require_a_batch(ds: Pipeline) -> None:
    """Refuses arrays that are smaller than one batch."""
    if isinstance(ds, InMemoryPipeline):
        ds._require_a_batch()
