"""The only module that uses Orbax: trees of arrays into a folder and out of it."""

import asyncio
import contextlib
import logging
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from kauldron_lite._paths import is_remote

_BARRIER_TIMEOUT_MS = 30 * 60 * 1000


def write(folder: epath.Path, arrays: Mapping[str, Any], on_copied: Callable[[], None]) -> None:
    """Writes this process's shards. Calls `on_copied` once it no longer needs the arrays."""
    import orbax.checkpoint as ocp

    writes: list[Any] = []
    failures: list[Exception] = []
    with _no_tracebacks(), contextlib.ExitStack() as at_the_end:
        try:
            handler = _writer(writes, failures)
            for metadata in asyncio.run(
                handler.async_save(folder, args=ocp.args.PyTreeSave(arrays))
            ):
                metadata.result()
            on_copied()
        finally:
            for pending in writes:  # All must end, also after a failure, before any cleaning up.
                at_the_end.callback(pending.result)
    if failures:
        raise failures[0]


def finalize(folder: epath.Path) -> None:
    """Joins the shards that all processes wrote into one store."""
    # Orbax finds the shards with `glob`, and only warns if there are none. Unlike epath, pathlib
    # does not take a "[" in the folder's own name for a pattern.
    _writer([], []).finalize(folder if is_remote(folder) else pathlib.Path(folder))
    if not (folder / "manifest.ocdbt").exists():
        raise FileNotFoundError("Orbax did not find the arrays that it wrote")


def barrier(name: str) -> None:
    """Waits for all processes. It uses no device, and so may run in the background."""
    from orbax.checkpoint.multihost import get_barrier_sync_fn

    get_barrier_sync_fn()(key=name, timeout_ms=_BARRIER_TIMEOUT_MS)


def describe(folder: epath.Path) -> Any:
    """The stored tree, with a `shape` and a `dtype` at each leaf."""
    import orbax.checkpoint as ocp

    return ocp.PyTreeCheckpointHandler().metadata(folder).tree


def read(folder: epath.Path, layout: Any) -> Any:
    """Reads the stored tree, given one like it that says where each leaf goes.

    A leaf of `layout` is a sharding, `np.ndarray` for the host, or `...` to leave it unread.
    """
    import orbax.checkpoint as ocp

    def arguments(place: Any) -> Any:
        if isinstance(place, jax.sharding.Sharding):
            return ocp.ArrayRestoreArgs(sharding=place)
        return ocp.RestoreArgs(restore_type=None if place is ... else np.ndarray)

    item = jax.tree.map(lambda place: ocp.PLACEHOLDER if place is ... else 0, layout)
    args = ocp.args.PyTreeRestore(item, restore_args=jax.tree.map(arguments, layout))
    return ocp.PyTreeCheckpointHandler().restore(folder, args=args)


def _writer(writes: list[Any], failures: list[Exception]) -> Any:
    """A handler that puts the running writes of arrays into `writes`, and does not await them.

    Orbax would await them and then write its metadata in new threads, which a process that is
    exiting cannot always have. Writes from the host put their errors into `failures`.
    """
    import orbax.checkpoint as ocp

    handlers = ocp.type_handlers

    class Detached:
        async def serialize(self, *args: Any, **kwargs: Any) -> list[Any]:
            writes.extend(await super().serialize(*args, **kwargs))  # type: ignore[misc]
            return []

    class OnDevice(Detached, handlers.ArrayHandler):  # type: ignore[name-defined]
        # With no limiter, Orbax puts all arrays into one transaction, so they fail together. With
        # its default one, it raises at the first failure and leaves the other writes running.
        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            unlimited = [info.replace(byte_limiter=None) for info in infos]
            return await super().serialize(values, unlimited, args)

    class OnHost(Detached, handlers.NumpyHandler):  # type: ignore[name-defined]
        # If one array raised, Orbax would stop awaiting the others, which could then make the
        # folder anew after its removal. It has no public hook for this, so a test holds this one.
        async def _open_and_write(self, *args: Any, **kwargs: Any) -> None:
            try:
                await super()._open_and_write(*args, **kwargs)
            except Exception as error:
                failures.append(error)

    # With a metadata store, the others would wait ten minutes for a process 0 that has failed.
    on_device = OnDevice(
        array_metadata_store=None, enable_write_sharding_file=False, use_replica_parallel=False
    )
    registry = handlers.create_type_handler_registry((jax.Array, on_device), (np.ndarray, OnHost()))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


@contextlib.contextmanager
def _no_tracebacks() -> Iterator[None]:
    """Keeps Orbax's threads from logging the errors that they also raise."""

    def keep(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax" in record.pathname)

    logging.getLogger("absl").addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(keep)
