"""Fields that a component takes from its `Trainer` unless the user sets them."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, NoReturn, Self, TypeVar

from kauldron_lite._copies import copy_with
from kauldron_lite._errors import UserError

_T = TypeVar("_T")


class _Unfilled:
    """The default of an inherited field. Any use of it raises an error that names the field."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._place = source

    def __set_name__(self, owner: type, name: str) -> None:
        self._place = f"{owner.__name__}.{name}"

    def __repr__(self) -> str:
        return f"<from trainer{'.' if self._source else ''}{self._source}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            f"{self._place} is not set. Pass it, or put the object in a Trainer and use the "
            "Trainer's copy, which has it filled in."
        )

    __bool__ = __call__ = __fspath__ = __getitem__ = __index__ = __iter__ = _refuse
    __add__ = __truediv__ = _refuse


def inherit(source: str) -> Any:
    """The default of a field that takes `trainer.<source>`, or with "" the trainer itself."""
    return _Unfilled(source)


def is_filled(value: Any) -> bool:
    """Whether an inherited field holds a real value."""
    return not isinstance(value, _Unfilled)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Inheriting:
    """Base of the frozen dataclasses that declare fields with `inherit`."""

    # For each field that was filled: its source, and the value that it was given.
    _inherited: Mapping[str, tuple[str, Any]] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        Args:
            **changes: New values by field name. The trainer no longer fills these fields in.
        """
        inherited = vars(self).get("_inherited", {})
        kept = {name: filled for name, filled in inherited.items() if name not in changes}
        return _rebuilt(self, **changes, _inherited=kept)

    def update_from_root_cfg(self, root_cfg: Any) -> Self:
        """A copy with its unset fields filled in from a trainer.

        Args:
            root_cfg: The `Trainer` to take them from.
        """
        return fill(self, root_cfg)

    def _assert_root_cfg_resolved(self) -> None:  # Subclasses written for Kauldron call it.
        self._require_filled(*(field.name for field in dataclasses.fields(self)))

    def _require_filled(self, *names: str) -> None:
        """Raises unless the named fields are set."""
        for name in names:
            if not is_filled(value := getattr(self, name)):
                value._refuse()


def is_inherited(component: Any, name: str) -> bool:
    """Whether a field holds what a trainer has filled in."""
    source, given = getattr(component, "_inherited", {}).get(name, (None, None))
    return source is not None and getattr(component, name, None) is given


def adapt_field(component: Inheriting, name: str, value: Any) -> None:
    """Sets a field in `__post_init__`. If it was inherited, another trainer still replaces it."""
    if name in (inherited := component._inherited):
        filled = (inherited[name][0], value)
        object.__setattr__(component, "_inherited", {**inherited, name: filled})
    object.__setattr__(component, name, value)


def fill(value: _T, root: Any) -> _T:
    """Fills every component in `value` from `root`, replacing what an earlier root gave.

    Components may nest, also in lists, tuples and dicts. One that needs no change is returned
    as it is, and so keeps its loaded data and compiled programs.
    """
    if isinstance(value, Inheriting):
        return _fill_component(value, root)
    if isinstance(value, Mapping):
        items = {key: fill(item, root) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in items) else items  # type: ignore[return-value]
    if isinstance(value, list | tuple):
        filled = [fill(item, root) for item in value]
        return value if all(map(operator.is_, filled, value)) else type(value)(filled)  # type: ignore[return-value]
    return value


def _fill_component(component: Any, root: Any) -> Any:
    values, inherited = {}, {}
    for field in dataclasses.fields(component):
        if not field.init or field.name == "_inherited":
            continue
        value = getattr(component, field.name, None)
        source, given = vars(component).get("_inherited", {}).get(field.name, (None, None))
        if isinstance(value, _Unfilled):
            source = value._source
        elif value is not given:
            source = None
        if source is None:
            new = fill(value, root)
        else:
            new = operator.attrgetter(source)(root) if source else root
            inherited[field.name] = (source, new)
        if new is not value:
            values[field.name] = new
    return _rebuilt(component, **values, _inherited=inherited) if values else component


def _rebuilt(component: Any, **changes: Any) -> Any:
    owner = next(cls for cls in type(component).__mro__ if "__init__" in vars(cls))
    if "__dataclass_fields__" in vars(owner):
        return dataclasses.replace(component, **changes)
    # A plain subclass with its own `__init__` cannot be rebuilt from its fields.
    clone = copy_with(component, **changes)
    for name in vars(component).keys() - changes.keys():
        if isinstance(getattr(type(clone), name, None), functools.cached_property):
            del vars(clone)[name]
    return clone
