"""The states of losses, metrics and summaries that a step hands back, and their values."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from kauldron_lite._errors import UserError


def map_named(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Like `jax.tree.map`, but descends into mappings only."""
    if not isinstance(tree, Mapping):
        return function(tree, *others)
    return {key: map_named(function, tree[key], *(o[key] for o in others)) for key in tree}


def by_tag(prefix: str, tree: Any) -> dict[str, Any]:
    """Flattens nested mappings.

    >>> by_tag("metrics", {"norm": {"head": 1.0}, "accuracy": 0.5})
    {'metrics/norm/head': 1.0, 'metrics/accuracy': 0.5}
    """
    if not isinstance(tree, Mapping):
        return {prefix: tree}
    return {tag: x for key in tree for tag, x in by_tag(f"{prefix}/{key}", tree[key]).items()}


def as_number(tag: str, value: Any) -> float:
    """`value` as a Python number. Integers stay exact."""
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind in "OUSc":
        raise UserError(
            f"{tag} must be one number, but it is {array.dtype}{list(array.shape)}. "
            "Reduce it, or log it as a summary."
        )
    return int(array.item()) if array.dtype.kind in "biu" else float(array.item())


@dataclasses.dataclass(frozen=True)
class AuxiliariesOutput:
    """The values that `AuxiliariesState.compute` returns.

    Attributes:
        loss_values: Each weighted loss, and their `total`.
        metric_values: Each metric's value.
        summary_values: Each summary's images, histogram or text.
    """

    loss_values: dict[str, Any]
    metric_values: dict[str, Any]
    summary_values: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AuxiliariesState:
    """Mergeable states by name, and what `checkify` found if it was on.

    `a | b` merges two, and either may be None or empty. Merging and computing happen on the host.

    Attributes:
        loss_states: The state of each loss, nested as the losses are.
        metric_states: The state of each metric.
        summary_states: The state of each summary.
        error: The step's `checkify.Error`, or None if no checks were asked for.
    """

    loss_states: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    metric_states: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    summary_states: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    error: Any = None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: The new values, by field.
        """
        return dataclasses.replace(self, **changes)

    def merge(self, other: Self | None) -> Self:
        """The states of both batches together.

        Args:
            other: The states of another batch, under the same names, or None.
        """
        if other is None or other._is_empty:
            return self
        return other if self._is_empty else self._map(lambda a, b: a.merge(b), other)

    __or__ = __ror__ = merge

    def finalize(self) -> Self:
        """The states, ready to be computed."""
        return self._map(lambda state: state.finalize())

    def compute(self, *, flatten: bool = True) -> AuxiliariesOutput:
        """The values of the losses, metrics and summaries.

        Args:
            flatten: Whether to name them by tag, such as `losses/total`. Otherwise they keep their
                own names and nesting.
        """
        values = self._map(lambda state: state.finalize().compute())
        losses = dict(values.loss_states)
        if losses:
            losses["total"] = sum(jax.tree.leaves(losses))
        groups: dict[str, Any] = {
            "losses": losses,
            "metrics": values.metric_states,
            "summaries": values.summary_states,
        }
        return AuxiliariesOutput(*(by_tag(k, v) if flatten else v for k, v in groups.items()))

    def scalars(self) -> dict[str, float]:
        """The losses and metrics as Python numbers, by tag."""
        output = self.replace(summary_states={}).compute()
        values = output.loss_values | output.metric_values
        return {tag: as_number(tag, value) for tag, value in values.items()}

    @property
    def _is_empty(self) -> bool:
        return not (self.loss_states or self.metric_states or self.summary_states)

    def _map(self, function: Callable[..., Any], *others: Self) -> Self:
        def on_host(*states: Any) -> Any:
            return function(*jax.tree.map(_to_host, states))

        groups = ("loss_states", "metric_states", "summary_states")
        trees = {name: [getattr(aux, name) for aux in (self, *others)] for name in groups}
        return self.replace(**{name: map_named(on_host, *trees[name]) for name in groups})


def _to_host(leaf: Any) -> Any:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return np.asarray(leaf) if is_concrete else leaf
