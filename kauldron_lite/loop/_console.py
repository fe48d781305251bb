"""What a person sees of a run: a bar in a terminal or notebook, plain lines in a log file."""

import collections
import contextlib
import logging
import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tqdm

from kauldron_lite import konfig
from kauldron_lite._notebook import in_notebook
from kauldron_lite.loop._clock import Clock
from kauldron_lite.sharding import is_primary

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10
_SECONDS_AVERAGED = 30
_STARVED_SECONDS = 10


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if is_warning or is_primary():
            tqdm.tqdm.write("Warning: " * is_warning + self.format(record), file=sys.stdout)
            sys.stdout.flush()


@contextlib.contextmanager
def printing_messages() -> Iterator[None]:
    """Prints the package's log above the bar, unless the user has given it a handler."""
    logger = logging.getLogger("kauldron_lite")
    if logger.handlers:
        yield
        return
    printer, level, propagate = _Printer(), logger.level, logger.propagate
    logger.addHandler(printer)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
        logger.propagate = propagate


class ProgressBar:
    """Shows the step, the loss, the steps a second and the time left."""

    def __init__(
        self, name: str, start: int, stop: int | None, *, shown: bool, at: float = 0.0
    ) -> None:
        self._name, self._start, self._stop = name, start, stop
        self._recent = collections.deque([(start, at)])  # Steps, and the seconds to reach them.
        self._next_line, self._has_warned = 0.0, False
        self._bar: Any = None
        is_live = sys.stdout.isatty() or in_notebook()
        if shown and is_live and is_primary() and _log.isEnabledFor(logging.INFO):
            layout = "{desc} {percentage:3.0f}%|{bar}| {unit}" if stop else "{desc} {unit}"
            self._bar = tqdm.tqdm(
                desc=name,
                unit="compiling",
                initial=start,
                total=stop,
                bar_format=layout,
                file=sys.stdout,
                miniters=1,
                dynamic_ncols=sys.stdout.isatty(),
            )

    def update(self, step: int, loss: float, seconds: float) -> None:
        """Reports `step`, reached after `seconds` of training."""
        now = time.monotonic()
        if now < self._next_line and step != self._stop:
            return
        while len(self._recent) > 1 and seconds - self._recent[1][1] > _SECONDS_AVERAGED:
            self._recent.popleft()
        rate = (step - self._recent[0][0]) / (seconds - self._recent[0][1])
        self._recent.append((step, seconds))
        parts = [f"step {step}/{self._stop}" if self._stop else f"step {step}", f"loss {loss:.4g}"]
        is_telling = step > self._start + 1  # The first update pays for warming up.
        if is_telling:
            parts.append(f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s")
        if is_telling and self._stop:
            parts.append(f"{tqdm.tqdm.format_interval((self._stop - step) / rate)} left")
        if self._bar is None:
            _log.info("%s: %s", self._name, ", ".join(parts))
            self._next_line = now + _SECONDS_BETWEEN_LINES
        else:
            self._bar.unit, self._bar.n = ", ".join(parts), step
            self._bar.refresh()
            self._next_line = now + 0.1

    def note_waiting(self, clock: Clock) -> None:
        """Warns, once, if the data keeps the device waiting."""
        waited = clock.spent_on("data wait")
        if not self._has_warned and waited > _STARVED_SECONDS and waited > clock.training / 2:
            self._has_warned = True
            _log.warning(
                "Training has waited for train_ds %.0f%% of the time. Give it workers, or "
                "prepare the data in advance.",
                100 * waited / clock.training,
            )

    def close(self) -> None:
        """Leaves the bar where it is."""
        if self._bar is not None:
            self._bar.close()


def notebook_display() -> Any:
    """A new output that can be updated in place, or None where no notebook is to show one."""
    if not (in_notebook() and is_primary() and _log.isEnabledFor(logging.INFO)):
        return None
    from IPython.display import display

    return display({"text/plain": ""}, raw=True, display_id=True)


def warn_of_old_classes(model: Any) -> None:
    """Running a class's cell again does not change the objects that were made before."""
    for name in sorted(konfig.redefined_classes(model)):
        _log.warning(
            "%s has been defined again, but this model uses the earlier definition. To train the "
            "new one, build the model again.",
            name,
        )


def report_evaluation(name: str, step: int, scalars: Mapping[str, float]) -> None:
    """One line with an evaluator's results."""
    shown = [f"{tag} {value:.4g}" for tag, value in scalars.items()]
    more = [f"and {len(shown) - 8} more"] if len(shown) > 8 else []
    _log.info("%s at step %d: %s", name, step, ", ".join(shown[:8] + more) or "done")


def where_results_are(workdir: Any) -> str:
    """Where a run's files are, and a command that shows them."""
    command = "tensorboard"
    if not shutil.which(command):
        beside_python = shutil.which(command, path=os.path.dirname(sys.executable))
        command = (
            shlex.quote(beside_python) if beside_python else f"pip install {command} && {command}"
        )
    return (
        f"The results are in {workdir}: checkpoints, and a metrics.jsonl in each other folder.\n"
        f"To view them: {command} --logdir {shlex.quote(str(workdir))}"
    )
