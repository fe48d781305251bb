"""States: what a metric keeps of a batch, in a form that merges with the other batches."""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import flax.struct
import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite.metrics._arrays import add, masked_sum, ratio

MetricT = TypeVar("MetricT")


@jax.tree_util.register_static
class _Empty(enum.Enum):
    EMPTY = enum.auto()


EMPTY: Any = _Empty.EMPTY  # A field that holds nothing yet. As a pytree it has no leaves.


def _keep_parent(merge: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(merge)
    def wrapped(self: Any, other: Any) -> Any:
        parent = other.parent if self.parent is EMPTY else self.parent
        if other.parent not in (parent, EMPTY):
            raise UserError(f"Cannot merge the states of two metrics: {parent} and {other.parent}.")
        merged = merge(self, other)
        return merged if merged.parent is parent else dataclasses.replace(merged, parent=parent)

    return wrapped


@flax.struct.dataclass
class State(abc.ABC, Generic[MetricT]):
    """The base class of what a metric keeps of a batch.

    The device computes one state for each batch. The host merges them, then calls `finalize` and
    `compute`. Decorate a subclass with `flax.struct.dataclass`.

    Attributes:
        parent: The metric that made this state. It is filled in, and survives a merge.
    """

    parent: Any = flax.struct.field(pytree_node=False, default=EMPTY, kw_only=True, repr=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "merge" in vars(cls):
            cls.merge = _keep_parent(cls.merge)  # type: ignore[method-assign, assignment]

    @classmethod
    @abc.abstractmethod
    def empty(cls) -> Self:
        """The state of no examples."""

    @abc.abstractmethod
    def merge(self, other: Self) -> Self:
        """Returns the state of the examples of both states.

        Args:
            other: Another state of the same metric.
        """

    def finalize(self) -> Self:
        """The state made ready for `compute`, after the last merge."""
        return self

    @abc.abstractmethod
    def compute(self) -> Any:
        """The metric's result, such as a number or an image."""

    def _merge_leaf(self, other: Self) -> Self:
        """Merges the state of another array of the same batch, for `TreeReduce`."""
        return self.merge(other)

    @staticmethod
    def isinstance(value: Any) -> bool:
        """Tells whether a value is a state. Use it as the `is_leaf` of a tree of states.

        Args:
            value: Any node of a tree.
        """
        return isinstance(value, State)


@flax.struct.dataclass
class EmptyState(State[MetricT]):
    """A state that holds and reports nothing."""

    @classmethod
    def empty(cls) -> Self:
        return cls()

    def merge(self, other: Self) -> Self:
        return self

    def compute(self) -> Any:
        return {}


@flax.struct.dataclass
class AverageState(State[MetricT]):
    """The state of a weighted mean. The mean of nothing is 0.

    Attributes:
        total: The weighted sum of the values.
        count: The sum of the weights.

    Examples:
        >>> first = AverageState.from_values(np.array([1.0, np.nan]), mask=np.array([True, False]))
        >>> float(first.merge(AverageState.from_values(np.array([2.0, 6.0]))).compute())
        3.0
    """

    total: Any
    count: Any

    @classmethod
    def from_values(cls, values: Any, *, mask: Any = None) -> Self:
        """Makes the state of one batch.

        Args:
            values: The numbers to average.
            mask: Booleans or weights. Where it is 0, a value may be anything, NaN included.
        """
        total, count = masked_sum(values, mask)
        return cls(total=total, count=count)

    @classmethod
    def empty(cls) -> Self:
        return cls(total=np.float32(0), count=np.float32(0))

    def merge(self, other: Self) -> Self:
        total, count = add(self.total, other.total), add(self.count, other.count)
        return dataclasses.replace(self, total=total, count=count)

    def compute(self) -> Any:
        return ratio(self.total, self.count)
