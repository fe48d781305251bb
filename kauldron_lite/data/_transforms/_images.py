"""Resizing, cropping and flipping. An image has the shape `[..., height, width, channels]`."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kauldron_lite._errors import UserError, require_count, require_sizes
from kauldron_lite.data._transforms._base import ColumnTransform, ElementWiseRandomTransform
from kauldron_lite.data._transforms._resample import method_name, resize

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resize(ColumnTransform):
    """Resizes images `[..., height, width, channels]`. Set exactly one of the three sizes.

    Attributes:
        size: The new `(height, width)`.
        min_size: The new length of the shorter side, at the same aspect ratio.
        max_size: The new length of the longer side, at the same aspect ratio.
        method: "nearest", which keeps the type, or "area", "bilinear", "bicubic", "lanczos3" or
            "lanczos5", which give float32. None is "nearest" for integers and "bilinear" for
            floats.
        antialias: Whether to low-pass filter when shrinking.
    """

    size: tuple[int, int] | None = None
    min_size: int | None = None
    max_size: int | None = None
    method: Any = None
    antialias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(size is not None for size in (self.size, self.min_size, self.max_size)) != 1:
            raise UserError("Resize takes exactly one of size, min_size and max_size.")
        if self.size is None:
            require_count("Resize.min_size or max_size", self.min_size or self.max_size or 0)
        else:
            _require_size("Resize.size", self.size)
        method_name(self.method or "nearest")

    def _map_column(self, column: np.ndarray) -> np.ndarray:
        sides = _sides(self, column.shape[1:])
        fit = (self.min_size, min(sides)) if self.min_size else (self.max_size, max(sides))
        method = self.method or ("nearest" if column.dtype.kind in "biu" else "bilinear")
        return resize(column, self.size or _scaled(sides, *fit), method, antialias=self.antialias)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeSmall(ColumnTransform):
    """Resizes images so that their shorter side has a given length, with no antialiasing.

    Attributes:
        smaller_size: That length. The aspect ratio is kept.
        method: As for `Resize`. "AUTO" is "nearest" for integers and "area" for floats.
    """

    smaller_size: int
    method: str = "AUTO"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("ResizeSmall.smaller_size", self.smaller_size)
        method_name("nearest" if self.method == "AUTO" else self.method)

    def _map_column(self, column: np.ndarray) -> np.ndarray:
        sides = _sides(self, column.shape[1:])
        auto = "nearest" if column.dtype.kind in "biu" else "area"
        size = _scaled(sides, self.smaller_size, min(sides))
        return resize(column, size, auto if self.method == "AUTO" else self.method, antialias=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CenterCrop(ColumnTransform):
    """Crops the middle of an array.

    Attributes:
        shape: The size to keep of each axis, such as `(224, 224, None)`. None keeps an axis whole.
    """

    shape: Sequence[int | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "shape")

    def _map_column(self, column: np.ndarray) -> np.ndarray:
        axes = _crop_axes(self, column.shape[1:])
        return column[:, *(slice(spare // 2, spare // 2 + size) for size, spare in axes)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomCrop(ElementWiseRandomTransform):
    """Crops an array at a random position.

    Attributes:
        shape: The size to keep of each axis, such as `(224, 224, None)`. None keeps an axis whole.
    """

    shape: Sequence[int | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "shape")

    def random_map_element(self, element: Any, rng: np.random.Generator) -> Any:
        axes = _crop_axes(self, np.shape(element))
        cuts = [(rng.integers(spare + 1) if spare else 0, size) for size, spare in axes]
        return element[*(slice(start, start + size) for start, size in cuts)]

    def _map_columns(self, columns: Any, bits: Callable[[int], np.ndarray]) -> Any:
        def cut(column: np.ndarray) -> np.ndarray:
            sizes, spare = zip(*_crop_axes(self, column.shape[1:]), strict=True)
            starts = bits(len(sizes)) % (np.array(spare, np.uint64) + 1)
            windows = np.lib.stride_tricks.sliding_window_view(column, (1, *sizes))
            return windows[np.arange(len(column)), *starts.T, 0]

        return self._update(columns, cut)

    def _update(self, example: Any, change: Callable[[Any], Any]) -> dict[str, Any]:
        result = super()._update(example, change)
        pairs = [(np.shape(example[old]), np.shape(result[new])) for old, new in self.key.items()]
        if len({tuple(np.subtract(*pair)) for pair in pairs}) > 1:
            raise UserError(f"RandomCrop cannot crop one region: {[*self.key]} differ in size.")
        return result


@dataclasses.dataclass(frozen=True, kw_only=True)
class InceptionCrop(ElementWiseRandomTransform):
    """Crops a box of random size from an image, with an aspect ratio from 3:4 to 4:3.

    The result keeps the image's type. If no such box fits, it takes the whole image.

    Attributes:
        resize_size: The `(height, width)` to resize the box to. None leaves it as it is.
        resize_method: One of the methods of `Resize`.
        area_range: The smallest and largest fraction of the image's area that the box covers.
    """

    resize_size: tuple[int, int] | None = None
    resize_method: str = "bilinear"
    area_range: tuple[float, float] = (0.05, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if method_name(self.resize_method) != "bilinear" and self.resize_size is None:
            _log.warning("InceptionCrop.resize_method has no effect without a resize_size.")
        if self.resize_size is not None:
            _require_size("InceptionCrop.resize_size", self.resize_size)
        if np.shape(areas := self.area_range) != (2,) or not 0 < areas[0] <= areas[1] <= 1:
            raise UserError(f"InceptionCrop.area_range needs 0 < low <= high <= 1, not {areas}.")

    def random_map_element(self, element: Any, rng: np.random.Generator) -> Any:
        sides = _sides(self, np.shape(element))
        height, width = self._draw_size(*sides, rng)
        top, left = rng.integers(sides[0] - height + 1), rng.integers(sides[1] - width + 1)
        box = element[..., top : top + height, left : left + width, :]
        if self.resize_size is None:
            return box
        resized = resize(box, self.resize_size, self.resize_method, antialias=False)
        if box.dtype.kind in "iu" and resized.dtype != box.dtype:
            resized = resized.round().clip(np.iinfo(box.dtype).min, np.iinfo(box.dtype).max)
        return resized > 0.5 if box.dtype == bool else resized.astype(box.dtype)

    def _draw_size(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int]:
        least, most = (fraction * height * width for fraction in self.area_range)
        for _ in range(100):
            aspect = rng.uniform(3 / 4, 4 / 3)
            low = math.ceil(math.sqrt(least / aspect))
            high = math.floor(min(math.sqrt(most / aspect), height, width / aspect))
            if low <= high:
                rows = int(rng.integers(low, high + 1))
                if least <= rows * round(rows * aspect) <= most:
                    return rows, round(rows * aspect)
        return height, width


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomFlipLeftRight(ElementWiseRandomTransform):
    """Mirrors each image left to right with probability 1/2.

    The images are `[..., height, width, channels]`. Those along leading axes flip independently.
    """

    _axis = -2

    def random_map_element(self, element: Any, rng: np.random.Generator) -> Any:
        _sides(self, np.shape(element))
        keep = rng.integers(2, size=element.shape[:-3], dtype=bool)
        return np.where(keep[..., None, None, None], element, np.flip(element, self._axis))

    def _map_columns(self, columns: Any, bits: Callable[[int], np.ndarray]) -> Any:
        def flip(column: np.ndarray) -> np.ndarray:
            _sides(self, column.shape[1:])
            chosen = (bits(math.prod(column.shape[1:-3])) % 2 == 0).reshape(column.shape[:-3])
            column, backwards = column.copy(), np.arange(column.shape[self._axis])[::-1]
            column[chosen] = column[chosen].take(backwards, self._axis)
            return column

        return self._update(columns, flip)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomFlipUpDown(RandomFlipLeftRight):
    """Turns each image upside down with probability 1/2."""

    _axis = -3


def _require_size(place: str, size: Any) -> None:
    if np.shape(size) != (2,):
        raise UserError(f"{place} must be (height, width), not {size!r}.")
    for side in size:
        require_count(f"Each side of {place}", side)


def _sides(transform: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) < 3:
        raise UserError(
            f"{type(transform).__name__} needs [height, width, channels], but an example of "
            f"{list(transform.key)} has shape {shape}. Rearrange with 'h w -> h w 1' adds an axis."
        )
    return shape[-3], shape[-2]


def _scaled(sides: tuple[int, int], new: Any, old: int) -> list[int]:
    return [max(1, round(side * (new / old))) for side in sides]


def _crop_axes(crop: CenterCrop | RandomCrop, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """For each axis, the size to keep and the size left over."""
    if isinstance(crop.shape, Sequence) and len(crop.shape) == len(shape):
        sizes = [(had if n is None else n, had) for n, had in zip(crop.shape, shape, strict=True)]
        if all(0 < size <= had for size, had in sizes):
            return [(size, had - size) for size, had in sizes]
    raise UserError(
        f"{type(crop).__name__} cannot cut {crop.shape} out of an example of {list(crop.key)} with "
        f"shape {shape}. Give a size that fits, or None, for each axis."
    )
