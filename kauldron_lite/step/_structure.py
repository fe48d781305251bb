"""A key that two traces share only if they compute the same. It costs far less than lowering."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

LARGEST_CONSTANT = 2**16  # Elements. A program with a larger one is not worth comparing.
# Their other parameters are rules for differentiation, which a finished program no longer needs.
_WITH_RULES = (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p)


def structure_of(traced: Any) -> Hashable | None:
    """Every operation, type and constant of a closed jaxpr. None if one cannot be compared."""
    try:
        hash(key := _key(traced, {}))
    except TypeError:
        return None
    return key


def _key(value: Any, seen: dict[int, Hashable]) -> Hashable:
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        if id(value) not in seen:
            constants = tuple(map(_constant, getattr(value, "consts", ())))
            seen[id(value)] = _operations(getattr(value, "jaxpr", value), seen), constants
        return seen[id(value)]
    if isinstance(value, list | tuple):
        return type(value), *(_key(item, seen) for item in value)
    if isinstance(value, float | np.generic | np.ndarray):  # To Python, -0.0 equals 0.0.
        return _constant(value)
    return type(value), value  # type: ignore[return-value]


def _operations(jaxpr: Any, seen: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        return tuple((numbers.setdefault(x, len(numbers)), x.aval) for x in variables)

    def use(atoms: Any) -> Hashable:
        return tuple(
            (x.aval, _constant(x.val)) if isinstance(x, core.Literal) else numbers[x] for x in atoms
        )

    lines: list[Hashable] = [define(jaxpr.constvars), define(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        names = ["call_jaxpr"] if eqn.primitive in _WITH_RULES else eqn.params
        params = tuple((name, _key(eqn.params[name], seen)) for name in names)
        lines.append((eqn.primitive, params, eqn.ctx, use(eqn.invars), define(eqn.outvars)))
    return *lines, use(jaxpr.outvars)


def _constant(value: Any) -> Hashable:
    is_spread = isinstance(value, jax.Array) and not value.is_fully_addressable
    if is_spread or np.size(value) > LARGEST_CONSTANT:
        raise TypeError("It is not worth fetching.")
    array = np.asarray(value)  # A random key raises the same.
    return array.dtype, array.shape, array.tobytes()
