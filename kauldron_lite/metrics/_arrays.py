"""Checks on the arrays that losses and metrics read, and arithmetic that loses no precision."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError


class InputError(UserError):
    """Arrays that do not suit a metric. The metric adds their keys and shapes to the message."""


def as_array(value: Any) -> jax.Array:
    """`value` as a JAX array."""
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected an array of numbers, not {type(value).__name__}.") from error


def as_float(value: Any) -> jax.Array:
    """`value` as a JAX array of float32 or wider."""
    array = as_array(value)
    return array if array.dtype in (jnp.float64, jnp.complex64) else array.astype(jnp.float32)


def same_shape(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
    """Both as float arrays. They are never broadcast against each other."""
    first, second = as_float(first), as_float(second)
    if first.shape != second.shape:
        raise InputError(f"The shapes {first.shape} and {second.shape} must be equal.")
    return first, second


def class_labels(labels: Any, shape: tuple[int, ...]) -> jax.Array:
    """Integer labels `[...]` or `[..., 1]` as `[..., 1]`, for scores of shape `[..., classes]`."""
    labels = as_array(labels)
    if jnp.issubdtype(labels.dtype, jnp.inexact):
        raise InputError(f"The labels must be integers, not {labels.dtype}.")
    if not shape:
        raise InputError("The logits need a last axis, of classes.")
    column = (*shape[:-1], 1)
    if labels.shape not in (column, shape[:-1]):
        raise InputError(f"The labels must have the shape {column} or {shape[:-1]}.")
    return labels.astype(labels.dtype if labels.dtype == jnp.int64 else jnp.int32).reshape(column)


def are_mixed(labels: Any, shape: tuple[int, ...]) -> bool:
    """Whether `labels` hold a share for each class of scores `[..., classes]`, as MixUp's do."""
    labels = as_array(labels)
    return jnp.issubdtype(labels.dtype, jnp.floating) and labels.shape == shape and shape != ()


def class_shares(labels: Any, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Integer or mixed labels as shares `[..., classes]`, and whether each row `[..., 1]` is valid.

    A row that names no class, or whose shares do not sum to 1, is not. It becomes zeros.
    """
    if not are_mixed(labels, shape):
        labels = class_labels(labels, shape)
        shares = labels == jnp.indices(shape, sparse=True)[-1]
        return as_float(shares), (labels >= 0) & (labels < shape[-1])
    shares, slack = as_float(labels), max(2 * float(jnp.finfo(as_array(labels).dtype).eps), 1e-3)
    is_whole = jnp.abs(shares.sum(-1, keepdims=True) - 1) <= slack
    is_valid = is_whole & are_shares(labels).all(-1, keepdims=True)
    return jnp.where(is_valid, shares, 0), is_valid


def require_classes(logits: jax.Array, instead: str) -> None:
    """Refuses one class, which is certain whatever its logit."""
    if logits.shape[-1:] in ((), (0,), (1,)):
        raise InputError(
            "The logits need two or more classes on their last axis: with one, the result cannot "
            f"depend on them. For a single logit, use {instead}."
        )


def has_top(logits: jax.Array) -> jax.Array:
    """Whether each row `[..., 1]` predicts a class. `argmax` would name one even among NaNs."""
    return ~(jnp.isnan(logits).any(-1, keepdims=True) | jnp.isneginf(logits).all(-1, keepdims=True))


def are_shares(labels: Any) -> jax.Array:
    """Whether each lies from 0 to 1, or as far outside as mixing labels in their type can round."""
    labels = as_array(labels)
    slack = 0.0
    if jnp.issubdtype(labels.dtype, jnp.floating):
        slack = max(2 * float(jnp.finfo(labels.dtype).eps), 1e-5)
    return (as_float(labels) >= -slack) & (as_float(labels) <= 1 + slack)


def nan_outside_classes(values: jax.Array, labels: jax.Array, num_classes: int) -> jax.Array:
    """`values`, with NaN wherever the label names no class."""
    return jnp.where((labels >= 0) & (labels < num_classes), values, jnp.nan)


def require_value_range(owner: Any, field: str) -> None:
    """Refuses a field that is set, but not to two finite numbers in order."""
    value = getattr(owner, field)
    ends = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    is_known = all(isinstance(end, numbers.Number | str) for end in ends)  # No config's reference.
    if is_known and not (len(ends) == 2 and -np.inf < ends[0] < ends[1] < np.inf):
        place = f"{type(owner).__name__}.{field}"
        raise UserError(f"{place} must be (low, high) with low < high, not {value!r}.")


def to_unit_range(images: jax.Array, vrange: tuple[float, float]) -> jax.Array:
    """Maps the ends of `vrange` to 0 and 1."""
    return (images - vrange[0]) / (vrange[1] - vrange[0])


def align_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """`mask` as weights with as many axes as `shape`, and broadcastable to it.

    A mask with fewer axes may stand for the first or for the last ones, but not for both.
    """
    mask = as_float(mask)
    if mask.shape == (*shape, 1):
        return mask[..., 0]
    ones = (1,) * (len(shape) - mask.ndim)
    fits = [
        padded
        for padded in dict.fromkeys([mask.shape + ones, ones + mask.shape])
        if len(padded) == len(shape) and all(n in (1, shape[i]) for i, n in enumerate(padded))
    ]
    if not fits:
        raise InputError(f"A mask of shape {mask.shape} does not fit values of shape {shape}.")
    if len(fits) > 1:
        raise InputError(
            f"A mask of shape {mask.shape} fits values of shape {shape} in two ways. "
            f"Give it the shape {fits[0]} or {fits[1]}."
        )
    return mask.reshape(fits[0])


def masked_sum(values: Any, mask: Any = None) -> tuple[jax.Array, jax.Array]:
    """The sum of `values × mask`, which no masked-out value reaches, and the sum of the mask."""
    values = as_float(values)
    if mask is None:
        return values.sum(), jnp.asarray(values.size, jnp.float32)
    mask = align_mask(mask, values.shape)
    repeats = values.size / max(mask.size, 1)
    return (jnp.where(mask != 0, values, 0) * mask).sum(), mask.sum() * repeats


def add(first: Any, second: Any) -> Any:
    """The sum: in 64 bits for NumPy values, and in 32 or more if either is a JAX array."""
    on_device = isinstance(first, jax.Array) or isinstance(second, jax.Array)
    xp, integer, real = (jnp, np.int32, np.float32) if on_device else (np, np.int64, np.float64)
    first, second = xp.asarray(first), xp.asarray(second)
    whole = first.dtype.kind in "biu" and second.dtype.kind in "biu"
    return first.astype(xp.promote_types(first.dtype, integer if whole else real)) + second


def ratio(total: Any, count: Any) -> Any:
    """`total / count`, where a count of 0 stands for 1. NumPy values stay on the host."""
    return total / (count + (count == 0))
