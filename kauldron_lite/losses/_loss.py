"""The base class of losses, and their sum."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext, metrics
from kauldron_lite._errors import UserError, located, suggest
from kauldron_lite.metrics import arrays
from kauldron_lite.state import by_tag


@flax.struct.dataclass
class LossState(metrics.State):
    """A weighted sum and its count. It merges, computes and differentiates under tracing too."""

    value: Any
    count: Any

    @classmethod
    def from_values(
        cls, values: Any, mask: Any = None, weight: Any = 1.0, normalize_by: str = "mask"
    ) -> Self:
        """The state of `weight × values × mask`."""
        total, count = arrays.masked_sum(values, mask)
        if normalize_by == "values":
            count = jnp.asarray(jnp.size(values), jnp.float32)
        return cls(value=total * weight, count=count)

    @classmethod
    def empty(cls) -> Self:
        return cls(value=np.float32(0), count=np.float32(0))

    def merge(self, other: Self) -> Self:
        return type(self)(arrays.add(self.value, other.value), arrays.add(self.count, other.count))

    def compute(self) -> Any:
        return arrays.ratio(self.value, self.count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss(metrics.Metric):
    """The base class of losses: `weight × Σ(values × mask) / count`, in float32 or wider.

    A subclass is a frozen dataclass that adds its `kontext.Key` fields and defines `get_values`. A
    loss is also a `kd.metrics.Metric`, so it can be logged without being trained on.

    Attributes:
        step: The key of the step, for a `weight` that is a schedule.
        mask: The key of a boolean mask or of weights. An all-zero mask gives a loss and a gradient
            of 0.
        weight: Multiplies the loss: a number, or a schedule, which is a function of the step.
        normalize_by: What the sum is divided by: the sum of the "mask", or the number of "values".
            Without a mask the two are the same.

    Examples:
        >>> from kauldron_lite import kd
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class Squared(Loss):
        ...     x: kd.kontext.Key = "preds"
        ...
        ...     def get_values(self, x):
        ...         return x**2
        >>> float(Squared(weight=0.5)(x=jnp.array([1.0, 3.0])))
        2.5
    """

    step: kontext.Key = "step"
    mask: kontext.Key | None = None
    weight: float | Callable[[Any], Any] = 1.0
    normalize_by: Literal["mask", "values"] = "mask"

    State = LossState

    def __post_init__(self) -> None:
        name = type(self).__name__
        if self.normalize_by not in ("mask", "values"):
            choices = suggest(self.normalize_by, ["mask", "values"])
            raise UserError(f"{name} cannot normalize by {self.normalize_by!r}. {choices}")
        is_scalar = getattr(self.weight, "shape", None) == ()
        if not (is_scalar or isinstance(self.weight, numbers.Real) or callable(self.weight)):
            raise UserError(f"{name}.weight must be a number or a schedule, not {self.weight!r}.")
        if isinstance(self.weight, numbers.Real) and not math.isfinite(self.weight):
            raise UserError(f"{name}.weight must be finite, not {self.weight!r}.")

    @abc.abstractmethod
    def get_values(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the loss of each element, before the mask and the weight.

        Args:
            *args: The arrays, if they are given by position.
            **kwargs: One array for each key field but `mask` and `step`, under the field's name.
        """

    def get_weight(self, step: Any = None) -> jax.Array:
        """Returns the loss's weight.

        Args:
            step: The training step. Only a `weight` that is a schedule needs it.
        """
        if not callable(self.weight):
            return arrays.as_float(self.weight)
        if step is None:
            raise UserError(f"{type(self).__name__}.weight is a schedule, so it needs step=.")
        return arrays.as_float(self.weight(step))

    def get_state(self, *args: Any, mask: Any = None, step: Any = None, **kwargs: Any) -> Any:
        """Computes the weighted sum and the count of one batch.

        Args:
            *args: Passed to `get_values`.
            mask: Booleans or weights for the values.
            step: The training step, for a `weight` that is a schedule.
            **kwargs: Passed to `get_values`.
        """
        if mask is not None:
            args, kwargs = self._mask_inputs(mask, args, kwargs)
        return self.State.from_values(
            values=self.get_values(*args, **kwargs),
            mask=mask,
            weight=self.get_weight(step=step),
            normalize_by=self.normalize_by,
        )

    def _mask_inputs(self, mask: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of `get_values`, cleared where that is known to change no kept value."""
        return args, kwargs


def compute_losses(losses: Any, context: Any) -> tuple[jax.Array, Any]:
    """Evaluates several losses and adds them up, as the train step does.

    Args:
        losses: A dict of `Loss` objects, which may be nested.
        context: What their keys read: a `kd.train.Context`, or a dict.

    Returns:
        The total, and the losses' states in the structure of `losses`.
    """
    states = states_of("losses", losses, context)
    return total_loss(states), states


def states_of(tag: str, members: Any, context: Any) -> Any:
    """The state of each loss or metric of a tree. An error names the one at fault by its tag."""
    if isinstance(members, Mapping):
        return {name: states_of(f"{tag}/{name}", x, context) for name, x in members.items()}
    if type(members) in (list, tuple):
        return type(members)(states_of(f"{tag}/{i}", x, context) for i, x in enumerate(members))
    if not isinstance(members, metrics.Metric):
        raise UserError(f"{tag} must be a kd.losses.Loss, not {members!r}.")
    with located(tag):
        return members.get_state_from_context(context)


def total_loss(states: Any) -> jax.Array:
    """The sum of the losses with these states, in the order of the dict."""
    leaves = jax.tree.leaves([*by_tag("", states).values()], is_leaf=metrics.State.isinstance)
    return sum((state.compute() for state in leaves), jnp.float32(0))
