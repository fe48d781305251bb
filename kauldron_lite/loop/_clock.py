"""Where a run's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

_PART_OF_TRAINING = ("data wait",)


class Move(NamedTuple):
    """What the loop last turned to, and when."""

    activity: str
    time: float


class Clock:
    """Counts seconds by activity. What is not spent on a named one is spent on steps.

    Attributes:
        last_move: For another thread, which can so tell that nothing moves.
        longest: For each activity, the most seconds that it has gone without a move.
    """

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._spent: dict[str, float] = collections.defaultdict(float)
        self._paused_at: float | None = None  # `training`, when the open block began.
        self.last_move = Move("steps", self._start)
        self.longest: dict[str, float] = {}

    @contextlib.contextmanager
    def on(self, activity: str) -> Iterator[None]:
        """Books the block to `activity`, unless an outer block has booked it."""
        is_outermost, outer = self._paused_at is None, self.last_move.activity
        self._paused_at, start = self.training, self.move(activity)
        try:
            yield
        finally:
            end = self.move(outer)
            if is_outermost:
                self._paused_at = None
                self._spent[activity] += end - start

    def move(self, activity: str) -> float:
        """Notes progress, and what comes next. Returns the time."""
        (last, since), now = self.last_move, time.perf_counter()
        self.longest[last] = max(self.longest.get(last, 0.0), now - since)
        self.last_move = Move(activity, now)
        return now

    def spent_on(self, activity: str) -> float:
        """Seconds booked to `activity`."""
        return self._spent.get(activity, 0.0)

    @property
    def elapsed(self) -> float:
        """Seconds since the start."""
        return time.perf_counter() - self._start

    @property
    def training(self) -> float:
        """Seconds on steps and their data: no compilation, evaluation or saving."""
        if self._paused_at is not None:
            return self._paused_at
        return self.elapsed - sum(
            s for name, s in self._spent.items() if name not in _PART_OF_TRAINING
        )

    def __str__(self) -> str:
        spent = {"steps": self.elapsed - sum(self._spent.values()), **self._spent}
        parts = ", ".join(f"{name} {s:.1f}" for name, s in spent.items() if s >= 0.05)
        return f"{self.elapsed:.1f} s ({parts})" if parts else f"{self.elapsed:.1f} s"
