"""Runs every matrix product of a function in another type."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from kauldron_lite._types import Params

_PRODUCTS = ("dot_general", "conv_general_dilated")
# The others keep their type: linear solvers need it, and a custom derivative would not follow.
_ENTERED = ("jit", "scan", "while", "cond", "remat2", "checkpoint", "closed_call", "shard_map")

_types = jax.make_user_context(default_value=(None, None))


def computing_in(dtype: str, param_dtype: str | None) -> contextlib.AbstractContextManager[None]:
    """A block in which external models multiply in `dtype`."""
    return _types((dtype, param_dtype))


def in_full_width(params: Params) -> Params:
    """In float32, if the run keeps them in a type of its own choosing."""
    return params if _types.value[1] is None else jax.tree.map(jnp.float32, params)


def in_precision(function: Callable[[], Any]) -> Any:
    """Calls `function`. Each product hands its result on in the type that it had."""
    if (dtype := _types.value[0]) is None:
        return function()
    traced, outputs = jax.make_jaxpr(function, return_shape=True)()
    results = core.jaxpr_as_fun(_rewritten(traced, jnp.dtype(dtype)))()
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _rewritten(value: Any, dtype: Any) -> Any:
    if type(value) is tuple:  # The branches of a `cond`.
        return tuple(_rewritten(item, dtype) for item in value)
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_equation(eqn, dtype) for eqn in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr, dtype))
    return value


def _equation(eqn: Any, dtype: Any) -> Any:
    if eqn.primitive.name in _ENTERED:
        return eqn.replace(params={name: _rewritten(x, dtype) for name, x in eqn.params.items()})
    if eqn.primitive.name not in _PRODUCTS or _keeps_its_type(eqn):
        return eqn

    @jax.jit
    def product(*operands: jax.Array) -> jax.Array:
        params = eqn.params | {"preferred_element_type": dtype}
        result = eqn.primitive.bind(*(x.astype(dtype) for x in operands), **params)
        return result.astype(eqn.outvars[0].aval.dtype)

    (call,) = jax.make_jaxpr(product)(*(x.aval for x in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _keeps_its_type(eqn: Any) -> bool:
    """Whether it is not of real numbers, or the model itself asks for the highest precision."""
    is_real = all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in eqn.invars)
    has_default = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    is_highest = eqn.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2
    return not is_real or (is_highest and not has_default)
