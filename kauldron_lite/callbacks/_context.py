"""What a callback is told, and what it may ask for."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import psutil
from etils import epath

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_count, suggest
from kauldron_lite.callbacks._recovery import Rewind
from kauldron_lite.state import TrainState


class Request(enum.Flag):
    """What is asked of the loop. All processes vote, and serve what any has asked for."""

    NONE = 0
    STOP = enum.auto()
    SAVE = enum.auto()
    EVALUATE = enum.auto()
    PAUSE = enum.auto()  # Ends this launch, and leaves the run unfinished.
    REWIND = enum.auto()


class Controls(Protocol):
    """The side of the loop that callbacks act on."""

    def peek_state(self) -> TrainState: ...
    def snapshot(self) -> TrainState: ...
    def replace_state(self, state: TrainState) -> None: ...
    def log(self, step: int, values: Mapping[str, Any]) -> dict[str, float]: ...
    def request(self, what: Request, reason: str | None = None) -> None: ...
    def request_rewind(self, step: int | None, skip_batches: int) -> None: ...
    def speaking(self, name: str) -> contextlib.AbstractContextManager[None]: ...
    def train_seconds(self) -> float: ...
    def train_flops(self) -> int: ...


class Metrics(Mapping[str, float]):
    """Numbers named `<train or eval name>/<tag>`. A tag alone will do where only one has it.

    >>> Metrics({"train/losses/total": 0.5})["losses/total"]
    0.5
    """

    def __init__(self, values: dict[str, float]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> float:
        if name in self._values:
            return self._values[name]
        matches = [value for key, value in self._values.items() if key.partition("/")[2] == name]
        if len(matches) != 1:
            raise kontext.MissingPathError(f"There is no metric {name!r}. {suggest(name, self)}")
        return matches[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


@dataclasses.dataclass
class Event:
    """What lies behind a `StepContext`. The loop takes `controls` away when the event is over."""

    controls: Controls | None
    has_state: bool = True
    batch: Callable[[], Any] = lambda: None
    values: Mapping[str, Any] | None = None  # By the keys in `needs`.
    needs: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StepContext:
    """The argument of every event: the run's current values, and methods that act on the run.

    A value that does not apply to the event is None. Requests act at this step, in every process.

    Attributes:
        step: The number of updates made. In `on_step_begin`, the step about to be made.
        epoch: The epoch of that update, from 0. In `on_epoch_begin`, the one that begins.
        batch_number: The batch's index in its epoch or evaluation, from 0.
        is_training: False during an evaluation.
        is_primary: Whether this process is the one that should write files.
        workdir: The run's folder.
        config: The `kd.train.Trainer`.
        model: The Flax module.
        optimizer: The Optax transformation.
        loss: The total loss of the batch. In `on_epoch_end`, its mean over the epoch.
        grad_norm: The norm of the gradients before clipping. Frozen weights are left out.
        lr: The learning rate that was applied. It is known if the optimizer uses
            `optax.inject_hyperparams`, or if `Trainer.schedules` has it as `learning_rate` or `lr`.
            It is None for a skipped update.
        tokens_seen: The tokens of all updates so far, if `Trainer.tokens` is set.
        memory_mb: The memory in use on a device, or on the CPU by this process, in MiB.
        metrics: The results of the step, evaluation, epoch or run, by names such as
            `train/losses/total` and `eval/metrics/accuracy`. The first part can be left out where
            the rest is unique.
        path: The checkpoint's folder, in `on_checkpoint_save`.
        history: The run's `kd.callbacks.History`, if it has one.
        reason: Why the run ended, in `on_train_end`: "finished", "stopped", "interrupted" or
            "error".
        rewinds: Every rewind of the run so far, with its `from_step`, `step`, `skip_batches` and
            `reason`. Unlike a callback's own state, a rewind does not reset these.
    """

    step: int
    epoch: int | None = None
    batch_number: int | None = None
    is_training: bool = True
    is_primary: bool = True
    workdir: epath.Path | None = None
    config: Any = dataclasses.field(default=None, repr=False)
    model: Any = dataclasses.field(default=None, repr=False)
    optimizer: Any = dataclasses.field(default=None, repr=False)
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    tokens_seen: int | None = None
    memory_mb: float | None = None
    metrics: Metrics | None = None
    path: epath.Path | None = None
    history: Any = dataclasses.field(default=None, repr=False)
    reason: str | None = None
    rewinds: tuple[Rewind, ...] = ()
    _event: Event = dataclasses.field(repr=False)

    @functools.cached_property
    def state(self) -> TrainState | None:
        """The current state, as a copy that you may keep. Read it during the event."""
        return self._controls("state").snapshot() if self._event.has_state else None

    @functools.cached_property
    def batch(self) -> Any:
        """The batch of this step or evaluation, on the device."""
        return self._event.batch()

    def get(self, key: str) -> Any:
        """A value of the step, such as a gradient or a prediction.

        Args:
            key: A key into the step's `kd.train.Context`, at or below one in the callback's
                `needs`.
        """
        known = {"batch": lambda: self.batch}
        for need in self._event.needs:
            known[need] = functools.partial((self._event.values or {}).get, need)
        parts = kontext.Path.from_str(key).parts
        for need, read in known.items():
            start = kontext.Path.from_str(need).parts
            if parts[: len(start)] == start:
                value, root = read(), need if need.isidentifier() else f"({need})"
                path = (root, *parts[len(start) :])
                return None if value is None else kontext.get_by_path({root: value}, path)
        raise UserError(f"To get {key!r}, list it or {parts[0]!r} in the callback's `needs`.")

    def log(self, values: Mapping[str, Any]) -> None:
        """Logs values with this step's train metrics. In a step event, the step is then logged.

        Args:
            values: Numbers, images, histograms or texts, by tag.
        """
        numbers = self._controls("log").log(self.step, values)
        if self.metrics is not None:
            self.metrics._values.update(numbers)

    def request_stop(self, reason: str | None = None) -> None:
        """Saves and ends training after this step's events.

        To stay stopped when the run is started again, ask again in `on_train_begin`.

        Args:
            reason: Printed with the stop.
        """
        self._controls("request_stop").request(Request.STOP, reason)

    def request_save(self) -> None:
        """Saves a checkpoint after this step's other events."""
        self._controls("request_save").request(Request.SAVE)

    def request_eval(self) -> None:
        """Runs, at this step, every evaluator that runs inside training."""
        self._controls("request_eval").request(Request.EVALUATE)

    def request_rewind(self, step: int | None = None, skip_batches: int = 0) -> None:
        """Rewinds to a checkpoint, with every callback's state and the logs, and continues.

        Args:
            step: The checkpoint to rewind to. None takes the latest.
            skip_batches: How many batches to skip from there. With 0, the run repeats itself.
        """
        require_count("The step to rewind to", 0 if step is None else step, least=0)
        require_count("skip_batches", skip_batches, least=0)
        self._controls("request_rewind").request_rewind(step, skip_batches)

    def replace_state(self, state: TrainState) -> None:
        """Continues training from another state. Every process must call it.

        Args:
            state: A state with the same step, structure, shapes and types.
        """
        controls = self._controls("replace_state")
        if not self._event.has_state:
            raise UserError("This event has no state to replace.")
        controls.replace_state(state)
        vars(self).pop("state", None)

    def _controls(self, name: str) -> Controls:
        if self._event.controls is None:
            raise UserError(
                f"The event of step {self.step} is over and training has moved on. "
                f"Use `ctx.{name}` during the event; what you read then, you can keep."
            )
        return self._event.controls


def peek_state(ctx: StepContext) -> TrainState:
    """The state without the copy that `ctx.state` costs. It must not outlive the event."""
    return ctx._controls("state").peek_state()


def memory_in_use(device: jax.Device) -> float | None:
    """MiB in use on `device`, if it says. The CPU's memory is that of the process."""
    if device.platform == "cpu":
        return psutil.Process().memory_info().rss / 2**20
    used = (device.memory_stats() or {}).get("bytes_in_use")
    return None if used is None else used / 2**20
