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
        self._room = threading.Semaphore(depth)
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._work, args=[items], name="kauldron_lite prefetch", daemon=True
        )

    def __next__(self) -> _T:
        if self._is_closed:
            raise StopIteration
        if self._thread.ident is None:
            self._thread.start()
        if isinstance(item := self._ready.get(), BaseException):
            self._is_closed = True
            raise item
        self._room.release()
        return item[0]

    def close(self, timeout: float | None = 1) -> None:
        """Stops reading. A source that is stuck is left behind after `timeout` seconds."""
        self._is_closed = True
        self._room.release()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _work(self, items: Iterable[_T]) -> None:
        try:
            iterator = iter(items)
            while self._room.acquire() and not self._is_closed:
                self._ready.put((next(iterator),))
        except BaseException as error:  # The `StopIteration` at the end too.
            self._ready.put(error)
