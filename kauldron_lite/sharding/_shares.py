"""Making one batch of the shares that the processes have loaded."""

import ast
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.sharding import NamedSharding

from kauldron_lite._errors import UserError
from kauldron_lite.sharding._processes import all_reduce_max, exchange_bytes, is_alone
from kauldron_lite.sharding._trees import as_array


def _count_examples(batch: Any) -> int:
    return next((len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)), 0)


def in_lockstep(shares: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """While any process has examples: this one's share or None, and whether all are alike."""
    for share in itertools.chain(shares, itertools.repeat(None)):
        kind = zlib.crc32(repr(jax.tree.map(np.shape, share)).encode())
        facts = [share is not None, _count_examples(share), kind, -kind]
        going, most, high, minus_low = all_reduce_max(facts)
        if not going:
            return
        if most:
            yield share, high == -minus_low


def global_shape(leaf: Any, *, stacked: bool) -> jax.ShapeDtypeStruct:
    """A leaf of one step's whole batch, if every process has a share like this one."""
    shape = np.shape(leaf)[stacked:]
    shape = (shape[0] * jax.process_count(), *shape[1:]) if shape else ()
    return jax.ShapeDtypeStruct(shape, as_array(leaf).dtype)


def stays_on_host(sharding: Any, leaf: jax.ShapeDtypeStruct) -> bool:
    """Whether the processes need equal parts of a batch, and no two the same examples."""
    if is_alone() or not leaf.shape:
        return True
    starts: list[set[int]] = [set() for _ in range(jax.process_count())]
    for device, index in sharding.devices_indices_map(leaf.shape).items():
        starts[device.process_index].add(index[0].start)
    return all(len(own) * len(starts) == len(set().union(*starts)) for own in starts)


def join_shares(share: Any) -> Any:
    """On every process, all the shares one after another. A process with none passes None."""
    if is_alone():
        return share
    leaves, structure = jax.tree.flatten(share)
    message = {"tree": repr(jax.tree.map(lambda _: 0, share)), "leaves": [*map(np.asarray, leaves)]}
    messages = exchange_bytes(serialization.msgpack_serialize(message))
    shares = [serialization.msgpack_restore(message) for message in messages]
    shares = [s for s in shares if _count_examples(s["leaves"])] or [
        s for s in shares if s["leaves"]
    ]
    kinds = {repr((s["tree"], [(x.dtype.name, x.shape[1:]) for x in s["leaves"]])) for s in shares}
    if len(kinds) > 1:
        raise UserError(
            "The processes' batches may differ only in length, but their keys, types and "
            f"example shapes are {' and '.join(sorted(kinds))}."
        )
    if share is None:
        try:
            structure = jax.tree.structure(ast.literal_eval(shares[0]["tree"]))
        except (ValueError, SyntaxError):
            raise UserError(
                "When a process has no examples, batches must be plain dicts, lists or tuples."
            ) from None
    columns = zip(*(s["leaves"] for s in shares), strict=True)
    joined = [np.concatenate(column) if column[0].ndim else column[0] for column in columns]
    return jax.tree.unflatten(structure, joined)


def put_whole(value: Any, sharding: NamedSharding) -> jax.Array:
    """Places a value that every process holds in full, with no communication."""
    value = as_array(value)
    if is_alone() or not getattr(value, "is_fully_addressable", True):
        return jax.device_put(value, sharding)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
