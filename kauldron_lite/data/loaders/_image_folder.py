"""Images in one folder for each class."""

import dataclasses
import logging
import pathlib
import re
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from kauldron_lite._errors import UserError, require_choice, require_count, suggest
from kauldron_lite.data._classes import in_order
from kauldron_lite.data.loaders._files import MAX_BYTES, PathLike, reading, require_size, warn_about

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm"
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")
_TRAINING, _HELD_OUT = "train|training", "test|testing|val|valid|validation|dev|eval"


@dataclasses.dataclass(frozen=True)
class ImageFolder:
    """`image` (uint8, `[n, h, w, channels]`) and `label` (int32), from `path/<class>/**`.

    Attributes:
        size: `(height, width)`. Each image is scaled to cover it, and its centre is kept.
        channels: 3 for colour, 1 for grey.
        classes: The classes in order, or another ImageFolder whose classes to share. By default,
            the sorted names of the folders.
        bits: How many bits of a 16-bit file's pixels are in use, such as 12. The top 8 are kept.
        max_pixels: The most that one file may hold.
        max_bytes: The most that all the decoded images may take.
    """

    path: PathLike
    _: dataclasses.KW_ONLY
    size: tuple[int, int] | None = None
    channels: int = 3
    classes: "Sequence[str] | ImageFolder | None" = None
    bits: int | None = None
    max_pixels: int = 80_000_000
    max_bytes: int = MAX_BYTES

    def __post_init__(self) -> None:
        if self.channels not in (1, 3) or (self.size is not None and np.shape(self.size) != (2,)):
            raise UserError("ImageFolder.channels must be 1 or 3, and size (height, width).")
        for side in self.size or ():
            require_count("Each side of ImageFolder.size", side)
        require_choice("ImageFolder.bits", self.bits, (None, *range(8, 17)))
        if isinstance(self.classes, str):
            raise UserError(f"ImageFolder.classes must be a list, not {self.classes!r}.")

    def vocabulary(self) -> list[str]:
        """The classes, in the order of their numbers."""
        if isinstance(self.classes, ImageFolder):
            return self.classes.vocabulary()
        if self.classes is not None:
            return list(map(_nfc, in_order(self.classes)))
        with reading(self.path) as root:
            folders = (path for path in root.iterdir() if path.is_dir())
            return sorted(_nfc(folder.name) for folder in folders if not _is_litter(folder.name))

    def classes_by_field(self) -> dict[str, list[Any]]:
        """What a run checks and stores."""
        return {"label": self.vocabulary()}

    def __call__(self) -> dict[str, np.ndarray]:
        classes = self.vocabulary()
        with reading(self.path) as root:
            files = _list_images(root)
            names = [_nfc(file.relative_to(root).parts[0]) for file in files]
            if unknown := sorted(set(names) - set(classes)):
                raise UserError(f"{unknown[0]!r} is not a class. {suggest(unknown[0], classes)}")
            if self.classes is None:
                _look_for_splits(root, files)
        brightest: dict[pathlib.Path, int] = {}  # Of the files that have 16 bits.
        first = self._decode(files[0], brightest)
        with reading(self.path):
            require_size(len(files) * first.nbytes, self.max_bytes)
        images = np.empty((len(files), *first.shape), np.uint8)

        def load(row: int) -> None:
            image = self._decode(files[row], brightest)
            if image.shape != first.shape:
                raise UserError(
                    f"{files[row]} has the size {image.shape[:2]}, but {files[0]} has "
                    f"{first.shape[:2]}. Set size=(height, width)."
                )
            images[row] = image

        with ThreadPoolExecutor() as pool:
            list(pool.map(load, range(len(files))))
        if brightest and self.bits is None:
            file = max(sorted(brightest), key=brightest.__getitem__)
            warn_about(self.path)(
                f"{len(brightest):,} images have 16 bits a pixel, of which the top 8 are kept, so "
                f"256 values become one. The brightest pixel, in {file}, becomes {brightest[file]} "
                "of 255. Set bits to the depth in use, such as 12 or 16."
            )
        elif self.bits not in (None, 8) and not brightest:
            warn_about(self.path)(f"bits={self.bits} has no effect: no image has 16 bits a pixel.")
        return {"image": images, "label": np.array(list(map(classes.index, names)), np.int32)}

    def _decode(self, path: pathlib.Path, brightest: dict[pathlib.Path, int]) -> np.ndarray:
        damage = (ValueError, SyntaxError, Image.DecompressionBombError)
        with reading(path, *damage), Image.open(path, formats=_FORMATS) as file:
            if (pixels := file.width * file.height) > self.max_pixels:
                raise UserError(f"It has {pixels:,} pixels, past max_pixels={self.max_pixels:,}.")
            if file.mode == "F" or (file.mode == "I" and file.format != "PPM"):
                raise UserError(
                    "Its 32-bit or signed pixels have no known range. Save it as uint8 or uint16."
                )
            is_deep = file.mode.startswith("I") or _has_16_bit_colours(file)
            image = ImageOps.exif_transpose(file)
            if is_deep:
                image = self._with_8_bits(image)
                brightest[path] = int(np.asarray(image.convert("RGB")).max())
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("RGB" if self.channels == 3 else "L")
            if self.size:
                image = ImageOps.fit(image, (self.size[1], self.size[0]))
            return np.atleast_3d(np.asarray(image))

    def _with_8_bits(self, image: Image.Image) -> Image.Image:
        bits = self.bits or 16
        if not image.mode.startswith("I"):
            if bits < 16:
                raise UserError(
                    f"bits={bits} needs grey images: Pillow gives only the top 8 bits of a 16-bit "
                    "colour. Scale its values to the whole range, or save it with 8 bits."
                )
            return image
        pixels = np.asarray(image)  # Pillow's own conversion clips 16-bit grey to white.
        if (top := int(pixels.max())) >> bits:
            raise UserError(f"It has a pixel of {top}, which does not fit bits={bits}.")
        return Image.fromarray((pixels >> (bits - 8)).astype(np.uint8))


