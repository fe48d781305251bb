"""What a person sees of a sweep."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import tqdm

from kauldron_lite._notebook import in_notebook
from kauldron_lite.comparison import printable
from kauldron_lite.launch._plan import Run
from kauldron_lite.loop import Workdir

_SECONDS_BETWEEN_LOOKS = 2


class Progress:
    """If the points are quiet, one bar, or in a log a line a point. If not, a heading for each.

    Attributes:
        began: When the launch did.
    """

    def __init__(self, total: int, *, are_points_quiet: bool) -> None:
        self.began = time.time()
        self._total, self._are_points_quiet = total, are_points_quiet
        self._running: list[Run] = []
        self._ended, self._num_old = collections.Counter[str](), 0
        self._bar: Any = None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Keeps any bar moving during the block."""
        if not (self._are_points_quiet and (sys.stdout.isatty() or in_notebook())):
            yield
            return
        layout = "sweep {n}/{total} |{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm.tqdm(total=self._total, bar_format=layout, file=sys.stdout)
        done = threading.Event()

        def look() -> None:
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                self._refresh()

        (thread := threading.Thread(target=look, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._bar.close()

    def begin(self, run: Run) -> None:
        """A point starts to train."""
        self._running.append(run)
        if not self._are_points_quiet:
            self.say(f"Run {self._ended.total() + 1} of {self._total}: {run.workdir}")

    def end(self, run: Run, status: str, remark: str, *, is_old: bool) -> None:
        """A point has ended: just now, or with `is_old` in another launch."""
        if run in self._running:
            self._running.remove(run)
        self._ended[status] += 1
        self._num_old += is_old
        is_logged = self._are_points_quiet and self._bar is None and not is_old
        if is_logged or (status == "failed" and run.point is not None):
            place = f"Run {self._ended.total()} of {self._total}: {run.workdir}"
            self.say(f"{place} {status}. {remark}".strip(), is_error=status == "failed")
        if self._bar is not None:
            self._bar.n += 1
            self._refresh()

    def summary(self) -> str:
        """How the points have ended."""
        words = ", ".join(f"{count} {status}" for status, count in self._ended.most_common())
        old = f" ({self._num_old} not trained again)" if self._num_old else ""
        return f"{self._ended.total()} point(s): {words}{old}."

    def say(self, line: str, *, is_error: bool = False) -> None:
        """Prints above the bar."""
        tqdm.tqdm.write(printable(line), file=sys.stderr if is_error else sys.stdout)
        sys.stdout.flush()

    def _refresh(self) -> None:
        words = [f"{self._ended[x]} {x}" for x in ("failed", "pruned") if self._ended[x]]
        for run in self._running[:1]:
            with contextlib.suppress(OSError):
                step = (Workdir(run.workdir).status() or {}).get("step")
                words.append(run.workdir.name + (f" at step {step}" if step else ""))
        self._bar.set_postfix_str(", ".join(words))
