"""Gradients of the total loss: for a batch at once, or exactly the same over microbatches."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite.losses import total_loss
from kauldron_lite.state import Context, map_named
from kauldron_lite.step._precision import is_float

# Fills in a context's predictions and losses. The second argument numbers the microbatch.
Forward = Callable[[Context, Any], Context]

_RESCALE = 2.0**-80  # The square of any finite float32, scaled by this, is far from overflow.


def whole_batch(forward: Forward, context: Context, scale: Any) -> tuple[Any, Context]:
    """The gradient of `scale` times the loss, and the context of the forward pass."""

    def loss(params: Any) -> tuple[jax.Array, Context]:
        result = forward(context.replace(params=params), None)
        return result.loss_total * scale, result

    grads, result = jax.grad(loss, has_aux=True, allow_int=True)(context.params)
    return _like(context.params, grads), result


def accumulate(
    forward: Forward, context: Context, microbatches: Any, scale: Any
) -> tuple[Any, Context]:
    """What `whole_batch` gives, while holding the activations of one microbatch at a time.

    The total is a function of every microbatch's loss states, for instance a sum over a count.
    A first pass finds its derivative by each state, and a second pulls those back through the
    model. Where the masks come from the batch, that derivative needs only their counts, and
    the compiler drops the model from the first pass.
    """
    results = scan_forward(forward, context, microbatches)
    leaves, structure = jax.tree.flatten(results.loss_states)
    count = len(leaves[0])
    merged = functools.partial(map_named, functools.partial(_merge_stacked, count=count))

    def total(floats: list[jax.Array]) -> jax.Array:
        given = iter(floats)
        stacked = jax.tree.unflatten(structure, [next(given) if is_float(x) else x for x in leaves])
        return total_loss(merged(stacked))

    weights = jax.grad(total)(_floats(leaves))

    def add_microbatch(carry: Any, inputs: Any) -> tuple[Any, Context]:
        (summed, collections), (number, batch, weights) = carry, inputs

        def states(params: Any) -> tuple[list[jax.Array], Context]:
            start = context.replace(params=params, batch=batch, collections=collections)
            result = forward(start, number)
            return _floats(result.loss_states), result

        _, pull_back, result = jax.vjp(states, context.params, has_aux=True)
        (grads,) = pull_back([weight * scale for weight in weights])
        summed = jax.tree.map(jnp.add, summed, _like(context.params, grads))
        return (summed, result.collections), _outputs(result)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, _wide(x.dtype)), context.params)
    (grads, collections), outputs = jax.lax.scan(
        add_microbatch, (zeros, context.collections), (jnp.arange(count), microbatches, weights)
    )
    shapes = jax.eval_shape(lambda: _outputs(forward(context, None)))
    preds, interms = jax.tree.map(
        _join, (outputs.preds, outputs.interms), (shapes.preds, shapes.interms)
    )
    loss_states = merged(outputs.loss_states)  # Those of the first pass would keep it alive.
    return _like(context.params, grads), context.replace(
        preds=preds,
        interms=interms,
        collections=collections,
        loss_states=loss_states,
        loss_total=total_loss(loss_states),
    )


def scan_forward(forward: Forward, context: Context, microbatches: Any) -> Context:
    """The outputs of the forward pass on each microbatch in turn, stacked."""

    def run(collections: Any, inputs: Any) -> tuple[Any, Context]:
        number, batch = inputs
        result = forward(context.replace(batch=batch, collections=collections), number)
        return result.collections, _outputs(result)

    count = len(jax.tree.leaves(microbatches)[0])
    return jax.lax.scan(run, context.collections, (jnp.arange(count), microbatches))[1]


def global_norm(grads: Any) -> tuple[jax.Array, jax.Array]:
    """The Euclidean norm of all gradients, and whether every one is finite."""
    leaves = [x.astype(_wide(x.dtype)) for x in _floats(grads)]

    def norm(scale: Any = None) -> tuple[jax.Array, jax.Array]:
        arrays = leaves if scale is None else [x * scale for x in leaves]
        squares = sum(((x.conj() * x).real.sum() for x in arrays), jnp.float32(0))
        root = jnp.sqrt(squares).astype(jnp.float32)
        return root if scale is None else root / scale, jnp.isfinite(squares)

    # The squares of finite gradients can overflow, so an infinite norm needs a second look. XLA
    # would move a constant factor out of the squares.
    plain, is_finite = norm()
    return jax.lax.cond(
        is_finite, lambda: (plain, is_finite), lambda: norm(jnp.where(is_finite, 1.0, _RESCALE))
    )


def _floats(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def _wide(dtype: Any) -> Any:
    return jnp.promote_types(dtype, jnp.float32)


def _like(params: Any, grads: Any) -> Any:
    """`grads` in the types of `params`. An integer parameter gets zeros."""
    return jax.tree.map(
        lambda p, g: g.astype(p.dtype) if is_float(p) else jnp.zeros_like(p), params, grads
    )


def _outputs(context: Context) -> Context:
    """What a scan can stack of a forward pass. An object that is no pytree becomes None."""
    preds, interms = jax.tree.map(
        lambda x: (
            jnp.asarray(x) if isinstance(x, (jax.Array, np.ndarray, numbers.Number)) else None
        ),
        (context.preds, context.interms),
    )
    return Context(None, None, preds=preds, interms=interms, loss_states=context.loss_states)


def _merge_stacked(stacked: Any, count: int) -> Any:
    states = (jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(count))
    return functools.reduce(lambda a, b: a.merge(b), states)


def _join(stacked: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
    """Joins microbatches along the batch axis. A value with no such axis stays stacked."""
    axes = [axis for axis, size in enumerate(whole.shape) if size != stacked.shape[axis + 1]]
    if len(axes) != 1 or stacked.size != whole.size:
        return stacked
    return jnp.moveaxis(stacked, 0, axes[0]).reshape(whole.shape)