def _has_16_bit_colours(file: ImageFile.ImageFile) -> bool:
    """Pillow opens these as 8-bit images. Only its decoder's arguments tell, until it loads."""
    return any(re.search(r";16[BLN]|, 65535\)", str(tile[3])) for tile in file.tile[:1])


def _look_for_splits(root: pathlib.Path, files: list[pathlib.Path]) -> None:
    """Says so if the folders divide the images into parts, rather than into classes."""

    def named(pattern: str, folders: set[str]) -> set[str]:
        return {x for x in folders if re.search(f"(?<![a-z])({pattern})(?![a-z])", x.lower())}

    def splits(folders: set[str]) -> set[str]:
        train, held_out = named(_TRAINING, folders), named(_HELD_OUT, folders)
        return train | held_out if train and held_out - train else set()

    places = {file.parent.relative_to(root).parts for file in files}
    tops, below = ({place[depth] for place in places if len(place) > depth} for depth in (0, 1))
    keep = f"set classes={sorted(tops)} if it is meant"
    if found := splits(tops):
        doubt = (
            f"{sorted(found)} look like splits, not classes. Give the path of one, such as "
            f"{root / min(named(_TRAINING, found))}, or {keep}."
        )
        if found == tops and all(len(place) > 1 for place in places):
            raise UserError(doubt)
        warn_about(root)(doubt)
    elif len(tops) == 1 and len(below) > 1:
        warn_about(root)(
            f"All images are in one class. Give the path {root / min(tops)}, or {keep}."
        )
    elif found := splits(below):
        warn_about(root)(
            f"The classes hold the folders {sorted(found)}, whose images are read together. Move "
            f"them to <split>/<class>, or {keep}."
        )


def _list_images(root: pathlib.Path) -> list[pathlib.Path]:
    """In an order that is the same on every system."""
    images: list[pathlib.Path] = []
    others: list[pathlib.Path] = []
    for top in root.iterdir():
        for path in top.rglob("*") if top.is_dir() else [top]:
            is_folder = path.is_dir() and not path.is_symlink()
            if not is_folder and not any(map(_is_litter, path.relative_to(root).parts)):
                is_image = path != top and path.suffix.lower() in _SUFFIXES.split()
                (images if is_image else others).append(path)
    if not images:
        raise UserError(f"Expected a folder for each class, with files of the types {_SUFFIXES}.")
    if others:
        message = "Left out %d files that are not images in a class's folder, such as %s."
        logging.getLogger(__name__).warning(message, len(others), min(others))
    return sorted(images, key=lambda path: _nfc(path.as_posix()))


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)
