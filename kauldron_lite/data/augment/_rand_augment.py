"""RandAugment, by Cubuk, Zoph, Shlens and Le (2020).

In a batch each example picks another operation, so all are computed. They are therefore folded
into three: a table of levels, a blend and an affine map, each of which can change nothing.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite._errors import UserError, require_count, require_kind, require_within, suggest
from kauldron_lite.data.augment._base import Geometric, import_pix, require_fill
from kauldron_lite.data.augment._colors import Recoloring

_TABLES = ("autocontrast", "equalize", "posterize", "solarize")
_BLENDS = ("brightness", "color", "contrast", "sharpness")
_MOVES = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
_OPERATIONS = ("identity", *_TABLES, *_BLENDS, *_MOVES)
_MAX_MAGNITUDE = 30
_GREY = 128 / 255

_Picked = dict[str, jax.Array]  # For each operation, whether it is the one.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RandAugment(Recoloring, Geometric):
    """Applies a few operations that are picked at random, to an image of 256 levels.

    Attributes:
        num_ops: How many operations each image gets, one after another.
        magnitude: Their strength, from 0 to 30. At 30 they turn by 30°, shear by 0.3, shift by 45%
            of a side, enhance by a factor 0.9 from 1, keep 4 bits, or invert every level.
        operations: The names to pick from: "identity", "autocontrast", "equalize", "posterize",
            "solarize", "brightness", "color", "contrast", "sharpness", "rotate", "shear_x",
            "shear_y", "translate_x" and "translate_y".
        mask_fill: What a mask gets at the pixels that a move uncovers. The image gets grey there.
    """

    num_ops: int = 2
    magnitude: float = 9
    operations: Sequence[str] = _OPERATIONS
    mask_fill: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("RandAugment.num_ops", self.num_ops)
        require_within("RandAugment.magnitude", self.magnitude, 0, _MAX_MAGNITUDE)
        require_kind("RandAugment.operations", self.operations or None, list | tuple, "some names")
        for name in self.operations:
            if name not in _OPERATIONS:
                raise UserError(f"RandAugment has no {name!r}. {suggest(name, _OPERATIONS)}")

    def _image(self, image: jax.Array, key: jax.Array) -> jax.Array:
        def apply(x: jax.Array, draw: tuple[_Picked, jax.Array]) -> tuple[jax.Array, None]:
            x = _look_up(x, draw[0], self.magnitude / _MAX_MAGNITUDE)
            return _move(_blend(x, *draw), *draw, _GREY), None

        return self._from_unit(jax.lax.scan(apply, self._to_unit(image), self._draw(key))[0], image)

    def _mask(self, mask: jax.Array, key: jax.Array) -> jax.Array:
        require_fill("mask_fill", self.mask_fill, mask.dtype)
        draws = self._draw(key)
        return jax.lax.scan(lambda x, draw: (_move(x, *draw, self.mask_fill), None), mask, draws)[0]

    def _draw(self, key: jax.Array) -> tuple[_Picked, jax.Array]:
        """The operations, and their strengths from -1 to 1."""
        draws = jax.random.randint(key, [self.num_ops], 0, 2 * len(self.operations))
        names = np.array(self.operations)
        picked = {name: jnp.array(names == name)[draws // 2] for name in _OPERATIONS}
        return picked, jnp.where(draws % 2, -1, 1) * np.float32(self.magnitude / _MAX_MAGNITUDE)


def _look_up(image: jax.Array, picked: _Picked, strength: float) -> jax.Array:
    """The operations that give each level of a channel a new one, as Pillow's do."""

    def channel(pixels: jax.Array) -> jax.Array:
        levels, counts = jnp.arange(256), jnp.bincount(pixels.ravel(), length=256)
        low, high = pixels.min(), pixels.max()
        step = (pixels.size - counts[high]) // 255
        below = counts.cumsum() - counts
        lost_bits = round(4 * strength)
        tables = {
            "autocontrast": jnp.where(high > low, (levels - low) * 255 // (high - low), levels),
            "equalize": jnp.where(step > 0, (below + step // 2) // step, levels),
            "posterize": levels >> lost_bits << lost_bits,
            "solarize": 255 * import_pix().solarize(levels / 255, 256 / 255 * (1 - strength)),
        }
        table = jnp.select([picked[name] for name in tables], [*tables.values()], levels)
        return table.clip(0, 255).astype(image.dtype)[pixels] / 255

    return jax.vmap(channel, 2, 2)((image * 255).round().astype(jnp.int32))


def _blend(image: jax.Array, picked: _Picked, strength: jax.Array) -> jax.Array:
    """The operations that go towards a duller image, or away from it."""
    grey = import_pix().rgb_to_grayscale(image) if image.shape[-1] == 3 else image
    dull = {"brightness": 0, "color": grey, "contrast": grey.mean(), "sharpness": _smooth(image)}
    target = image
    for name, value in dull.items():
        target = jnp.where(picked[name], value, target)
    return (image + 0.9 * strength * (image - target)).clip(0, 1)


def _smooth(image: jax.Array) -> jax.Array:
    """Pillow's 3 by 3 filter. As a convolution in groups, it would keep a CPU out of the loop."""
    rows = image[:-2] + image[1:-1] + image[2:]
    around = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return image.at[1:-1, 1:-1].set((around + 4 * image[1:-1, 1:-1]) / 13)


def _move(image: jax.Array, picked: _Picked, strength: jax.Array, fill: float) -> jax.Array:
    """The operations that move pixels, about the centre. Each takes its nearest source."""
    angle, shear_x, shear_y, right, down = (picked[name] * strength for name in _MOVES)
    cos, sin = jnp.cos(angle * np.pi / 6), jnp.sin(angle * np.pi / 6)
    matrix = jnp.array([[cos, sin + 0.3 * shear_y, 0], [0.3 * shear_x - sin, cos, 0], [0, 0, 1]])
    height, width, channels = image.shape
    sides = np.array([height, width, 1], np.float32)
    centre = (sides - 1) / 2
    offset = centre - matrix @ centre + 0.45 * sides * jnp.array([down, right, 0])
    numbers = jnp.arange(height * width).reshape(height, width, 1)
    sources = import_pix().affine_transform(
        numbers, matrix, offset=offset, order=0, mode="constant", cval=-1
    )
    moved = image.reshape(-1, channels)[sources[..., 0]]
    return jnp.where(sources < 0, jnp.array(fill, image.dtype), moved)
