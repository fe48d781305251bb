"""Iterators of batches that can say where they are, as JSON."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from kauldron_lite._errors import UserError
from kauldron_lite._tagged_json import decode, encode


class Positioned(Iterator[Any]):
    """Yields the batches of `(place, batch)` pairs. `describe(place)` is the state after one."""

    def __init__(self, pairs: Iterator[tuple[Any, Any]], describe: Callable[[Any], Any]) -> None:
        self._pairs, self._describe, self._place = pairs, describe, None

    def __next__(self) -> Any:
        self._place, batch = next(self._pairs)
        return batch

    def get_state(self) -> Any:
        return None if self._place is None else self._describe(self._place)


class Pass:
    """One pass over an iterable of batches. The iterable or its iterator may keep a position."""

    def __init__(self, iterable: Any, state: Any = None) -> None:
        self._get = _restore(iterable, state)
        iterator = iter(iterable)
        self._get = self._get or _restore(iterator, state)
        self.batches = map(next, itertools.repeat(iterator))  # It may lack `__iter__`.
        if not self._get and state is not None:
            raise UserError(
                f"The checkpoint holds the position of the data, but {type(iterable).__name__} has "
                "no load_state_dict or set_state. Resume with the source that the run began with."
            )

    def get_state(self) -> Any:
        """The position as JSON, or None if a resume has to skip batches."""
        if not self._get:
            return None
        state = self._get()
        try:
            return encode(state)
        except TypeError as error:
            logging.getLogger(__name__).warning(
                "The position of the data is not saved, so a resume will skip batches. %s", error
            )
            self._get = None
            return None


def _restore(holder: Any, state: Any) -> Callable[[], Any] | None:
    """If `holder` keeps a position: moves it to `state`, and gives the method that reads it."""
    for getter, setter in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
        if hasattr(holder, getter) and hasattr(holder, setter):
            if state is not None:
                getattr(holder, setter)(decode(state))
            return getattr(holder, getter)
    return None
