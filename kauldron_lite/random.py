"""A random key with methods."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from kauldron_lite._errors import UserError, explain_missing_names, suggest

__all__ = ["PRNGKey"]

__getattr__ = explain_missing_names(__name__)

_METHODS = {
    name: function
    for name, function in vars(jax.random).items()
    if inspect.isfunction(function) and function.__code__.co_varnames[:1] in [("key",), ("keys",)]
}


@jax.tree_util.register_pytree_node_class
class PRNGKey:
    """A JAX key, or an array of them, whose methods are the functions of `jax.random`.

    It passes through `jit`, `vmap` and `scan`.

    Args:
        seed_or_rng: A whole number, or a JAX key.
        impl: The name of JAX's generator for a seed, such as "rbg". None takes the default.

    Attributes:
        rng: The plain key, which Flax and `jax.random` need.

    Examples:
        >>> first, second = PRNGKey(0).fold_in("noise").split()
        >>> first.normal((2, 3)).shape
        (2, 3)
    """

    rng: jax.Array

    def __init__(self, seed_or_rng: Any = 0, *, impl: str | None = None) -> None:
        value = seed_or_rng.rng if isinstance(seed_or_rng, PRNGKey) else seed_or_rng
        dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
        if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == "u4" and value.ndim):
            self.rng = value
        elif np.issubdtype(dtype, np.integer) and not np.ndim(value):
            # Only a typed key remembers its implementation.
            self.rng = jax.random.key(value, impl=impl) if impl else jax.random.PRNGKey(value)
        else:
            raise UserError(f"PRNGKey takes a whole number or a JAX key, not {value!r}.")

    def split(self, n: int = 2) -> Self:
        """New keys, to unpack, index or `vmap` over.

        Args:
            n: How many.
        """
        return type(self)(jax.random.split(self.rng, n))

    def fold_in(self, data: Any) -> Self:
        """A new key that depends on this one and on `data`, and is the same in every process.

        Args:
            data: An int or a string.
        """
        if isinstance(data, str):
            data = np.uint32(int.from_bytes(hashlib.sha1(data.encode()).digest()[:4], "big"))
        return type(self)(jax.random.fold_in(self.rng, data))

    def next(self) -> Self:
        """A new key."""
        return self.split(1)[0]

    def as_seed(self) -> int:
        """A seed below 2**32 for another library, such as NumPy."""
        return int(jax.random.bits(self.rng)) % 2**32

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _METHODS:
            raise AttributeError(f"PRNGKey has no {name!r}. {suggest(name, _METHODS)}")
        return functools.partial(_METHODS[name], self.rng)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.rng[index])

    def __iter__(self) -> Iterator[Self]:
        return map(type(self), self.rng)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rng!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(jax.random.key_data(self.rng), dtype, copy=copy)

    def tree_flatten(self) -> tuple[tuple[jax.Array], None]:
        return (self.rng,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any]) -> Self:
        key = object.__new__(cls)  # JAX also passes leaves that are not keys.
        (key.rng,) = leaves
        return key
