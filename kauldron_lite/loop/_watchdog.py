"""A thread that notices when nothing moves, says what the run waits for, and may end it.

It reads only the `Clock`, and never speaks to a device or another process: those may be what hangs.
"""

import contextlib
import dataclasses
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax

from kauldron_lite._errors import UserError
from kauldron_lite._files import replace_file
from kauldron_lite.data import batches_skipped
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._signals import Interrupts
from kauldron_lite.loop._workdir import Workdir

_log = logging.getLogger(__name__)
STALLED_STATUS = 75  # EX_TEMPFAIL
_TICK_SECONDS = 0.25
_USUAL_SECONDS, _OPEN_ENDED_SECONDS = 120.0, 3600.0
_TIMES_THE_LONGEST = 10
_SUSPENDED_SECONDS = 5.0  # A tick that comes this late follows a pause of the whole process.
_SIGNAL_SECONDS = 2.0  # How long a signal waits for the data.
_LAST_SAVE_SECONDS = 600.0
_TIMES_FOR_OTHERS = 15  # With no limit: so many times the warning's time ends a wait for others.
_DATA, _PROCESS, _DEVICE = "the data", "another process", "a device"
_BUSY = "slow work"  # The note of a process that stands still with good reason.
_AWAITED = {
    "data wait": _DATA,
    "callbacks": "a callback",
    "saving": "a save",
    "compilation": "a compilation",
    "rewinding": "a rewind",
}


@dataclasses.dataclass(frozen=True)
class Patience:
    """How long a run may stand still. The settings are those of `Setup`."""

    warning: float | None = None
    limit: float | None = None

    def before_warning(self, activity: str, longest: float | None) -> float:
        """Seconds, given the `longest` that this activity has taken so far.

        >>> Patience().before_warning("data wait", 0.1), Patience().before_warning("saving", 30)
        (120.0, 300)
        """
        least = self.warning or min(self.limit or _USUAL_SECONDS, _USUAL_SECONDS)
        if activity == "compilation" or (
            activity.startswith(("evals.", "rewinding")) and not longest
        ):
            least = max(least, _OPEN_ENDED_SECONDS)  # Nothing tells how long these should take.
        return max(least, _TIMES_THE_LONGEST * (longest or 0))


