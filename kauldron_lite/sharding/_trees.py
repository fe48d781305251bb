"""Sharding trees: what may stand in one, and how it becomes a sharding for each array."""

import enum
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.kontext import dotted
from kauldron_lite.sharding._mesh import count_shards, current_mesh, data_axis

_T = TypeVar("_T")

ShardingTree: TypeAlias = Any
"""How a tree of arrays is sharded. It is a prefix of that tree: a leaf covers a whole subtree.

| Leaf | Meaning |
| --- | --- |
| `kd.sharding.REPLICATED` | A copy on each device |
| `kd.sharding.FIRST_DIM` | The first dimension is split over the data axis |
| A `PartitionSpec` | On the strategy's mesh |
| A `NamedSharding` | As given. Its mesh must hold the strategy's devices, in the same order. |
| `None` | The default |
| A function | Gets the subtree's shapes and returns its sharding tree |
"""


class _Layout(enum.Enum):
    """A layout on whichever mesh is in use."""

    REPLICATED = enum.auto()
    FIRST_DIM = enum.auto()

    def __repr__(self) -> str:
        return self.name


REPLICATED = _Layout.REPLICATED
"""Puts a whole copy of an array on each device."""
FIRST_DIM = _Layout.FIRST_DIM
"""Splits the first dimension of an array over the data axis of the mesh in use."""


def with_sharding_constraint(x: _T, shardings: ShardingTree) -> _T:
    """Asks the compiler for a sharding, for instance of activations inside a model.

    Args:
        x: An array, or a tree of them.
        shardings: A `kd.sharding.ShardingTree`, on the mesh in use.
    """
    leaves, structure = jax.tree.flatten(x)
    layouts = resolve(shardings, x, "x", any_batch_size=True)
    return jax.tree.unflatten(structure, map(_constrain, leaves, layouts))


def _constrain(array: Any, sharding: NamedSharding | None) -> Any:
    if sharding is None:
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    # JAX reuses a trace on any mesh of the same shape, so a trace should name no devices.
    in_context = sharding.mesh.abstract_mesh == jax.sharding.get_abstract_mesh()
    return jax.lax.with_sharding_constraint(array, sharding.spec if in_context else sharding)


def device_put(arrays: _T, sharding: ShardingTree) -> _T:
    """Puts host arrays on the devices.

    Args:
        arrays: An array, or a tree of them. Of a split dimension, each process gives its own part.
        sharding: A `kd.sharding.ShardingTree`, on the mesh in use.

    Examples:
        >>> device_put(np.zeros((16, 3)), FIRST_DIM).addressable_shards[0].data.shape  # 8 devices
        (2, 3)
    """
    leaves, structure = jax.tree.flatten(arrays)
    layouts = resolve(sharding, arrays, "arrays", whole=jax.process_count() == 1)
    replicated = NamedSharding(current_mesh(), PartitionSpec())
    layouts = [layout or replicated for layout in layouts]
    placed = map(jax.make_array_from_process_local_data, layouts, map(as_array, leaves))
    return jax.tree.unflatten(structure, placed)


def as_array(leaf: Any) -> Any:
    """Gives a Python number a shape and a dtype."""
    return leaf if hasattr(leaf, "shape") else np.asarray(leaf)


def resolve(
    shardings: ShardingTree,
    tree: Any,
    place: str,
    *,
    any_batch_size: bool = False,
    whole: bool = True,
) -> list[NamedSharding | None]:
    """For each leaf of `tree`, its checked sharding on the current mesh, or None.

    With `any_batch_size`, a first dimension that does not divide is left unsplit. Without
    `whole`, the leaves are parts of arrays, so their sizes are not checked.
    """
    mesh = current_mesh()
    resolved: list[NamedSharding | None] = []
    for where, leaf, layout in _pair_up(shardings, tree, place):
        if layout is None:
            resolved.append(None)
            continue
        shape = np.shape(leaf)
        own_mesh, spec = spec_of(layout, mesh, where, ndim=len(shape))
        names = [name for name in jax.tree.leaves(tuple(spec)) if isinstance(name, str)]
        if len(spec) > len(shape) or len(set(names)) < len(names):
            raise UserError(
                f"{where} has shape {shape}, which {spec} does not fit. Give at most one entry "
                "a dimension, and use each axis once."
            )
        for dim, axes in enumerate(spec):
            shards = count_shards(own_mesh, axes, where)
            if whole and shape[dim] % shards:
                if dim > 0 or not any_batch_size:
                    raise UserError(
                        f"{where} has shape {shape}, and the mesh axis {axes!r} cannot split "
                        f"dimension {dim} into {shards} equal parts."
                    )
                spec = PartitionSpec(None, *spec[1:]) if any(spec[1:]) else PartitionSpec()
        resolved.append(NamedSharding(own_mesh, spec))
    return resolved


def spec_of(layout: Any, mesh: Mesh, place: str, *, ndim: int) -> tuple[Any, PartitionSpec]:
    """The mesh and the spec that one leaf of a sharding tree stands for."""
    if isinstance(layout, _Layout):
        axis = data_axis(mesh) if layout is FIRST_DIM and ndim else None
        return mesh, PartitionSpec(axis) if axis else PartitionSpec()
    if isinstance(layout, PartitionSpec):
        return mesh, layout
    if not isinstance(layout, NamedSharding):
        raise UserError(
            f"{place}: {layout!r} is not a sharding. Use REPLICATED, FIRST_DIM, a PartitionSpec, "
            "a NamedSharding, None or a function."
        )
    if isinstance(layout.mesh, Mesh) and list(layout.mesh.devices.flat) == list(mesh.devices.flat):
        return Mesh(layout.mesh.devices, layout.mesh.axis_names), layout.spec
    raise UserError(
        f"{place}: this NamedSharding is not on the strategy's devices, in their order. "
        "Pass its mesh as ShardingStrategy(mesh=...)."
    )


def _pair_up(shardings: ShardingTree, tree: Any, place: str) -> list[tuple[str, Any, Any]]:
    """The place, value and layout of each leaf of `tree`."""
    if isinstance(shardings, type):
        raise UserError(f"{place}: a class is not a sharding. Write {shardings.__name__}().")
    if callable(shardings):
        return _pair_up(shardings(tree), tree, place)
    given, needed = _children(shardings), _children(tree)
    if shardings is None or given is None or needed is None:
        leaves = jax.tree.leaves_with_path(tree)
        return [(f"{place}.{dotted(path)}".rstrip("."), leaf, shardings) for path, leaf in leaves]
    if unknown := sorted(given.keys() - needed.keys()):
        hint = suggest(unknown[0], needed)
        raise UserError(f"There is a sharding for {place}.{unknown[0]} but no such value. {hint}")
    if missing := sorted(needed.keys() - given.keys()):
        raise UserError(f"{place}.{missing[0]} has no sharding. Give it one, or None.")
    return [pair for key in needed for pair in _pair_up(given[key], needed[key], f"{place}.{key}")]


def _children(node: Any) -> dict[str, Any] | None:
    """One level of a tree by key, or None for a leaf."""
    if isinstance(node, Mapping) and jax.tree_util.all_leaves([node]):
        node = dict(node)
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return None if children and not children[0][0] else {dotted(k): v for k, v in children}
