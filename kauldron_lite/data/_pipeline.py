"""What the training loop and the evaluators ask of their data."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar, cast

import jax

from kauldron_lite._copies import copy_with
from kauldron_lite._errors import UserError, require_count, require_optional_counts, require_sizes
from kauldron_lite._inherit import Inheriting, inherit
from kauldron_lite.data._arrays import as_batch
from kauldron_lite.data._batch_transforms import BatchTransform, Chain, KeyedChain
from kauldron_lite.data._cursor import Epochs
from kauldron_lite.data._dataset import Derived, IterableDataset
from kauldron_lite.data._position import Pass, Positioned
from kauldron_lite.data._skipping import after_skipping

_P = TypeVar("_P", bound="Pipeline")
_F = TypeVar("_F", bound=Callable[..., Any])


def _applying_batch_transforms(method: _F) -> _F:
    """The method runs on the bare copy, so that its calls of the others apply nothing twice."""

    @functools.wraps(method)
    def read(ds: "Pipeline", *args: Any, **kwargs: Any) -> Any:
        if (chain := keyed_chain_of(ds)) is None:
            return method(ds, *args, **kwargs)
        batches = method(untransformed(ds), *args, **kwargs)
        if isinstance(batches, IterableDataset):  # From `one_pass`.
            return Derived(lambda: _transformed(batches, chain), batches.__len__)
        return _transformed(batches, chain.after(args[0] if args else kwargs.get("step", 0)))

    read.applies_batch_transforms = True  # type: ignore[attr-defined]
    return cast(_F, read)


def _transformed(batches: Iterable[Any], chain: KeyedChain) -> Iterator[Any]:
    shares = (chain.after(n).on_host(as_batch(batch)) for n, batch in enumerate(batches))
    if not hasattr(batches, "get_state"):
        return shares
    return Positioned(((batches, share) for share in shares), lambda x: x.get_state())


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Pipeline(IterableDataset, Inheriting):
    """The base class of the data that a trainer or an evaluator reads.

    A subclass needs only `__iter__`, which yields this host's batches as trees of arrays.

    Attributes:
        batch_size: The examples in one batch, over all hosts.
        seed: Decides the order and the random transforms. Unless it is set, it is the trainer's.
        batch_transforms: A list or dict of JAX functions `fn(batch, key) -> batch`, such as those
            of `kd.data.augment`. Training compiles them into its loop, ahead of the step.

    Examples:
        >>> import numpy as np
        >>> class Zeros(Pipeline):
        ...     def __iter__(self):
        ...         while True:
        ...             yield {"x": np.zeros((self.host_batch_size, 4), np.float32)}
        >>> Zeros(batch_size=8).element_spec["x"].shape
        (8, 4)
    """

    batch_size: int | None = None
    seed: int = inherit("seed")
    batch_transforms: Sequence[BatchTransform] | Mapping[str, BatchTransform] = ()

    _state_counts_examples: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_optional_counts(self, "batch_size", least=0)
        require_sizes(self, "seed", least=0)
        chain_of(self)  # Refuses what is no transform.

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass only makes batches. Whoever reads it gets them after `batch_transforms`."""
        super().__init_subclass__(**options)
        for name in "__iter__", "iter_from", "one_pass":
            method = getattr(cls, name)
            if not (hasattr(method, "applies_batch_transforms") or method is Pipeline.__iter__):
                setattr(cls, name, _applying_batch_transforms(method))

    @property
    def host_batch_size(self) -> int:
        """The examples in this host's shard of a batch."""
        place, hosts = f"{self._name}.batch_size", jax.process_count()
        if self.batch_size is None or self.batch_size % hosts:
            raise UserError(f"{place} is {self.batch_size}, which {hosts} host(s) cannot share.")
        return self.batch_size // hosts

    @functools.cached_property
    def steps_per_epoch(self) -> int | None:
        """The batches in one epoch, if known."""
        return None

    @functools.cached_property
    def num_examples(self) -> int | None:
        """The examples in the data, if known. A resume rejects data of another length."""
        return None

    @_applying_batch_transforms
    def iter_from(self, step: int, state: Any = None) -> Iterator[Any]:
        """Yields the batches from a given one on, for a resume.

        Args:
            step: The number of the first batch, from 0.
            state: If the iterator has a `get_state()`, what that returned after `step` batches.
                With None, the base class reads and skips the earlier batches.
        """
        current = Pass(self, state)
        batches = after_skipping(current.batches, step if state is None else 0)
        return Positioned(((current, as_batch(batch)) for batch in batches), Pass.get_state)

    @_applying_batch_transforms
    def one_pass(self) -> IterableDataset:
        """Every example once, for an evaluator.

        The last batch may be smaller, and some hosts may lack it.
        """
        self._require_an_end()
        epoch = self if self.steps_per_epoch is None else self.take(self.steps_per_epoch)
        return epoch.map(as_batch)

    @functools.cached_property
    def _epochs(self) -> Epochs | None:
        """How examples make batches, if `iter_from` can start at any of them."""
        return None

    @functools.cached_property
    def _seed(self) -> int:
        self._require_filled("seed")
        require_count(f"{self._name}.seed", self.seed, least=0)
        return int(self.seed)

    @functools.cached_property
    def _chain(self) -> Chain:
        return Chain(self.batch_transforms)

    @functools.cached_property
    def _bare_copy(self) -> Self:
        copy = copy_with(self, batch_transforms=())
        vars(copy).pop("_chain", None)
        if isinstance(type(self).element_spec, functools.cached_property):
            vars(copy).pop("element_spec", None)
        return copy

    @functools.cached_property
    def _name(self) -> str:
        return type(self).__name__

    def _require_an_end(self) -> None:
        if self.endless and self.steps_per_epoch is None:
            raise UserError(
                f"This {self._name} repeats forever and the length of an epoch is unknown. "
                "Give it num_epochs=1, or give the evaluator num_batches."
            )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EpochPipeline(Pipeline):
    """The base of the built-in pipelines, which define `iter_from` and repeat their data.

    Attributes:
        num_epochs: How many times training goes through the data. None repeats forever.
    """

    num_epochs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_optional_counts(self, "num_epochs")

    def __iter__(self) -> Iterator[Any]:
        return self.iter_from(0)

    def __len__(self) -> int:
        if self.num_epochs is None or self.steps_per_epoch is None:
            return super().__len__()
        return self.num_epochs * self.steps_per_epoch

    @functools.cached_property
    def endless(self) -> bool:
        return self.num_epochs is None


def untransformed(ds: _P) -> _P:
    """`ds` without its `batch_transforms`."""
    return ds._bare_copy if ds.batch_transforms else ds


def chain_of(ds: Pipeline) -> Chain:
    """The `batch_transforms` of `ds` as one function."""
    return ds._chain


def set_chain(ds: Pipeline, chain: Chain) -> None:
    """Has `ds` use an equal chain, for which JAX has traces."""
    vars(ds)["_chain"] = chain


def keyed_chain_of(ds: Pipeline) -> KeyedChain | None:
    """Likewise, if there are any, with the keys from batch 0 on."""
    return KeyedChain.seeded(ds._chain, ds._seed) if ds.batch_transforms else None


def require_batch_size(ds: Pipeline, spec: Any) -> None:
    """For ready-made batches: refuses a `batch_size` that they do not have."""
    for leaf in jax.tree.leaves(spec):
        if ds.batch_size and leaf.shape[:1] != (ds.batch_size,):
            raise UserError(
                f"{type(ds).__name__}.batch_size is {ds.batch_size}, but a batch has the shape "
                f"{leaf.shape}. The source makes the batches, so batch_size can be left out."
            )
