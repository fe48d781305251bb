"""MNIST, Fashion-MNIST and CIFAR from their publishers' files, as TFDS would give them."""

import contextlib
import dataclasses
import hashlib
import importlib.resources
import os
import pathlib
import re
import tarfile
from typing import Any

import numpy as np

from kauldron_lite._errors import UserError, import_extra, suggest
from kauldron_lite._paths import is_remote
from kauldron_lite.data.loaders import FashionMnist

SITES = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist",
    "fashion_mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    "cifar10": "https://www.cs.toronto.edu/~kriz",
    "cifar100": "https://www.cs.toronto.edu/~kriz",
}
_MIRROR = "KAULDRON_LITE_DATA_MIRROR"
_SPLITS = ["train", "test"]
_BOUND = r"(-?\d+(?:_\d+)*|-?\d+(?:\.\d+)?%)?"


@dataclasses.dataclass(frozen=True, eq=False)
class _Rows:
    columns: dict[str, np.ndarray] = dataclasses.field(repr=False)

    def __len__(self) -> int:
        return len(self.columns["image"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.columns.items()}


def load(name: str, split: str, data_dir: Any) -> _Rows:
    """The examples of a split such as "train[:10%]+test", downloaded first if need be."""
    pieces = []
    for part in require_splits(name, split, _SPLITS):
        match = re.fullmatch(rf"(train|test)(?:\[{_BOUND}:{_BOUND}\])?", part)
        if not match or len({"%" in bound for bound in match.groups()[1:] if bound}) > 1:
            raise UserError(f"Cannot read the split {part!r}. Write train[:500] or train[10%:20%].")
        paths = _files(name, match[1], data_dir)
        if name.startswith("cifar"):
            columns = _read_cifar(paths[0], match[1], fine=name == "cifar100")
        else:
            columns = FashionMnist(match[1], paths[0].parent)()
        rows = _tfds_order(match[1], count := len(columns["image"]))
        rows = rows[_bound(match[2], count, part) : _bound(match[3], count, part)]
        pieces.append({field: column[rows] for field, column in columns.items()})
    return _Rows({field: np.concatenate([piece[field] for piece in pieces]) for field in pieces[0]})


def require_splits(name: str, split: str, known: list[str]) -> list[str]:
    """The parts of a split, each of which must start with one of the known names."""
    parts = known if split == "all" else [part.strip() for part in split.split("+")]
    for part in parts:
        if (base := part.partition("[")[0]) not in known:
            raise UserError(f"{name} has no split {base!r}. {suggest(base, known)}")
    return parts


def _bound(text: str | None, count: int, part: str) -> int | None:
    if text is None:
        return None
    bound = round(float(text[:-1]) * count / 100) if text.endswith("%") else int(text)
    if abs(bound) > count:
        raise UserError(f"The split {part!r} reaches past the {count} examples that there are.")
    return bound


def _tfds_order(split: str, count: int) -> list[int]:
    """TFDS stores examples by the MD5 of their split and number, so its slices follow that."""
    keys = [hashlib.md5(f"{split}{n}".encode(), usedforsecurity=False) for n in range(count)]
    return sorted(range(count), key=lambda n: keys[n].digest())


def checksums() -> dict[str, str]:
    """The published SHA-256 of each file, by "data set/file name"."""
    text = (importlib.resources.files(__package__) / "checksums.txt").read_text(encoding="utf-8")
    return dict(line.split() for line in text.splitlines() if not line.startswith("#"))


def _files(name: str, split: str, data_dir: Any) -> list[pathlib.Path]:
    """The files that hold a split, from the cache or else from the publisher."""
    if data_dir and is_remote(data_dir):
        raise UserError(f"{name} is downloaded to a local folder, which {data_dir} is not.")
    pooch, mirror = import_extra("pooch", extra="grain"), os.environ.get(_MIRROR)
    root = pathlib.Path(data_dir or pooch.os_cache("kauldron_lite")).expanduser() / "downloads"
    site = f"{mirror.rstrip('/')}/{name}" if mirror else SITES[name]
    wanted = (f"{name}/cifar", f"{name}/{'train' if split == 'train' else 't10k'}")
    files = {root / file: sha for file, sha in checksums().items() if file.startswith(wanted)}
    for path, checksum in files.items():
        _fetch(pooch, f"{site}/{path.name}", checksum, path)
    return list(files)


def _fetch(pooch: Any, url: str, checksum: str, path: pathlib.Path) -> None:
    """Pooch keeps a file only if its checksum is right, but leaves a failed response open."""
    with contextlib.ExitStack() as stack:
        hooks = {"response": lambda response, **_: stack.enter_context(response)}
        downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**14, hooks=hooks)
        try:
            pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader)
        except (OSError, ValueError) as error:
            reason = "its checksum is not the published one" if checksum in str(error) else error
            raise UserError(
                f"Could not download {url}: {reason}. Nothing was kept. Try again, put the file "
                f"in {path.parent} yourself, or set {_MIRROR}."
            ) from error


def _read_cifar(path: pathlib.Path, split: str, *, fine: bool) -> dict[str, np.ndarray]:
    """A record is its labels, a byte each, and then the red, green and blue planes."""
    labels = ["coarse_label", "label"] if fine else ["label"]
    with tarfile.open(path) as archive:
        contents = {
            member.name: archive.extractfile(member).read()  # type: ignore[union-attr]
            for member in archive
            if member.name.endswith(".bin") and ("/test" in member.name) == (split == "test")
        }
    records = np.frombuffer(b"".join(contents[name] for name in sorted(contents)), np.uint8)
    records = records.reshape(-1, len(labels) + 3 * 32 * 32)
    return {
        "id": np.array([f"{split}_{n:05d}".encode() for n in range(len(records))]),
        "image": records[:, len(labels) :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1),
        **{label: records[:, n].astype(np.int32) for n, label in enumerate(labels)},
    }
