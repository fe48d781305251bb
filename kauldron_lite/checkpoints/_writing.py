"""One save, from the copy of the arrays to the commit, in a background thread."""

import atexit
import contextlib
import dataclasses
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from kauldron_lite._paths import as_path
from kauldron_lite.checkpoints import _hosts, _leaves, _orbax
from kauldron_lite.checkpoints._errors import CheckpointError, cause
from kauldron_lite.checkpoints._manifest import Manifest
from kauldron_lite.checkpoints._store import Store

_log = logging.getLogger(__name__)
_unreported: set["Save"] = set()  # Running, or failed with nobody told.


class Save:
    """A running save. On success it calls `then` in process 0.

    Attributes:
        copied: Set once the arrays are no longer needed.
        finished: Set once the checkpoint is durable, or the save has failed.
    """

    def __init__(
        self,
        store: Store,
        folder: epath.Path,
        manifest: Manifest,
        arrays: dict[str, Any],
        then: Callable[[], None],
    ) -> None:
        self.store, self.step = store, manifest.step
        self.copied, self.finished = threading.Event(), threading.Event()
        self._folder, self._manifest = as_path(folder), manifest
        self._error: Exception | None = None
        # Python waits for this thread before it exits, but closes its thread pools first. So
        # nothing that follows the copy may need one.
        threading.Thread(target=self._run, args=(arrays, then), daemon=False).start()

    def result(self) -> int:
        """Waits, and returns the step or raises the failure."""
        self.finished.wait()
        _unreported.discard(self)
        if self._error:
            raise _save_failed(self.store.path(self.step), self._error) from self._error
        return self.step

    def _run(self, arrays: dict[str, Any], then: Callable[[], None]) -> None:
        _unreported.add(self)
        # Every process reaches both barriers whatever fails, so that none waits in vain.
        with self._recording_errors():
            _orbax.write(self._folder, arrays, self.copied.set)
            self._receipt(jax.process_index()).write_bytes(b"")
        self.copied.set()
        with self._recording_errors():
            _orbax.barrier(f"{self._folder.name}_written")
        if jax.process_index() == 0:
            with self._recording_errors():
                self._commit(then)
        with self._recording_errors():
            _orbax.barrier(f"{self._folder.name}_committed")
            if jax.process_index() != 0 and not self.store.holds(self.step, self._folder):
                raise CheckpointError("another process failed")
        if not self._error:
            _unreported.discard(self)
        self.finished.set()

    def _commit(self, then: Callable[[], None]) -> None:
        try:
            for index in range(jax.process_count()):
                if self._error or not self._receipt(index).exists():
                    raise CheckpointError(f"process {index} could not write its shards")
                self._receipt(index).unlink()
            _orbax.finalize(self._folder)
            self.store.commit(self._folder, self._manifest)
        except Exception:
            with contextlib.suppress(OSError):  # The next resume tries again.
                self.store.abandon(self.step, self._folder)
            raise
        then()

    def _receipt(self, process: int) -> epath.Path:
        return self._folder / f"written_by_{process}"

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error


def start(
    store: Store,
    step: int,
    leaves: Mapping[str, Any],
    *,
    force: bool,
    then: Callable[[], None] = lambda: None,
    **fields: Any,
) -> Save:
    """Starts to save `leaves`. `fields` go into the manifest."""
    specs = {name: _leaves.spec_of(name, leaf) for name, leaf in leaves.items()}
    manifest = Manifest(step=step, time=time.time(), arrays="", leaves=specs, **fields)
    arrays = {key: _leaves.encode(leaves[name], specs[name]) for name, key in manifest.keys.items()}
    folder = epath.Path(_hosts.on_primary(lambda: _begin(store, step, force)))
    return Save(store, folder, dataclasses.replace(manifest, arrays=folder.name), arrays, then)


def _begin(store: Store, step: int, force: bool) -> str:
    """Makes the folder that a save writes its arrays into."""
    wait_for_saves_into(store)
    try:
        return str(store.begin(step, force=force))
    except OSError as error:
        raise _save_failed(store.path(step), error) from error


def wait_for_saves_into(store: Store) -> None:
    """Waits for what any checkpointer of this process is still writing there."""
    for save in _unreported.copy():
        if save.store.root == store.root:
            save.finished.wait()


def _save_failed(path: epath.Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"Could not save {path}: {cause(error)}")


@atexit.register
def _exit_if_a_save_was_lost() -> None:
    for save in _unreported.copy():
        try:
            if save.finished.is_set():
                save.result()
        except CheckpointError as error:
            _log.error("%s", error)
            sys.stdout.flush()
            os._exit(1)  # An exit handler has no other way to set the status.
