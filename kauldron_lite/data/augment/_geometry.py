"""Crops, flips and erasing."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, require_choice, require_count, require_within
from kauldron_lite.data.augment._base import (
    Geometric,
    ImageAugmentation,
    Range,
    as_floats,
    as_size,
    box_mask,
    import_pix,
    require_fill,
    require_range,
    with_type,
)

_TRIES = 10


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RandomFlipLeftRight(Geometric):
    """Mirrors some of the images, left to right.

    Attributes:
        probability: The fraction of the images that are flipped.
    """

    probability: float = 0.5

    def __post_init__(self) -> None:
        require_within(f"{type(self).__name__}.probability", self.probability, 0, 1)

    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array:
        return import_pix().random_flip_left_right(key, image, probability=self.probability)

    def _mask(self, mask: jax.Array, key: jax.Array) -> jax.Array:
        return self._image(mask, key)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RandomFlipUpDown(RandomFlipLeftRight):
    """Mirrors some of the images, top to bottom."""

    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array:
        return import_pix().random_flip_up_down(key, image, probability=self.probability)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RandomCrop(Geometric):
    """Pads an image, and crops it at a random position.

    Attributes:
        size: `(height, width)`, or one number for both. By default the image's own.
        padding: The pixels that are added on each side first.
        padding_mode: "constant" pads an image with 0. "reflect" and "edge" are as in NumPy.
        mask_fill: What "constant" pads a mask with, such as the label that the loss ignores.
    """

    size: int | tuple[int, int] | None = None
    padding: int = 0
    padding_mode: str = "constant"
    mask_fill: float = 0

    def __post_init__(self) -> None:
        require_count("RandomCrop.padding", self.padding, least=0)
        modes = "constant", "reflect", "edge"
        require_choice("RandomCrop.padding_mode", self.padding_mode, modes)
        if self.size is not None:
            as_size(self, self.size)
        elif not self.padding:
            raise UserError("RandomCrop needs a size or a padding.")

    def _image(self, image: jax.Array, key: jax.Array, fill: float = 0) -> jax.Array:
        pix, (*sides, channels) = import_pix(), image.shape
        size = sides if self.size is None else as_size(self, self.size)
        padded = [side + 2 * self.padding for side in sides]
        if np.greater(size, padded).any():
            raise UserError(f"It cannot cut {size} out of {tuple(padded)}, padding included.")
        options = {"constant_values": fill} if self.padding_mode == "constant" else None
        image = pix.pad_to_size(image, *padded, mode=self.padding_mode, pad_kwargs=options)
        return pix.random_crop(key, image, (*size, channels))

    def _mask(self, mask: jax.Array, key: jax.Array) -> jax.Array:
        require_fill("mask_fill", self.mask_fill, mask.dtype)
        return self._image(mask, key, self.mask_fill)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RandomResizedCrop(Geometric):
    """Crops a box of random size and shape, and resizes it bilinearly with antialiasing.

    Attributes:
        size: `(height, width)` of the result, or one number for both. By default the image's own.
        scale: The smallest and largest fraction of the image's area that the box covers.
        ratio: The smallest and largest aspect ratio, as width over height.

    Examples:
        >>> batch = {"image": np.zeros((2, 40, 60, 3), np.uint8)}
        >>> jax.eval_shape(RandomResizedCrop(size=32), batch, jax.random.key(0))["image"].shape
        (2, 32, 32, 3)
    """

    size: int | tuple[int, int] | None = None
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        if self.size is not None:
            as_size(self, self.size)
        require_range(self, "scale", most=1)
        require_range(self, "ratio")

    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array:
        size, start, zoom = self._view(image.shape[:2], key)
        resized = jax.image.scale_and_translate(
            as_floats(image), (*size, image.shape[2]), (0, 1), zoom, -start * zoom, "linear"
        )
        return with_type(resized, image.dtype)

    def _mask(self, mask: jax.Array, key: jax.Array) -> jax.Array:
        size, start, zoom = self._view(mask.shape[:2], key)
        for axis, side in enumerate(size):
            nearest = start[axis] + (jnp.arange(side) + 0.5) / zoom[axis]
            mask = mask.take(nearest.astype(int), axis, mode="clip")
        return mask

    def _view(
        self, sides: Sequence[int], key: jax.Array
    ) -> tuple[Sequence[int], jax.Array, jax.Array]:
        size = sides if self.size is None else as_size(self, self.size)
        start, box = _draw_box(key, sides, self.scale, self.ratio)
        return size, start, jnp.array(size) / box


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RandomErasing(ImageAugmentation):
    """Overwrites a random box. After `Normalize`, 0 is the mean colour.

    Attributes:
        probability: The fraction of the images that get a box.
        scale: The smallest and largest fraction of the image's area that it covers.
        ratio: The smallest and largest aspect ratio, as width over height.
        value: What fills it.
    """

    probability: float = 0.25
    scale: Range = (0.02, 1 / 3)
    ratio: Range = (0.3, 3.3)
    value: float = 0

    def __post_init__(self) -> None:
        require_within("RandomErasing.probability", self.probability, 0, 1)
        require_within("RandomErasing.value", self.value)
        require_range(self, "scale", most=1)
        require_range(self, "ratio")

    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array:
        require_fill("value", self.value, image.dtype)
        whether, where = jax.random.split(key)
        start, size = _draw_box(where, image.shape[:2], self.scale, self.ratio)
        erased = box_mask(image.shape[:2], start - 0.5, size)  # By the pixels' centres.
        erased &= jax.random.bernoulli(whether, self.probability)
        return jnp.where(erased[..., None], jnp.array(self.value, image.dtype), image)


def _draw_box(
    key: jax.Array, sides: Sequence[int], scale: Range, ratio: Range
) -> tuple[jax.Array, jax.Array]:
    """The corner and the size of the first of some random boxes that fits. It may split pixels.

    If none fits, the first is shrunk until it does.
    """
    draws = jax.random.uniform(key, (2, _TRIES + 1), jnp.float32)
    (areas, ratios), place, room = draws[:, 1:], draws[:, 0], np.array(sides, np.float32)
    areas = room.prod() * (scale[0] + areas * (scale[1] - scale[0]))
    ratios = ratio[0] * (ratio[1] / ratio[0]) ** ratios
    sizes = jnp.sqrt(jnp.stack([areas / ratios, areas * ratios], 1))
    size = sizes[(sizes <= room).all(1).argmax()]
    size /= jnp.maximum((size / room).max(), 1)
    return place * (room - size), size
