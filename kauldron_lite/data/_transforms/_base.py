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
    """The base class of deterministic transforms. A subclass defines `map`.

    Examples:
        >>> class AddLength(MapTransform):
        ...     def map(self, element):
        ...         return element | {"length": len(element["text"])}
        >>> AddLength()({"text": "cat"})
        {'text': 'cat', 'length': 3}
    """

    @abc.abstractmethod
    def map(self, element: Any) -> Any:
        """Returns the transformed example.

        Args:
            element: One example, with no batch axis.
        """

    def __call__(self, element: Any) -> Any:
        """Calls `map`.

        Args:
            element: One example.
        """
        return self.map(element)


class RandomMapTransform(abc.ABC):
    """The base class of random transforms. A subclass defines `random_map`."""

    @abc.abstractmethod
    def random_map(self, element: Any, rng: np.random.Generator) -> Any:
        """Returns the transformed example.

        Args:
            element: One example, with no batch axis.
            rng: The source of all its randomness, so that a resume is exact.
        """

    def __call__(self, element: Any, rng: np.random.Generator) -> Any:
        """Calls `random_map`.

        Args:
            element: One example.
            rng: A NumPy generator.
        """
        return self.random_map(element, rng)


class FilterTransform(abc.ABC):
    """The base class of transforms that drop examples. A subclass defines `filter`."""

    @abc.abstractmethod
    def filter(self, element: Any) -> bool:
        """Returns True to keep the example.

        Args:
            element: One example, with no batch axis.
        """

    def __call__(self, element: Any) -> bool:
        """Calls `filter`.

        Args:
            element: One example.
        """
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
    """A transform of some fields of an example.

    Attributes:
        key: The top-level field to change, a list of them, or `{field: new field}`, which keeps the
            original beside the result.
    """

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
    """The base class of transforms of chosen fields. A subclass defines `map_element`."""

    def map(self, element: Any) -> Any:
        return self._update(element, self.map_element)

    @abc.abstractmethod
    def map_element(self, element: Any) -> Any:
        """Returns the new value of one field.

        Args:
            element: The field's value in one example.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElementWiseRandomTransform(_Keyed, RandomMapTransform):
    """The base class of random transforms of chosen fields.

    A subclass defines `random_map_element`. All fields get the same random numbers, so an image and
    its mask stay aligned.
    """

    def random_map(self, element: Any, rng: np.random.Generator) -> Any:
        start = rng.bit_generator.state

        def change(value: Any) -> Any:
            rng.bit_generator.state = start
            return self.random_map_element(value, rng)

        return self._update(element, change)

    @abc.abstractmethod
    def random_map_element(self, element: Any, rng: np.random.Generator) -> Any:
        """Returns the new value of one field.

        Args:
            element: The field's value in one example.
            rng: A NumPy generator, in the same state for each field of the example.
        """


class ColumnTransform(ElementWiseTransform):
    """A built-in transform that is written for many examples at once."""

    def map_element(self, element: Any) -> Any:
        return self._map_column(np.asarray(element)[None])[0]

    def _map_columns(self, columns: Any) -> Any:
        return self._update(columns, self._map_column)

    @abc.abstractmethod
    def _map_column(self, column: np.ndarray) -> np.ndarray: ...
