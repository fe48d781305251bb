"""The arrays of a NumPy archive."""

import dataclasses
import zipfile
from collections.abc import Mapping

import numpy as np

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.data.loaders._files import MAX_BYTES, PathLike, reading, require_size


@dataclasses.dataclass(frozen=True)
class Npz:
    """Loads the arrays of a file that `np.savez` wrote.

    Nothing is unpickled, so an array of objects is an error.

    Attributes:
        path: The `.npz` file.
        columns: Chooses and renames arrays, as in `{"image": "x_train"}`. None takes all, as they
            were saved.
        max_bytes: The size limit for those arrays, once decompressed.
    """

    path: PathLike
    _: dataclasses.KW_ONLY
    columns: Mapping[str, str] | None = None
    max_bytes: int = MAX_BYTES

    def __call__(self) -> dict[str, np.ndarray]:
        """Reads the file, and returns the arrays by field."""
        damage = (zipfile.BadZipFile, ValueError, MemoryError, RuntimeError)
        with reading(self.path, *damage) as path, zipfile.ZipFile(path) as archive:
            found = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            fields = self.columns or list(found)
            fields = fields if isinstance(fields, Mapping) else {name: name for name in fields}
            for name in fields.values():
                if name not in found:
                    raise UserError(f"There is no array {name!r}. {suggest(name, found)}")
            require_size(sum(found[name].file_size for name in fields.values()), self.max_bytes)
            arrays = {}
            for field, name in fields.items():
                with archive.open(found[name]) as entry:
                    arrays[field] = np.lib.format.read_array(entry, allow_pickle=False)
            return arrays
