"""Metrics that apply another metric: to each array of a tree, or only where its keys exist."""

import dataclasses
import functools
from typing import Any, Self

import flax.struct
import jax

from kauldron_lite import kontext
from kauldron_lite._errors import require_kind
from kauldron_lite.metrics._arrays import InputError
from kauldron_lite.metrics._metric import Metric
from kauldron_lite.metrics._state import State

_map_states = functools.partial(jax.tree.map, is_leaf=State.isinstance)


@flax.struct.dataclass
class _TreeState(State):
    """A tree of states, or None for no examples."""

    tree: Any = None

    @classmethod
    def empty(cls) -> Self:
        return cls()

    def merge(self, other: Self) -> Self:
        if self.tree is None or other.tree is None:
            return other if self.tree is None else self
        return type(self)(_map_states(lambda a, b: a.merge(b), self.tree, other.tree))

    def finalize(self) -> Self:
        return dataclasses.replace(self, tree=_map_states(lambda s: s.finalize(), self.tree))

    def compute(self) -> Any:
        return {} if self.tree is None else _map_states(lambda s: s.compute(), self.tree)


@dataclasses.dataclass(frozen=True)
class _Wrapper(Metric):
    """A metric that applies another.

    Attributes:
        metric: The metric to apply. The wrapper reads its keys.
    """

    metric: Metric

    State = _TreeState

    def __post_init__(self) -> None:
        require_kind(f"{type(self).__name__}.metric", self.metric, Metric, "a Metric")

    def __kontext_keys__(self) -> dict[str, Any]:
        return kontext.get_keypaths(self.metric)


class SkipIfMissing(_Wrapper):
    """Applies a metric only where its keys exist. If one is absent or None, it reports nothing."""

    def get_state(self, **arrays: Any) -> _TreeState:
        return _TreeState(self.metric.get_state(**arrays))

    def get_state_from_context(self, context: Any) -> _TreeState:
        keys = jax.tree.leaves(kontext.get_keypaths(self))
        for key in keys:
            if key != kontext.REQUIRED and kontext.get_by_path(context, key, default=None) is None:
                return self.empty()
        return _TreeState(self.metric.get_state_from_context(context), parent=self)


class _OverLeaves(_Wrapper):
    def __kontext_keys__(self) -> dict[str, Any]:
        return jax.tree.map(lambda key: _split_pattern(key)[0], super().__kontext_keys__())

    def _resolve_kwargs(self, context: Any) -> dict[str, Any]:
        return kontext.resolve_from_keyed_obj(context, self, func=self.metric.get_state)

    def _leaf_states(self, arguments: dict[str, Any]) -> Any:
        """The metric's state at each leaf. A single array, such as a mask, serves every leaf."""
        keys = kontext.get_keypaths(self.metric)
        trees: dict[str, Any] = {}
        shared: dict[str, Any] = {}
        for name, value in arguments.items():
            if pattern := _split_pattern(keys.get(name))[1]:
                value = kontext.filter_by_path(value, pattern)
            if value is None and keys.get(name) is None:
                continue
            if not jax.tree.leaves(value):
                raise InputError(f"{keys.get(name) or name!r} matches no array.")
            (shared if jax.tree_util.all_leaves([value]) else trees)[name] = value
        if not trees:
            return self.metric.get_state(**shared)
        if len({jax.tree.structure(tree) for tree in trees.values()}) > 1:
            raise InputError("The trees must have the same structure.")
        return jax.tree.map(
            lambda *leaves: self.metric.get_state(
                **dict(zip(trees, leaves, strict=True)), **shared
            ),
            *trees.values(),
        )


class TreeMap(_OverLeaves):
    """Applies a metric to each array of a tree, and reports one result for each.

    The metric's keys may have wildcards: `*` is one level and `**` any number, as in
    `params.**.kernel`.
    """

    def get_state(self, **trees: Any) -> _TreeState:
        return _TreeState(self._leaf_states(trees))


class TreeReduce(_OverLeaves):
    """Applies a metric to all arrays of a tree, and reports one result for them together.

    The metric's keys may have wildcards, as for `TreeMap`.

    Examples:
        >>> from kauldron_lite.metrics import Norm
        >>> global_norm = TreeReduce(Norm(tensor="grads", axis=None, aggregation_type="concat"))
        >>> float(global_norm(context={"grads": {"kernel": 3.0, "bias": 4.0}}))
        5.0
    """

    def get_state(self, **trees: Any) -> State:
        states = jax.tree.leaves(self._leaf_states(trees), is_leaf=State.isinstance)
        return functools.reduce(lambda merged, state: merged._merge_leaf(state), states)

    def empty(self) -> State:
        return self.metric.empty()


def _split_pattern(key: Any) -> tuple[Any, str]:
    """Cuts a key before its first wildcard: `a.b.**.c` gives `a.b` and `**.c`."""
    parts = kontext.Path.from_str(key).parts if isinstance(key, str) else ()
    for cut, part in enumerate(parts):
        if kontext.has_wildcard(kontext.Path(part)):
            return str(kontext.Path(*parts[:cut])), str(kontext.Path(*parts[cut:]))
    return key, ""
