"""Summaries that show what a generative model has learnt."""

import dataclasses
import math
from typing import Any

import einops
import flax.struct
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from kauldron_lite import kontext, metrics, summaries
from kauldron_lite._errors import require_count, require_kind
from kauldron_lite.ebm._checks import require_range
from kauldron_lite.ebm._objectives import Objective
from kauldron_lite.metrics import arrays

_PIXELS = 384
_LEVELS = 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnergyLandscape(metrics.Metric):
    """A summary that draws points in the plane over the contours of the energy.

    Data is blue and samples are orange. The lighter the background, the lower the energy.

    Attributes:
        model: The Trainer's model, if it is an objective. With None only the points are drawn.
        data: The key of the real points, `[batch, 2]`.
        samples: The key of the generated points, such as "preds.samples".
        params: The key of the weights of `model`.
        collections: The key of its other variables.
        extent: `(low, high)` of both axes.
        resolution: The energy is evaluated at this many places along each axis.
        num_points: The most points of each kind to draw.
    """

    model: Objective | None = None
    data: kontext.Key = kontext.REQUIRED
    samples: kontext.Key | None = None
    params: kontext.Key = "params"
    collections: kontext.Key = "collections"
    extent: tuple[float, float] = (-3.0, 3.0)
    resolution: int = 64
    num_points: int = 1000

    def __post_init__(self) -> None:
        example = "an objective, as in cfg.ref.model"
        require_kind("EnergyLandscape.model", self.model, Objective | None, example)
        require_range("EnergyLandscape.extent", self.extent)
        require_count("EnergyLandscape.resolution", self.resolution)
        require_count("EnergyLandscape.num_points", self.num_points)

    @flax.struct.dataclass
    class State(metrics.AutoState):
        energy: Any = metrics.truncate_field(num_field="parent.resolution")  # The first batch's.
        data: Any = metrics.truncate_field(num_field="parent.num_points")
        samples: Any = metrics.truncate_field(num_field="parent.num_points")

        def compute(self) -> np.ndarray:
            merged, (low, high) = super().compute(), self.parent.extent
            image = _contours(np.asarray(merged.energy))
            draw = ImageDraw.Draw(image)
            for points, colour in (merged.data, "#0072b2"), (merged.samples, "#e66100"):
                inside = points[((points >= low) & (points <= high)).all(1)]
                for x, y in (inside - low) / (high - low) * _PIXELS:
                    draw.circle((x, _PIXELS - y), 1, colour)
            return np.asarray(image, np.float32)[None] / 255

    def get_state(
        self, data: Any, samples: Any = None, params: Any = None, collections: Any = None
    ) -> metrics.State:
        points = [arrays.as_float(np.zeros((0, 2)) if x is None else x) for x in (data, samples)]
        if any(x.shape[1:] != (2,) for x in points):
            raise arrays.InputError("The points must have the shape [b, 2].")
        size = self.resolution
        centres = np.linspace(*self.extent, 2 * size + 1)[1::2]
        grid = jnp.stack(jnp.meshgrid(centres, centres[::-1]), axis=-1).reshape(-1, 2)
        energy = self.model.energy_fn(params, collections)(grid) if self.model else 0 * grid[:, 0]
        return self.State(energy.reshape(size, size), *(x[: self.num_points] for x in points))


def _contours(energy: np.ndarray) -> Image.Image:
    """Bands of grey, closest together at low energies. What is not finite counts as highest."""
    finite = energy[np.isfinite(energy)].astype(float)
    low, span = (finite.min(), np.ptp(finite) or 1) if finite.size else (0, 1)
    height = np.where(np.isfinite(energy), (energy - low) / span, 1).astype(np.float32)
    smooth = Image.fromarray(height).resize((_PIXELS, _PIXELS), Image.Resampling.BILINEAR)
    bands = np.floor(np.sqrt(np.asarray(smooth).clip(0, 1)) * _LEVELS) / _LEVELS
    return Image.fromarray((255 - 200 * bands).astype(np.uint8)).convert("RGB")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleGrid(summaries.ShowImages):
    """A summary like `kd.summaries.ShowImages` that tiles its images into one picture.

    Attributes:
        num_images: How many images to tile.
    """

    num_images: int = 64

    @flax.struct.dataclass
    class State(summaries.ShowImages.State):
        def compute(self) -> np.ndarray:
            images = super().compute()
            columns = math.ceil(math.sqrt(len(images)))
            margins = (0, -len(images) % columns), (1, 1), (1, 1), (0, 0)
            framed = np.pad(images, margins, constant_values=0.5)
            return einops.rearrange(framed, "(y x) h w c -> 1 (y h) (x w) c", x=columns)
