"""The `checkpoints` folder. Every change to it is safe against a kill at any moment."""

import contextlib
import dataclasses
import os
import re
import secrets
from collections.abc import Iterator

from etils import epath

from kauldron_lite._files import replace_file, sync
from kauldron_lite._paths import as_path, as_workdir, is_remote
from kauldron_lite.checkpoints._errors import CheckpointError
from kauldron_lite.checkpoints._manifest import FILE_NAME, Manifest, checksum


class Store:
    """The checkpoints of a workdir.

    On a file system, a folder is built and deleted under a temporary name. An object store cannot
    rename, so there the manifest is written last and deleted first.
    """

    def __init__(self, workdir: epath.PathLike) -> None:
        folder = as_workdir(workdir)
        self.can_rename = not is_remote(folder)
        self.root = as_path(os.path.abspath(folder) if self.can_rename else folder) / "checkpoints"

    def path(self, step: int) -> epath.Path:
        """The folder of a step."""
        return self.root / f"ckpt_{step}"

    @property
    def frozen(self) -> "Store":
        """Holds the weights that all steps share, as its step 0."""
        return _FrozenStore(self.root.parent)

    def folders(self) -> list[int]:
        """The steps that have a folder, whatever is in it."""
        found = _names(self.root, r"ckpt_(0|[1-9][0-9]*)")
        return sorted(int(name.removeprefix("ckpt_")) for name in found)

    def steps(self) -> list[int]:
        """The steps that were committed."""
        return [step for step in self.folders() if self.has_manifest(step)]

    def has_manifest(self, step: int) -> bool:
        """Whether a step's folder has a manifest."""
        return (self.path(step) / FILE_NAME).exists()

    def exists(self, step: int) -> bool:
        """Whether a step was committed and not deleted, even if it has been damaged since."""
        return self.path(step).exists() if self.can_rename else self.has_manifest(step)

    def is_kauldrons(self, step: int) -> bool:
        """Whether Kauldron wrote this step."""
        return (self.path(step) / "default").exists()

    def is_new(self) -> bool:
        """Whether the run never had a checkpoint, not even a damaged one."""
        saved = any(self.exists(step) or self.is_kauldrons(step) for step in self.folders())
        return not (saved or _children(self.root, r"damaged_[0-9]+_\w+"))

    def begin(self, step: int, *, force: bool) -> epath.Path:
        """Makes a folder for new arrays. A replacement gets one beside the old arrays."""
        if (exists := self.exists(step)) and not force:
            raise CheckpointError(f"{self.path(step)} exists. Pass force=True to replace it.")
        in_place = exists or not self.can_rename
        arrays = (self.path(step) if in_place else self._temporary()) / f"arrays_{token()}"
        arrays.mkdir(parents=True)
        return arrays

    def commit(self, arrays: epath.Path, manifest: Manifest) -> None:
        """Makes written arrays the checkpoint of their step."""
        folder, final = arrays.parent, self.path(manifest.step)
        files = {}
        for name, path, is_folder in _walk(arrays):
            self._flush(path)
            if not is_folder:
                files[name] = checksum(path)
        self._flush(arrays, folder)
        content = dataclasses.replace(manifest, files=files).to_bytes()
        replace_file(folder / FILE_NAME, [content], draft_in=arrays)
        if folder != final:
            folder.rename(final)
            self._flush(self.root, self.root.parent)
        self._drop_unused_arrays(final)

    def holds(self, step: int, arrays: epath.Path) -> bool:
        """Whether these arrays are the checkpoint of the step."""
        try:
            return Manifest.read(self.path(step)).arrays == arrays.name
        except (FileNotFoundError, CheckpointError):
            return False

    def abandon(self, step: int, arrays: epath.Path) -> None:
        """Removes what a failed save wrote."""
        if not self.holds(step, arrays):
            in_place = arrays.parent == self.path(step)
            (arrays if in_place else arrays.parent).rmtree(missing_ok=True)

    def delete(self, step: int) -> None:
        """Deletes a step. It stops being a checkpoint before any array goes."""
        folder = self.path(step)
        if self.can_rename:
            folder = folder.rename(self._temporary())
            self._flush(self.root)
        (folder / FILE_NAME).unlink(missing_ok=True)
        folder.rmtree(missing_ok=True)

    def set_aside(self, step: int) -> str:
        """Moves a damaged step out of the way, and returns its new name."""
        return self.path(step).rename(self.root / f"damaged_{step}_{token()}").name

    def move_after(self, step: int, target: "Store") -> None:
        """Moves the later steps to `target`, where a link leads to the frozen weights."""
        for later in reversed([other for other in self.folders() if other > step]):
            target.root.mkdir(parents=True, exist_ok=True)
            if self.can_rename:
                self.path(later).rename(target.path(later))
                self._flush(target.root, self.root)
            elif self.exists(later):
                for name, file, is_folder in _walk(self.path(later)):
                    if not is_folder:
                        file.copy(target.path(later) / name, overwrite=True)
                self.delete(later)
        if self.can_rename and self.frozen.path(0).exists() and target.root.exists():
            with contextlib.suppress(OSError):  # It is there already, or there are no links.
                link = target.frozen.path(0)
                os.symlink(os.path.relpath(self.frozen.path(0), link.parent), link)

    def remove_leftovers(self) -> None:
        """Removes what killed saves and deletions left behind."""
        for folder in _children(self.root, "tmp_[0-9a-f]{8}"):
            folder.rmtree()
        for step in self.folders():
            if self.exists(step):
                self._drop_unused_arrays(self.path(step))
            elif not self.is_kauldrons(step):
                self.path(step).rmtree()
        if self.frozen.path(0).exists() and self.is_new():
            self.frozen.delete(0)
        self._drop_unused_arrays(self.frozen.path(0))

    def _drop_unused_arrays(self, folder: epath.Path) -> None:
        if len(versions := _children(folder, "arrays_[0-9a-f]{8}")) > 1:
            try:
                used = Manifest.read(folder).arrays
            except (FileNotFoundError, CheckpointError):
                return
            for unused in set(versions) - {folder / used}:
                unused.rmtree()

    def _temporary(self) -> epath.Path:
        return self.root / f"tmp_{token()}"

    def _flush(self, *paths: epath.Path) -> None:
        for path in paths if self.can_rename else ():
            sync(path)


class _FrozenStore(Store):
    def path(self, step: int) -> epath.Path:
        return self.root / "frozen"


def token() -> str:
    """Makes a folder's name unique."""
    return secrets.token_hex(4)


def _children(folder: epath.Path, pattern: str) -> list[epath.Path]:
    return [folder / name for name in _names(folder, pattern)]


def _names(folder: epath.Path, pattern: str) -> list[str]:
    try:  # Every save lists all checkpoints, and making a path of each is slow.
        names = [x.name for x in folder.iterdir()] if is_remote(folder) else os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return list(filter(re.compile(pattern).fullmatch, names))


def _walk(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, epath.Path, bool]]:
    for child in folder.iterdir():
        yield prefix + child.name, child, (is_folder := child.is_dir())
        if is_folder:
            yield from _walk(child, f"{prefix}{child.name}/")