class Watchdog:
    """Watches the thread that enters `watching`.

    Attributes:
        complaint: What the run is waiting for, while it is stalled.
    """

    def __init__(
        self,
        patience: Patience,
        clock: Clock,
        workdir: Workdir,
        interrupts: Interrupts,
        *,
        save: Callable[[], bool],
        write_status: Callable[[str], None],
    ) -> None:
        self._patience, self._clock, self._workdir = patience, clock, workdir
        self._interrupts, self._save, self._write_status = interrupts, save, write_status
        self._watched, self._done = threading.get_ident(), threading.Event()
        self._index, self._count = jax.process_index(), jax.process_count()
        self._saving: threading.Thread | None = None
        self._note: str | None = ""  # An earlier launch may have left one.
        self.complaint: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the length of the block."""
        self._leave_note(None)
        thread = threading.Thread(target=self._watch, name="kauldron_lite watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._done.set()
            thread.join()
            self.complaint = None

    def _watch(self) -> None:
        clock, skipped, last = self._clock, batches_skipped(), time.monotonic()
        move, pace, still, is_unusual = clock.last_move, dict(clock.longest), 0.0, False
        while not self._done.wait(_TICK_SECONDS):
            passed, last = time.monotonic() - last, time.monotonic()
            if clock.last_move != move:
                if is_unusual or passed > _SUSPENDED_SECONDS:  # Or it would pass for the pace.
                    clock.longest[move.activity] = pace.get(move.activity, 0.0)
                move, pace, still, is_unusual = clock.last_move, dict(clock.longest), 0.0, False
                self._calm_down()
            elif skipped != (skipped := batches_skipped()):
                still, is_unusual = 0.0, True
            elif passed > _SUSPENDED_SECONDS:
                is_unusual = True
            else:
                self._consider(move.activity, still := still + passed)
                is_unusual |= bool(self.complaint) and move.activity == "data wait"
            is_long = time.perf_counter() - move.time > _SIGNAL_SECONDS
            if move.activity == "data wait" and is_long and self._count == 1:
                self._interrupts.stop_waiting()

    def _consider(self, activity: str, still: float) -> None:
        if still < self._patience.before_warning("steps", None):
            return
        awaited = self._awaited(activity)
        activity = "compilation" if awaited == _AWAITED["compilation"] else activity
        allowed = self._patience.before_warning(activity, self._clock.longest.get(activity))
        if still < allowed:
            self._leave_note(_BUSY)
            return
        if self.complaint is None:
            self._complain(awaited, still)
        is_for_others = self._count > 1 and awaited in (_PROCESS, _DEVICE)
        limit = self._patience.limit or (_TIMES_FOR_OTHERS * allowed if is_for_others else None)
        # The others go first, once every process has had the time to leave its note.
        margin = 0 if self._count == 1 else 8 * _TICK_SECONDS * (1 if is_for_others else 2)
        if limit is None or still < max(limit, allowed) + margin:
            return
        if not is_for_others:
            self._end(awaited, still)
        elif _BUSY not in (notes := self._notes()):
            self._end(_culprits(notes) or awaited, still)

    def _awaited(self, activity: str) -> str:
        """The stack tells what the clock cannot: JAX compiles, and waits for others, anywhere."""
        frames = traceback.walk_stack(sys._current_frames()[self._watched])
        calls = [f"{x.f_globals.get('__name__')}.{x.f_code.co_name}" for x, _ in frames]
        if any(re.match(r"jax\..*(compile|jaxpr)[^.]*$", call) for call in calls):
            return _AWAITED["compilation"]
        if any(".multihost_utils." in call for call in calls):
            return _PROCESS
        return activity if activity.startswith("evals.") else _AWAITED.get(activity, _DEVICE)

    def _complain(self, awaited: str, still: float) -> None:
        self.complaint = f"No progress for {still:.0f} s: the run is waiting for {awaited}."
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = (
            f"\nThread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        )
        _log.warning("%s%s", self.complaint, "".join(stacks))
        self._leave_note(awaited)
        with contextlib.suppress(UserError):
            self._write_status("running")
        if awaited == _DATA and self._count == 1:
            self._saving = threading.Thread(target=self._save_meanwhile, daemon=True)
            self._saving.start()

    def _save_meanwhile(self) -> None:
        try:
            if self._save():
                _log.warning("A checkpoint has been saved while the run waits.")
        except UserError as error:
            _log.warning("The stalled run could not be saved. %s", error)

    def _calm_down(self) -> None:
        self._leave_note(None)
        if self.complaint is not None:
            self.complaint = None
            _log.info("The run is making progress again.")
            with contextlib.suppress(UserError):
                self._write_status("running")

    def _end(self, awaited: str, still: float) -> NoReturn:
        """The watched thread may be in a call that nothing can interrupt, so the process exits."""
        if self._saving:
            self._saving.join(_LAST_SAVE_SECONDS)
        self.complaint = f"No progress for {still:.0f} s: the run is waiting for {awaited}."
        with contextlib.suppress(UserError):
            self._write_status("stalled")
        print(f"error: {self.complaint} It ends now.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(STALLED_STATUS)

    def _notes(self) -> list[str | None]:
        """What each process says that it waits for."""
        count = self._count if self._workdir.path else 0
        return [self._workdir.read(_note_name(index)) for index in range(count)]

    def _leave_note(self, note: str | None) -> None:
        """Every process writes its own."""
        if self._count > 1 and self._workdir.path is not None and note != self._note:
            path, self._note = self._workdir.path / _note_name(self._index), note
            with contextlib.suppress(OSError):
                if note is None:
                    path.unlink(missing_ok=True)
                else:
                    replace_file(path, [note.encode()])


def _culprits(notes: list[str | None]) -> str:
    """The processes that wait for something else than the others, or give no sign of life."""
    return " and ".join(
        f"process {index}, which " + (f"is waiting for {note}" if note else "does not respond")
        for index, note in enumerate(notes)
        if note not in (_PROCESS, _DEVICE)
    )


def _note_name(index: int) -> str:
    return f".stalled_{index}"
