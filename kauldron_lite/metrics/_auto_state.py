"""A state whose fields each say how they merge."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.metrics._arrays import add
from kauldron_lite.metrics._state import EMPTY, MetricT, State


class _Rule(NamedTuple):
    merge: Callable[[Any, Any, State], Any]  # Takes the field's two values and the state.
    finalize: Callable[[Any, State], Any]


@flax.struct.dataclass
class AutoState(State[MetricT]):
    """A state that derives `empty`, `merge` and `finalize` from its fields.

    Declare each field with `sum_field`, `concat_field`, `truncate_field`, `state_field` or
    `static_field`, and write `compute`.

    Examples:
        >>> @flax.struct.dataclass
        ... class Seen(AutoState):
        ...     count: int = sum_field()
        ...     ids: np.ndarray = concat_field()
        >>> Seen(count=1, ids=np.array([7])).merge(Seen(count=2, ids=np.array([8, 9]))).compute()
        namespace(count=array(3), ids=array([7, 8, 9]))
    """

    @classmethod
    def empty(cls) -> Self:
        return cls(**{field.name: EMPTY for field in dataclasses.fields(cls)})

    def merge(self, other: Self) -> Self:
        rules, merged = self._rules(), {}
        for name in (field.name for field in dataclasses.fields(self)):
            first, second = getattr(self, name), getattr(other, name)
            if first is EMPTY or second is EMPTY:
                merged[name] = second if first is EMPTY else first
            elif name in rules and first is not None and second is not None:
                merged[name] = rules[name].merge(first, second, self)
            elif first is not second and np.any(first != second):
                raise UserError(
                    f"Cannot merge {type(self).__qualname__}.{name}: {first!r} and {second!r}. "
                    "A field that is static, or None, must be the same in every batch."
                )
        return dataclasses.replace(self, **merged)

    def finalize(self) -> Self:
        final = {}
        for name, rule in self._rules().items():
            value = getattr(self, name)
            final[name] = None if value is EMPTY or value is None else rule.finalize(value, self)
        return dataclasses.replace(self, **final)

    def compute(self) -> Any:
        """The merged fields, as attributes."""
        final = self.finalize()
        values = {name: getattr(final, name) for name in self._rules()}
        values |= {name: v.compute() for name, v in values.items() if isinstance(v, State)}
        return types.SimpleNamespace(**values)

    def _rules(self) -> dict[str, _Rule]:
        fields = dataclasses.fields(self)
        return {field.name: field.metadata["rule"] for field in fields if "rule" in field.metadata}


@flax.struct.dataclass
class CollectingState(AutoState[MetricT]):
    """A state that concatenates every field over the batches, as `concat_field` does.

    A scalar counts as one row.
    """

    def _rules(self) -> dict[str, _Rule]:
        def rows(value: Any) -> Any:
            return value if isinstance(value, _Pieces) else np.atleast_1d(value)

        concat = concat_field().metadata["rule"]
        rule = _Rule(
            merge=lambda first, second, state: concat.merge(rows(first), rows(second), state),
            finalize=lambda value, state: concat.finalize(rows(value), state),
        )
        fields = dataclasses.fields(self)
        return {f.name: rule for f in fields if f.metadata.get("pytree_node", True)}


def static_field(default: Any = dataclasses.MISSING, **kwargs: Any) -> Any:
    """Declares a field of an `AutoState` that is not an array and is the same in every batch.

    Args:
        default: The field's default value.
        **kwargs: Passed to `flax.struct.field`.
    """
    return flax.struct.field(pytree_node=False, default=default, **kwargs)


def sum_field(**kwargs: Any) -> Any:
    """Declares a field of an `AutoState` that is summed over the batches.

    It holds an array or a tree of arrays. On the host, the sums are in 64 bits.

    Args:
        **kwargs: Passed to `dataclasses.field`, such as `default`.
    """
    rule = _Rule(
        merge=lambda first, second, _: jax.tree.map(add, first, second),
        finalize=lambda value, _: jax.tree.map(lambda x: _backend(x).asarray(x), value),
    )
    return _field(rule, **kwargs)


def concat_field(*, axis: int = 0, **kwargs: Any) -> Any:
    """Declares a field of an `AutoState` that is concatenated over the batches.

    It holds an array or a tree of arrays. They are joined by `finalize`.

    Args:
        axis: The axis to concatenate along.
        **kwargs: Passed to `dataclasses.field`, such as `default`.
    """
    over_arrays = functools.partial(jax.tree.map, is_leaf=lambda x: isinstance(x, _Pieces))
    rule = _Rule(
        merge=lambda first, second, _: over_arrays(functools.partial(_append, axis), first, second),
        finalize=lambda value, _: over_arrays(lambda x: _concat(_Pieces.of(x).arrays, axis), value),
    )
    return _field(rule, **kwargs)


def truncate_field(*, num_field: str, axis: int = 0, **kwargs: Any) -> Any:
    """Declares a field of an `AutoState` that keeps only the first rows of all batches.

    Args:
        num_field: The path from the state to the number of rows, such as "parent.num_images".
        axis: The axis of the rows.
        **kwargs: Passed to `dataclasses.field`, such as `default`.
    """

    def head(arrays: list[Any], state: State) -> Any:
        joined = _concat(arrays, axis)
        rows = slice(kontext.get_by_path(state, num_field))
        return joined[(slice(None),) * (axis % joined.ndim) + (rows,)]

    rule = _Rule(
        merge=lambda first, second, state: head([first, second], state),
        finalize=lambda value, state: head([value], state),
    )
    return _field(rule, **kwargs)


def state_field(**kwargs: Any) -> Any:
    """Declares a field of an `AutoState` that holds another state, and merges as that one does.

    Args:
        **kwargs: Passed to `dataclasses.field`, such as `default`.
    """
    rule = _Rule(
        merge=lambda first, second, _: first.merge(second),
        finalize=lambda value, _: value.finalize(),
    )
    return _field(rule, **kwargs)


def _field(rule: _Rule, *, metadata: Any = None, **kwargs: Any) -> Any:
    return dataclasses.field(metadata={**(metadata or {}), "rule": rule}, **kwargs)


class _Pieces(NamedTuple):
    """Arrays that are yet to be joined: joining all at every merge takes quadratic time."""

    arrays: list[Any]

    @classmethod
    def of(cls, *values: Any) -> Self:
        pieces: list[Any] = []
        for value in values:
            pieces += value.arrays if isinstance(value, cls) else [value]
        return cls(pieces)


def _append(axis: int, first: Any, second: Any) -> _Pieces:
    """Keeps each piece under half of the one before, so that a merge has few to look through."""
    arrays = _Pieces.of(first, second).arrays
    if not isinstance(second, _Pieces):
        count, size = 1, np.size(second)
        while count < len(arrays) and (before := np.size(arrays[-count - 1])) <= 2 * size:
            count, size = count + 1, size + before
        if count > 1:
            arrays[-count:] = [_concat(arrays[-count:], axis)]
    return _Pieces(arrays)


def _backend(*arrays: Any) -> Any:
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np


def _concat(arrays: list[Any], axis: int) -> Any:
    xp = _backend(*arrays)
    return xp.concatenate([xp.atleast_1d(array) for array in arrays], axis=axis)
