"""The saves of a launch, of which one may be in flight."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
from etils import epath

from kauldron_lite._memory import release_free_memory
from kauldron_lite.checkpoints import BaseCheckpointer, is_overdue, keep, metrics_at, note_start
from kauldron_lite.loop._clock import Clock
from kauldron_lite.loop._snapshot import Progress, Snapshot
from kauldron_lite.state import TrainState
from kauldron_lite.step import NonFiniteError, non_finite_keys, size_of

_LARGE_BYTES = 2**28


class Saved(NamedTuple):
    """What `on_checkpoint_save` tells."""

    step: int
    path: epath.Path | None
    tokens_seen: int | None


class Saver:
    """Starts saves, and tells when they are durable.

    Attributes:
        step: The last step that was saved or restored.
    """

    def __init__(self, checkpointer: BaseCheckpointer, clock: Clock) -> None:
        self._checkpointer, self._clock = checkpointer, clock
        self._in_flight: Saved | None = None

    def reset(self, snapshot: Snapshot) -> None:
        """Goes on from `snapshot`."""
        self.step = snapshot.progress.step if snapshot.is_saved else None
        self._saved_at, self._in_flight = self._clock.elapsed, None
        note_start(self._checkpointer, snapshot.state, is_new=snapshot.is_initial or self.step == 0)
        # Some states start with an infinity on purpose, such as the best loss so far.
        self._never_finite = set(non_finite_keys(snapshot.state))

    @property
    def is_overdue(self) -> bool:
        """Whether the checkpointer's clock asks for a save."""
        return is_overdue(self._checkpointer, self._clock.elapsed - self._saved_at)

    def save(
        self,
        state: TrainState,
        progress: Progress,
        metrics: Mapping[str, float],
        *,
        way_back_to: int | None = None,
        rotates: bool = True,
    ) -> None:
        """Starts a checkpoint, unless the state is not finite. On return it may be donated.

        Args:
            way_back_to: The last checkpoint up to this step is kept, and the first after it.
            rotates: Whether older checkpoints may be deleted at all.
        """
        step, checkpointer = progress.step, self._checkpointer
        if bad := [key for key in non_finite_keys(state) if key not in self._never_finite]:
            raise NonFiniteError(
                f"At step {step} `{bad[0]}` is not finite, although every loss and gradient "
                "was. This state has not been saved.",
                step,
            )
        is_repeat = step == self.step
        progress.saved_steps += () if is_repeat else (step,)
        if is_repeat:  # They may have been computed in an earlier launch.
            metrics = {**metrics_at(checkpointer, step), **metrics}
        keep(checkpointer, way_back_to=way_back_to, everything=not rotates)
        if checkpointer.save(
            state, step=step, force=is_repeat, metrics=metrics, progress=progress.to_json()
        ):
            self._in_flight = Saved(step, checkpointer.path(step), progress.tokens_seen)
        self.step, self._saved_at = step, self._clock.elapsed
        if _is_large_on_cpu(state):
            checkpointer.wait_until_finished()
            release_free_memory()

    def poll(self, *, wait: bool) -> Saved | None:
        """The save that has become durable since the last call. It raises if that has failed."""
        if (saved := self._in_flight) and wait:
            with self._clock.on("saving"):
                self._checkpointer.wait_until_finished()
        if saved and saved.step in self._checkpointer.poll():
            self._in_flight = None
            return saved
        return None


def _is_large_on_cpu(state: TrainState) -> bool:
    """A save borrows a CPU's arrays, so an update beside it would need a second state."""
    return jax.default_backend() == "cpu" and size_of(state) >= _LARGE_BYTES
