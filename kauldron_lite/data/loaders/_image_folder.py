"""Images in one folder for each class."""

import dataclasses
import errno
import functools
import logging
import os
import pathlib
import re
import struct
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from kauldron_lite._errors import UserError, require_choice, require_count, suggest
from kauldron_lite.data._classes import in_order
from kauldron_lite.data._examples import UnreadableExample, field_of
from kauldron_lite.data.loaders._files import MAX_BYTES, PathLike, reading, require_size, warn_about

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm"
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")
_TRAINING, _HELD_OUT = "train|training", "test|testing|val|valid|validation|dev|eval"
# Beside OSError, what Pillow's parsers raise for a damaged file.
_DAMAGE = (
    *(ArithmeticError, LookupError, NotImplementedError, SyntaxError, TypeError, ValueError),
    *(struct.error, Image.DecompressionBombError),
)
_TURNS = {  # By the orientation in a photo's EXIF.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _Listing(NamedTuple):
    root: pathlib.Path
    names: list[str]
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class ImageFolder:
    """Loads labelled images that lie in one folder for each class.

    A call decodes them all, into `image` (uint8, `[n, h, w, channels]`) and `label` (int32). It
    also gives one example by its index, so that `kd.data.py.DataSource` can stream the folder.

    Attributes:
        path: The folder that holds `<class>/**`.
        size: `(height, width)`. Each image is scaled to cover it, and its centre is kept. `None`
            keeps the files' size, which must then be the same for all.
        channels: 3 for colour, 1 for grey.
        classes: The classes in order, or another ImageFolder whose classes to share. By default,
            the sorted names of the folders.
        bits: How many bits of a 16-bit grey file's pixels are in use, such as 12. The top 8 are
            kept, so 4095 then becomes 255. `None` reads them as 16 bits deep, with a warning.
        max_pixels: The most that one file may hold. Pillow's `Image.MAX_IMAGE_PIXELS` applies too.
        max_bytes: The most that all the images may take, if they are decoded at once.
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
        """The classes of `label`, which a run stores and compares with its other data's."""
        return {"label": self.vocabulary()}

    def __call__(self) -> dict[str, np.ndarray]:
        """Decodes every image. One that cannot be decoded is an error."""
        root, names, labels = self._list()
        files = [root / name for name in names]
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
        return {"image": images, "label": labels}

    def __len__(self) -> int:
        return len(self._listing.names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        root, names, labels = self._listing
        brightest: dict[pathlib.Path, int] = {}
        try:
            image = self._decode(root / names[index], brightest)
        except UserError as error:
            # Any other is the disk's fault. A damaged header can ask for an impossible seek.
            if getattr(error.__cause__, "errno", None) not in (None, errno.EINVAL):
                raise
            raise UnreadableExample(*error.args) from error
        if brightest and self.bits is None:
            _warn_of_16_bits(root)
        return {"image": image, "label": labels[index]}

    def __bool__(self) -> bool:
        return True

    def _read_column(self, name: str) -> np.ndarray:
        return field_of({"label": self._listing.labels}, name)

    @functools.cached_property
    def _listing(self) -> _Listing:
        return self._list()

    def _list(self) -> _Listing:
        classes = self.vocabulary()
        with reading(self.path) as root:
            names = _list_images(root)
            places = {tuple(name.split("/")[:-1]) for name in names}
            if unknown := sorted({_nfc(place[0]) for place in places} - set(classes)):
                raise UserError(f"{unknown[0]!r} is not a class. {suggest(unknown[0], classes)}")
            if self.classes is None:
                _look_for_splits(root, places)
        numbers = {top: classes.index(_nfc(top)) for top in {place[0] for place in places}}
        labels = np.array([numbers[name.partition("/")[0]] for name in names], np.int32)
        return _Listing(root, names, labels)

    def _decode(self, path: pathlib.Path, brightest: dict[pathlib.Path, int]) -> np.ndarray:
        with reading(path, *_DAMAGE), Image.open(path, formats=_FORMATS) as file:
            if (pixels := file.width * file.height) > self.max_pixels:
                raise UserError(f"It has {pixels:,} pixels, past max_pixels={self.max_pixels:,}.")
            if file.mode == "F" or (file.mode == "I" and file.format != "PPM"):
                raise UserError(
                    "Its 32-bit or signed pixels have no known range. Save it as uint8 or uint16."
                )
            is_deep = file.mode.startswith("I") or _has_16_bit_colours(file)
            image = _upright(file)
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


@functools.cache
def _warn_of_16_bits(root: pathlib.Path) -> None:
    warn_about(root)(
        "Some images have 16 bits a pixel, of which the top 8 are kept. Set bits to the depth in "
        "use, such as 12 or 16."
    )


def _upright(file: ImageFile.ImageFile) -> Image.Image:
    """Pillow's `exif_transpose` also writes the EXIF again, and fails at any odd tag in it."""
    file.load()  # This turns a TIFF, and takes its tag away.
    try:
        return file.transpose(_TURNS[file.getexif()[ExifTags.Base.Orientation]])
    except _DAMAGE:  # It is upright, or has no EXIF that can be read.
        return file


def _has_16_bit_colours(file: ImageFile.ImageFile) -> bool:
    """Pillow opens these as 8-bit images. Only its decoder's arguments tell, until it loads."""
    return any(re.search(r";16[BLN]|, 65535\)", str(tile[3])) for tile in file.tile[:1])


def _look_for_splits(root: pathlib.Path, places: set[tuple[str, ...]]) -> None:
    """Says so if the folders divide the images into parts, rather than into classes."""

    def named(pattern: str, folders: set[str]) -> set[str]:
        return {x for x in folders if re.search(f"(?<![a-z])({pattern})(?![a-z])", x.lower())}

    def splits(folders: set[str]) -> set[str]:
        train, held_out = named(_TRAINING, folders), named(_HELD_OUT, folders)
        return train | held_out if train and held_out - train else set()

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


def _list_images(root: pathlib.Path) -> list[str]:
    """Below `root`, in an order that is the same on every system. Strings, as there may be many."""
    images: list[str] = []
    others: list[str] = []
    suffixes, folders = tuple(_SUFFIXES.split()), [""]
    while folders:
        with os.scandir(root / (folder := folders.pop())) as entries:
            for entry in (x for x in entries if not _is_litter(x.name)):
                if entry.is_dir(follow_symlinks=not folder) and os.access(entry, os.R_OK):
                    folders.append(f"{folder}{entry.name}/")
                else:
                    is_image = folder and entry.name.lower().endswith(suffixes)
                    if is_image and entry.is_symlink() and not os.path.exists(entry):
                        raise UserError(f"{entry.path} is a link to a file that does not exist.")
                    (images if is_image else others).append(folder + entry.name)
    if not images:
        raise UserError(f"Expected a folder for each class, with files of the types {_SUFFIXES}.")
    if others:
        message = "Left out %d files that are not images in a class's folder, such as %s."
        logging.getLogger(__name__).warning(message, len(others), root / min(others))
    return sorted(images, key=_nfc)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)
