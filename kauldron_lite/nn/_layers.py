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
    """Flax's dropout, active in training only."""

    is_training = train_property()

    def __post_init__(self) -> None:
        require_within("Dropout.rate", self.rate, 0, 1)
        if self.deterministic is not None:
            raise UserError(
                "kd.nn.Dropout takes no `deterministic`: it follows kd.nn.set_train_property."
            )
        super().__post_init__()

    def __call__(self, inputs: Any, *, rng: jax.Array | None = None) -> Any:  # type: ignore[override]
        return super().__call__(inputs, deterministic=not self.is_training, rng=rng)


class Identity(nn.Module):
    """Returns its first argument, which thereby gets a name in `interms`."""

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return inputs


class Rearrange(nn.Module):
    """`einops.rearrange` as a layer."""

    pattern: str
    axes_lengths: Mapping[str, int] = FrozenDict()

    def __post_init__(self) -> None:
        require_sizes(self, "axes_lengths")
        super().__post_init__()

    def __call__(self, tensor: jax.Array) -> jax.Array:
        return einops.rearrange(tensor, self.pattern, **self.axes_lengths)


class Reduce(nn.Module):
    """`einops.reduce` as a layer."""

    pattern: str
    reduction: Literal["min", "max", "sum", "mean", "prod"]
    axes_lengths: Mapping[str, int] = FrozenDict()

    def __post_init__(self) -> None:
        require_sizes(self, "axes_lengths")
        super().__post_init__()

    def __call__(self, tensor: jax.Array) -> jax.Array:
        return einops.reduce(tensor, self.pattern, self.reduction, **self.axes_lengths)
