"""Sources that give examples by number, and one field of all their examples."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kauldron_lite._errors import UserError, suggest

ReadColumn = Callable[[str], Any]


def field_of(fields: Any, name: str) -> Any:
    """That field of an example, or of columns."""
    if not (isinstance(fields, Mapping) and name in fields):
        choices = fields if isinstance(fields, Mapping) else ()
        raise UserError(f"The examples have no {name!r}. {suggest(name, choices)}")
    return fields[name]


def column_of(source: Any, name: str) -> Any:
    """That field of a source that gives examples by number. Few can tell without reading all."""
    if hasattr(source, "_read_column"):
        return source._read_column(name)
    if name in getattr(source, "column_names", ()):  # Hugging Face's.
        return source[name][:]
    return [field_of(source[index], name) for index in range(len(source))]


def is_indexed(source: Any) -> bool:
    """Whether it gives examples by number, as a list does."""
    has_methods = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return has_methods and not isinstance(source, Mapping | str)


def one_each(column: Any) -> np.ndarray:
    """`[n]`, also from `[n, 1]`."""
    values = np.asarray(column)
    if not values.ndim or values.size != len(values):
        raise UserError(f"It needs one value for each example, but has the shape {values.shape}.")
    return values.ravel()


def class_numbers(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """The different values, and each example's place among them."""
    values = one_each(column)
    if values.dtype.kind == "f" and len(odd := np.flatnonzero(values != values.round())):
        raise UserError(f"It needs classes, but example {odd[0]} has {values[odd[0]]}.")
    if values.dtype == object and len(odd := np.flatnonzero([x is None for x in values])):
        raise UserError(f"It needs classes, but example {odd[0]} has none.")
    return np.unique(values, return_inverse=True)


class UnreadableExample(UserError):
    """What a source raises for one damaged example. A stream warns of it, and goes on."""
