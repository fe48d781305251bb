"""Two small data sets of labelled images, which need no download at run time."""

import dataclasses
import gzip
import importlib.resources
import math
import pathlib
import struct
import zlib

import numpy as np

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.data.loaders._files import PathLike


@dataclasses.dataclass(frozen=True)
class _Split:
    """A data set with a training and a test split.

    Attributes:
        split: "train" or "test".
    """

    split: str

    def __post_init__(self) -> None:
        if self.split not in (splits := ("train", "test")):
            hint = suggest(self.split, splits)
            raise UserError(f"{type(self).__name__} has no split {self.split!r}. {hint}")


@dataclasses.dataclass(frozen=True)
class Digits(_Split):
    """Loads the 1,797 UCI handwritten digits, which ship with the package.

    They are by E. Alpaydin and C. Kaynak; see `digits.LICENSE`. Every fifth image of each digit is
    in "test" (355), and the others are in "train" (1,442).

    Examples:
        >>> {name: column.shape for name, column in Digits(split="test")().items()}
        {'image': (355, 8, 8, 1), 'label': (355,)}
    """

    def __call__(self) -> dict[str, np.ndarray]:
        """Returns `image` (uint8 from 0 to 16, `[n, 8, 8, 1]`) and `label` (int32, `[n]`)."""
        packed = (importlib.resources.files(__package__) / "digits.csv.gz").read_bytes()
        rows = np.loadtxt(gzip.decompress(packed).decode().split(), np.uint8, delimiter=",")
        held_out = np.zeros(len(rows), bool)
        for digit in range(10):
            held_out[np.flatnonzero(rows[:, -1] == digit)[4::5]] = True
        rows = rows[held_out == (self.split == "test")]
        return {"image": rows[:, :-1].reshape(-1, 8, 8, 1), "label": rows[:, -1].astype(np.int32)}


@dataclasses.dataclass(frozen=True)
class FashionMnist(_Split):
    """Loads Zalando's images of clothes from local files: 60,000 to train on and 10,000 to test.

    Attributes:
        data_dir: The folder of the IDX files, gzipped or not. The default is where `apt install
            dataset-fashion-mnist` puts them.
    """

    data_dir: PathLike = "/usr/share/datasets/fashion-mnist"

    def __call__(self) -> dict[str, np.ndarray]:
        """Returns `image` (uint8, `[n, 28, 28, 1]`) and `label` (int32, `[n]`)."""
        folder = pathlib.Path(self.data_dir).expanduser()
        prefix = "train" if self.split == "train" else "t10k"
        images = _read_idx(_find(folder, f"{prefix}-images-idx3-ubyte"), (28, 28))
        labels = _read_idx(_find(folder, f"{prefix}-labels-idx1-ubyte"), ())
        if len(images) != len(labels):
            raise UserError(f"{folder} has {len(images)} {prefix} images but {len(labels)} labels.")
        return {"image": images[..., None], "label": labels.astype(np.int32)}


def _find(folder: pathlib.Path, name: str) -> pathlib.Path:
    for path in (folder / f"{name}.gz", folder / name):
        if path.is_file():
            return path
    raise UserError(
        f"Fashion-MNIST's {name}.gz is not in {folder}. On Debian or Ubuntu, run "
        "`apt install dataset-fashion-mnist`. Elsewhere, download the four files from "
        "https://github.com/zalandoresearch/fashion-mnist and give their folder as data_dir."
    )


def _read_idx(path: pathlib.Path, shape: tuple[int, ...]) -> np.ndarray:
    """The rows of an IDX file of bytes, each of which must have `shape`."""
    header = struct.Struct(f">{len(shape) + 2}I")
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        magic, count, *sides = header.unpack_from(content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise UserError(f"{path} is truncated or corrupt ({error}). Download it again.") from error
    if magic != 0x801 + len(shape) or tuple(sides) != shape:
        raise UserError(f"{path} is not an IDX file of {'28×28 images' if shape else 'labels'}.")
    found, expected = len(content) - header.size, count * math.prod(shape)
    if found != expected:
        raise UserError(f"{path} holds {found} bytes of data, not {expected}. Download it again.")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(count, *shape).copy()
