"""Reads examples by index, in this process or in workers. Both give the same values."""

import collections
import dataclasses
import functools
import itertools
import logging
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any

import psutil

from kauldron_lite._aliases import ALIASES
from kauldron_lite._errors import UserError, import_extra
from kauldron_lite._notebook import in_notebook
from kauldron_lite.data._examples import UnreadableExample
from kauldron_lite.data.py._graph import has_gaps
from kauldron_lite.konfig import CONFIG_MODULE_PREFIX, ConfigFile

_MOST_WORKERS = 16
_MOST_UNREAD = 100
_WORKER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",  # A transform that uses JAX must not take the trainer's accelerator.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # The pages of a mapped file would count as a leak.
}

_in_worker: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class _Unread:
    index: int
    why: str


def default_num_workers() -> int:
    """None in a notebook, and elsewhere one for each core that the trainer leaves free."""
    if in_notebook():
        return 0
    return min(import_extra("loky", extra="grain").cpu_count() - 1, _MOST_WORKERS)


@dataclasses.dataclass(frozen=True, eq=False)
class Reader:
    """A `MapDataset` and its workers, which start when first needed and serve every later pass.

    Attributes:
        substitutes: Whether the next example stands in for an unreadable one, or None does.
    """

    ds: Any
    num_workers: int
    num_threads: int
    buffer_size: int
    worker_init_fn: Callable[[int, int], None] | None
    substitutes: bool
    reported: set[str] = dataclasses.field(default_factory=set)

    def read(self, spans: Iterable[range]) -> Iterator[list[Any]]:
        """The examples in each span of indices, with None for those that are left out."""
        for examples in self._read(spans):
            yield [self._in_place_of(x) if isinstance(x, _Unread) else x for x in examples]

    def _in_place_of(self, unread: _Unread) -> Any:
        example = None
        if self.substitutes:
            later = range(unread.index + 1, unread.index + _MOST_UNREAD)
            tries = (_example(self.ds, index) for index in later)
            if (example := next((x for x in tries if not isinstance(x, _Unread)), None)) is None:
                raise UserError(f"{_MOST_UNREAD} examples in a row are unreadable. {unread.why}")
        if unread.why not in self.reported:
            self.reported.add(unread.why)
            outcome = "Another example takes its place" if self.substitutes else "It is left out"
            logging.getLogger(__name__).warning("%s. %s.", unread.why.rstrip("."), outcome)
        return example

    def _read(self, spans: Iterable[range]) -> Iterator[list[Any]]:
        if not self.num_workers:
            yield from (_read(self.ds, span, self.num_threads) for span in spans)
            return
        tasks = zip(itertools.cycle(self._workers), spans)
        requests = (pool.submit(_read_in_worker, span, self.num_threads) for pool, span in tasks)
        pending: collections.deque[Future[list[Any]]] = collections.deque()
        try:
            pending += itertools.islice(requests, self.num_workers * self.buffer_size)
            while pending:
                pending += itertools.islice(requests, 1)
                yield pending.popleft().result()
        except BrokenExecutor as error:
            error.add_note("A data worker died. Set num_workers=0 to read in this process.")
            raise

    @functools.cached_property
    def _workers(self) -> list[Any]:
        """Each worker is a pool of its own, so that it has a number and starts only if needed."""
        loky, cloudpickle = (import_extra(name, extra="grain") for name in ("loky", "cloudpickle"))
        try:
            payload = cloudpickle.dumps(self.ds), cloudpickle.dumps(self.worker_init_fn)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"The source and the transforms cannot be sent to the workers: {error}. Open "
                "files and connections on first use, or set num_workers=0."
            ) from error
        configs = [
            module.__file__
            for name, module in sys.modules.copy().items()
            if name.startswith(CONFIG_MODULE_PREFIX) and any(name.encode() in p for p in payload)
        ]
        pools = [
            loky.ProcessPoolExecutor(
                max_workers=1,
                initializer=_start_worker,
                initargs=(os.getpid(), ALIASES, configs, *payload, (number, self.num_workers)),
                env=_WORKER_ENVIRONMENT,
            )
            for number in range(self.num_workers)
        ]
        for pool in pools:  # Left to the interpreter's last sweep, a pool prints an error.
            weakref.finalize(self, pool.shutdown, wait=False)
        return pools


def _read(ds: Any, span: range, num_threads: int) -> list[Any]:
    if num_threads:
        with ThreadPoolExecutor(num_threads) as threads:
            examples = list(threads.map(functools.partial(_example, ds), span))
    else:
        examples = [_example(ds, index) for index in span]
    if any(example is None for example in examples) and not has_gaps(ds):
        raise UserError("The data source gave None for an example. To skip some, use a filter.")
    return examples


def _example(ds: Any, index: int) -> Any:
    try:
        return ds[index]
    except UnreadableExample as error:  # A worker's log is not the trainer's, so that one warns.
        return _Unread(index, str(error))


def _start_worker(trainer_pid: int, *setup: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The trainer still needs data while it stops.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(trainer_pid,), daemon=True).start()
    _in_worker["setup"] = setup


def _end_with(pid: int) -> None:
    try:
        trainer = psutil.Process(pid)
        while trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    finally:
        os._exit(1)


def _read_in_worker(span: range, num_threads: int) -> list[Any]:
    if "ds" not in _in_worker:  # Not at the start, from where an error would not reach the user.
        aliases, configs, ds, init_fn, place = _in_worker["setup"]
        for install in aliases.values():
            install()
        for path in configs:
            ConfigFile(path)
        if initialize := pickle.loads(init_fn):
            initialize(*place)
        _in_worker["ds"] = pickle.loads(ds)
    return _read(_in_worker["ds"], span, num_threads)
