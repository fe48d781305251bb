"""Rewrites a traced program's convolutions into the one form that XLA is fast at on the CPU.

XLA has a fast kernel for channels-last images and HWIO filters. It converts other forms to that
only outside loops, and every backward convolution is another form. The program is rewritten after
it has been differentiated, so the rewrite holds for any model and any order of derivative.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from kauldron_lite.step._compiler import operations

_POSITIONS_A_BLOCK = 2048  # Of a filter's gradient: few enough for a block to stay in the cache.


def with_fast_convolutions(traced: Any, *, in_blocks: bool) -> Any:
    """A closed jaxpr that computes the same, up to rounding.

    Args:
        traced: A closed jaxpr.
        in_blocks: Whether a filter's gradient may be summed a few examples at a time. A batch
            that is split over devices would have to be gathered for that.
    """
    done: dict[int, Any] = {}  # A function that is called twice stays one function.

    def rewrite(value: Any) -> Any:
        if type(value) in (list, tuple):
            items = type(value)(map(rewrite, value))
            return value if _are_same(items, value) else items
        if not hasattr(value, "eqns"):
            return value
        if id(value) not in done:
            equations = [rewrite_equation(x) for x in value.eqns]
            is_same = _are_same(equations, value.eqns)
            done[id(value)] = value if is_same else _with_equations(value, equations)
        return done[id(value)]

    def rewrite_equation(eqn: Any) -> Any:
        if _has_fast_form(eqn):
            function = functools.partial(_convolve, in_blocks=in_blocks, **eqn.params)
            (call,) = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in eqn.invars)).eqns
            return eqn.replace(primitive=call.primitive, params=call.params)
        params = {name: rewrite(value) for name, value in eqn.params.items()}
        is_same = _are_same(params.values(), eqn.params.values())
        return eqn if is_same or eqn.primitive.name == "shard_map" else eqn.replace(params=params)

    return rewrite(traced)


def is_slow_in_loop(equations: Iterable[Any], platform: str) -> bool:
    """Whether these operations hold a convolution that is fast only outside a loop."""
    return platform == "cpu" and any(map(_stays_slow, equations))


def _stays_slow(eqn: Any) -> bool:
    if eqn.primitive.name == "shard_map":  # Its types say which values vary over the devices.
        return any(map(_is_convolution, operations(eqn.params["jaxpr"])))
    return _is_convolution(eqn) and not _has_fast_form(eqn)


def _is_convolution(eqn: Any) -> bool:
    return eqn.primitive is core.primitives.conv_general_dilated_p


def _has_fast_form(eqn: Any) -> bool:
    """XLA rewrites a convolution in groups by itself, into a slow form."""
    if not _is_convolution(eqn):
        return False
    return eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1


def _convolve(lhs: Any, rhs: Any, *, in_blocks: bool, **params: Any) -> jax.Array:
    """A filter's gradient is a convolution whose features are the examples of the batch."""
    convolve: Any = functools.partial(_channels_last, **params)
    lhs_axes, rhs_axes, out_axes = params["dimension_numbers"]
    result = jax.eval_shape(convolve, lhs, rhs)
    window = math.prod(rhs.shape[axis] for axis in rhs_axes[2:])
    is_filter = window > math.prod(result.shape[axis] for axis in out_axes[2:]) > 0
    examples = lhs.shape[lhs_axes[1]]
    if not (in_blocks and is_filter and examples * window > _POSITIONS_A_BLOCK):
        return convolve(lhs, rhs)
    size = max(_POSITIONS_A_BLOCK // window, 1)
    wide = (
        jnp.promote_types(result.dtype, jnp.float32) if result.dtype.kind in "fV" else result.dtype
    )

    def block(start: Any, size: int) -> jax.Array:
        return convolve(
            lax.dynamic_slice_in_dim(lhs, start, size, lhs_axes[1]),
            lax.dynamic_slice_in_dim(rhs, start, size, rhs_axes[1]),
            preferred_element_type=wide,
        )

    count, rest = divmod(examples, size)
    total = block(count * size, rest) if rest else jnp.zeros(result.shape, wide)
    total = lax.fori_loop(0, count, lambda i, total: total + block(i * size, size), total)
    return total.astype(result.dtype)


def _channels_last(lhs: Any, rhs: Any, *, dimension_numbers: Any, **params: Any) -> jax.Array:
    """The barriers keep XLA from folding the transposes back into the convolution."""
    (batch, features, *space), (outputs, inputs, *window), out_axes = dimension_numbers
    operands = lhs.transpose(batch, *space, features), rhs.transpose(*window, inputs, outputs)
    last = len(space) + 1
    image_axes, filter_axes = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    result = core.primitives.conv_general_dilated_p.bind(
        *lax.optimization_barrier(operands),
        dimension_numbers=lax.ConvDimensionNumbers(image_axes, filter_axes, image_axes),
        **params,
    )
    order = np.argsort([out_axes[0], *out_axes[2:], out_axes[1]])
    return lax.optimization_barrier(result).transpose(order)


def _are_same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _with_equations(jaxpr: Any, equations: list[Any]) -> Any:
    if (inner := getattr(jaxpr, "jaxpr", jaxpr)) is jaxpr:
        return jaxpr.replace(eqns=equations)
    return core.ClosedJaxpr(inner.replace(eqns=equations), jaxpr.consts)
