"""MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, require_count, require_positive, require_within
from kauldron_lite._types import Batch
from kauldron_lite.data.augment._base import (
    Fields,
    as_floats,
    box_mask,
    read,
    read_images,
    read_inputs,
    read_masks,
    with_type,
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Mixing:
    """Mixes each example with the one before it in the batch.

    Attributes:
        image: The field to mix, or several that are mixed alike.
        label: The field of classes, or of their weights. It becomes float32 `[batch, num_classes]`.
        num_classes: How many classes there are.
        alpha: Each example draws its partner's share from `Beta(alpha, alpha)`.
        probability: The fraction of the examples that are mixed.
    """

    image: Fields = "image"
    label: Fields = "label"
    num_classes: int
    alpha: float
    probability: float = 1.0

    def __post_init__(self) -> None:
        name = type(self).__name__
        require_count(f"{name}.num_classes", self.num_classes, least=2)
        require_positive(f"{name}.alpha", self.alpha)
        require_within(f"{name}.probability", self.probability, 0, 1)

    def _shares(self, key: jax.Array, count: int) -> jax.Array:
        """How much each example is to take of its partner."""
        whether, how_much = jax.random.split(key)
        shares = jax.random.beta(how_much, self.alpha, self.alpha, [count], jnp.float32)
        return shares * jax.random.bernoulli(whether, self.probability, [count])

    def _labels(self, batch: Batch, shares: jax.Array) -> dict[str, jax.Array]:
        labels = read(self, batch, self.label)
        return {name: _blend(self._weights(name, x), shares) for name, x in labels.items()}

    def _weights(self, name: str, labels: jax.Array) -> jax.Array:
        """`[batch, num_classes]`. A label that is no class gives NaN, which stops the run."""
        if labels.shape[1:] == (self.num_classes,):
            return as_floats(labels)
        if labels.shape[1:] not in ((), (1,)) or jnp.issubdtype(labels.dtype, jnp.inexact):
            raise UserError(
                f"{name!r} is {labels.dtype} of the shape {labels.shape}. It must be whole numbers "
                f"[batch], or weights [batch, {self.num_classes}]."
            )
        weights = jax.nn.one_hot(labels.ravel().astype(int), self.num_classes, dtype=jnp.float32)
        return jnp.where(weights.any(1, keepdims=True), weights, jnp.nan)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MixUp(_Mixing):
    """Blends each example with the one before it in the batch, and their labels alike.

    The field under `image` may have any shape.

    Examples:
        >>> batch = {"image": np.zeros((4, 8)), "label": np.arange(4)}
        >>> jax.eval_shape(MixUp(num_classes=10), batch, jax.random.key(0))["label"].shape
        (4, 10)
    """

    alpha: float = 0.2

    def __call__(self, batch: Batch, key: jax.Array) -> Batch:
        """Returns the batch with its images and labels mixed.

        Args:
            batch: A dict of arrays with one row for each example.
            key: The JAX random key of this batch.
        """
        images = read_inputs(self, batch, self.image)
        shares = self._shares(key, len(next(iter(images.values()))))
        mixed = {k: with_type(_blend(as_floats(x), shares), x.dtype) for k, x in images.items()}
        return {**batch, **mixed, **self._labels(batch, shares)}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CutMix(_Mixing):
    """Pastes a box from the image before it in the batch, and weighs the labels by their pixels.

    Images are `[batch, h, w, channels]`. The edge of the image may cut a box short of its share.

    Attributes:
        mask: Fields `[batch, h, w]` that get the same box, with or without channels.
    """

    mask: Fields = ()
    alpha: float = 1.0

    def __call__(self, batch: Batch, key: jax.Array) -> Batch:
        """Returns the batch with its images and labels mixed.

        Args:
            batch: A dict of arrays with one row for each example.
            key: The JAX random key of this batch.
        """
        images = read_images(self, batch, self.image)
        fields = images | read_masks(self, batch, self.image, self.mask)
        count, *sides = next(iter(images.values())).shape[:3]
        how_much, where = jax.random.split(key)
        sizes = jnp.sqrt(self._shares(how_much, count))[:, None] * np.array(sides, np.float32)
        centres = jax.random.uniform(where, (count, 2)) * np.array(sides, np.float32) - 0.5
        boxes = jax.vmap(box_mask, (None, 0, 0))(sides, centres - sizes / 2, sizes)
        mixed = {k: jnp.where(_like(boxes, x), _partners(x), x) for k, x in fields.items()}
        return {**batch, **mixed, **self._labels(batch, boxes.mean((1, 2), jnp.float32))}


def _partners(x: jax.Array) -> jax.Array:
    return jnp.roll(x, 1, axis=0)


def _blend(x: jax.Array, shares: jax.Array) -> jax.Array:
    return x + _like(shares, x) * (_partners(x) - x)


def _like(leading: jax.Array, x: jax.Array) -> jax.Array:
    """`leading` with as many axes as `x`."""
    return jnp.expand_dims(leading, range(leading.ndim, x.ndim))
