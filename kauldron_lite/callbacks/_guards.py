"""Callbacks that decide whether training goes on."""

import dataclasses
import logging
import math
from typing import Any, Literal

from kauldron_lite._errors import UserError, require_choice, require_count, require_positive
from kauldron_lite._triggers import AnyOf, EveryNSeconds, EveryNSteps
from kauldron_lite.callbacks._callback import Callback, RunInfo
from kauldron_lite.callbacks._context import Request, StepContext
from kauldron_lite.step import NonFiniteError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True, eq=False)
class EarlyStopping(Callback):
    """Stops once `metric` has failed to improve `patience` times in a row.

    Attributes:
        metric: A full name, such as "eval/losses/total". A train metric is read every
            `log_metrics_every` steps.
        mode: Whether lower ("min") or higher ("max") is better.
        patience: How many readings in a row may fail to improve.
        min_delta: By how much a reading must beat the best one to count as better.
        readings: Each `(step, value)` so far. A relaunch judges them by its own settings.
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    patience: int = 3
    min_delta: float = 0.0
    readings: list[tuple[int, float]] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        require_count("EarlyStopping.patience", self.patience)
        require_choice("EarlyStopping.mode", self.mode, ("min", "max"))
        if not self.min_delta >= 0:
            raise UserError(f"EarlyStopping.min_delta must be 0 or more, not {self.min_delta!r}.")

    def _prepare(self, info: RunInfo) -> None:
        info.require_metric(self.metric)
        is_train = self.metric.startswith("train/")
        self.when = EveryNSteps(info.log_metrics_every) if is_train else AnyOf()

    def on_train_begin(self, ctx: StepContext) -> None:
        self.readings = [(s, value) for s, value in self.readings if ctx.step and s <= ctx.step]
        self._judge(ctx)

    def on_eval_end(self, ctx: StepContext) -> None:
        source = self.metric.partition("/")[0]
        if source != "train" and any(name.startswith(f"{source}/") for name in ctx.metrics or ()):
            self.on_step_end(ctx)

    def on_step_end(self, ctx: StepContext) -> None:
        assert ctx.metrics is not None
        self.readings.append((ctx.step, ctx.metrics[self.metric]))
        self._judge(ctx)

    def _judge(self, ctx: StepContext) -> None:
        sign = 1 if self.mode == "min" else -1
        best, waited = math.inf, 0
        for _, value in self.readings:
            is_better = sign * value < best - self.min_delta
            best, waited = (sign * value, 0) if is_better else (best, waited + 1)
        if waited >= self.patience:
            ctx.request_stop(
                f"{self.metric} has not improved on {sign * best:.4g} in {waited} tries"
            )

    def state_dict(self) -> dict[str, Any]:
        return {self.metric: self.readings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.readings = list(state.get(self.metric, ()))


@dataclasses.dataclass(kw_only=True, eq=False)
class NanGuard(Callback):
    """Skips an update whose loss or gradient is not finite, where the default is an error.

    Attributes:
        max_skips: How many updates of the whole run may be skipped. One more is the error.
        skipped: For each skipped step, what went wrong in it.
    """

    max_skips: int = 10
    skipped: dict[int, str] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        require_count("NanGuard.max_skips", self.max_skips, least=0)

    def on_train_begin(self, ctx: StepContext) -> None:
        self.skipped = {step: why for step, why in self.skipped.items() if step <= ctx.step}

    def _on_non_finite(self, step: int, problem: str) -> None:
        if len(self.skipped) >= self.max_skips:
            limit = f"NanGuard has already skipped {len(self.skipped)} updates, which is its limit."
            raise NonFiniteError(f"{problem} {limit}", step)
        self.skipped[step] = problem
        _log.warning("%s Skipping it (%d of %d).", problem, len(self.skipped), self.max_skips)

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = dict(state["skipped"])


@dataclasses.dataclass(eq=False)
class TimeLimit(Callback):
    """Saves and ends each launch soon after `seconds`. The run stays unfinished, as after SIGTERM.

    The time counts from the call of `train()`, which then returns. Leave room for three steps,
    an evaluation that is due, and the save.
    """

    seconds: float

    def __post_init__(self) -> None:
        require_positive("TimeLimit.seconds", self.seconds)

    def _prepare(self, info: RunInfo) -> None:
        self.when = EveryNSeconds(self.seconds)

    def on_step_end(self, ctx: StepContext) -> None:
        reason = f"its limit of {self.seconds:g} seconds"
        ctx._controls("request_stop").request(Request.PAUSE, reason)
