"""Kauldron's RandAugment, which has the policy of TensorFlow's Model Garden, on Pillow.

It is not `kd.data.augment.RandAugment`: it works on one example on the host, has other
operations, and counts its magnitude in tenths.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from kauldron_lite import data
from kauldron_lite._errors import UserError, require_count, require_within, suggest

_GREY = 128, 128, 128
_NAMES = (
    *("AutoContrast", "Equalize", "Invert", "Rotate", "Posterize", "Solarize", "Color", "Contrast"),
    *("Brightness", "Sharpness", "ShearX", "ShearY", "TranslateX", "TranslateY", "Cutout"),
    "SolarizeAdd",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandAugment(data.RandomMapTransform):
    """Applies `num_layers` random operations to a uint8 RGB image. One choice is to do nothing."""

    image_key: str
    boxes_key: None = None
    num_layers: int = 2
    magnitude: float = 10
    cutout_const: float = 40.0
    translate_const: float = 100.0
    magnitude_std: float = 0.0
    prob_to_apply: float | None = None
    exclude_ops: Sequence[str] | None = None

    def __post_init__(self) -> None:
        require_count("RandAugment.num_layers", self.num_layers, least=0)
        require_within("RandAugment.magnitude", self.magnitude, 0)
        require_within("RandAugment.prob_to_apply", self.prob_to_apply, 0, 1)
        if self.boxes_key is not None or self.magnitude_std:
            raise UserError("RandAugment's boxes_key and magnitude_std have no equivalent.")
        for name in set(self.exclude_ops or ()) - set(_NAMES):
            raise UserError(f"RandAugment has no {name!r} to exclude. {suggest(name, _NAMES)}")

    def random_map(self, element: Any, rng: np.random.Generator) -> Any:
        if (key := self.image_key) not in element:
            raise UserError(f"RandAugment: the examples have no {key!r}. {suggest(key, element)}")
        if (pixels := np.asarray(element[key])).dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise UserError(
                f"RandAugment needs uint8 [h, w, 3], not {pixels.dtype} {pixels.shape}."
            )
        image = Image.fromarray(pixels)
        names = [name for name in _NAMES if name not in (self.exclude_ops or ())]
        for choice in rng.integers(len(names) + 1, size=self.num_layers):
            is_applied = self.prob_to_apply is None or rng.random() < self.prob_to_apply
            if is_applied and choice < len(names):
                image = self._apply(names[choice], image, rng)
        return {**element, key: np.array(image)}

    def _apply(self, name: str, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        level = self.magnitude / 10
        if hasattr(ImageEnhance, name):
            return getattr(ImageEnhance, name)(image).enhance(0.1 + 1.8 * level)

        def affine(*matrix: float) -> Image.Image:
            return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_GREY)

        def cut_out() -> Image.Image:
            (x, y), reach = rng.integers(image.size).tolist(), int(level * self.cutout_const)
            image.paste(_GREY, (x - reach, y - reach, x + reach, y + reach))
            return image

        signed = level * rng.choice([-1, 1])
        operations: dict[str, Callable[[], Image.Image]] = {
            "AutoContrast": lambda: ImageOps.autocontrast(image),
            "Equalize": lambda: ImageOps.equalize(image),
            "Invert": lambda: ImageOps.invert(image),
            "Rotate": lambda: image.rotate(30 * signed, fillcolor=_GREY),
            "Posterize": lambda: ImageOps.posterize(image, min(int(4 * level), 8)),
            "Solarize": lambda: ImageOps.solarize(image, int(256 * level)),
            "SolarizeAdd": lambda: image.point(
                lambda x: min(x + (x < 128) * int(110 * level), 255)
            ),
            "ShearX": lambda: affine(1, 0.3 * signed, 0, 0, 1, 0),
            "ShearY": lambda: affine(1, 0, 0, 0.3 * signed, 1, 0),
            "TranslateX": lambda: affine(1, 0, self.translate_const * signed, 0, 1, 0),
            "TranslateY": lambda: affine(1, 0, 0, 0, 1, self.translate_const * signed),
            "Cutout": cut_out,
        }
        return operations[name]()
