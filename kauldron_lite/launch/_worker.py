"""A process that trains one point after another, and the launcher's side of it."""

import contextlib
import functools
import json
import multiprocessing.connection
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax

from kauldron_lite.konfig import ConfigFile
from kauldron_lite.launch._local import Children
from kauldron_lite.launch._plan import Recipe, Resolve, Run
from kauldron_lite.launch._points import Pruner
from kauldron_lite.launch._training import describe, training_in_turn
from kauldron_lite.step import NonFiniteError
from kauldron_lite.train import Trainer


class Worker:
    """Starts its process when a point needs one, and again after that has died or retired.

    Args:
        share: The variables that give it its devices.
        signals: Those to pass on.
        quiet: Whether its points print only warnings and errors.
    """

    def __init__(self, share: dict[str, str], signals: list[int], *, quiet: bool) -> None:
        self._share, self._signals, self._quiet = share, signals, quiet
        self._process: subprocess.Popen[bytes] | None = None
        self._env: dict[str, str] = {}

    def train(self, run: Run, pruner: Pruner | None) -> str | None:
        """Has the process train a point. If that fails, it says why."""
        if self._process and (run.env != self._env or self._process.poll() is not None):
            self.close()
        process = self._process = self._process or self._start(run)
        with contextlib.suppress(EOFError, ConnectionError):
            self._pipe.send((run.recipe, pruner and pruner.metric))
            for message in self._messages(process):
                match message:
                    case "evaluated", step, value if pruner:
                        self._pipe.send(pruner.prunes(step, value))
                    case "ended", error, retires:
                        if retires:
                            self.close()
                        return error
        self.close()
        if (status := process.returncode) < 0:
            return f"Its worker was killed by {signal.Signals(-status).name}."
        return f"Its worker exited with status {status}."

    def close(self) -> None:
        """Returns once the process has ended and given its devices back."""
        if process := self._process:
            self._process = None
            self._pipe.close()
            self._children.wait_until(lambda: process.poll() is not None)

    def _start(self, run: Run) -> subprocess.Popen[bytes]:
        self._env, self._children = run.env, Children(self._signals)
        self._pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", "kauldron_lite.cli._worker", str(theirs.fileno())]
        command += ["--compat"] * ("--compat" in run.train) + ["--quiet"] * self._quiet
        with theirs:
            return self._children.start(command, run.env | self._share, pass_fds=[theirs.fileno()])

    def _messages(self, process: subprocess.Popen[bytes]) -> Iterator[Any]:
        while True:  # A process that it has forked would keep the pipe open after its death.
            self._children.wait_until(
                lambda: self._pipe.poll() or process.poll() is not None, pause=self._pipe.poll
            )
            if not self._pipe.poll():
                return
            yield self._pipe.recv()


def serve(pipe: multiprocessing.connection.Connection, resolve: Resolve, *, quiet: bool) -> None:
    """Trains the points that come through `pipe`, until it closes.

    It retires after a point that may have left something behind: one that has changed a setting
    of JAX, or has failed in any way but by diverging.
    """
    settings: dict[str, Any] = {}

    def make(recipe: Recipe) -> Trainer:
        file = ConfigFile(recipe.cfg)  # Afresh, so that its globals are too.
        settings.update(settings or jax.config.values)
        return resolve(file, recipe.point, recipe.texts)

    def prunes(step: int, value: float) -> bool:
        try:
            pipe.send(("evaluated", step, value))
            return pipe.recv()
        except (EOFError, ConnectionError):  # The launcher is gone. This has the point saved.
            raise KeyboardInterrupt from None

    def report(error: str | None, *, retires: bool) -> None:
        sys.stdout.flush()
        with contextlib.suppress(ConnectionError):
            pipe.send(("ended", error, retires))

    with training_in_turn(quiet=quiet) as train:
        for recipe, metric in _requests(pipe):
            try:
                point = json.loads(recipe.point) | recipe.texts
                train(functools.partial(make, recipe), point, metric and Pruner(metric, prunes))
                error = None
            except NonFiniteError as diverged:
                error = describe(diverged)
            except Exception as other:
                report(describe(other), retires=True)
                raise
            report(error, retires=not settings.items() <= jax.config.values.items())


def _requests(pipe: multiprocessing.connection.Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            yield pipe.recv()
