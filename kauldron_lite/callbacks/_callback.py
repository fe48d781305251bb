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
    """Base of the callbacks. Override the events that you need; the others cost nothing.

    Attributes:
        when: The steps that get `on_step_begin` and `on_step_end`. The default, every step, is the
            slowest.
        needs: Keys of the step's `kd.train.Context`, such as "grads", that `ctx.get` may read.

    Examples:
        >>> class StopWhenLow(Callback):
        ...     when = EveryNSteps(100)
        ...
        ...     def on_step_end(self, ctx):
        ...         if ctx.loss < 0.01:
        ...             ctx.request_stop("the loss is low enough")
    """

    when: Trigger = EveryNSteps(1)
    needs: Sequence[str] = ()

    def on_train_begin(self, ctx: StepContext) -> None:
        """Called at the start of each `train()`, after any checkpoint has been restored.

        Args:
            ctx: The step that training starts from.
        """

    def on_epoch_begin(self, ctx: StepContext) -> None:
        """Called before the first update of an epoch.

        Args:
            ctx: Its `epoch` is the one that begins.
        """

    def on_step_begin(self, ctx: StepContext) -> None:
        """Called before the update that makes `ctx.step`, at the steps of `when`.

        Args:
            ctx: Also has `batch`.
        """

    def on_backward(self, backward: Backward, context: Context) -> tuple[Any, Context]:
        """Changes how the gradients are taken. It is traced into the step, so it must be pure.

        Args:
            backward: Takes a context. Returns the whole batch's gradients, accumulated and
                unscaled, and the context of the forward pass.
            context: The step's `kd.train.Context` before the forward pass.

        Returns:
            The gradients and a context, as `backward(context)` does.
        """
        return backward(context)

    def on_step_end(self, ctx: StepContext) -> None:
        """Called after the update and before it is logged, at the steps of `when`.

        Args:
            ctx: Also has `batch`, `loss`, `grad_norm`, `lr`, `metrics` and `get`.
        """

    def on_eval_batch(self, ctx: StepContext) -> None:
        """Called after each batch of a `kd.evals.Evaluator`.

        Args:
            ctx: Also has `batch`, `loss`, `metrics` and `get`.
        """

    def on_eval_end(self, ctx: StepContext) -> None:
        """Called after the evaluators of a step have run.

        Args:
            ctx: Also has their `metrics`.
        """

    def on_epoch_end(self, ctx: StepContext) -> None:
        """Called after the last step of an epoch and its evaluation.

        Args:
            ctx: Also has `metrics`, and the epoch's mean as `loss`.
        """

    def on_checkpoint_save(self, ctx: StepContext) -> None:
        """Called once the checkpoint of `ctx.step` is safely on disk, and before any later event.

        Args:
            ctx: Also has `path`, but no `state`.
        """

    def on_train_end(self, ctx: StepContext) -> None:
        """Called at the end of each `train()`, also after an error.

        Args:
            ctx: Also has `reason` and `metrics`.
        """

    def state_dict(self) -> dict[str, Any]:
        """The progress to save with each checkpoint, under the callback's name.

        It may hold numbers, text, bytes, arrays, and dicts, lists, tuples and sets of them.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the progress on a resume or a rewind.

        Args:
            state: What `state_dict` returned.
        """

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
