"""Builds Grain's `MapDataset`s. One is an epoch long, and later indices are later epochs."""

import functools
from collections.abc import Callable
from typing import Any

from kauldron_lite._errors import import_extra
from kauldron_lite.data._transforms._apply import as_list, call, copy_example, kind_of

# Gives a seed of its own for each path of small numbers.
Seeds = Callable[..., int]
ORDER, TRANSFORM, PART = range(3)

import_grain = functools.partial(import_extra, "grain", extra="grain")


def transformed(ds: Any, transforms: Any, seeds: Seeds) -> Any:
    """`ds` after the transforms."""
    grain, randoms = import_grain(), 0
    only_in_grain = grain.transforms.Batch | grain.transforms.MapWithIndex
    ds = ds.map(copy_example) if transforms else ds
    for transform in as_list(transforms):
        if isinstance(transform, only_in_grain | grain.experimental.FlatMapTransform):
            ds = ds.apply(transform)
            continue
        kind = kind_of(transform)
        step = functools.partial(call, transform, kind)
        if kind == "random_map":
            ds = ds.random_map(step, seed=seeds(TRANSFORM, randoms := randoms + 1))
        else:
            ds = ds.filter(step) if kind == "filter" else ds.map(step)
    return ds


def has_gaps(ds: Any) -> bool:
    """Whether some indices may hold None, which is how Grain leaves an example out."""
    return isinstance(ds, _sparse_classes()) or any(map(has_gaps, ds.parents))


@functools.cache
def _sparse_classes() -> tuple[type, ...]:
    grain = import_grain()
    filtered = grain.MapDataset.range(1).filter(bool)  # Its class is not exported.
    return type(filtered), grain.experimental.FlatMapMapDataset
