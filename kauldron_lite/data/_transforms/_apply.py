"""Runs a list of transforms, over whole columns where they allow it."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError, require_kind
from kauldron_lite.data._arrays import as_arrays, is_ragged, stack


def kind_of(transform: Any) -> str:
    """The name of the method that applies a transform. Grain's transforms have the same ones."""
    if is_augmentation(transform):
        name = type(transform).__name__
        raise UserError(f"kd.data.augment.{name} belongs in `batch_transforms`, not `transforms`.")
    for method in ("random_map", "filter", "map", "__call__"):
        if hasattr(transform, method) and not isinstance(transform, type):
            return method
    raise UserError(
        f"{transform!r} is not a transform. Give a function, or an instance of a class with a "
        "`map`, `random_map` or `filter` method."
    )


def is_augmentation(transform: Any) -> bool:
    """Whether it is one of `kd.data.augment`, and no user's subclass."""
    return type(transform).__module__.startswith("kauldron_lite.data.augment.")


def as_list(transforms: Any) -> list[Any]:
    require_kind("`transforms`", transforms, Sequence | Mapping, "a list or a dict of transforms")
    return list(transforms.values() if isinstance(transforms, Mapping) else transforms)


def call(transform: Any, kind: str, *args: Any) -> Any:
    if (result := getattr(transform, kind)(*args)) is None:
        raise UserError(f"The transform {transform!r} returned None. Is `return` missing?")
    return result


def copy_example(node: Any) -> Any:
    """A transform may write into its example, which must not reach the source."""
    if isinstance(node, Mapping):
        return {name: copy_example(value) for name, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(copy_example, node))
    return node.copy() if isinstance(node, np.ndarray) else node


def split_at_random(transforms: Any) -> tuple[list[Any], list[Any]]:
    """The transforms before the first random one, and the rest."""
    listed = as_list(transforms)
    kinds = [*map(kind_of, listed), "random_map"]
    first = kinds.index("random_map")
    if "filter" in kinds[first:]:
        raise UserError(
            f"The filter {listed[kinds.index('filter', first)]!r} follows a random transform, so "
            "the length of an epoch would be unknown. Put it first."
        )
    return listed[:first], listed[first:]


def apply_transforms(transforms: Sequence[Any], columns: Any, draws: Any = None) -> Any:
    """The columns after the transforms. Random ones need the batch's `Draws`.

    A random one takes columns only if all before it do. After a user's transform, whether shapes
    agree may depend on the rest of the batch, and an example's draws must not.
    """
    for number, (whole, group) in enumerate(itertools.groupby(transforms, _takes_columns)):
        steps = [(transform, kind_of(transform)) for transform in group]
        whole &= number == 0 or all(kind == "map" for _, kind in steps)
        if whole and not any(map(is_ragged, jax.tree.leaves(columns))):
            for stream, (transform, kind) in enumerate(steps):
                bits = [] if kind == "map" else [functools.partial(draws.bits, stream)]
                columns = transform._map_columns(columns, *bits)
        elif examples := list(_each_example(steps, columns, draws)):
            columns = as_arrays(stack(examples))
        else:
            raise UserError("The filters among the transforms leave no example.")
    return columns


def _takes_columns(transform: Any) -> bool:
    # A user's subclass of a built-in may have changed what happens to one example.
    built_in = type(transform).__module__.startswith(f"{__package__}.")
    return built_in and hasattr(transform, "_map_columns")


def _each_example(steps: list[tuple[Any, str]], columns: Any, draws: Any) -> Iterator[Any]:
    leaves, structure = jax.tree.flatten(columns)
    for row, values in enumerate(zip(*leaves, strict=True)):
        example = copy_example(jax.tree.unflatten(structure, values))
        for transform, kind in steps:
            if kind == "random_map":
                example = call(transform, kind, example, draws.generators[row])
            elif kind != "filter":
                example = call(transform, kind, example)
            elif not call(transform, kind, example):
                break
        else:
            yield example
