"""Runs an optimizer in float32 beside 16-bit weights.

Optax gives its state and its hyperparameters the type of the weights. In bfloat16, Adam's 0.999
is 1 and a slow average never moves. In float16, its 1e-8 is 0.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from kauldron_lite._copies import copy_with


def is_half(array: Any) -> bool:
    """Whether it holds floats of fewer than 32 bits."""
    dtype: Any = getattr(array, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(tree: Any) -> Any:
    """`tree` with its 16-bit floats as float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_half(x) else x, tree)


def in_float32(optimizer: Any) -> Any:
    """A copy that sees weights and gradients as float32, and gives updates in their own types."""

    def init(params: Any) -> Any:
        return optimizer.init(widened(params))

    @functools.wraps(optimizer.update)
    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        extra = {name: widened(x) if name == "grad" else x for name, x in extra.items()}
        updates, state = optimizer.update(widened(grads), state, widened(params), **extra)
        if jax.tree.structure(updates) == jax.tree.structure(grads):  # type: ignore[operator]
            updates = jax.tree.map(
                lambda u, g: u.astype(g.dtype) if is_half(g) else u, updates, grads
            )
        return updates, state

    return copy_with(optimizer, init=init, update=update)
