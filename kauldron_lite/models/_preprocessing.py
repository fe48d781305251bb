"""How a pretrained image model's own images were sized and normalised."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kauldron_lite._errors import UserError, brief, located, require_count, require_positive
from kauldron_lite._hub import fetch, read_json
from kauldron_lite.models._origin import PREPROCESSOR, Origin

_log = logging.getLogger(__name__)
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


class Preprocessing(NamedTuple):
    """The model sees `(image - mean) / std`, for an image of this size from 0 to 1."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_preprocessing(origin: Origin) -> Preprocessing:
    """From `preprocessor_config.json`. What it lacks is as in the family's published models."""
    config, path = (
        origin.config,
        fetch(origin.source, [PREPROCESSOR], origin.revision) / PREPROCESSOR,
    )
    given = read_json(path) if path.exists() else {}
    given = {key: x for key, x in given.items() if x is not None}
    channels = config.get("num_channels", 3)
    usual: dict[str, Any] = {"size": config.get("image_size", 224)}
    usual |= _HALVES if config["model_type"] == "vit" or channels != 3 else _IMAGENET
    if not given.get("do_normalize", True):
        given |= {"image_mean": 0, "image_std": 1}
    if "crop_size" in given and given.get("do_center_crop", True):
        given["size"] = given["crop_size"]
    if missing := {key: x for key, x in usual.items() if key not in given}:
        _log.warning(
            "%s does not say how its images are prepared. Taking %s.", origin.source, missing
        )
    given = usual | given
    with located(str(path)):
        factor = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
        require_positive("rescale_factor", factor)
        mean, std = (_by_channel(key, given[key], channels) / (255 * factor) for key in _HALVES)
        require_positive("image_std", std.min())
        return Preprocessing(pair("size", given["size"]), tuple(mean.tolist()), tuple(std.tolist()))


def pair(key: str, size: Any) -> tuple[int, int]:
    """A height and a width, from any way in which `transformers` writes a size."""
    if isinstance(size, Mapping):
        size = [size.get(side) or size.get("shortest_edge") for side in ("height", "width")]
    height, width = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    for side in height, width:
        require_count(f"Each side of {key}", side)
    return height, width


def _by_channel(key: str, value: Any, channels: int) -> np.ndarray:
    values = np.ravel(value)
    is_finite = values.dtype.kind in "iuf" and np.isfinite(values).all()
    if not is_finite or len(values) not in (1, channels):
        raise UserError(f"{key} must be one number or {channels}, not {brief(value)}.")
    return np.broadcast_to(values, channels)
