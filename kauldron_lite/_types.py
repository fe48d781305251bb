"""Names for what a type checker can only know as `Any`."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any  # Containers of arrays, or of their `jax.ShapeDtypeStruct`s.
Batch: TypeAlias = Any  # A pytree whose arrays have one row for each example.
Params: TypeAlias = Any  # A model's weights, or a pytree like them, such as their gradients.
Json: TypeAlias = Any
