"""A dict for the fields of a Flax module, whose hash is that of its fields."""

from typing import Any

import jax
from flax import serialization


class HashableDict(dict):
    """A dict that is not meant to change. `jax.tree.map` makes a plain one of it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def with_hashable_dicts(value: Any) -> Any:
    """`value`, in which each plain dict, also inside dicts and tuples, has become hashable."""
    if type(value) is dict:
        return HashableDict({key: with_hashable_dicts(item) for key, item in value.items()})
    return tuple(map(with_hashable_dicts, value)) if type(value) is tuple else value


jax.tree_util.register_pytree_with_keys(
    HashableDict,
    lambda node: ([(jax.tree_util.DictKey(k), node[k]) for k in sorted(node)], (*sorted(node),)),
    lambda keys, values: dict(zip(keys, values, strict=True)),
)
# This is how Flax finds the submodules in a field.
serialization.register_serialization_state(
    HashableDict,
    lambda node: serialization.to_state_dict(dict(node)),
    lambda node, state: serialization.from_state_dict(dict(node), state),
)
