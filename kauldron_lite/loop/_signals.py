"""Turns Ctrl-C and SIGTERM into a request that the loop serves between two chunks."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any


class WaitAbandoned(BaseException):
    """Raised in a wait for data that a signal has cut short."""


class Interrupts:
    """Remembers the first signal. A second Ctrl-C raises at once, and only it has a message.

    Attributes:
        signal: Its number, or 0.
        is_urgent: Whether that second Ctrl-C has come.
    """

    def __init__(self) -> None:
        self.signal = 0
        self.is_urgent = self._is_waiting = self._is_fed_up = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Takes the signals over for a block. Only the main thread can."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous = signal.signal(number, self._note)
                    stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield

    @contextlib.contextmanager
    def absorbed(self) -> Iterator[None]:
        """Treats a KeyboardInterrupt that the block raises by itself as a first Ctrl-C."""
        try:
            yield
        except KeyboardInterrupt:
            if self.is_urgent:
                raise
            self.signal = self.signal or signal.SIGINT

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """A block that `stop_waiting` may end with `WaitAbandoned`."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def stop_waiting(self) -> None:
        """From another thread: if a signal has come, it is sent again to wake the main thread."""
        if self.signal and self._is_waiting and not self._is_fed_up and os.name == "posix":
            main = threading.main_thread().ident
            if main and signal.getsignal(signal.SIGTERM) == self._note:
                self._is_fed_up = True
                signal.pthread_kill(main, signal.SIGTERM)

    def raise_if_any(self) -> None:
        """Raises what the signal stands for. SIGTERM gives the shell's status for it, 143."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(128 + self.signal)

    def _note(self, number: int, _frame: Any) -> None:
        if self._is_fed_up and self._is_waiting:
            self._is_waiting = False
            raise WaitAbandoned
        self._is_fed_up = False
        if self.signal and number == signal.SIGINT:
            self.is_urgent = True
            raise KeyboardInterrupt("Stopped at once. Train again to resume.")
        self.signal = self.signal or number
