"""The base class of callbacks."""

import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any

from etils import epath

from kauldron_lite._errors import UserError, suggest
from kauldron_lite._timeline import Timeline
from kauldron_lite._triggers import EveryNSteps, Trigger
from kauldron_lite._types import Batch
from kauldron_lite.callbacks._context import StepContext
from kauldron_lite.state import Context, TrainState
from kauldron_lite.step import Backward, TrainStep


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What is known of a run before it starts, for built-in callbacks to check and keep.

    `metric_names` are full names, or the folders of names that only running will tell.
    """

    trainstep: TrainStep
    state_specs: TrainState
    batch_spec: Batch
    metric_names: Sequence[str]
    timeline: Timeline
    log_metrics_every: int
    workdir: epath.Path | None

    @property
    def steps_per_epoch(self) -> int | None:
        """The batches in one pass over the data, if it says."""
        return self.timeline.steps_per_epoch

    def require_metric(self, name: str) -> None:
        """Refuses a name that no loss, metric or evaluator of the run can produce."""
        if not any(f"{name}/".startswith(f"{known.rstrip('/')}/") for known in self.metric_names):
            raise UserError(f"The run has no metric {name!r}. {suggest(name, self.metric_names)}")


class Callback:
    """Override the events that you need. One that nobody overrides costs nothing.

    Attributes:
        when: The steps that get `on_step_begin` and `on_step_end`.
        needs: Keys of the step's `Context`, such as "grads", to make readable by `ctx.get`.
    """

    when: Trigger = EveryNSteps(1)
    needs: Sequence[str] = ()

    def on_train_begin(self, ctx: StepContext) -> None:
        """At each launch, after any checkpoint has been restored."""

    def on_epoch_begin(self, ctx: StepContext) -> None:
        """Before the first update of an epoch."""

    def on_step_begin(self, ctx: StepContext) -> None:
        """Before the update that makes `ctx.step`."""

    def on_backward(self, backward: Backward, context: Context) -> tuple[Any, Context]:
        """Traced into every step. Returns `(grads, context)`, as `backward(context)` does."""
        return backward(context)

    def on_step_end(self, ctx: StepContext) -> None:
        """After the update, and before its row is written."""

    def on_eval_batch(self, ctx: StepContext) -> None:
        """After each batch of an `Evaluator`."""

    def on_eval_end(self, ctx: StepContext) -> None:
        """After the evaluators of a step have run."""

    def on_epoch_end(self, ctx: StepContext) -> None:
        """After the last step of an epoch and its evaluation."""

    def on_checkpoint_save(self, ctx: StepContext) -> None:
        """Once the checkpoint of `ctx.step` is durable, and before any later event."""

    def on_train_end(self, ctx: StepContext) -> None:
        """At the end of each launch, also after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Progress to keep in checkpoints: numbers, text, arrays, and containers of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave, on a resume."""

    def _before_update(self, ctx: StepContext) -> None:
        """After every `on_step_begin`. If the update halts the device, again with its loss."""

    def _prepare(self, info: RunInfo) -> None:
        """Refuses settings that do not fit the run, before it starts."""


EVENTS = tuple(name for name in vars(Callback) if name.startswith("on_"))

# What other trainers call our events.
_FOREIGN_EVENTS = {
    "on_start": "on_train_begin",
    "on_train_start": "on_train_begin",
    "on_epoch_start": "on_epoch_begin",
    "on_batch_start": "on_step_begin",
    "on_batch": "on_step_end",
    "on_batch_end": "on_step_end",
    "on_epoch": "on_epoch_end",
    "on_end": "on_train_end",
}


def overrides(callback: Callback, method: str) -> bool:
    """Whether `callback` has a `method` of its own."""
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)


def require_callback(callback: Any) -> None:
    """Refuses what is no callback, or has a method that looks like an event but is none."""
    if not isinstance(callback, Callback):
        raise UserError(f"This must be an instance of kd.callbacks.Callback, not {callback!r}.")
    methods = (*EVENTS, "state_dict", "load_state_dict")
    for name in set(dir(callback)) - set(methods):
        is_near = not name.startswith("_") and difflib.get_close_matches(name, methods, cutoff=0.9)
        if (name.startswith("on_") or is_near) and callable(getattr(callback, name)):
            hint = suggest(name, methods)
            if name in _FOREIGN_EVENTS:
                hint = f"Did you mean {_FOREIGN_EVENTS[name]!r}?"
            raise UserError(f"{type(callback).__name__}.{name} would never be called. {hint}")
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        raise UserError("Define both state_dict and load_state_dict, or neither.")
    if not isinstance(callback.when, Trigger):
        raise UserError(f"`when` must be like kd.callbacks.EveryNSteps(10), not {callback.when!r}.")
    if isinstance(callback.needs, str):
        raise UserError(f"`needs` must be a tuple of keys, such as ({callback.needs!r},).")
