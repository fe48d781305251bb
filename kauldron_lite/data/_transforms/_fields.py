"""Transforms that choose, rename and add the fields of an example."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from kauldron_lite._errors import UserError
from kauldron_lite.data._arrays import as_arrays, count_rows, stack
from kauldron_lite.data._transforms._base import MapTransform, require_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Elements(MapTransform):
    """Keeps, drops, renames or copies the fields of an example.

    Attributes:
        keep: The only fields to keep, beside the renamed and copied ones.
        drop: In place of `keep`, the fields to remove.
        rename: `{old name: new name}`.
        copy: `{field: name of its copy}`.

    Examples:
        >>> Elements(keep=["x"], rename={"y": "label"}).map({"x": 1, "y": 2, "id": 3})
        {'x': 1, 'label': 2}
    """

    keep: Iterable[str] = ()
    drop: Iterable[str] = ()
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    copy: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field, names in (("keep", self.keep), ("drop", self.drop)):
            object.__setattr__(self, field, (names,) if isinstance(names, str) else tuple(names))
        if self.keep and self.drop:
            raise UserError("Elements takes `keep` or `drop`, not both.")
        if both := {*self.keep, *self.drop} & set(self.rename):
            raise UserError(f"Elements renames {min(both)!r}, so leave it out of keep and drop.")

    def map(self, element: Any) -> Any:
        require_fields(self, [*self.keep, *self.drop, *self.rename, *self.copy], element)
        gone = {*self.drop, *self.rename}
        kept = {name: element[name] for name in self.keep or element if name not in gone}
        moves = [*self.copy.items(), *self.rename.items()]
        return _add(self, kept, [(new, element[old]) for old, new in moves])

    _map_columns = map


@dataclasses.dataclass(frozen=True)
class AddConstants(MapTransform):
    """Adds the same fields to every example.

    Attributes:
        values: The new fields, by name. None of them may exist already.
    """

    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def map(self, element: Any) -> Any:
        return _add(self, element, self.values.items())

    def _map_columns(self, columns: Any) -> Any:
        rows = count_rows(columns)
        one = as_arrays(stack([self.values]))
        return _add(self, columns, jax.tree.map(lambda x: np.repeat(x, rows, 0), one).items())


def _add(transform: Any, example: Any, fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    require_fields(transform, (), example)
    result = dict(example)
    for name, value in fields:
        if name in result:
            raise UserError(f"{type(transform).__name__} would overwrite {name!r}. Drop it first.")
        result[name] = value
    return result
