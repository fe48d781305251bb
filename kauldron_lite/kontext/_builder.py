"""Keys written as attributes, which an editor can complete."""

import dataclasses
import typing
from typing import Any, TypeVar

from kauldron_lite._errors import suggest
from kauldron_lite.kontext._path import Path

_T = TypeVar("_T")


class PathBuilder:
    """Records attribute and item access. Its `str` is the key."""

    def __init__(self, parts: tuple[Any, ...], cls: Any) -> None:
        self._parts, self._cls = parts, cls

    def __getattr__(self, name: str) -> "PathBuilder":
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, part: Any) -> "PathBuilder":
        has_fields = dataclasses.is_dataclass(self._cls) or typing.is_typeddict(self._cls)
        fields = typing.get_type_hints(self._cls) if has_fields else {}
        if fields and isinstance(part, str) and part not in fields and not hasattr(self._cls, part):
            raise AttributeError(f"{self} has no {part!r}. {suggest(part, fields)}")
        return PathBuilder((*self._parts, part), fields.get(str(part)))

    __iter__ = None

    def __repr__(self) -> str:
        return str(Path(*self._parts))


def path_builder_from(prefix: str, cls: type[_T]) -> _T:
    """Lets you write keys as attributes, which an editor can complete.

    Args:
        prefix: The key that all start with, such as "batch".
        cls: What lies at `prefix`. If it is a dataclass or a `TypedDict`, names are checked against
            it.

    Examples:
        >>> path_builder_from("batch", dict)["image"][0]
        batch.image[0]
    """
    return PathBuilder(Path.from_str(prefix).parts, cls)  # type: ignore[return-value]
