"""Layers with no weights."""

from collections.abc import Mapping
from typing import Any, Literal

import einops
import jax
from flax import linen as nn
from flax.core import FrozenDict

from kauldron_lite._errors import UserError, require_sizes, require_within
from kauldron_lite.nn._mode import train_property


class Dropout(nn.Dropout):
    """Flax's dropout, active in training only, with no `deterministic` flag to pass.

    It follows `kd.nn.set_train_property`, which the trainer sets.

    Attributes:
        rate: The probability that an element is dropped.
        broadcast_dims: The axes along which one mask is shared.
        deterministic: Must stay None.
        rng_collection: The random stream to draw from.
    """

    is_training = train_property()

    def __post_init__(self) -> None:
        require_within("Dropout.rate", self.rate, 0, 1)
        if self.deterministic is not None:
            raise UserError(
                "kd.nn.Dropout takes no `deterministic`: it follows kd.nn.set_train_property."
            )
        super().__post_init__()

    def __call__(self, inputs: Any, *, rng: jax.Array | None = None) -> Any:  # type: ignore[override]
        """Drops elements in training, and scales up the rest.

        Args:
            inputs: The array.
            rng: A key to use in place of the random stream.
        """
        return super().__call__(inputs, deterministic=not self.is_training, rng=rng)


class Identity(nn.Module):
    """Returns its first argument, which thereby gets a name in `interms`."""

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns `inputs`.

        Args:
            inputs: Any value.
            *args: Ignored.
            **kwargs: Ignored.
        """
        return inputs


class Rearrange(nn.Module):
    """`einops.rearrange` as a layer.

    Attributes:
        pattern: The einops pattern, such as "b h w c -> b (h w c)".
        axes_lengths: The lengths of axes that the pattern does not determine.
    """

    pattern: str
    axes_lengths: Mapping[str, int] = FrozenDict()

    def __post_init__(self) -> None:
        require_sizes(self, "axes_lengths")
        super().__post_init__()

    def __call__(self, tensor: jax.Array) -> jax.Array:
        """Applies the pattern.

        Args:
            tensor: An array with the axes on the pattern's left.
        """
        return einops.rearrange(tensor, self.pattern, **self.axes_lengths)


class Reduce(nn.Module):
    """`einops.reduce` as a layer.

    Attributes:
        pattern: The einops pattern, such as "b h w c -> b c".
        reduction: How the axes that are missing on the right are reduced.
        axes_lengths: The lengths of axes that the pattern does not determine.
    """

    pattern: str
    reduction: Literal["min", "max", "sum", "mean", "prod"]
    axes_lengths: Mapping[str, int] = FrozenDict()

    def __post_init__(self) -> None:
        require_sizes(self, "axes_lengths")
        super().__post_init__()

    def __call__(self, tensor: jax.Array) -> jax.Array:
        """Applies the pattern.

        Args:
            tensor: An array with the axes on the pattern's left.
        """
        return einops.reduce(tensor, self.pattern, self.reduction, **self.axes_lengths)
