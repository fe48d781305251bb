"""The base class of metrics, losses and summaries."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.metrics._arrays import InputError
from kauldron_lite.metrics._state import EMPTY, EmptyState, State


class Metric(abc.ABC):
    """The base class of metrics, losses and summaries.

    A metric reads arrays by its `kontext.Key` fields and turns each batch into a `State`. States
    merge, so the result does not depend on how the examples were batched. A subclass is a frozen
    dataclass with a nested class `State` and a method `get_state`.

    Examples:
        >>> import numpy as np
        >>> from kauldron_lite import kd
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class Sparsity(Metric):
        ...     x: kd.kontext.Key = "preds"
        ...     State = kd.metrics.AverageState
        ...
        ...     def get_state(self, x):
        ...         return self.State.from_values(x == 0)
        >>> float(Sparsity()(context={"preds": np.array([0.0, 0.0, 0.0, 2.0])}))
        0.75
    """

    State: ClassVar[Any] = EmptyState

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__eq__" not in vars(cls):  # That of a dataclass would fail on a field with an array.
            cls.__eq__ = _equal  # type: ignore[method-assign]
        for name in ("get_state", "empty"):
            if not hasattr(method := getattr(cls, name), "sets_parent"):
                setattr(cls, name, _as_parent(method))

    @abc.abstractmethod
    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the state of one batch. It runs under `jax.jit`.

        Args:
            *args: The arrays, if they are given by position.
            **kwargs: One array for each key field, under the field's name.
        """

    def empty(self) -> Any:
        """The state of no examples."""
        return self.State.empty()

    def get_state_from_context(self, context: Any) -> Any:
        """Looks up the metric's keys and computes the state of those arrays.

        Args:
            context: A `kd.train.Context`, or a dict.
        """
        return self.get_state(**self._resolve_kwargs(context))

    def __call__(self, *, context: Any = None, **arrays: Any) -> Any:
        """Computes the result for one batch, outside a trainer.

        Args:
            context: A `kd.train.Context` or a dict, in which the keys are looked up.
            **arrays: In place of `context`, one array for each key field.
        """
        if context is None:
            return self.get_state(**arrays).finalize().compute()
        if arrays:
            raise UserError(f"Call {type(self).__name__} with context= or with arrays, not both.")
        return self.get_state_from_context(context).finalize().compute()

    def _resolve_kwargs(self, context: Any) -> dict[str, Any]:
        return kontext.resolve_from_keyed_obj(context, self, func=self.get_state)


def _equal(self: Any, other: Any) -> bool:
    """JAX compares the parents of two states whenever it compares their structures."""
    if self is other or type(self) is not type(other) or not dataclasses.is_dataclass(self):
        return self is other
    names = [field.name for field in dataclasses.fields(self) if field.compare]
    ours, our_tree = jax.tree.flatten([getattr(self, name) for name in names])
    theirs, their_tree = jax.tree.flatten([getattr(other, name) for name in names])
    return our_tree == their_tree and all(map(np.array_equal, ours, theirs))  # type: ignore[operator]


def _as_parent(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the metric the parent of the state that `method` returns, and names it in errors."""

    @functools.wraps(method)
    def wrapped(self: Metric, *args: Any, **kwargs: Any) -> Any:
        try:
            state = method(self, *args, **kwargs)
        except InputError as error:
            raise UserError(f"{type(self).__name__}: {error}{_describe(self, kwargs)}") from None
        if not isinstance(state, State) or jax.tree_util.all_leaves([state]):
            raise UserError(
                f"{method.__qualname__} returned {type(state).__qualname__}. It must return a "
                "kd.metrics.State whose class is decorated with @flax.struct.dataclass."
            )
        return dataclasses.replace(state, parent=self) if state.parent is EMPTY else state

    wrapped.sets_parent = True  # type: ignore[attr-defined]
    return wrapped


def _describe(metric: Metric, arrays: Mapping[str, Any]) -> str:
    """One line for each argument, with its key and its shape."""
    keys, lines = kontext.get_keypaths(metric), ""
    for name, value in arrays.items():
        if value is None or name == "step":
            continue
        label = name if keys.get(name) in (None, kontext.REQUIRED) else f"{name}={keys[name]!r}"
        if hasattr(value, "shape"):
            lines += f"\n  {label} has shape {value.shape}"
        elif isinstance(value, Mapping):
            lines += f"\n  {label} is a dict of {', '.join(map(repr, value))}"
        else:
            lines += f"\n  {label} is of type {type(value).__name__}"
    return lines


class NoopMetric(Metric):
    """A metric that reports nothing."""

    def get_state(self, **kwargs: Any) -> Any:
        return self.empty()
