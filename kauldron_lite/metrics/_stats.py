"""Statistics of one array."""

import dataclasses
import math
import re
from typing import Any, Literal, Self

import flax.struct
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, require_within, suggest
from kauldron_lite.metrics._arrays import InputError, add, as_float, masked_sum, ratio
from kauldron_lite.metrics._metric import Metric
from kauldron_lite.metrics._state import AverageState

_NOT_PER_EXAMPLE = re.compile(r"(params|collections|opt_state|grads|updates)\b")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SingleDimension(Metric):
    """The mean of one entry of the last axis, `tensor[..., index]`.

    Attributes:
        tensor: The key of the array.
        index: The position on the last axis. None averages the whole array.
    """

    tensor: kontext.Key = kontext.REQUIRED
    index: int | None = 0

    State = AverageState

    def get_state(self, tensor: Any) -> AverageState:
        tensor = as_float(tensor)
        if self.index is None:
            return self.State.from_values(tensor)
        if not (tensor.ndim and -tensor.shape[-1] <= self.index < tensor.shape[-1]):
            raise InputError(f"The last axis has no index {self.index}. For all, set index=None.")
        return self.State.from_values(tensor[..., self.index])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(Metric):
    """The norms of `tensor` along `axis`, combined into one number.

    Attributes:
        tensor: The key of the array.
        mask: The key of a mask or of weights for the norms.
        axis: One axis for vector norms, two for matrix norms, or None for the flattened tensor.
        ord: The order, as in `numpy.linalg.norm`.
        aggregation_type: "average" or None gives the mean of the norms. "concat" gives the norm of
            all the vectors concatenated.
    """

    tensor: kontext.Key = kontext.REQUIRED
    mask: kontext.Key | None = None
    axis: int | tuple[int, int] | None = -1
    ord: float | None = None
    aggregation_type: Literal["average", "concat"] | None = None

    def __post_init__(self) -> None:
        if (kind := self.aggregation_type) not in (None, "average", "concat"):
            choices = suggest(kind, ["average", "concat"])
            raise UserError(f"Norm has no aggregation_type {kind!r}. {choices}")
        if isinstance(self.ord, float):  # It may also be "fro".
            require_within("Norm.ord", self.ord)
        if kind == "concat" and self.ord is not None and not 0 < self.ord < math.inf:
            raise UserError(f"Norm's 'concat' needs a finite ord above 0, not {self.ord}.")

    @flax.struct.dataclass
    class State(AverageState["Norm"]):
        # Every batch brings the same weights again, and "concat" must count them once.
        copies: Any = np.float32(0)

        def merge(self, other: Self) -> Self:
            return dataclasses.replace(super().merge(other), copies=add(self.copies, other.copies))

        def _merge_leaf(self, other: Self) -> Self:
            return dataclasses.replace(self.merge(other), copies=other.copies)

        def compute(self) -> Any:
            if self.parent.aggregation_type != "concat":
                return super().compute()
            return ratio(self.total, self.copies) ** (1 / (self.parent.ord or 2))

    def get_state(self, tensor: Any, mask: Any = None) -> State:
        tensor = jnp.atleast_1d(as_float(tensor))
        if self.axis is None:
            norms = jnp.linalg.norm(tensor.ravel(), self.ord).reshape((1,) * tensor.ndim)
        elif all(-tensor.ndim <= axis < tensor.ndim for axis in np.ravel(self.axis)):
            norms = jnp.linalg.norm(tensor, self.ord, self.axis, keepdims=True)
        else:
            raise InputError(f"The tensor has no axis {self.axis}.")
        if self.ord == 0:  # It counts what is not 0, and would count a NaN.
            norms = jnp.where(jnp.isnan(tensor).any(self.axis, keepdims=True), jnp.nan, norms)
        if self.aggregation_type == "concat":
            norms = norms ** (self.ord or 2)
        copies = jnp.float32(bool(_NOT_PER_EXAMPLE.match(str(self.tensor))))
        return dataclasses.replace(self.State.from_values(norms, mask=mask), copies=copies)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Std(Metric):
    """The standard deviation of all values in all batches.

    Attributes:
        values: The key of the array.
        mask: The key of a boolean mask or of weights.
    """

    values: kontext.Key = kontext.REQUIRED
    mask: kontext.Key | None = None

    @flax.struct.dataclass
    class State(AverageState["Std"]):
        # Squared distances from the mean. Plain squares would cancel when the mean is large.
        spread: Any = np.float32(0)

        def merge(self, other: Self) -> Self:
            merged = super().merge(other)
            gap = ratio(self.total, self.count) - ratio(other.total, other.count)
            between = gap * ratio(self.count, merged.count) * other.count * gap
            return dataclasses.replace(merged, spread=add(self.spread, other.spread) + between)

        def compute(self) -> Any:
            return ratio(self.spread, self.count) ** 0.5

    def get_state(self, values: Any, mask: Any = None) -> State:
        total, count = masked_sum(values, mask)
        spread, _ = masked_sum(jnp.square(as_float(values) - ratio(total, count)), mask)
        return self.State(total=total, count=count, spread=spread)
