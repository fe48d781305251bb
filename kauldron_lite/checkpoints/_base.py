"""The interface of a checkpointer."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from etils import epath

from kauldron_lite._errors import UserError
from kauldron_lite._inherit import Inheriting
from kauldron_lite._triggers import AnyOf, Trigger
from kauldron_lite.checkpoints._errors import FrozenWeightsError, MissingCheckpointError

_State = TypeVar("_State")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BaseCheckpointer(Inheriting):
    """The methods of every checkpointer. This base class stores nothing.

    Use one in a `with` block to wait for its last save. With several processes, all must call the
    same methods in the same order.
    """

    @property
    def when(self) -> Trigger:
        """The steps to save at."""
        return AnyOf()

    @property
    def all_steps(self) -> list[int]:
        """The steps of the complete checkpoints in order, listed on each access."""
        return []

    @property
    def latest_step(self) -> int | None:
        """The last of `all_steps`."""
        return max(self.all_steps, default=None)

    @property
    def best_step(self) -> int | None:
        """The step of the checkpoint with the best metric, if one is ranked."""
        return None

    def should_save(self, step: int) -> bool:
        """Whether the interval or `save_on_steps` asks for a save.

        Args:
            step: The number of updates made.
        """
        return self.when.fires_at(step)

    def _is_overdue(self, seconds: float) -> bool:
        return False

    def maybe_save(self, state: Any, *, step: int, **options: Any) -> bool:
        """Saves if `should_save(step)`, and returns whether it did.

        Args:
            state: What to save.
            step: The number of updates made.
            **options: The other arguments of `save`.
        """
        return self.should_save(step) and self.save(state, step=step, **options)

    def save(
        self,
        state: Any,
        *,
        step: int,
        force: bool = False,
        metrics: Mapping[str, float] | None = None,
        progress: Any = None,
    ) -> bool:
        """Waits for the last save, starts this one in the background, and returns whether it did.

        Args:
            state: A `kd.train.TrainState`, or any pytree of arrays and numbers. Its buffers may be
                donated once this returns.
            step: The checkpoint's step.
            force: Replaces a step that exists, which is otherwise an error.
            metrics: What to rank checkpoints by, with names like `eval/losses/total`.
            progress: Any JSON value, for `read_progress`.
        """
        return False

    def poll(self) -> list[int]:
        """The steps whose saves have finished since the last call. It raises if one has failed."""
        return []

    def wait_until_finished(self) -> None:
        """Waits until the last save is safely on disk, and raises if it failed."""

    def restore(
        self, state: _State, *, step: int = -1, noop_if_missing: bool = False, donate: bool = True
    ) -> _State:
        """Verifies and reads a checkpoint. It changes no file, so it is safe beside a trainer.

        Args:
            state: Arrays or `jax.ShapeDtypeStruct`s. The result has their shardings, whatever
                devices wrote the checkpoint. If `state.opt_state` is None, that is not read.
            step: The checkpoint to read; -1 is the latest.
            noop_if_missing: Returns `state` if the run never had a checkpoint.
            donate: Frees the arrays of `state` first.
        """
        return state

    def resume(self, state_spec: _State) -> tuple[_State, Any] | None:
        """The state and progress of the newest valid checkpoint, or None for a new run.

        Only the process that writes to the workdir may call it: it removes unfinished saves, and
        renames damaged ones.

        Args:
            state_spec: The shapes, types and shardings of the state, such as `trainer.state_specs`.
        """
        return None

    def read_progress(self, step: int = -1) -> Any:
        """The `progress` that was saved with a checkpoint. Tuples come back as lists.

        Args:
            step: The checkpoint to read; -1 is the latest.
        """
        raise MissingCheckpointError(f"{type(self).__name__} has no checkpoints.")

    def path(self, step: int) -> epath.Path | None:
        """The folder of a checkpoint, or None if nothing is stored.

        Args:
            step: The checkpoint's step.
        """
        return None

    def _check_metric_names(self, names: Iterable[str]) -> None:
        pass

    def _note_start(self, state: Any, is_new: bool) -> None:
        pass

    def _rebuild_frozen(self, state: Any) -> None:
        pass

    def _keep(self, *, way_back_to: int | None, everything: bool) -> None:
        pass

    def _metrics_at(self, step: int) -> dict[str, float]:
        return {}

    def reload(self) -> None:
        """Does nothing: no listing is cached."""

    def close(self) -> None:
        """Waits for the last save. The checkpointer stays usable."""
        self.wait_until_finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class NoopCheckpointer(BaseCheckpointer):
    """Saves nothing."""


def is_overdue(checkpointer: BaseCheckpointer, seconds: float) -> bool:
    """Whether to save at the next chance, `seconds` after the last save."""
    return checkpointer._is_overdue(seconds)


def note_start(checkpointer: BaseCheckpointer, state: Any, *, is_new: bool) -> None:
    """Shows the state that a launch starts from, so that frozen weights can be told later."""
    checkpointer._note_start(state, is_new)


def keep(checkpointer: BaseCheckpointer, *, way_back_to: int | None, everything: bool) -> None:
    """Spares from rotation the checkpoints on both sides of step `way_back_to`, or `everything`."""
    checkpointer._keep(way_back_to=way_back_to, everything=everything)


def metrics_at(checkpointer: BaseCheckpointer, step: int) -> dict[str, float]:
    """The metrics that were saved with a step, if it can be read."""
    return checkpointer._metrics_at(step)


def resume(
    checkpointer: BaseCheckpointer, state_spec: _State, init_state: Callable[[], _State]
) -> tuple[_State, Any] | None:
    """`checkpointer.resume`, with lost frozen weights taken from a new run's state."""
    return with_frozen_weights(lambda: checkpointer.resume(state_spec), checkpointer, init_state)


def with_frozen_weights(
    read: Callable[[], _Result], checkpointer: BaseCheckpointer, get_state: Callable[[], Any]
) -> _Result:
    """Calls `read`. If frozen weights are lost, it takes them from a state and calls it again."""
    try:
        return read()
    except FrozenWeightsError as loss:
        try:
            checkpointer._rebuild_frozen(get_state())
        except UserError as error:
            raise FrozenWeightsError(
                f"{loss}\nRebuilding it has failed, and no checkpoint was changed. It takes the "
                f"seed, weights and precision that the run began with. {error}"
            ) from error
    return read()


def require_ranking_metric(checkpointer: BaseCheckpointer, names: Iterable[str]) -> None:
    """Raises if the best checkpoint is chosen by a metric that is not among `names`."""
    checkpointer._check_metric_names(names)
