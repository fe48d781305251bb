"""What the augmentations share: finding their fields, and running on each example."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, import_extra, require_count
from kauldron_lite._types import Batch
from kauldron_lite.data._transforms._base import require_fields

import_pix = functools.partial(import_extra, "dm_pix", extra="augment")

Fields = str | Sequence[str]
Range = tuple[float, float]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ImageAugmentation(abc.ABC):
    """Changes each image by random draws of its own, and keeps its type.

    Attributes:
        image: The field, or several that get the same draws. Each is `[batch, h, w, channels]`.
    """

    image: Fields = "image"

    def __call__(self, batch: Batch, key: jax.Array) -> Batch:
        """Returns the batch with its images changed.

        Args:
            batch: A dict of arrays with one row for each example.
            key: The JAX random key of this batch.
        """
        images = read_images(self, batch, self.image)
        keys = jax.random.split(key, len(next(iter(images.values()))))
        with jax.default_matmul_precision("highest"):
            changed = {name: jax.vmap(self._image)(x, keys) for name, x in images.items()}
            return {**batch, **changed, **self._others(batch, keys)}

    @abc.abstractmethod
    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array: ...

    def _others(self, batch: Batch, keys: jax.Array) -> dict[str, jax.Array]:
        return {}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Geometric(ImageAugmentation):
    """Moves pixels.

    Attributes:
        mask: Fields that move with the image, and whose values are never blended. Each is
            `[batch, h, w]` or `[batch, h, w, channels]`.
    """

    mask: Fields = ()

    @abc.abstractmethod
    def _mask(self, mask: jax.Array, key: jax.Array) -> jax.Array: ...

    def _others(self, batch: Batch, keys: jax.Array) -> dict[str, jax.Array]:
        def move(mask: jax.Array, key: jax.Array) -> jax.Array:
            moved = self._mask(jnp.atleast_3d(mask), key)
            return moved if mask.ndim == 3 else moved[..., 0]

        masks = read_masks(self, batch, self.image, self.mask)
        return {name: jax.vmap(move)(mask, keys) for name, mask in masks.items()}


def read(owner: Any, batch: Batch, fields: Fields) -> dict[str, jax.Array]:
    """The arrays in those fields of the batch."""
    names = [fields] if isinstance(fields, str) else list(fields or ())
    require_fields(owner, names, batch)
    return {name: jnp.asarray(batch[name]) for name in names}


def read_inputs(owner: Any, batch: Batch, fields: Fields) -> dict[str, jax.Array]:
    """Likewise, for the fields under `image`, of which there must be one."""
    if not (images := read(owner, batch, fields)):
        raise UserError("`image` must name a field or several.")
    return images


def read_images(owner: Any, batch: Batch, fields: Fields) -> dict[str, jax.Array]:
    """Likewise, but refuses any layout other than that of images."""
    images = read_inputs(owner, batch, fields)
    for name, x in images.items():
        has_channels_first = x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4
        if x.ndim != 4 or has_channels_first:
            pattern = {3: "h w -> h w 1", 4: "c h w -> h w c"}.get(x.ndim)
            hint = f" kd.data.Rearrange with {pattern!r} among `transforms` does that."
            raise UserError(
                f"{name!r} has the shape {x.shape}, and must be [batch, height, width, channels]."
                + hint * bool(pattern)
            )
    return images


def read_masks(owner: Any, batch: Batch, image: Fields, mask: Fields) -> dict[str, jax.Array]:
    """Likewise, for masks. Refuses fields that could not stay aligned."""
    images, masks = read(owner, batch, image), read(owner, batch, mask)
    first, shape = next((name, x.shape[:3]) for name, x in images.items())
    for name, x in (images | masks).items():
        if x.shape[:3] != shape or x.ndim > 4:
            raise UserError(
                f"{name!r} has the shape {x.shape}. To move with {first!r} it must be {shape}, "
                "with or without channels."
            )
    return masks


def with_type(values: jax.Array, dtype: Any) -> jax.Array:
    """Floats as `dtype`. For integers they are rounded and clipped."""
    if jnp.issubdtype(dtype, jnp.integer):
        values = values.round().clip(float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max))
    return values > 0.5 if dtype == jnp.bool_ else values.astype(dtype)


def as_floats(values: jax.Array) -> jax.Array:
    """At least float32."""
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def box_mask(sides: Sequence[int], start: jax.Array, size: jax.Array) -> jax.Array:
    """`[h, w]`, true inside the box."""
    rows, columns = (jnp.arange(side) - start[axis] for axis, side in enumerate(sides))
    return ((rows >= 0) & (rows < size[0]))[:, None] & (columns >= 0) & (columns < size[1])


def as_size(owner: Any, size: Any) -> tuple[int, int]:
    """`(height, width)`, which one number gives for a square."""
    place = f"{type(owner).__name__}.size"
    if np.shape(size) not in ((), (2,)):
        raise UserError(f"{place} must be (height, width), or one number for both, not {size!r}.")
    height, width = size if np.ndim(size) else (size, size)
    for side in height, width:
        require_count(f"Each side of {place}", side)
    return height, width


def require_range(owner: Any, field: str, above: float = 0, most: float = math.inf) -> None:
    """Refuses a field that is not `(low, high)` within these limits."""
    pair = np.asarray(value := getattr(owner, field))
    is_pair = pair.shape == (2,) and pair.dtype.kind in "iuf" and np.isfinite(pair).all()
    if not (is_pair and above < pair[0] <= pair[1] <= most):
        limits = f"{above} < " * math.isfinite(above) + "low <= high"
        limits += f" <= {most}" * math.isfinite(most)
        raise UserError(
            f"{type(owner).__name__}.{field} must be (low, high) with {limits}, not {value!r}."
        )


def require_fill(place: str, value: float, dtype: Any) -> None:
    """Refuses a value that an array of integers cannot hold."""
    if not jnp.issubdtype(dtype, jnp.floating) and np.asarray(value).astype(dtype) != value:
        raise UserError(f"{place} is {value}, which a field of {dtype} cannot hold.")
