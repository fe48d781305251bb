"""A pipeline over batches that something else makes: a generator, a list, a PyTorch loader."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError, require_optional_counts
from kauldron_lite.data._arrays import as_batch, with_rows
from kauldron_lite.data._dataset import Derived, IterableDataset
from kauldron_lite.data._pipeline import EpochPipeline, require_batch_size
from kauldron_lite.data._position import Pass, Positioned
from kauldron_lite.data._skipping import after_skipping

_USED_UP = (
    "IterablePipeline.source is an iterator, which can be read only once, and it is needed again. "
    "Pass a function that returns a new one: `source=make_batches`, not `source=make_batches()`."
)


class _Reader:
    """Opens passes over a source. Copies of a pipeline share it.

    A pass belongs to nobody until its second batch is asked for, so a look uses up nothing.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.kind: str | None = None  # The class of what the source gives to iterate over.
        self.spec: Any = None  # Set once a batch has been read.
        self._waiting: tuple[Pass, Any] | None = None

    def open(self, state: Any = None) -> Pass:
        """A new pass, from the start or from a saved position."""
        self._waiting = None
        if isinstance(self.source, Iterator) and self.spec is not None and state is None:
            raise UserError(_USED_UP)
        batches = self.source if isinstance(self.source, Iterable) else self.source()
        _require_batches(batches, "What IterablePipeline.source returns")
        self.kind = type(batches).__qualname__
        return Pass(batches, state)

    def look(self) -> tuple[Pass, Any]:
        """A pass that has just yielded its first batch, and that batch."""
        if self._waiting is None:
            current = self.open()
            if (first := next(current.batches, None)) is None:
                raise UserError(
                    "IterablePipeline.source yields no batch. Is it empty, or does it return "
                    "an exhausted iterator?"
                )
            self.spec = self.spec or with_rows(as_batch(first), lambda n: n * jax.process_count())
            self._waiting = current, first
        return self._waiting

    def read(self, state: Any = None) -> Iterator[tuple[Pass, Any]]:
        """The batches of one pass, as the source gives them, each with that pass."""
        if state is None:
            yield (start := self.look())
            if self._waiting is not start:  # Another reader went on with that pass meanwhile.
                start = self.look()
            current, self._waiting = start[0], None
        else:
            current = self.open(state)
        yield from zip(itertools.repeat(current), current.batches)


def _require_batches(batches: Any, place: str) -> None:
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | np.ndarray | str):
        raise UserError(
            f"{place} must be an iterable of batches, not a {type(batches).__name__}. "
            "For arrays that hold every example, use InMemoryPipeline."
        )


class _Measured(int):
    """A `steps_per_epoch` that came from `len(source)`, so that a copy measures its own source."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class IterablePipeline(EpochPipeline):
    """Batches that something else makes: a generator, a list or a PyTorch `DataLoader`.

    Attributes:
        source: An iterable of batches, or a function that returns a new one for each pass. PyTorch
            tensors become arrays. With several hosts, it yields this host's shard.
        steps_per_epoch: Counts this many batches as an epoch, and the source is restarted only at
            its own end. With None, an epoch is one pass over the source.
        lookahead: How many batches may be fetched before their step. None lets a thread read
            thousands ahead, which is fastest. With 0, each is fetched after the callbacks of the
            step before, so it sees what they have just set.

    Examples:
        >>> ds = IterablePipeline(source=lambda: ({"x": [n, n]} for n in range(2)), num_epochs=2)
        >>> [batch["x"].tolist() for batch in ds]
        [[0, 0], [1, 1], [0, 0], [1, 1]]
    """

    source: Any = dataclasses.field(kw_only=False)
    steps_per_epoch: int | None = None
    lookahead: int | None = None
    _reader: Any = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_optional_counts(self, "steps_per_epoch")
        require_optional_counts(self, "lookahead", least=0)
        if not callable(self.source):
            _require_batches(self.source, "IterablePipeline.source")
        if self._stated_epoch is None:
            if isinstance(self.source, Iterator) and (self.num_epochs or 1) > 1:
                raise UserError(_USED_UP)
            try:
                length = _Measured(len(self.source)) or None
            except TypeError:
                length = None
            object.__setattr__(self, "steps_per_epoch", length)
        if self._reader is None or self._reader.source is not self.source:
            object.__setattr__(self, "_reader", _Reader(self.source))

    @property
    def _stated_epoch(self) -> int | None:
        return None if isinstance(self.steps_per_epoch, _Measured) else self.steps_per_epoch

    @functools.cached_property
    def element_spec(self) -> Any:
        if self._reader.spec is None:
            self._reader.look()
        require_batch_size(self, self._reader.spec)
        return self._chain.spec(self._reader.spec)

    def iter_from(self, step: int, state: Any = None) -> Iterator[Any]:
        done, position = (0, None) if state is None else (state["passes"], state["source"])
        by_passes = self.num_epochs is not None and self._stated_epoch is None
        passes = range(done, self.num_epochs or 0) if by_passes else itertools.count(done)
        stream = (
            ((number, current), batch)
            for number in passes
            for current, batch in self._reader.read(position if number == done else None)
        )
        rest = after_skipping(stream, step if state is None else 0)
        stop = None if by_passes or self.endless else max(len(self) - step, 0)
        pairs = ((place, as_batch(batch)) for place, batch in itertools.islice(rest, stop))
        return Positioned(pairs, _describe)

    def one_pass(self) -> IterableDataset:
        self._require_an_end()
        whole = Derived(self._reader.read, lambda: self.steps_per_epoch or len(self))
        epoch = whole.take(self._stated_epoch) if self._stated_epoch else whole
        return epoch.map(lambda pair: as_batch(pair[1]))


def _describe(place: tuple[int, Pass]) -> Any:
    position = place[1].get_state()
    return None if position is None else {"passes": place[0], "source": position}
