"""A dict for the fields of a Flax module, whose hash is that of its fields."""

import functools
from typing import Any


class HashableDict(dict):
    """A dict that is not meant to change. `jax.tree.map` makes a plain one of it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "HashableDict":
        _register()  # Not on import: writing a config needs no JAX.
        return super().__new__(cls)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def with_hashable_dicts(value: Any) -> Any:
    """`value`, in which each plain dict, also inside dicts and tuples, has become hashable."""
    if type(value) is dict:
        return HashableDict({key: with_hashable_dicts(item) for key, item in value.items()})
    return tuple(map(with_hashable_dicts, value)) if type(value) is tuple else value


@functools.cache
def _register() -> None:
    import jax
    from flax import serialization

    def flatten(node: HashableDict) -> tuple[Any, Any]:
        keys = tuple(sorted(node))
        return [(jax.tree_util.DictKey(key), node[key]) for key in keys], keys

    def unflatten(keys: Any, values: Any) -> Any:
        return dict(zip(keys, values, strict=True))

    jax.tree_util.register_pytree_with_keys(HashableDict, flatten, unflatten)
    serialization.register_serialization_state(  # By this, Flax finds the submodules in a field.
        HashableDict,
        lambda node: serialization.to_state_dict(dict(node)),
        lambda node, state: serialization.from_state_dict(dict(node), state),
    )
