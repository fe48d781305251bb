"""A pipeline's `batch_transforms`, as one JAX function that any program can take in."""

import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import Literal

from kauldron_lite._errors import UserError, brief, located, require_kind
from kauldron_lite._fingerprint import random_states
from kauldron_lite._types import Batch
from kauldron_lite.data._arrays import batch_size_of, with_rows, without_text
from kauldron_lite.data._transforms._apply import is_augmentation
from kauldron_lite.kontext import flatten_with_path

BatchTransform = Callable[[Batch, jax.Array], Batch]
_NEXT_BATCH = np.array([0, 1], np.uint32)
_MOST_TRACES = 64  # A branch that is taken one time in ten escapes one time in a thousand.


class Chain:
    """The transforms in turn, each with a key of its own. With none, it changes nothing."""

    def __init__(self, transforms: Sequence[BatchTransform] | Mapping[str, BatchTransform]) -> None:
        require_kind("`batch_transforms`", transforms, Sequence | Mapping, "a list or a dict")
        pairs = transforms.items() if isinstance(transforms, Mapping) else enumerate(transforms)
        self._transforms = {
            f"batch_transforms[{place!r}] ({_name(transform)})": transform
            for place, transform in pairs
            if transform is not None  # Which is how an override removes one.
        }
        for place, transform in self._transforms.items():
            with located(place):
                _require_signature(transform)
        self._given = transforms

    def __reduce__(self) -> tuple[Any, ...]:
        return Chain, (self._given,)  # A jitted method cannot be pickled.

    def __call__(self, batch: Batch, words: Any) -> Batch:
        """`words` are the two uint32 of the key."""
        return self._apply(batch, words) if self._transforms else batch

    def traced(self, spec: Batch) -> Any:
        """Its operations on batches like `spec`."""
        return self._apply.trace(spec, np.zeros(2, np.uint32)).jaxpr if self._transforms else ()

    def spec(self, spec: Batch) -> Batch:
        """The shapes and types that it gives for batches like `spec`."""
        if not self._transforms:
            return spec
        result = jax.eval_shape(self, with_rows(without_text(spec), int), np.zeros(2, np.uint32))
        return _with_text(spec, with_rows(result, int))

    @functools.cached_property
    def _apply(self) -> Any:
        return jax.jit(self._trace)

    def _trace(self, batch: Batch, words: jax.Array) -> Batch:
        key, size = jax.random.wrap_key_data(words, impl="threefry2x32"), batch_size_of(batch)
        for number, (place, transform) in enumerate(self._transforms.items()):
            with located(place):
                batch = _checked(transform, batch, jax.random.fold_in(key, number), size)
        # Fused into its readers, the work would be repeated for each, and would round otherwise.
        return jax.lax.optimization_barrier(batch)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["words"], meta_fields=["chain"])
@dataclasses.dataclass(frozen=True)
class KeyedChain:
    """A chain with the keys of consecutive batches. As a program's argument, they are its leaf.

    Attributes:
        words: The first batch's key: a hash of the seed, and that batch's number.
    """

    chain: Chain
    words: Any

    @classmethod
    def seeded(cls, chain: Chain, seed: int) -> Self:
        """From batch 0 on."""
        seeds = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(b"data/batch_transforms"),))
        return cls(chain, np.array([seeds.generate_state(1)[0], 0], np.uint32))

    def after(self, batches: Any) -> Self:
        """The same, so many batches later."""
        count = np.int64(batches) if isinstance(batches, int) else batches
        return type(self)(self.chain, self.words + _NEXT_BATCH * count.astype(np.uint32))

    def __call__(self, batch: Batch) -> Batch:
        """The first batch, transformed on the devices."""
        return self.chain(batch, self.words)

    def on_host(self, share: Batch) -> Batch:
        """Likewise for this host's share. Copies of it stand in for the other hosts'."""
        host, hosts = jax.process_index(), jax.process_count()
        whole = jax.tree.map(
            lambda x: np.concatenate([x] * hosts) if np.ndim(x) else x, without_text(share)
        )
        result = jax.tree.map(np.array, self(whole))
        own = jax.tree.map(lambda x: np.split(x, hosts)[host] if x.ndim else x, result)
        return _with_text(share, own)


