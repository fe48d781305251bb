"""Low-rank adapters, as `Lora` and the layers of every style see them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import flax.struct
import jax
import jax.numpy as jnp

from kauldron_lite.external._layers import Path

TIED, NORMALISED = "tied to another", "normalised before each call"


class Dense(NamedTuple):
    """A matrix layer. `stack` is the leading shape, which a `scan` or `vmap` takes off.

    `obstacle` is why an adapter could not be merged into its weight, if it could not.
    """

    path: Path
    in_size: int
    out_size: int
    stack: tuple[int, ...] = ()
    obstacle: str | None = None


@flax.struct.dataclass
class Adapter:
    """Stands for the matrix `scale * a @ b`."""

    a: jax.Array
    b: jax.Array
    scale: float = flax.struct.field(pytree_node=False)

    def added_to(self, output: jax.Array, x: jax.Array, axes: Iterable[int]) -> jax.Array:
        """The output of a layer that contracts these axes of `x`, with the adapter's share."""
        axes = sorted(axis % x.ndim for axis in axes)
        x = jax.lax.collapse(jnp.moveaxis(x, axes, range(-len(axes), 0)), x.ndim - len(axes))
        x, a, b = (y.astype(output.dtype) for y in (x, self.a, self.b))
        return output + (x @ a * self.scale @ b).reshape(output.shape)


Adapters: TypeAlias = Mapping[Path, Adapter]
