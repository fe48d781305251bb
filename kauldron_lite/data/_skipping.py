"""Passes over batches by reading them, in a way that a watchdog can tell from a stall."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")
_count = 0


def after_skipping(batches: Iterable[_T], count: int) -> Iterator[_T]:
    """The batches from number `count` on.

    >>> before = batches_skipped()
    >>> list(after_skipping("abc", 2)), batches_skipped() - before
    (['c'], 2)
    """
    for number, batch in enumerate(batches):
        if number < count:
            note_skipped()
        else:
            yield batch


def note_skipped() -> None:
    """Counts one batch."""
    global _count
    _count += 1


def batches_skipped() -> int:
    """How many batches this process has passed over."""
    return _count
