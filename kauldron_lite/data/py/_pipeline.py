"""Batches from a Grain `MapDataset`, in an order that no worker count or host count changes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError, require_optional_counts, suggest
from kauldron_lite.data._arrays import as_batch, stack, with_rows
from kauldron_lite.data._cursor import Epochs
from kauldron_lite.data._dataset import Derived, IterableDataset
from kauldron_lite.data._pipeline import EpochPipeline, untransformed
from kauldron_lite.data._position import Positioned
from kauldron_lite.data._skipping import after_skipping
from kauldron_lite.data.py._graph import ORDER, Seeds, has_gaps, import_grain, transformed
from kauldron_lite.data.py._reader import Reader, default_num_workers
from kauldron_lite.random import PRNGKey
from kauldron_lite.sharding import all_reduce_max

_REMAINDERS = (True, False, "drop", "keep", "pad")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PyGrainPipeline(EpochPipeline):
    """The base class of pipelines that stream examples through Grain.

    A subclass defines `ds_for_current_process`.

    Attributes:
        batch_size: The examples in one batch, over all hosts. None yields the elements as they are,
            for a source of ready-made batches, and hosts take them in turn.
        transforms: A list or dict of the transforms of `kd.data`, functions of an example, or
            Grain's `Map`, `RandomMap`, `Filter`, `MapWithIndex`, `FlatMapTransform` and `Batch`, in
            any order.
        batch_drop_remainder: True or "drop" drops an epoch's last, smaller batch, and False or
            "keep" keeps it. No batch spans two epochs. "pad" is accepted for evaluation only, which
            pads nothing.
        num_workers: The processes that read and transform. None is one for each core but one, up to
            16, and in a notebook 0, which reads in the main process.
        read_options: A `grain.ReadOptions`, whose `num_threads` read each batch. Threads help a
            source that waits for the network, and slow any other. None uses no threads.
        enable_profiling: Kauldron's option, which must stay False. To profile the reading, set
            `num_workers=0` and profile the run.
        per_worker_buffer_size: The batches that each worker prepares ahead.
        shard_by_process: If false, each host reads all of its own source.
        worker_init_fn: Called in each worker with its number and the number of workers.
    """

    transforms: Sequence[Any] | Mapping[str, Any] = ()
    batch_drop_remainder: bool | str = True
    num_workers: int | None = None
    read_options: Any = None
    enable_profiling: bool = False
    per_worker_buffer_size: int = 1
    shard_by_process: bool = True
    worker_init_fn: Callable[[int, int], None] | None = None

    _state_counts_examples = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_optional_counts(self, "num_workers", least=0)
        require_optional_counts(self, "per_worker_buffer_size")
        if (remainder := self.batch_drop_remainder) not in _REMAINDERS:
            hint = suggest(remainder, _REMAINDERS)
            raise UserError(f"{self._name}.batch_drop_remainder cannot be {remainder!r}. {hint}")
        if self.enable_profiling:
            raise UserError("Workers cannot be profiled. Set num_workers=0, and profile the run.")
        if hasattr(self, "ds_with_transforms"):
            raise UserError(
                f"{self._name} must write ds_for_current_process, not ds_with_transforms."
            )

    def ds_for_current_process(self, rng: PRNGKey) -> Any:
        """Returns one epoch of this host's examples, before the transforms, as a `MapDataset`.

        Args:
            rng: The key to shuffle with. `rng.as_seed()` gives a seed for Grain.
        """
        ds = self._examples(functools.partial(_derive_seed, rng.as_seed()), once=False)
        return ds[jax.process_index() :: jax.process_count()] if self.shard_by_process else ds

    @functools.cached_property
    def num_examples(self) -> int | None:
        return len(self._reader.ds) if self._hosts == jax.process_count() else None

    @functools.cached_property
    def steps_per_epoch(self) -> int | None:
        return None if has_gaps(self._reader.ds) else self._host_epochs.batches_per_epoch

    @functools.cached_property
    def element_spec(self) -> Any:
        if self.batch_transforms:
            return self._chain.spec(untransformed(self).element_spec)
        reader, share = dataclasses.replace(self._reader, num_workers=0), self._size // self._hosts
        most = len(reader.ds) * jax.process_count() // self._hosts
        for _, batch in self._batches(reader, range(len(reader.ds)), lambda rows: rows[:share]):
            if not self.batch_size:
                return with_rows(batch, lambda rows: rows * jax.process_count())
            return with_rows(batch, lambda _: min(self.batch_size or 0, most))
        raise UserError(f"The filters of {self._name} leave no example.")

    def iter_from(self, step: int, state: Any = None) -> Iterator[Any]:
        if self.batch_drop_remainder == "pad":
            raise UserError("Padding would count in the loss. Set batch_drop_remainder to a bool.")
        if self.steps_per_epoch is not None:
            epoch, first = divmod(self._host_epochs.start(step, state), self._train_length)
            stream = self._stream(epoch * len(self._reader.ds) + first)
            return (batch for _, batch in stream)
        stream = self._stream(state or 0)
        if self._hosts != jax.process_count():  # A checkpoint has room for one host's index only.
            return (batch for _, batch in after_skipping(stream, step))
        return Positioned(after_skipping(stream, step if state is None else 0), int)

    def one_pass(self) -> IterableDataset:
        reader = self._pass_reader

        def length() -> int:
            if has_gaps(reader.ds):
                raise TypeError(f"This {self._name} has a filter, so its length is unknown.")
            full, rest = divmod(len(reader.ds), self._size)
            return full + bool(self._share(range(rest)))

        batches = functools.partial(self._batches, reader, range(len(reader.ds)), self._share)
        return Derived(lambda: (batch for _, batch in batches()), length)

    def _examples(self, seeds: Seeds, *, once: bool) -> Any:
        """The examples of all hosts. With `once`, every example must be there exactly once."""
        raise UserError(f"{self._name} must define ds_for_current_process(self, rng).")

    def _transformed(self, seeds: Seeds, *, once: bool) -> Any:
        if not self._has_own_shard:
            ds = self._examples(seeds, once=once)
        else:
            ds = self.ds_for_current_process(PRNGKey(seeds(ORDER)))
            if not isinstance(ds, import_grain().MapDataset):
                raise UserError(f"{self._name}.ds_for_current_process must give a MapDataset.")
        return transformed(ds, self.transforms, seeds)

    def _stream(self, start: int) -> Iterator[tuple[int, Any]]:
        """The training batches from the index `start` on."""
        length = len(self._reader.ds)
        for first in range(start - start % length, length * (self.num_epochs or 2**62), length):
            indices, pair = range(max(start, first), first + self._train_length), None
            for pair in self._batches(self._reader, indices, self._train_share):
                yield pair
            if pair is None and first >= start:
                raise UserError(
                    f"An epoch of {self._name} has {length} examples before any filter, and yields "
                    f"no batch of {self._size}. Lower batch_size or set batch_drop_remainder=False."
                )

    def _batches(self, reader: Reader, indices: range, share: Any) -> Iterator[tuple[int, Any]]:
        """This host's `share` of the batches in `indices`, each with the index after it."""
        size = self._size
        spans = (indices[first : first + size] for first in range(0, len(indices), size))
        shares: Iterator[tuple[int, list[Any]]]
        if has_gaps(reader.ds):  # Only by reading all examples can the hosts agree on the batches.
            read = zip(indices, itertools.chain.from_iterable(reader.read(spans)), strict=True)
            kept = (pair for pair in read if pair[1] is not None)
            groups = iter(lambda: list(itertools.islice(kept, size)), [])
            shares = ((group[-1][0] + 1, [x for _, x in share(group)]) for group in groups)
        else:
            ends = itertools.count(indices.start + size, size)
            shares = zip(ends, reader.read(map(share, spans)), strict=False)
        for end, found in shares:
            if examples := [x for x in found if x is not None]:
                yield end, as_batch(stack(examples) if self.batch_size else examples[0])

    def _share(self, rows: Sequence[Any]) -> Sequence[Any]:
        host = jax.process_index() % self._hosts
        return rows[len(rows) * host // self._hosts : len(rows) * (host + 1) // self._hosts]

    def _train_share(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Like `_share`, but of one size on all hosts."""
        unit = self._smallest or self._size
        return self._share(rows[: len(rows) - len(rows) % unit])

    @functools.cached_property
    def _epochs(self) -> Epochs | None:
        is_counted = self.batch_size and self.num_examples and self.steps_per_epoch
        return self._host_epochs if is_counted else None

    @property
    def _host_epochs(self) -> Epochs:
        return Epochs(self._train_length, self._size, self._smallest)

    @property
    def _smallest(self) -> int | None:
        """The fewest examples that make an epoch's last batch, or None if that is dropped."""
        return None if self.batch_drop_remainder in (True, "drop") else self._hosts

    @property
    def _has_own_shard(self) -> bool:
        return type(self).ds_for_current_process is not PyGrainPipeline.ds_for_current_process

    @property
    def _hosts(self) -> int:
        """The hosts that divide this host's examples among them."""
        return jax.process_count() if self.shard_by_process and not self._has_own_shard else 1

    @property
    def _size(self) -> int:
        """The examples that those hosts take for one step."""
        return self._hosts * (self.host_batch_size if self.batch_size else 1)

    @functools.cached_property
    def _train_length(self) -> int:
        """The indices of an epoch to train on. With shards of their own, hosts take the fewest."""
        if self.num_examples is None and not has_gaps(self._reader.ds):
            return -all_reduce_max([-len(self._reader.ds)])[0]
        return len(self._reader.ds)

    @functools.cached_property
    def _reader(self) -> Reader:
        return self._bare_copy._reader if self.batch_transforms else self._make_reader(once=False)

    @functools.cached_property
    def _pass_reader(self) -> Reader:
        return self._make_reader(once=True)

    def _make_reader(self, *, once: bool) -> Reader:
        ds = self._transformed(lambda *path: _derive_seed(self._seed, *path), once=once)
        if not 0 < len(ds) < 2**62:
            problem = "repeats forever. Leave that to num_epochs" if len(ds) else "has no examples"
            raise UserError(f"The source of {self._name} {problem}.")
        workers = default_num_workers() if self.num_workers is None else self.num_workers
        threads = self.read_options.num_threads if self.read_options else 0
        ahead, substitutes = self.per_worker_buffer_size, not (once or has_gaps(ds))
        return Reader(ds, workers, threads, ahead, self.worker_init_fn, substitutes)


def _derive_seed(seed: int, *path: int) -> int:
    """Hashed, because Grain adds the epoch to a seed, so that nearby seeds share their orders."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])
