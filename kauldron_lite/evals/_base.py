"""What every evaluator has, and the evaluator that is just a function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from kauldron_lite._errors import UserError, located, require_folder_name, require_kind
from kauldron_lite._inherit import Inheriting, adapt_field, inherit, is_filled
from kauldron_lite._triggers import EveryNEpochs, Trigger
from kauldron_lite.evals._strategies import RunStrategy, Standalone
from kauldron_lite.optim import has_eval_weights, with_eval_weights
from kauldron_lite.state import AuxiliariesState, TrainState, as_number, by_tag
from kauldron_lite.writers import WriterBase

_TAKEN_NAMES = ("train", "checkpoints", "profile", "snapshots")


def _on_eval_weights(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(evaluate)
    def wrapped(self: Any, state: TrainState, *args: Any, **kwargs: Any) -> Any:
        return evaluate(self, with_eval_weights(state), *args, **kwargs)

    wrapped.picks_weights = True  # type: ignore[attr-defined]
    return wrapped


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EvaluatorBase(Inheriting):
    """Base of the evaluators. A subclass declares its fields and defines `evaluate`.

    Attributes:
        name: Its key in `Trainer.evals`, and its folder in the workdir.
        run: When it runs, such as `kd.evals.EveryNSteps(100)`.
        writer: Where it logs, under `name`.
        base_cfg: The trainer.
        discard_opt: Promises that it needs no optimizer state, so an evaluation job reads none.
    """

    name: str = "eval"
    run: Trigger
    writer: WriterBase = inherit("writer")
    base_cfg: Any = dataclasses.field(default=inherit(""), repr=False)
    discard_opt: bool = False

    def __init_subclass__(cls) -> None:
        # As in Kauldron, a subclass is a dataclass whether or not it is decorated as one. So that
        # a decorator can still follow, put back what it reads and remove what it would refuse.
        fields = {key: x for key, x in vars(cls).items() if isinstance(x, dataclasses.Field)}
        if "__init__" not in vars(cls):
            dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
            del cls.__setattr__, cls.__delattr__
            for key, field in fields.items():
                setattr(cls, key, field)
        if cls.evaluate is not EvaluatorBase.evaluate and not hasattr(
            cls.evaluate, "picks_weights"
        ):
            cls.evaluate = _on_eval_weights(cls.evaluate)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        require_folder_name("an evaluator", self.name)
        if self.name.lower() in _TAKEN_NAMES or self.name.endswith((".json", ".txt", ".lock")):
            raise UserError(f"{self.name!r} cannot name an evaluator: the workdir uses that name.")
        require_kind("`run`", self.run, Trigger, "like kd.evals.EveryNSteps(100)")
        # The loop asks `run` ahead of time, so these two overrides would be ignored.
        has_rule = hasattr(self.run, "should_eval_in_train") and not isinstance(
            self.run, RunStrategy
        )
        if has_rule or type(self).maybe_eval is not EvaluatorBase.maybe_eval:
            raise UserError("To choose the steps, subclass kd.evals.RunStrategy and set `run`.")
        if is_filled(self.writer) and self.writer.collection != self.name:
            adapt_field(self, "writer", dataclasses.replace(self.writer, collection=self.name))

    def evaluate(self, state: TrainState, step: int) -> Any:
        """Evaluates a state and logs the results.

        Args:
            state: The state. If the optimizer prescribes other weights for evaluation, it has
                those. The next update reuses its memory, so copy what you want to keep.
            step: The step to log under.

        Returns:
            The results, as a `kd.train.AuxiliariesState` or a dict by tag. The console, the
            callbacks and `best_metric_path` read them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(state, step).")

    def maybe_eval(self, *, step: int, state: TrainState) -> Any:
        """Calls `evaluate` if `run` fires at this step, and otherwise returns None.

        Args:
            step: The number of updates made.
            state: The state to evaluate.
        """
        return self.evaluate(state, step) if self.run.fires_at(step) else None

    def _check(self, state_specs: TrainState) -> list[str]:
        """Refuses what would fail later. Returns the tags, or with "" says that any may come."""
        return [""]

    def _needs_optimizer(self, state_specs: TrainState) -> bool:
        return not self.discard_opt


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FunctionEvaluator(EvaluatorBase):
    """Logs the numbers that a function of the state returns, under `metrics/`.

    Attributes:
        fn: Takes a `kd.train.TrainState`, and returns a dict of numbers.
    """

    fn: Callable[[TrainState], Mapping[str, Any]]

    def evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        values = self.fn(state)
        if not isinstance(values, Mapping):
            raise UserError(f"The function must return a dict of numbers, not {values!r}.")
        scalars = {tag: as_number(tag, x) for tag, x in by_tag("metrics", values).items()}
        self.writer.write_values(step, scalars)
        return scalars

    def _check(self, state_specs: TrainState) -> list[str]:
        return ["metrics"]


def as_evaluator(name: str, value: Any) -> EvaluatorBase:
    """An entry of `Trainer.evals` under its key. A plain function runs after each epoch."""
    if not isinstance(value, EvaluatorBase):
        if not callable(value) or isinstance(value, type):
            raise UserError(f"This must be a kd.evals.Evaluator(...) or a function, not {value!r}.")
        return FunctionEvaluator(name=name, run=EveryNEpochs(1), fn=value)
    return value if value.name == name else value.replace(name=name)


def inline(evaluators: Mapping[str, EvaluatorBase]) -> dict[str, EvaluatorBase]:
    """Those that run inside training."""
    return {name: x for name, x in evaluators.items() if not isinstance(x.run, Standalone)}


def check_evaluators(
    evaluators: Mapping[str, EvaluatorBase], state_specs: TrainState
) -> dict[str, list[str]]:
    """Traces each by shape, and returns its tags. "" stands for any."""
    tags = {}
    for name, evaluator in evaluators.items():
        with located(f"evals.{name}"):
            tags[name] = evaluator._check(state_specs)
    return tags


def need_optimizer(evaluators: Mapping[str, EvaluatorBase], state_specs: TrainState) -> bool:
    """Whether any of them may read the optimizer's state."""
    is_read = any(evaluator._needs_optimizer(state_specs) for evaluator in evaluators.values())
    return is_read or has_eval_weights(state_specs.opt_state)


def scalars_of(result: Any) -> dict[str, float]:
    """The numbers in whatever `evaluate` returned, by tag."""
    if isinstance(result, AuxiliariesState):
        return result.scalars()
    if not isinstance(result, Mapping):
        return {}
    values = by_tag("", result).items()
    return {
        tag[1:]: as_number(tag[1:], x)
        for tag, x in values
        if jnp.isscalar(x) and not isinstance(x, str)
    }
