"""Callbacks that act when a metric has stopped improving."""

import dataclasses
import logging
import math
from typing import Any, Literal

from kauldron_lite._errors import UserError, require_choice, require_count, require_positive
from kauldron_lite._triggers import AnyOf, EveryNSteps
from kauldron_lite.callbacks._callback import Callback, RunInfo
from kauldron_lite.callbacks._context import StepContext
from kauldron_lite.optim import reduce_setting, require_setting

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Tally:
    """What has been counted, so that a long run's readings are not gone through again each time."""

    settings: tuple[str, float]
    readings: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    best: float = math.inf  # Negated if higher is better.
    waited: int = 0


@dataclasses.dataclass(kw_only=True, eq=False)
class _Plateau(Callback):
    metric: str
    mode: Literal["min", "max"] = "min"
    patience: int = 3
    min_delta: float = 0.0
    readings: list[tuple[int, float]] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        name = type(self).__name__
        require_count(f"{name}.patience", self.patience)
        require_choice(f"{name}.mode", self.mode, ("min", "max"))
        if not self.min_delta >= 0:
            raise UserError(f"{name}.min_delta must be 0 or more, not {self.min_delta!r}.")

    def _prepare(self, info: RunInfo) -> None:
        info.require_metric(self.metric)
        is_train = self.metric.startswith("train/")
        self.when = EveryNSteps(info.log_metrics_every) if is_train else AnyOf()

    def on_train_begin(self, ctx: StepContext) -> None:
        self.readings = [(s, value) for s, value in self.readings if ctx.step and s <= ctx.step]

    def on_eval_end(self, ctx: StepContext) -> None:
        source = self.metric.partition("/")[0]
        if source != "train" and any(name.startswith(f"{source}/") for name in ctx.metrics or ()):
            self.on_step_end(ctx)

    def on_step_end(self, ctx: StepContext) -> None:
        assert ctx.metrics is not None
        self.readings.append((ctx.step, ctx.metrics[self.metric]))
        self._judge(ctx)

    def _judge(self, ctx: StepContext) -> None:
        """After each new reading."""

    def _best_and_wait(self) -> tuple[float, int]:
        """The best reading, and how many have followed it."""
        settings, sign = (self.mode, self.min_delta), 1 if self.mode == "min" else -1
        tally = getattr(self, "_tally", None)
        # A subclass may have changed the readings or the settings.
        if not tally or (tally.settings, tally.readings) != (settings, self.readings[:-1]):
            tally = self._tally = _Tally(settings)
        for reading in self.readings[len(tally.readings) :]:
            is_better = (value := sign * reading[1]) < tally.best - self.min_delta
            tally.best, tally.waited = (value, 0) if is_better else (tally.best, tally.waited + 1)
            tally.readings.append(reading)
        return sign * tally.best, tally.waited

    def state_dict(self) -> dict[str, Any]:
        return {self.metric: self.readings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.readings = list(state.get(self.metric, ()))


@dataclasses.dataclass(kw_only=True, eq=False)
class EarlyStopping(_Plateau):
    """Stops training once a metric has failed to improve `patience` times in a row.

    A stopped run stays stopped when it is started again, unless its new settings allow more.

    Attributes:
        metric: A full name, such as "eval/losses/total". A train metric is read every
            `log_metrics_every` steps.
        mode: Whether lower ("min") or higher ("max") is better.
        patience: How many readings in a row may fail to improve.
        min_delta: By how much a reading must beat the best one to count as better.
        readings: Each `(step, value)` so far.

    Examples:
        >>> callbacks = {"stop": EarlyStopping(metric="eval/losses/total", patience=3)}
    """

    def on_train_begin(self, ctx: StepContext) -> None:
        super().on_train_begin(ctx)
        self._judge(ctx)

    def _judge(self, ctx: StepContext) -> None:
        best, waited = self._best_and_wait()
        if waited >= self.patience:
            ctx.request_stop(f"{self.metric} has not improved on {best:.4g} in {waited} tries")


@dataclasses.dataclass(kw_only=True, eq=False)
class ReduceOnPlateau(_Plateau):
    """Lowers the learning rate whenever a metric has failed to improve `patience` more times.

    The optimizer must keep the rate in its state, as under `optax.inject_hyperparams`.

    Attributes:
        metric: A full name, such as "eval/losses/total". A train metric is read every
            `log_metrics_every` steps.
        mode: Whether lower ("min") or higher ("max") is better.
        patience: How many readings in a row may fail to improve.
        min_delta: By how much a reading must beat the best one to count as better.
        factor: What the rate is multiplied by, below 1.
        min_value: The rate is not lowered below this.
        hyperparam: The name under which `optax.inject_hyperparams` keeps the rate.

    Examples:
        >>> import optax
        >>> optimizer = optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)
        >>> callbacks = {"plateau": ReduceOnPlateau(metric="eval/losses/total", factor=0.5)}
    """

    factor: float = 0.1
    min_value: float = 0.0
    hyperparam: str = "learning_rate"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("ReduceOnPlateau.factor", self.factor)
        require_positive("ReduceOnPlateau.min_value", self.min_value, or_zero=True)
        if self.factor >= 1:
            raise UserError(f"ReduceOnPlateau.factor must be below 1, not {self.factor!r}.")

    def _prepare(self, info: RunInfo) -> None:
        super()._prepare(info)
        require_setting(info.state_specs.opt_state, self.hyperparam)

    def _judge(self, ctx: StepContext) -> None:
        best, waited = self._best_and_wait()
        if waited and waited % self.patience == 0 and (state := ctx.state):
            new, news = reduce_setting(
                state.opt_state, self.hyperparam, self.factor, self.min_value
            )
            ctx.replace_state(state.replace(opt_state=new))
            _log.info(
                "%s has not improved on %.4g in %d tries: %s.", self.metric, best, waited, news
            )
