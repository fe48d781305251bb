"""Changes of colour, and the scaling that a model expects."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, require_within
from kauldron_lite.data.augment._base import (
    ImageAugmentation,
    Range,
    as_floats,
    import_pix,
    require_range,
    with_type,
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Normalize(ImageAugmentation):
    """Scales images as a model expects them: `(image - mean) / std`, in float32.

    A uint8 image is first scaled to between 0 and 1. It is not random, so it suits evaluation too.

    Attributes:
        mean: What is subtracted: one number, or one for each channel.
        std: What the result is divided by: one number, or one for each channel.

    Examples:
        >>> white = {"image": np.full((1, 1, 1, 3), 255, np.uint8)}
        >>> Normalize(mean=0.5, std=0.5)(white, jax.random.key(0))["image"].round(3).tolist()
        [[[[1.0, 1.0, 1.0]]]]
    """

    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        for name, least in ("mean", -math.inf), ("std", 0):
            values = np.asarray(given := getattr(self, name))
            is_numbers = values.dtype.kind in "iuf" and values.ndim < 2
            if not (is_numbers and np.all((least < values) & (values < math.inf))):
                kind = "a positive number" if least == 0 else "a number"
                raise UserError(
                    f"Normalize.{name} must be {kind}, or one for each channel, not {given!r}."
                )

    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array:
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        if odd := {mean.size, std.size} - {1, image.shape[-1]}:
            raise UserError(
                f"It is for {min(odd)} channels, but the images have {image.shape[-1]}."
            )
        if (top := 255 if image.dtype == np.uint8 else 1) > 1 and max(mean.max(), std.max()) > 2:
            raise UserError("It scales uint8 to between 0 and 1 first. Divide mean and std by 255.")
        if top == 1 and jnp.issubdtype(image.dtype, jnp.integer) and std.max() < 1:
            raise UserError(
                f"Its std suits values from 0 to 1, but it scales only uint8 to those, and not "
                f"{image.dtype}. Cast the images to uint8, or give mean and std in their units."
            )
        return (image.astype(jnp.float32) - mean * top) * (1 / (std * top))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Recoloring(ImageAugmentation):
    """Changes the colours of grey or RGB images.

    Attributes:
        vrange: The values of black and white. `None` takes `(0, 255)`, and only for uint8.
    """

    vrange: Range | None = None

    def __post_init__(self) -> None:
        if self.vrange is not None:
            require_range(self, "vrange", above=-math.inf)
            if self.vrange[0] == self.vrange[1]:
                raise UserError(f"{type(self).__name__}.vrange is empty: {self.vrange}.")

    def _to_unit(self, image: jax.Array) -> jax.Array:
        """From 0 for black to 1 for white."""
        if image.shape[-1] not in (1, 3):
            raise UserError(f"It needs images of 1 or 3 channels, not {image.shape[-1]}.")
        if self.vrange is None and image.dtype != np.uint8:
            raise UserError(
                f"It cannot tell black and white in {image.dtype} images. Put it before Normalize "
                "or ValueRange, while they are uint8, or give it a vrange such as (0, 1)."
            )
        black, white = self.vrange or (0, 255)
        return ((as_floats(image) - black) / (white - black)).clip(0, 1)

    def _from_unit(self, image: jax.Array, like: jax.Array) -> jax.Array:
        black, white = self.vrange or (0, 255)
        return with_type(black + image.clip(0, 1) * (white - black), like.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ColorJitter(Recoloring):
    """Changes brightness, contrast, saturation and hue at random, in that order.

    A grey image gets only the first two.

    Attributes:
        brightness: The image is multiplied by a factor up to this far from 1.
        contrast: Each channel's distance from its mean is scaled by a factor up to this far from 1.
        saturation: The saturation in HSV is scaled by a factor up to this far from 1.
        hue: The hue turns by up to this fraction of the circle, at most 0.5.
    """

    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 0.5}.items():
            require_within(f"ColorJitter.{name}", getattr(self, name), 0, most)

    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array:
        pix, x = import_pix(), self._to_unit(image)
        limits = np.array([self.brightness, self.contrast, self.saturation, self.hue], np.float32)
        brightness, contrast, saturation, hue = limits * jax.random.uniform(key, [4], minval=-1)
        x = (x * (1 + brightness)).clip(0, 1)  # Pix's brightness adds, which turns black to grey.
        if self.contrast:
            x = pix.adjust_contrast(x, 1 + contrast).clip(0, 1)
        if self.saturation and x.shape[-1] == 3:
            x = pix.adjust_saturation(x, 1 + saturation)
        if self.hue and x.shape[-1] == 3:
            x = pix.adjust_hue(x, hue)
        return self._from_unit(x, image)
