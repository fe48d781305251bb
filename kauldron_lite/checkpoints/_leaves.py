"""The leaves of a state by name, and their conversion to and from plain arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import suggest
from kauldron_lite.checkpoints._errors import CheckpointError

_MAX_LISTED = 5


class Spec(NamedTuple):
    """The shape and dtype of a leaf. For a typed random key, also its implementation."""

    shape: tuple[int, ...]
    dtype: str
    key_impl: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves in JAX's order, under names such as `opt_state[0].mu.head.kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {str(kontext.Path.from_jax_path(path)): leaf for path, leaf in leaves}


def with_leaves(tree: Any, new: Mapping[str, Any]) -> Any:
    """A copy of `tree` with the named leaves replaced."""
    return jax.tree.unflatten(jax.tree.structure(tree), {**by_name(tree), **new}.values())


def spec_of(name: str, leaf: Any) -> Spec:
    """Describes an array, a number or a `ShapeDtypeStruct`."""
    array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return Spec(leaf.shape, str(leaf.dtype), str(jax.random.key_impl(leaf)))
    if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "OSUMm":
        raise CheckpointError(f"A checkpoint holds arrays and numbers; {name} is {leaf!r:.60}.")
    return Spec(tuple(array.shape), str(array.dtype))


def require_fit(saved: Mapping[str, Spec], targets: Mapping[str, Any], problem: str) -> None:
    """Raises unless both sides have the same names, shapes and dtypes."""
    unused = [name for name in saved if name not in targets]
    lines = []
    for name, target in targets.items():
        if name not in saved:
            hint = suggest(name, unused) if unused else ""
            lines.append(f"{name} is not in the checkpoint. {hint}".strip())
        elif (spec := spec_of(name, target))[:2] != _as_read(name, saved[name], spec)[:2]:
            lines.append(f"{name} is {saved[name]} in the checkpoint, but {spec} here.")
    lines += [f"{name} is only in the checkpoint." for name in unused]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"{len(lines) - _MAX_LISTED} more leaves differ."]
    if lines:
        raise CheckpointError("\n  ".join([problem, *lines]))


def _as_read(name: str, saved: Spec, target: Spec) -> Spec:
    """Format 1 and Kauldron keep the optimizer's state in the type of 16-bit weights."""
    is_widened = saved.dtype in ("bfloat16", "float16") and target.dtype == "float32"
    return saved._replace(dtype="float32") if is_widened and name.startswith("opt_state") else saved


def encode(leaf: Any, spec: Spec) -> Any:
    """The plain array to store for a leaf."""
    array = jax.random.key_data(leaf) if spec.key_impl else leaf
    if isinstance(array, jax.Array) and (
        jax.process_count() == 1 or not array.is_fully_addressable
    ):
        return array
    return np.array(array)  # Process 0 writes what is not spread over the processes.


def place_of(target: Any) -> Any:
    """Where to read the stored array for `target`: into its sharding, or onto the host."""
    pinned = target.committed if isinstance(target, jax.Array) else True
    return (pinned and getattr(target, "sharding", None)) or np.ndarray


def decode(array: Any, spec: Spec, target: Any) -> Any:
    """The stored array as the kind of leaf that `target` is. An empty one is given as None."""
    place = place_of(target)
    if array is None and spec.key_impl:
        keys = jax.random.split(jax.random.key(0, impl=spec.key_impl), spec.shape)
        array = jax.random.key_data(keys)
    elif array is None:
        array = np.zeros(spec.shape, spec.dtype)
    if spec.dtype in ("bfloat16", "float16"):
        array = array.astype(target.dtype)
    if isinstance(target, jax.Array | jax.ShapeDtypeStruct):
        array = jax.device_put(array, None if place is np.ndarray else place)
        return jax.random.wrap_key_data(array, impl=spec.key_impl) if spec.key_impl else array
    if isinstance(target, np.generic):
        return np.asarray(array)[()]
    return array if hasattr(target, "dtype") else array.item()
