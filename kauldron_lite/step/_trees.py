"""What the step asks of pytrees of arrays: their specs, their numbers, that they match."""

from typing import Any

import jax
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.sharding import ShardingStrategy


def specs_of(tree: Any) -> Any:
    """The shape and JAX type of each leaf, which may be an array or any kind of spec."""

    def spec(leaf: Any) -> jax.ShapeDtypeStruct:
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    return jax.tree.map(spec, tree)


def with_shardings(tree: Any, shardings: Any) -> Any:
    """The specs of `tree`, each with its sharding."""
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), specs_of(tree), shardings)


def on_mesh(tree: Any, sharding: ShardingStrategy) -> Any:
    """The specs of `tree`, for a trace that real arrays will find: their types name the mesh."""
    return jax.tree.map(lambda x: x.update(sharding=sharding.replicated), specs_of(tree))


def inputs_read(function: Any, *inputs: Any) -> Any:
    """`inputs` with each leaf replaced by whether `function` reads its value.

    >>> inputs_read(lambda a, b: a + len(b), np.ones(2), np.ones(2))
    (True, False)
    """
    jaxpr = jax.make_jaxpr(function)(*specs_of(inputs)).jaxpr
    read = variables_read(jaxpr)
    return jax.tree.unflatten(jax.tree.structure(inputs), [id(x) in read for x in jaxpr.invars])


def variables_read(jaxpr: Any) -> set[int]:
    """The ids of the variables whose values it uses."""
    read = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):  # A cast that nothing uses is no reading.
        if equation.primitive.name != "convert_element_type" or id(equation.outvars[0]) in read:
            read.update(map(id, equation.invars))
    return read


def outputs_that_vary(function: Any, *inputs: Any) -> Any:
    """What `function` returns, with each leaf replaced by whether it may depend on an input.

    >>> outputs_that_vary(lambda a: (a + 1, jax.numpy.zeros_like(a)), np.ones(2))
    (True, False)
    """
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(*specs_of(inputs))
    varying = set(map(id, traced.jaxpr.invars))
    for equation in traced.jaxpr.eqns:
        if not varying.isdisjoint(map(id, equation.invars)):
            varying.update(map(id, equation.outvars))
    flags = [id(x) in varying for x in traced.jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(outputs), flags)


def same_structure(a: Any, b: Any) -> bool:
    """Whether two pytrees differ in nothing but their leaves."""
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def require_same_specs(old: Any, new: Any, *, culprit: str, hint: str = "") -> None:
    """Refuses a state whose structure, shapes or types differ from those of `old`."""
    before, after = (kontext.flatten_with_path(specs_of(tree)) for tree in (old, new))
    for key in before | after:
        if before.get(key) != after.get(key):
            raise UserError(
                f"{culprit} changes `{key}` from {describe(before.get(key))} to "
                f"{describe(after.get(key))}. Structure, shapes and types must stay. {hint}"
            )
    if not same_structure(old, new):
        raise UserError(f"{culprit} changes the containers that hold the arrays.")


def describe(spec: Any) -> str:
    """A shape and type as people write them.

    >>> describe(np.zeros((8, 3), np.float32))
    'float32[8, 3]'
    """
    return "nothing" if spec is None else f"{spec.dtype}{list(spec.shape)}"
