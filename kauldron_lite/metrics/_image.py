"""How close two batches of images `[..., h, w, c]` are. A mask has one entry an image."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import require_count, require_positive, require_within
from kauldron_lite.metrics._arrays import InputError, require_value_range, same_shape, to_unit_range
from kauldron_lite.metrics._metric import Metric
from kauldron_lite.metrics._state import AverageState

_log = logging.getLogger(__name__)
_IMAGE_AXES = (-3, -2, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ImageMetric(Metric):
    """A metric that compares images one by one, and gives the mean over them.

    Attributes:
        pred: The key of the predicted images, `[..., h, w, c]`.
        target: The key of the true images, of the same shape.
        mask: The key of a mask or of weights, with one entry for each image.
        in_vrange: The lowest and highest pixel value. For uint8 images, set it to `(0, 255)`.
    """

    pred: kontext.Key = kontext.REQUIRED
    target: kontext.Key = kontext.REQUIRED
    mask: kontext.Key | None = None
    in_vrange: tuple[float, float] = (0.0, 1.0)

    State = AverageState

    def __post_init__(self) -> None:
        require_value_range(self, "in_vrange")

    def _unit_images(self, pred: Any, target: Any) -> tuple[jax.Array, jax.Array]:
        has_bytes = any(getattr(images, "dtype", None) == np.uint8 for images in (pred, target))
        if has_bytes and self.in_vrange[1] <= 1 and "_has_warned" not in vars(self):
            vars(self)["_has_warned"] = True  # A metric is traced several times.
            _log.warning(
                "%s gets uint8 images, but in_vrange is %s. For bytes, set it to (0, 255).",
                *(type(self).__name__, self.in_vrange),
            )
        pred, target = same_shape(pred, target)
        if pred.ndim < 3:
            raise InputError("Images must have the shape [..., h, w, c].")
        return to_unit_range(pred, self.in_vrange), to_unit_range(target, self.in_vrange)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Psnr(_ImageMetric):
    """The mean of each image's peak signal-to-noise ratio, in decibels.

    Attributes:
        clip: The highest ratio that one image can have. With None, equal images give infinity.
    """

    clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within("Psnr.clip", self.clip, 0)

    def get_state(self, pred: Any, target: Any, mask: Any = None) -> AverageState:
        pred, target = self._unit_images(pred, target)
        decibels = -10 * jnp.log10(jnp.square(pred - target).mean(_IMAGE_AXES))
        return self.State.from_values(jnp.clip(decibels, max=self.clip)[..., None], mask=mask)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ssim(_ImageMetric):
    """The mean structural similarity (Wang et al., 2004), under a Gaussian window.

    Attributes:
        filter_size: The side of the window, in pixels.
        filter_sigma: The standard deviation of the window, in pixels.
        k1: The constant that stabilises the luminance term, as a fraction of `in_vrange`.
        k2: The same for the contrast and structure term.
    """

    filter_size: int = 11
    filter_sigma: float = 1.5
    k1: float = 0.01
    k2: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within("Ssim.k1", self.k1, 0)
        require_within("Ssim.k2", self.k2, 0)
        require_count("Ssim.filter_size", self.filter_size)
        require_positive("Ssim.filter_sigma", self.filter_sigma)

    def get_state(self, pred: Any, target: Any, mask: Any = None) -> AverageState:
        x, y = self._unit_images(pred, target)
        if min(x.shape[-3:-1]) < self.filter_size:
            raise InputError(f"The images are smaller than filter_size={self.filter_size}.")
        # The moments of x − y stay accurate when the images are nearly the same.
        mean_x, mean_y, squares, gap = self._blur(jnp.stack([x, y, x**2 + y**2, (x - y) ** 2]))
        power, shift = mean_x**2 + mean_y**2, (mean_x - mean_y) ** 2
        luminance = 1 - shift / (power + self.k1**2)
        structure = 1 - (gap - shift) / (jnp.maximum(squares - power, 0) + self.k2**2)
        similarity = (luminance * structure).mean(_IMAGE_AXES)
        return self.State.from_values(similarity[..., None], mask=mask)

    def _blur(self, images: Any) -> jax.Array:
        """Weighted means over every whole window. A GPU would round a convolution's inputs."""
        offsets = np.arange(self.filter_size) - (self.filter_size - 1) / 2
        window = np.exp(-0.5 * (offsets / self.filter_sigma) ** 2)
        for axis in (images.ndim - 3, images.ndim - 2):
            length = images.shape[axis] - self.filter_size + 1
            images = sum(
                weight * jax.lax.slice_in_dim(images, start, start + length, axis=axis)
                for start, weight in enumerate((window / window.sum()).tolist())
            )
        return images
