"""A pipeline over arrays that fit in the host's memory."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError, require_count
from kauldron_lite.data._arrays import as_batch, as_columns, count_rows, with_rows
from kauldron_lite.data._classes import Classes, classes_of
from kauldron_lite.data._cursor import Epochs
from kauldron_lite.data._dataset import Derived, IterableDataset
from kauldron_lite.data._examples import field_of
from kauldron_lite.data._kept import load_or_reuse
from kauldron_lite.data._pipeline import EpochPipeline
from kauldron_lite.data._sampling import Sampling
from kauldron_lite.data._transforms._apply import apply_transforms, split_at_random
from kauldron_lite.data._transforms._draws import Draws


class _Loaded:
    """The data after the deterministic transforms. Copies of a pipeline share it."""

    def __init__(self, loader: Callable[[], Any], transforms: Any) -> None:
        self.loader, self.transforms = loader, transforms
        self.at_load, self.per_batch = split_at_random(transforms)

    @functools.cached_property
    def columns(self) -> Any:
        recipe = self.loader, self.at_load, bool(self.per_batch)
        columns, self.classes = load_or_reuse(recipe, self._load)
        return columns

    def _load(self) -> tuple[Any, Classes]:
        columns = as_columns(self.loader())
        classes = classes_of(self.loader)  # Now, while they are those of these columns.
        if count_rows(columns) == 0:
            raise UserError(f"The loader {self.loader!r} returned no examples.")
        columns = apply_transforms(self.at_load, columns)
        return columns if self.per_batch else as_batch(columns), classes


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class InMemoryPipeline(Sampling, EpochPipeline):
    """Batches from arrays that fit in memory. This is the fastest pipeline.

    The order depends only on the seed and the epoch, so a resume goes straight to its batch.

    Attributes:
        loader: A function with no arguments, or one of `kd.data.loaders`, that returns a dict of
            arrays, nested or not, with one row for each example.
        batch_size: The examples in one batch, over all hosts.
        shuffle: Whether each epoch has its own random order.
        drop_remainder: Whether an epoch's last, smaller batch is dropped. No batch spans two
            epochs.
        transforms: Transforms of one example: a list, or a dict so that a config can override one
            by name. Those before the first random one run once, at load, and the rest for each
            batch.

    Examples:
        >>> ds = InMemoryPipeline(loader=lambda: {"x": np.arange(5)}, batch_size=2, num_epochs=1)
        >>> [batch["x"].tolist() for batch in ds]
        [[0, 1], [2, 3]]
    """

    loader: Callable[[], Any]
    batch_size: int
    shuffle: bool = False
    drop_remainder: bool = True
    transforms: Sequence[Any] | Mapping[str, Any] = ()
    _loaded: Any = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_count("InMemoryPipeline.batch_size", self.batch_size)
        super().__post_init__()
        self._check_sampling(shuffle=self.shuffle)
        if not callable(self.loader) or isinstance(self.loader, type):
            raise UserError(
                "InMemoryPipeline.loader must be a function or object that returns the arrays, "
                "such as `lambda: arrays` or `kd.data.loaders.Digits(split='train')`, "
                f"not a {type(self.loader).__name__}."
            )
        old = self._loaded
        if old is None or old.loader is not self.loader or old.transforms is not self.transforms:
            object.__setattr__(self, "_loaded", _Loaded(self.loader, self.transforms))

    @property
    def examples(self) -> Any:
        """Every example, after the transforms that come before the first random one."""
        return self._loaded.columns

    def classes_by_field(self) -> Classes:
        """The classes that the loader has numbered, before any transform."""
        if not hasattr(self.loader, "classes_by_field"):
            return {}
        _ = self.examples
        return self._loaded.classes

    @functools.cached_property
    def num_examples(self) -> int:
        return count_rows(self.examples)

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        return self._epochs.batches_per_epoch

    @functools.cached_property
    def element_spec(self) -> Any:
        size = min(self.batch_size, self.num_examples)
        return self._chain.spec(with_rows(self._batch(np.arange(size), epoch=0), lambda _: size))

    def iter_from(self, step: int, state: Any = None) -> Iterator[Any]:
        self._require_a_batch()
        epochs = self._epochs
        start = epochs.start(step, state)
        numbers = itertools.count() if self.endless else range(len(self) - step)
        places = (divmod(epochs.advance(start, number), epochs.length) for number in numbers)
        return itertools.starmap(self._train_batch, places)

    def one_pass(self) -> IterableDataset:
        def shares() -> list[np.ndarray]:
            firsts, order = range(0, self.num_examples, self.batch_size), self._every_row(0)
            return [rows for first in firsts if len(rows := order[self._host_places(first)])]

        return Derived(lambda: (self._batch(rows, 0) for rows in shares()), lambda: len(shares()))

    @functools.cached_property
    def _epochs(self) -> Epochs:
        return Epochs(self.num_examples, self.batch_size, None if self.drop_remainder else 1)

    def _indices(self, example: int, count: int) -> np.ndarray:
        """The rows of up to `count` batches of one size, from an example of all epochs on."""
        self._require_a_batch()
        size, runs = self.batch_size, list[np.ndarray]()
        while count and (self.num_epochs is None or example < self.num_epochs * self.num_examples):
            epoch, first = divmod(example, self.num_examples)
            rows = self._order(epoch)[first:]
            if not (full := min(len(rows) // size, count)):  # The smaller last batch goes alone.
                runs = runs or [rows[None]]
                break
            runs.append(rows[: full * size].reshape(full, size))
            example, count = self._epochs.advance(example, full), count - full
        return np.concatenate(runs) if runs else np.empty((0, size), np.int32)

    def _require_a_batch(self) -> None:
        """Only training needs a full batch: an evaluation drops nothing."""
        if self.drop_remainder and self.num_examples < self.batch_size:
            raise UserError(
                f"The data has {self.num_examples} examples, fewer than one batch of "
                f"{self.batch_size}. Lower batch_size, or set drop_remainder=False."
            )
        if self._is_sampled:
            self._order(0)  # Refuses bad weights before step 1.

    def _host_places(self, first: int) -> np.ndarray:
        """This host's share of the places in an epoch, for the batch from `first` on."""
        host, hosts = jax.process_index(), jax.process_count()
        size = min(self.host_batch_size * hosts, self.num_examples - first)
        return first + np.arange(size * host // hosts, size * (host + 1) // hosts)

    def _train_batch(self, epoch: int, first: int) -> Any:
        places = self._host_places(first)  # A row that is drawn twice must be transformed anew.
        return self._batch(self._order(epoch)[places], epoch, places if self._is_sampled else None)

    def _batch(self, rows: np.ndarray, epoch: int, drawn_for: np.ndarray | None = None) -> Any:
        batch = jax.tree.map(lambda column: column[rows], self.examples)
        if not self._loaded.per_batch:
            return batch
        if not len(rows):  # The shapes of an empty share come from a real example.
            return jax.tree.map(lambda column: column[:0], self._batch(np.arange(1), epoch))
        draws = Draws(self._seed, epoch, rows if drawn_for is None else drawn_for)
        return as_batch(apply_transforms(self._loaded.per_batch, batch, draws))

    def _order(self, epoch: int) -> np.ndarray:
        return self._sampled_rows(epoch) if self._is_sampled else self._every_row(epoch)

    @functools.cached_property
    def _sampled_rows(self) -> Callable[[int], np.ndarray]:
        read = functools.partial(field_of, self.examples)
        return self._sampler(read, self.num_examples, self._seed)

    def _every_row(self, epoch: int) -> np.ndarray:
        return _order(self.num_examples, (self._seed, epoch) if self.shuffle else None)


@functools.lru_cache(maxsize=4)
def _order(count: int, seed_and_epoch: tuple[int, int] | None) -> np.ndarray:
    order = np.arange(count, dtype=np.int32)
    if seed_and_epoch:
        seed, epoch = seed_and_epoch
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(epoch,)))
        np.random.RandomState(bits).shuffle(order)  # Unlike Generator, the same in every NumPy.
    return order
