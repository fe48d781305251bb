"""Loaded data that the points of a sweep share, if nothing that the loading could read differs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kauldron_lite._fingerprint import fingerprint, random_states

_T = TypeVar("_T")


class KeptData:
    """Holds the data of one run for the next. It never holds more than one run's."""

    def __init__(self) -> None:
        self._earlier: dict[bytes, Any] = {}
        self._in_use: dict[bytes, Any] = {}

    @contextlib.contextmanager
    def next_run(self) -> Iterator[None]:
        """In this block, an `InMemoryPipeline` takes what the last block has loaded alike."""
        self._earlier, self._in_use = self._earlier | self._in_use, {}
        _active.append(self)
        try:
            yield
        finally:
            _active.pop()

    def _get(self, recipe: Any, load: Callable[[], _T]) -> _T:
        key, kept = fingerprint(recipe), self._earlier | self._in_use
        if key is not None and key in kept:
            return self._in_use.setdefault(key, kept[key])
        kept.clear()
        self._earlier.clear()
        draws, loaded = random_states(), load()
        # A loader that draws from a global generator, or changes anything, has to run each time.
        if key is not None and (key, draws) == (fingerprint(recipe), random_states()):
            self._in_use[key] = loaded
        return loaded


_active: list[KeptData] = []


def load_or_reuse(recipe: Any, load: Callable[[], _T]) -> _T:
    """`load()`, or within a sweep what it gave the last run for an equal `recipe`."""
    return _active[-1]._get(recipe, load) if _active else load()
