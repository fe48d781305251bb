"""Counts FLOPs in a traced program. XLA's own count misses loops and library calls."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

# cuDNN's attention, and how many products the plain one makes in its place.
_ATTENTION = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 4}


class Flops(NamedTuple):
    """Those of matrix products and convolutions on all devices: two for each multiplication."""

    total: int
    is_lower_bound: bool  # A loop of unknown length has been counted once.


def count_flops(function: Callable[..., Any], *args: Any, recomputed: bool = True) -> Flops:
    """For one call, less what no result depends on. A condition takes its dearest branch.

    Without `recomputed`, what `jax.checkpoint` computes a second time is left out.

    >>> import jax.numpy as jnp
    >>> count_flops(jnp.matmul, jnp.ones((2, 3)), jnp.ones((3, 5))).total
    60
    """
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return _in_program(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], recomputed)


def _in_program(jaxpr: Any, recomputed: bool) -> Flops:
    parts = [
        _in_equation(equation, recomputed)
        for equation in jaxpr.eqns
        if recomputed or "rematted_computation" not in str(equation.source_info.name_stack)
    ]
    return Flops(sum(x.total for x in parts), any(x.is_lower_bound for x in parts))


def _in_equation(equation: Any, recomputed: bool) -> Flops:
    name, params = equation.primitive.name, equation.params
    if multiplications := _multiplications(equation):
        return Flops(2 * multiplications, False)
    parts = [_in_program(jaxpr, recomputed) for jaxpr in _programs(list(params.values()))]
    counts = [x.total for x in parts]
    count = max(counts) if name == "cond" else sum(counts)
    if name == "scan":
        count *= params["length"]
    elif name == "shard_map":
        count *= math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    return Flops(count, any(x.is_lower_bound for x in parts) or (name == "while" and count > 0))


def _multiplications(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated", *_ATTENTION):
        return 0
    left, right, result = (x.aval for x in (*equation.invars[:2], equation.outvars[0]))
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return result.size * math.prod(left.shape[axis] for axis in contracted)
    if name in _ATTENTION:  # The query and the key are [batch, length, heads, size].
        return _ATTENTION[name] * left.size * right.shape[1]
    features = right.shape[params["dimension_numbers"].rhs_spec[0]]
    # The gradient of a strided convolution spreads its input out with zeros, which cost nothing.
    return result.size * right.size // max(features * math.prod(params["lhs_dilation"]), 1)


def _programs(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _programs(item)
    elif hasattr(value, "eqns"):
        yield value
