"""The base classes of transforms. Each sees one example at a time.

They can be called, which is how `map`, `random_map` and `filter` of a Grain data set use them.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kauldron_lite._errors import UserError, suggest


class MapTransform(abc.ABC):
    """Changes an example."""

    @abc.abstractmethod
    def map(self, element: Any) -> Any: ...

    def __call__(self, element: Any) -> Any:
        return self.map(element)


class RandomMapTransform(abc.ABC):
    """Changes an example, with all its randomness drawn from `rng`."""

    @abc.abstractmethod
    def random_map(self, element: Any, rng: np.random.Generator) -> Any: ...

    def __call__(self, element: Any, rng: np.random.Generator) -> Any:
        return self.random_map(element, rng)


class FilterTransform(abc.ABC):
    """Keeps the examples for which `filter` is true."""

    @abc.abstractmethod
    def filter(self, element: Any) -> bool: ...

    def __call__(self, element: Any) -> bool:
        return self.filter(element)


def require_fields(transform: Any, names: Iterable[str], example: Any) -> None:
    """Refuses an example that lacks one of the fields."""
    owner = type(transform).__name__
    if not isinstance(example, Mapping):
        raise UserError(f"{owner} needs examples that are dicts, not {type(example).__name__}.")
    for name in names:
        if name not in example:
            raise UserError(f"{owner}: the examples have no {name!r}. {suggest(name, example)}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Keyed:
    key: Any

    def __post_init__(self) -> None:
        key = [self.key] if isinstance(self.key, str) else self.key
        if not (isinstance(key, Iterable) and key):
            raise UserError(f"{type(self).__name__}.key must name a field or several, not {key!r}.")
        targets = dict(key) if isinstance(key, Mapping) else {name: name for name in key}
        if len(set(targets.values())) < len(targets):
            raise UserError(f"{type(self).__name__}.key gives two results one name: {targets}.")
        object.__setattr__(self, "key", targets)

    def _update(self, example: Any, change: Callable[[Any], Any]) -> dict[str, Any]:
        require_fields(self, self.key, example)
        return {**example, **{new: change(example[old]) for old, new in self.key.items()}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElementWiseTransform(_Keyed, MapTransform):
    """Changes fields. `key` is a name, a list of names, or `{name: name of the result}`."""

    def map(self, element: Any) -> Any:
        return self._update(element, self.map_element)

    @abc.abstractmethod
    def map_element(self, element: Any) -> Any: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElementWiseRandomTransform(_Keyed, RandomMapTransform):
    """Changes the fields in `key`, all by the same draws, so an image and its mask stay aligned."""

    def random_map(self, element: Any, rng: np.random.Generator) -> Any:
        start = rng.bit_generator.state

        def change(value: Any) -> Any:
            rng.bit_generator.state = start
            return self.random_map_element(value, rng)

        return self._update(element, change)

    @abc.abstractmethod
    def random_map_element(self, element: Any, rng: np.random.Generator) -> Any: ...


class ColumnTransform(ElementWiseTransform):
    """A built-in transform that is written for many examples at once."""

    def map_element(self, element: Any) -> Any:
        return self._map_column(np.asarray(element)[None])[0]

    def _map_columns(self, columns: Any) -> Any:
        return self._update(columns, self._map_column)

    @abc.abstractmethod
    def _map_column(self, column: np.ndarray) -> np.ndarray: ...
