"""The first few images of an array, as floats `[n, h, w, c]` between 0 and 1."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import einops
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext, metrics
from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite.metrics import arrays

# Evenly spaced colours, from the lowest value to the highest.
_COLORMAPS = {
    "gray": "000000 ffffff",
    "coolwarm": "3b4cc0 8db0fe dddcdc f49a7b b40426",
    "inferno": "000004 57106e bc3754 f98e09 fcffa4",
    "magma": "000004 51127c b73779 fc8961 fcfdbf",
    "viridis": "440154 3b528b 21918c 5ec962 fde725",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ImageSummary(metrics.Metric):
    """A summary that logs the first few images of an array.

    Attributes:
        num_images: How many images to log.
        cmap: A colormap for images of one channel: "gray", "viridis", "inferno", "magma" or
            "coolwarm". The last four are interpolated from five colours. If no range of values is
            set, it spans the values that are shown.
        rearrange: An einops pattern that turns the array into `[n, h, w, c]`. None flattens the
            leading axes.
        rearrange_kwargs: The lengths of axes that this pattern needs.
    """

    num_images: int = 5
    cmap: str | None = None
    rearrange: str | None = None
    rearrange_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        require_count(f"{name}.num_images", self.num_images)
        for field in vars(self).keys() & {"in_vrange", "vrange"}:
            arrays.require_value_range(self, field)
        if self.cmap is not None and self.cmap not in _COLORMAPS:
            raise UserError(f"{name} has no cmap {self.cmap!r}. {suggest(self.cmap, _COLORMAPS)}")

    @flax.struct.dataclass
    class State(metrics.AutoState):
        images: Any = metrics.truncate_field(num_field="parent.num_images")
        has_range: bool = metrics.static_field()

        def compute(self) -> np.ndarray:
            images = super().compute().images
            top = images.max(where=np.isfinite(images), initial=1)
            images = np.nan_to_num(images, posinf=top, neginf=0)
            if self.parent.cmap is None:
                return images.clip(0, 1)
            if not self.has_range:
                images = (images - images.min()) / (np.ptp(images) or 1)
            colors = np.array(list(bytes.fromhex(_COLORMAPS[self.parent.cmap]))).reshape(-1, 3)
            stops = np.linspace(0, 1, len(colors))
            return np.concatenate([np.interp(images, stops, c / 255) for c in colors.T], axis=-1)

    def _first_images(self, images: Any, vrange: tuple[float, float] | None) -> jax.Array:
        pattern = self.rearrange or "... h w c -> (...) h w c"
        try:
            images = einops.rearrange(
                arrays.as_array(images), pattern, **(self.rearrange_kwargs or {})
            )
        except einops.EinopsError as error:
            raise arrays.InputError(f"The images do not fit the pattern {pattern!r}.") from error
        if images.ndim != 4:
            raise arrays.InputError(f"{pattern!r} must give the shape [n, h, w, c].")
        are_bytes = images.dtype == jnp.uint8 and (vrange is None or np.max(vrange) <= 1)
        images = arrays.as_float(images[: self.num_images]) / (255 if are_bytes else 1)
        return images if vrange is None else arrays.to_unit_range(images, vrange).clip(0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowImages(_ImageSummary):
    """Logs the first few images of an array.

    Attributes:
        images: The key of the images `[..., h, w, c]`, with 1 or 3 channels.
        in_vrange: The values of black and white. None is 0 and 1, or for uint8 0 and 255.

    Examples:
        >>> ShowImages(num_images=2)(images=np.zeros((16, 8, 8, 3), np.uint8)).shape
        (2, 8, 8, 3)
    """

    images: kontext.Key = kontext.REQUIRED
    in_vrange: tuple[float, float] | None = None

    def get_state(self, images: Any) -> metrics.State:
        images = self._first_images(images, self.in_vrange)
        if images.shape[-1] not in ((1,) if self.cmap else (1, 3)):
            raise arrays.InputError("The last axis must have 1 channel, or without a cmap 3.")
        return self.State(images, has_range=self.in_vrange is not None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowDifferenceImages(_ImageSummary):
    """Logs the absolute difference of two batches of images, averaged over the channels.

    With the default colormap, black is no difference. NaN is drawn as the largest difference.

    Attributes:
        images1: The key of the first images, `[..., h, w, c]`.
        images2: The key of the second, of the same shape.
        vrange: The range of the pixel values, whose width is the largest difference. None scales to
            the differences that are shown.
        cmap: The colormap, as for `ShowImages`.
    """

    images1: kontext.Key = kontext.REQUIRED
    images2: kontext.Key = kontext.REQUIRED
    vrange: tuple[float, float] | None = None
    cmap: str | None = "gray"

    def get_state(self, images1: Any, images2: Any) -> metrics.State:
        arrays.same_shape(images1, images2)
        gap = self._first_images(images1, self.vrange) - self._first_images(images2, self.vrange)
        gap = jnp.abs(gap).mean(-1, keepdims=True)
        gap = jnp.where(jnp.isnan(gap), jnp.inf, gap)  # Black would say that the two agree.
        return self.State(gap, has_range=self.vrange is not None)
