"""Reading ahead in a thread."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


class Prefetcher(Iterator[_T]):
    """Makes up to `depth` items ahead, from the first request on. An error comes in its turn."""

    def __init__(self, items: Iterable[_T], depth: int) -> None:
        self._ready: queue.SimpleQueue[tuple[_T] | BaseException] = queue.SimpleQueue()
        self._taken: list[tuple[_T] | BaseException] = []
        self._room = threading.Semaphore(depth)
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._work, args=[items], name="kauldron_lite prefetch", daemon=True
        )

    def __next__(self) -> _T:
        if self._is_closed:
            raise StopIteration
        self._start()
        item = self._taken.pop() if self._taken else self._ready.get()
        if isinstance(item, BaseException):
            self._is_closed = True
            raise item
        self._room.release()
        return item[0]

    def is_ready(self, timeout: float) -> bool:
        """Whether `next` would return at once, after waiting up to `timeout` seconds for that."""
        if not (self._is_closed or self._taken):
            self._start()
            try:
                self._taken.append(self._ready.get(timeout=timeout))
            except queue.Empty:
                return False
        return True

    def peek(self) -> _T | None:
        """The item that `is_ready` has found, or None if that was the end or an error."""
        return self._taken[0][0] if self._taken and isinstance(self._taken[0], tuple) else None

    def close(self, timeout: float | None = 1) -> None:
        """Stops reading. A source that is stuck is left behind after `timeout` seconds."""
        self._is_closed = True
        self._room.release()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _work(self, items: Iterable[_T]) -> None:
        try:
            iterator = iter(items)
            while self._room.acquire() and not self._is_closed:
                self._ready.put((next(iterator),))
        except BaseException as error:  # The `StopIteration` at the end too.
            self._ready.put(error)
