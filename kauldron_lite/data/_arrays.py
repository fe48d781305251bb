"""Trees of host arrays: making them, counting their rows and describing them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite._types import Batch
from kauldron_lite.kontext import dotted


def as_arrays(tree: Any) -> Any:
    """The tree with plain dicts for mappings, and NumPy arrays for tensors and lists of values."""
    if isinstance(tree, Mapping):
        return {name: as_arrays(value) for name, value in tree.items()}
    if isinstance(tree, list | tuple) and tree and all(map(np.isscalar, tree)):
        return stack(tree)
    return jax.tree.map(_as_array, tree, is_leaf=lambda node: node is not tree)


def _as_array(node: Any) -> Any:
    if isinstance(node, Mapping) or not jax.tree_util.all_leaves([node]):
        return as_arrays(node)
    if hasattr(node, "detach"):  # PyTorch, whose bfloat16 NumPy cannot read.
        node = node.detach().cpu()
        if str(node.dtype) == "torch.bfloat16":
            return node.float().numpy().astype(jax.numpy.bfloat16)
        return node.numpy()
    return np.asarray(node)


def as_batch(tree: Any) -> Any:
    """The tree as NumPy arrays of the types that JAX computes in. Refuses values that overflow."""
    return jax.tree.map_with_path(_narrow, as_arrays(tree))


def without_text(batch: Batch) -> Batch:
    """`batch` less its string and object fields, which no device can hold."""
    if isinstance(batch, Mapping):
        return {key: without_text(x) for key, x in batch.items() if not _is_text(x)}
    return batch


def _is_text(field: Any) -> bool:
    if isinstance(field, list | tuple):
        return bool(field) and all(map(_is_text, field))
    return isinstance(field, str | bytes) or (
        hasattr(field, "dtype") and getattr(field.dtype, "kind", "f") in "OUST"
    )


def is_ragged(array: np.ndarray) -> bool:
    """Whether it holds objects other than text, such as arrays of several shapes."""
    return array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat)


def _narrow(path: Any, array: np.ndarray) -> np.ndarray:
    if is_ragged(array):
        raise UserError(
            f"The examples of {_name(path)} differ in shape, or are not all numbers or all text. "
            "Resize, pad, convert or drop them with a transform."
        )
    dtype = _jax_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(array)
    if lost.any():
        raise UserError(
            f"{_name(path)} holds {array[lost][0]}, which does not fit the {dtype} that JAX "
            "computes in. Rescale, renumber or drop it, or turn on jax_enable_x64."
        )
    if dtype.kind == "f" and (problem := merged_values(array, narrow)):
        _warn_once(f"{_name(path)} {problem}, or turn on jax_enable_x64.")
    return narrow


def merged_values(wide: np.ndarray, narrow: np.ndarray) -> str | None:
    """Describes a cast of floats that loses more than last digits: whole units, or all variation.

    >>> times = np.array([1.7e9, 1.7e9 + 1, 1.8e9])
    >>> merged_values(times, times.astype(np.float32))[:65]
    'has different values near 2e+09 that become one in float32. Shift'
    """
    if not narrow.size:
        return None
    low, high = np.fmin.reduce(narrow, axis=None), np.fmax.reduce(narrow, axis=None)
    if low == high:
        values = np.array([np.fmin.reduce(wide, axis=None), np.fmax.reduce(wide, axis=None)])
        is_noise = np.isclose(
            values[0], values[1], rtol=1e-13, atol=0
        )  # Of the wide type's own arithmetic.
        merged = values[:0] if is_noise else values
    elif max(-low, high) >= (exact := 2 ** (np.finfo(narrow.dtype).nmant + 1)):
        values = np.unique(wide[(abs(wide) >= exact) & np.isfinite(wide)].round())
        rounded = values.astype(narrow.dtype)
        merged = values[1:][rounded[1:] == rounded[:-1]]
    else:
        return None
    if not merged.size:
        return None
    return (
        f"has different values near {merged[-1]:.0e} that become one in {narrow.dtype}. "
        "Shift or rescale them, keep them as integers"
    )


@functools.cache
def _warn_once(message: str) -> None:
    """Not for every batch."""
    logging.getLogger(__name__).warning("%s", message)


def _jax_dtype(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype.kind not in "iufc":
        return dtype
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def _name(path: Any) -> str:
    return repr(dotted(path) or "the data")


def with_rows(tree: Any, rows: Callable[[int], int]) -> Any:
    """The `jax.ShapeDtypeStruct` of each array, with its first dimension `n` as `rows(n)`."""

    def spec(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*map(rows, x.shape[:1]), *x.shape[1:]), _jax_dtype(x.dtype))

    return jax.tree.map(spec, tree)


def batch_size_of(batch: Batch) -> int:
    """The length of the first array that has one."""
    return next((shape[0] for shape in map(np.shape, jax.tree.leaves(batch)) if shape), 1)


def count_rows(columns: Any) -> int:
    """The length that all the columns share."""
    leaves = jax.tree.leaves_with_path(columns)
    lengths = {_name(path): len(x) if x.ndim else "a single value" for path, x in leaves}
    if len(set(lengths.values())) > 1 or any(x.ndim == 0 for _, x in leaves):
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise UserError(f"Every column needs one row for each example, but {found}.")
    return len(leaves[0][1]) if leaves else 0


def as_columns(loaded: Any) -> Any:
    """What a loader returned, as arrays. A list is a column of examples."""

    def convert(node: Any) -> Any:
        return (stack(node) if node else np.empty(0)) if isinstance(node, list) else node

    return as_arrays(jax.tree.map(convert, loaded, is_leaf=lambda node: isinstance(node, list)))


def stack(values: Sequence[Any]) -> Any:
    """Examples as columns. Values of several shapes, or numbers among text, stay objects."""
    first = values[0]
    if isinstance(first, Mapping):
        for value in values:
            if not isinstance(value, Mapping) or value.keys() != first.keys():
                other = list(value) if isinstance(value, Mapping) else value
                raise UserError(f"One example has the fields {list(first)}, another {other!r}.")
        return {name: stack([value[name] for value in values]) for name in first}
    if isinstance(first, tuple):
        return tuple(map(stack, zip(*values, strict=True)))
    with contextlib.suppress(ValueError):
        # NumPy's own types for text would strip trailing zeros.
        column = np.asarray(values, dtype=object if isinstance(first, bytes) else None)
        if column.dtype.kind == "U" and any("\0" in str(x) for x in np.array(values, object).flat):
            return np.array(values, object)
        if column.dtype.kind not in "US" or all(np.asarray(x).dtype.kind in "US" for x in values):
            return column
    return np.fromiter(values, dtype=object, count=len(values))
