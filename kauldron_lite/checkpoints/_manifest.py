"""`manifest.json`: written last, it makes a folder a checkpoint and vouches for its files."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from etils import epath

from kauldron_lite.checkpoints._errors import CheckpointError, DamagedCheckpointError
from kauldron_lite.checkpoints._leaves import Spec

FILE_NAME = "manifest.json"
VERSION = 2
_READABLE = (2, 1)  # They differ only in the loop's `progress`, and in `frozen`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """All of a checkpoint but its arrays. docs/checkpoints.md describes the fields."""

    step: int
    time: float
    arrays: str
    leaves: dict[str, Spec]
    metrics: dict[str, float]
    progress: Any
    files: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    frozen: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def keys(self) -> dict[str, str]:
        """The key in Orbax of each leaf that is stored here: its position, which cannot collide."""
        return {
            name: str(i)
            for i, (name, spec) in enumerate(self.leaves.items())
            if 0 not in spec.shape and name not in self.frozen
        }

    def to_bytes(self) -> bytes:
        """The file's content."""
        fields = {"version": VERSION, **vars(self)}
        if not self.frozen:
            del fields["frozen"]
        return json.dumps({**fields, "crc32": _crc32(fields)}).encode()

    @classmethod
    def read(cls, folder: epath.Path) -> Self:
        """Reads and verifies the manifest in `folder`."""
        content = (folder / FILE_NAME).read_bytes()
        try:
            fields = json.loads(content)
            # Summed with the versions that we know, so that a flipped bit there is no newer format.
            crc32 = fields.pop("crc32", None)
            summed = next((x for x in _READABLE if crc32 == _crc32({**fields, "version": x})), None)
            version = fields.pop("version")
        except (ValueError, TypeError, KeyError, AttributeError):
            summed = version = None
        if not summed and isinstance(version, int) and version > VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this kauldron_lite reads up to "
                f"version {VERSION}. Upgrade kauldron_lite."
            )
        if not summed or version != summed:
            raise DamagedCheckpointError(f"{folder} is damaged: {FILE_NAME} fails its checksum.")
        leaves = fields.pop("leaves").items()
        return cls(**fields, leaves={name: Spec(tuple(s), *rest) for name, (s, *rest) in leaves})


def checksum(file: epath.Path) -> list[int]:
    """The size and CRC-32 of a file."""
    size = crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)  # type: ignore[arg-type]
    return [size, crc]


def to_json(value: Any, place: str) -> Any:
    """A copy of `value` in JSON's types. It refuses what would come back as something else."""
    if type(value) in (int, float, str):  # A long run's history is mostly these.
        return value
    if isinstance(value, list | tuple):
        return [to_json(item, f"{place}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_json(item, f"{place}.{key}") for key, item in value.items()}
    plain = np.asarray(value).item() if getattr(value, "shape", None) == () else value
    if plain is None or isinstance(plain, str | int | float):
        return plain
    raise CheckpointError(
        f"Cannot save {place} = {value!r:.60}. It is stored as JSON: use numbers, strings, None, "
        "lists, and dicts with string keys."
    )


def _crc32(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
