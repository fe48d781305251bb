"""Reading one checkpoint, ours or Kauldron's. Nothing here changes a file."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from kauldron_lite._errors import require_count, suggest
from kauldron_lite.checkpoints import _hosts, _leaves, _orbax
from kauldron_lite.checkpoints._errors import (
    CheckpointError,
    DamagedCheckpointError,
    FrozenWeightsError,
    MissingCheckpointError,
    cause,
)
from kauldron_lite.checkpoints._manifest import Manifest, checksum
from kauldron_lite.checkpoints._store import Store


class Checkpoint:
    """A step that we saved."""

    def __init__(self, store: Store, step: int) -> None:
        self._store, self._step = store, step
        self._arrays: epath.Path | None = None
        self.path = store.path(step)
        with self._diagnosed():
            self.manifest = Manifest.read(self.path)
        if self.manifest.step != step:
            raise DamagedCheckpointError(f"{self.path} holds step {self.manifest.step}.")
        self._arrays = self.path / self.manifest.arrays
        self.leaves = self.manifest.leaves

    def verify(self) -> None:
        """Compares this process's share of the files with their checksums."""
        files = list(self.manifest.files.items())
        with self._diagnosed():
            for name, expected in files[jax.process_index() :: jax.process_count()]:
                file = self.path / self.manifest.arrays / name
                if checksum(file) != expected:
                    raise DamagedCheckpointError(
                        f"{self.path} is damaged: {self.manifest.arrays}/{name} fails its checksum."
                    )
        if self.manifest.frozen:
            with self._shared() as shared:
                shared.verify()

    def read(self, places: Mapping[str, Any]) -> dict[str, Any]:
        """The stored arrays of some leaves, each in its place. Empty leaves are not stored."""
        keys = self.manifest.keys
        layout = {key: places.get(name, ...) for name, key in keys.items()}
        with self._diagnosed():
            arrays = _orbax.read(self.path / self.manifest.arrays, layout)
        found = {name: arrays[keys[name]] if name in keys else None for name in places}
        if frozen := {name: places[name] for name in places if name in self.manifest.frozen}:
            with self._shared() as shared:
                found |= shared.read(frozen)
        return found

    @contextlib.contextmanager
    def _shared(self) -> Iterator["Checkpoint"]:
        """The run's frozen weights. A fault in them is none of this step's."""
        try:
            shared = Checkpoint(self._store.frozen, 0)
            if not self.manifest.frozen.items() <= shared.manifest.progress.items():
                raise DamagedCheckpointError(f"{shared.path} holds other weights.")
            yield shared
        except (DamagedCheckpointError, MissingCheckpointError) as error:
            raise FrozenWeightsError(
                f"{self.path} needs its run's frozen weights. {error} Copy that run's folder "
                "`checkpoints/frozen` here too, or launch its training again, which rebuilds it."
            ) from error

    @contextlib.contextmanager
    def _diagnosed(self) -> Iterator[None]:
        """Tells a deleted checkpoint from a damaged one, and both from a passing failure."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # Orbax also raises a bare `Exception`.
            raise self._diagnose(error) from error

    def _diagnose(self, error: Exception) -> CheckpointError:
        store, step = self._store, self._step
        if store.is_kauldrons(step):
            return CheckpointError(
                f"Kauldron wrote {self.path}. To continue from it, train in a new workdir with "
                "init_transform=kd.ckpts.PartialKauldronLoader(workdir=...)."
            )
        if not isinstance(error, PermissionError) and (
            not store.exists(step) or (self._arrays and not store.holds(step, self._arrays))
        ):
            return MissingCheckpointError(f"{self.path} does not exist, or has just been deleted.")
        if not isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
            return CheckpointError(f"Could not read {self.path}: {cause(error)}")
        file = str(error.filename).removeprefix(f"{self.path}{os.sep}")
        return DamagedCheckpointError(f"{self.path} is damaged: {file} is missing.")


class KauldronCheckpoint:
    """A step that Kauldron saved."""

    def __init__(self, store: Store, step: int) -> None:
        self.path = store.path(step)
        with self._diagnosed():
            self._tree = _orbax.describe(self.path / "default")
        described = _leaves.by_name(self._tree).items()
        self.leaves = {name: _leaves.spec_of(name, leaf) for name, leaf in described}

    def verify(self) -> None:
        """Does nothing, since Kauldron records no checksums."""

    def read(self, places: Mapping[str, Any]) -> dict[str, Any]:
        """The stored arrays of some leaves, each in its place."""
        layout = _leaves.with_leaves(self._tree, {**dict.fromkeys(self.leaves, ...), **places})
        with self._diagnosed():
            arrays = _leaves.by_name(_orbax.read(self.path / "default", layout))
        return {name: arrays[name] for name in places}

    @contextlib.contextmanager
    def _diagnosed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise CheckpointError(f"Could not read {self.path}: {cause(error)}") from error


def load(
    checkpoint: Checkpoint | KauldronCheckpoint,
    targets: Mapping[str, Any],
    sources: Mapping[str, str],
    *,
    donate: bool = False,
) -> dict[str, Any]:
    """A new leaf like each of `targets`, read from the saved leaf that `sources` names for it."""
    places = {sources[name]: _leaves.place_of(target) for name, target in targets.items()}
    for target in targets.values():
        if donate and isinstance(target, jax.Array) and not target.is_deleted():
            target.delete()
    arrays = _hosts.on_all(lambda: checkpoint.read(places))
    leaves, used = {}, set()
    for name, source in sources.items():
        # Two leaves with one source get a buffer each, or the step could not donate them.
        array = copy.deepcopy(arrays[source]) if source in used else arrays[source]
        leaves[name] = _leaves.decode(array, checkpoint.leaves[source], targets[name])
        used.add(source)
    return leaves


def readable_manifests(store: Store, steps: Iterable[int]) -> Iterator[Manifest]:
    """Those of `steps` that can be read."""
    for step in steps:
        try:
            yield Checkpoint(store, step).manifest
        except CheckpointError:
            continue


def find_step(store: Store, step: int) -> int:
    """`step`, or for -1 the latest."""
    require_count("The step to read", step, least=-1)
    steps = [n for n in store.folders() if store.has_manifest(n) or store.is_kauldrons(n)]
    if step == -1 and steps:
        return steps[-1]
    if step != -1 and store.path(step).exists():
        return int(step)
    if steps:
        raise MissingCheckpointError(f"There is no {store.path(step)}. {suggest(step, steps)}")
    raise MissingCheckpointError(f"There is no checkpoint in {store.root}.")


def restore(store: Store, state: Any, step: int, *, donate: bool) -> tuple[Any, Any]:
    """The whole state that was saved at a step, and its progress."""
    checkpoint = _hosts.on_all(lambda: Checkpoint(store, step))
    _hosts.on_all(checkpoint.verify)
    targets, saved = _leaves.by_name(state), checkpoint.leaves
    if getattr(state, "opt_state", ...) is None:
        left_out = ("opt_state", *([] if getattr(state, "loss_scale", None) else ["loss_scale"]))
        saved = {name: spec for name, spec in saved.items() if not name.startswith(left_out)}
    _leaves.require_fit(saved, targets, f"{checkpoint.path} does not fit this run:")
    leaves = load(checkpoint, targets, {name: name for name in targets}, donate=donate)
    return _leaves.with_leaves(state, leaves), checkpoint.manifest.progress