def _name(transform: Any) -> str:
    transform = transform.func if isinstance(transform, functools.partial) else transform
    return getattr(transform, "__name__", type(transform).__name__)


def _require_signature(transform: Any) -> None:
    if any(hasattr(transform, method) for method in ("map", "random_map", "filter")):
        raise UserError(
            "It works on one example on the host, so it belongs in `transforms`. Those for a batch "
            "on the device are in kd.data.augment."
        )
    if isinstance(transform, type):
        raise UserError(f"It is a class. Write {transform.__name__}(...).")
    try:
        inspect.signature(transform).bind("batch", "key")
    except TypeError:
        raise UserError(f"It must take a batch and a key, but is {brief(transform)}.") from None


def _checked(transform: BatchTransform, batch: Batch, key: jax.Array, size: int) -> Batch:
    def run(batch: Batch, key: jax.Array) -> Batch:
        result = transform(batch, key)
        if not jax.tree.leaves(result):
            raise UserError(f"It returned {brief(result)}, not a batch. Is `return` missing?")
        if isinstance(batch, Mapping) and isinstance(result, tuple):
            raise UserError("It returned a tuple. Return only the batch.")
        return jax.tree.map(jax.numpy.asarray, result)

    try:
        result = run(jax.tree.map(lambda x: x, batch), key)  # It may write into its dicts.
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UserError(
            f"It cannot be traced: {str(error).splitlines()[0].rstrip('.')}. Use jax.numpy, and no "
            "Python branch or shape that depends on the data. Or make it one of `transforms`."
        ) from error
    before = flatten_with_path(batch, prefix="batch")
    for name, array in flatten_with_path(result, prefix="batch").items():
        if array.shape[:1] not in ((), (size,), np.shape(before.get(name, 0))[:1]):
            raise UserError(
                f"It changes the batch size: `{name}` has the shape {array.shape}, and the batch "
                f"has {size} examples. To drop some, give them a mask."
            )
    if not is_augmentation(transform) and _draws_on_the_host(run, batch, key):
        raise UserError(
            "It draws from NumPy's or Python's random numbers, which would be the same for every "
            "batch once compiled. Draw from its `key`, with jax.random."
        )
    return result


def _draws_on_the_host(function: BatchTransform, batch: Batch, key: jax.Array) -> bool:
    """Whether two traces differ. A global generator's move is only a hint: threads draw too."""

    def trace() -> list[Any]:
        return list(_contents(jax.make_jaxpr(lambda *inputs: function(*inputs))(batch, key)))

    first = trace()
    for _ in range(_MOST_TRACES):
        before = random_states()
        if trace() != first:
            return True
        if random_states() == before:
            break
    return False


def _contents(part: Any) -> Iterator[Any]:
    """The operations of a jaxpr, and the host's numbers in them."""
    if hasattr(part, "eqns"):
        yield from _contents(getattr(part, "consts", ()))
        for eqn in part.eqns:
            yield eqn.primitive.name
            yield from _contents([x.val for x in eqn.invars if isinstance(x, Literal)])
            yield from _contents(list(eqn.params.values()))
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _contents(item)
    elif isinstance(part, int | float) or hasattr(type(part), "__array__"):
        yield None if isinstance(part, jax.Array) else np.asarray(part).tobytes()


def _with_text(source: Batch, result: Batch) -> Batch:
    """`result`, with the text fields of `source` back in their places."""
    if not (isinstance(source, Mapping) and isinstance(result, Mapping)):
        return result
    arrays = without_text(source)
    text = {name: field for name, field in source.items() if name not in arrays}
    return text | {name: _with_text(source.get(name), field) for name, field in result.items()}
