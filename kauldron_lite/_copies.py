"""Copies of an object with some members replaced."""

import copy
from typing import Any, TypeVar

_T = TypeVar("_T")


def copy_with(owner: _T, **members: Any) -> _T:
    """A copy of the same class, made without `__init__`. What takes no members is returned as is.

    >>> import types
    >>> copy_with(types.SimpleNamespace(a=1, b=2), b=3)
    namespace(a=1, b=3)
    """
    if isinstance(owner, tuple) and members.keys() <= set(getattr(owner, "_fields", ())):
        return owner._replace(**members)  # type: ignore[attr-defined]
    if not hasattr(owner, "__dict__"):
        return owner
    vars(clone := copy.copy(owner)).update(members)
    return clone
