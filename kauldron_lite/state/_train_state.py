"""The state that a run threads through its steps, and transforms of its first value."""

import abc
import dataclasses
import functools
from typing import Any, Self

import jax

from kauldron_lite._types import Params, PyTree
from kauldron_lite.state import _display


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LossScale:
    """Dynamic loss scaling for float16.

    Attributes:
        scale: What the loss is multiplied by before the backward pass.
        good_steps: Updates since the scale last changed.
        overflows: Updates that were skipped because a gradient overflowed.
    """

    scale: jax.Array
    good_steps: jax.Array
    overflows: jax.Array


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["step", "params", "collections", "opt_state", "loss_scale"],
    meta_fields=[],
    drop_fields=["_progress", "_has_other_params"],
)
@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainState:
    """Everything that an update changes.

    Attributes:
        step: How many updates have been made.
        params: The model's weights.
        collections: The model's other variables, such as `batch_stats`.
        opt_state: The optimizer's state, or None where it was left out.
        loss_scale: The dynamic loss scaling of float16, whose factor is `scale`. Otherwise None.
    """

    step: Any
    params: Params
    collections: PyTree
    opt_state: PyTree
    loss_scale: LossScale | None = None
    # The rest of the run's snapshot, for `train(state=...)`. It is no part of the pytree.
    _progress: Any = dataclasses.field(default=None, repr=False, compare=False)
    _has_other_params: bool = dataclasses.field(default=False, repr=False, compare=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: The new values, by field.
        """
        if "params" in changes or "opt_state" in changes:
            changes["_has_other_params"] = "opt_state" not in changes
        return dataclasses.replace(self, **changes)

    def _repr_html_(self) -> str:
        return _display.as_html(self)

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(_display.as_text(self))  # Also inside the pair that `train()` returns.


def with_progress(state: TrainState, progress: Any) -> TrainState:
    """`state`, carrying the loop's progress."""
    return state.replace(_progress=progress)


def progress_of(state: TrainState) -> Any:
    """What `with_progress` was given, or None."""
    return state._progress


def has_other_params(state: TrainState) -> bool:
    """Whether its weights were put in place of those that its optimizer was training."""
    return state._has_other_params


class InitTransform(abc.ABC):
    """Changes the state of a new run, for instance to load weights. A resume skips it.

    Examples:
        >>> class HalveWeights(InitTransform):
        ...     def transform(self, state):
        ...         return state.replace(params=jax.tree.map(lambda x: x / 2, state.params))
        >>> state = TrainState(step=0, params={"w": 3.0}, collections={}, opt_state=None)
        >>> HalveWeights().transform(state).params
        {'w': 1.5}
    """

    @abc.abstractmethod
    def transform(self, state: TrainState) -> TrainState:
        """Returns the changed state, before the optimizer is initialised.

        Args:
            state: The new run's state, whose `opt_state` is still None. As an evaluator's
                `init_transform`, it gets the state that is to be evaluated.
        """

    def transform_after_optimizer(self, state: TrainState) -> TrainState:
        """Returns the changed state, after the optimizer is initialised. By default it is as given.

        Args:
            state: What `transform` returned, with its `opt_state`.
        """
        return state


@dataclasses.dataclass(frozen=True)
class NoopTransform(InitTransform):
    """Leaves the state as it is."""

    def transform(self, state: TrainState) -> TrainState:
        return state
