"""The files at the top of a workdir: its config, data spec, status and lock."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import filelock
import jax
from etils import epath

from kauldron_lite import konfig
from kauldron_lite._errors import UserError
from kauldron_lite._files import replace_file
from kauldron_lite._paths import as_workdir, is_remote
from kauldron_lite._run_files import RunFiles
from kauldron_lite.data import Classes
from kauldron_lite.sharding import is_primary

_log = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 10
_CLASSES = "batch_classes.json"
_STARTS = "starts.json"


class Workdir(RunFiles):
    """A run's folder, or None for a run that writes nothing. Only the first process writes."""

    def __init__(self, path: epath.Path | None) -> None:
        super().__init__(path)
        self._lock: Any = None
        self._status_lock = threading.Lock()  # Several threads write it, through one draft.

    def write(self, name: str, text: str) -> None:
        """Replaces a file in one move, so that nobody reads half of it."""
        if self.path is not None and is_primary():
            with self._explaining_failures():
                replace_file(self.path / name, [text.encode()])

    def remove(self, name: str) -> None:
        """Deletes a file if it exists."""
        if self.path is not None and is_primary():
            (self.path / name).unlink(missing_ok=True)

    def lock(self, *, create: bool = True) -> None:
        """Makes this process the one writer. The system frees the lock of one that dies."""
        if self.path is None or self._lock or not is_primary():
            return
        self.path = as_workdir(self.path)
        with self._explaining_failures():
            if not (create or self.path.exists()):
                return
            self.path.mkdir(parents=True, exist_ok=True)
            if is_remote(self.path):  # Object stores have no locks.
                return
            lock = filelock.FileLock(os.fspath(self.path / ".lock"), thread_local=False)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                holder = self.read(".lock_holder") or "another process"
                raise UserError(
                    f"{self.path} is in use by {holder}. Stop that, or choose another workdir."
                ) from None
        self._lock = lock
        since = time.strftime("%Y-%m-%d %H:%M:%S")
        self.write(
            ".lock_holder", f"process {os.getpid()} on {socket.gethostname()}, since {since}"
        )

    def require_no_remote_trainer(self) -> None:
        """A bucket has no lock, so there a fresh `status.json` has to tell of a trainer."""
        status = self.status() if self.path is not None and is_remote(self.path) else None
        is_fresh = status and time.time() - status["updated"] < 6 * _HEARTBEAT_SECONDS
        if status and is_fresh and status["state"] == "running":
            raise UserError(
                f"{self.path} is in use by process {status['pid']} on {status['host']}."
            )

    def unlock(self) -> None:
        """Gives the lock up, if this object holds it."""
        if self._lock:
            self._lock.release()
            self._lock = None

    def announce_changes(self, config: str) -> bool:
        """Prints how `config` differs from a valid `config.json`, and returns whether it does."""
        try:
            changes = list(konfig.differences(self.config() or config, config))
        except UserError as error:
            _log.info("The old config.json cannot be compared. %s", error)
            return False
        if changes:
            lines = "\n".join(f"  {key}: {old} -> {new}" for key, old, new in changes)
            _log.info("The config has changed since the last launch:\n%s", lines)
        return bool(changes)

    def record_element_spec(self, spec: Any) -> None:
        """Writes the shapes and types of a batch."""
        leaves = jax.tree.map(lambda x: {"shape": list(x.shape), "dtype": str(x.dtype)}, spec)
        self.write("element_spec.json", json.dumps(leaves, indent=2, default=repr))

    def element_spec(self) -> Any:
        """What `record_element_spec` wrote."""

        def is_spec(node: Any) -> bool:
            return isinstance(node, dict) and isinstance(node.get("dtype"), str)

        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(tuple(leaf["shape"]), leaf["dtype"]),
            self.read_json("element_spec.json"),
            is_leaf=is_spec,
        )

    def record_classes(self, classes: Classes) -> None:
        """Writes what the numbers in a batch stand for, if that is known."""
        if classes:
            self.write(_CLASSES, json.dumps(classes, indent=2, ensure_ascii=False))
        else:
            self.remove(_CLASSES)

    def classes(self) -> Classes:
        """What `record_classes` wrote."""
        match self.read_json(_CLASSES) or {}:
            case dict(classes) if all(isinstance(x, list) for x in classes.values()):
                return classes
        raise UserError(f"{self.path}/{_CLASSES} must hold a list for each field.")

    def starts(self) -> list[int]:
        """Each step that training went back to, in order: what lay past it is void."""
        with contextlib.suppress(UserError):
            if isinstance(steps := self.read_json(_STARTS), list):
                return [step for step in steps if isinstance(step, int)]
        return []

    def record_start(self, step: int) -> None:
        """Tells watching jobs that training goes on from `step`. Later checkpoints must be gone."""
        self.write(_STARTS, json.dumps([*self.starts(), step]))

    def write_status(self, state: str, **facts: Any) -> None:
        """Writes `status.json`."""
        me = {"host": socket.gethostname(), "pid": os.getpid(), "updated": time.time()}
        with self._status_lock:
            self.write("status.json", json.dumps({"state": state, **facts, **me}, indent=2))

    @contextlib.contextmanager
    def heartbeat(self, facts: Any) -> Iterator[None]:
        """Keeps rewriting the status "running" with `facts()`, so that watchers see life."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                with contextlib.suppress(UserError):  # A full disk shows at the next row or save.
                    self.write_status("running", **facts())

        self.write_status("running", **facts())
        thread = threading.Thread(target=beat, name="kauldron_lite heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write to the workdir {self.path}: {error}") from error
