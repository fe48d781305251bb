"""Array annotations in Kauldron's spelling, and the checks of them."""

import contextvars
import dataclasses
import functools
import inspect
import logging
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jaxtyping
import numpy as np

from kauldron_lite.typing._shapes import Axes, by_name, fill_in, readings


@dataclasses.dataclass
class _Call:
    """A running `typechecked` function. After a union, its axes may have several readings."""

    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    readings: list[Axes] = dataclasses.field(default_factory=lambda: [{}])

    @property
    def axes(self) -> Axes:
        return by_name(self.readings[0])

    def narrow(self, found: list[Axes]) -> bool:
        """Keeps only these readings, if there are any."""
        self.readings = [x for i, x in enumerate(found) if x not in found[:i]] or self.readings
        return bool(found)


_call: contextvars.ContextVar[_Call] = contextvars.ContextVar("call")


class TypeCheckError(TypeError):
    """A value does not match its annotation."""


@dataclasses.dataclass(frozen=True, repr=False)
class ArrayType:
    """A kind of array, such as `Float`, or with its axes, `Float["*b h w c"]`."""

    name: str
    dtype: Any
    spec: str = "..."

    def __getitem__(self, spec: str) -> Self:
        return dataclasses.replace(self, spec=spec)

    @property
    def shape_spec(self) -> str:
        """The text between the brackets."""
        return self.spec

    def __or__(self, other: Any) -> Any:
        if isinstance(other, ArrayType) and other.spec == self.spec:  # `(Float | Int)["b"]`
            return ArrayType(f"({self.name} | {other.name})", (self.dtype, other.dtype), self.spec)
        return typing.Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"{self.name}[{self.spec!r}]"

    def __instancecheck__(self, value: Any) -> bool:
        value = getattr(value, "rng", value)  # A kd.random.PRNGKey stands for its key.
        value = np.asarray(value) if isinstance(value, numbers.Number) else value
        if not any(isinstance(value, kind[Any, "..."]) for kind in jax.tree.leaves(self.dtype)):
            return False
        call = _call.get(_Call())
        terms, shape = fill_in(self.spec, call.arguments).split(), tuple(value.shape)
        return call.narrow([x for axes in call.readings for x in readings(terms, shape, axes)])


class PyTree:
    """`PyTree[X]` is an `X`, or dicts, lists and other pytrees of them."""

    __class_getitem__: Any = classmethod(types.GenericAlias)


class Shape(tuple):
    """Inside a `typechecked` function, `Shape("*b h w//2")` gives the sizes of those axes."""

    def __new__(cls, spec: str) -> Any:
        call = _call.get(_Call())
        axes, terms = call.axes, fill_in(spec, call.arguments).split()
        try:
            names = (by_name(call.readings[0], groups_first=x.startswith("*")) for x in terms)
            sizes = [eval(x.lstrip("*"), {}, y) for x, y in zip(terms, names, strict=True)]
        except NameError as error:
            known = f"the @typechecked function has seen {axes}" if axes else "use @typechecked"
            raise TypeCheckError(f"The axis {error.name!r} is unknown: {known}.") from None
        return tuple(jax.tree.leaves(sizes))


class _Dim:
    """Inside a `typechecked` function, `Dim("h")` and `dim["h"]` give the size of an axis."""

    def __getitem__(self, spec: str) -> Any:
        return Shape(spec) if spec.startswith("*") else Shape(spec)[0]

    __call__ = __getitem__


Dim = _Dim()
"""Inside a `typechecked` function, `Dim("h")` is the size of the axis `h`."""
dim = Dim
"""The same as `Dim`, usually written `dim["h"]`."""

# What a value is checked against, where that is not its annotation.
_WIDER: dict[Any, Any] = {
    None: types.NoneType,
    float: numbers.Real,
    int: numbers.Integral,
    Shape: Sequence,
}


def typechecked(function: Any) -> Any:
    """A decorator that checks the arguments and the result of each call against their annotations.

    Within a call, an axis name stands for one size.

    Args:
        function: A function, method or property, or a class whose `__init__` is to be checked.

    Examples:
        >>> from kauldron_lite.typing import Float
        >>> @typechecked
        ... def width(images: Float["*b h w c"]) -> int:
        ...     return Dim("w")
        >>> width(np.zeros((2, 8, 6, 3)))
        6
    """
    if isinstance(function, type):
        function.__init__ = typechecked(function.__init__)  # type: ignore[misc]
        return function
    if isinstance(function, property):
        parts = (function.fget, function.fset, function.fdel)
        getter, setter, deleter = (part and typechecked(part) for part in parts)
        return property(getter, setter, deleter, function.__doc__)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(typechecked(function.__func__))
    if isinstance(function, functools.cached_property):
        return functools.cached_property(typechecked(function.func))
    signature, get_hints = inspect.signature(function), functools.cache(lambda: _hints(function))

    def call(*args: Any, **kwargs: Any) -> Any:
        hints, place = get_hints(), function.__qualname__
        bound = signature.bind(*args, **kwargs)
        given = dict(bound.arguments)
        bound.apply_defaults()
        _call.get().arguments = bound.arguments
        for name, value in given.items():
            kind, hint = signature.parameters[name].kind.name, hints.get(name, Any)
            many = {"VAR_POSITIONAL": tuple, "VAR_KEYWORD": dict}.get(kind)
            _check(value, types.GenericAlias(many, hint) if many else hint, f"{place}: {name}")
        result = function(*args, **kwargs)
        _check(result, hints.get("return", Any), f"{place}: the result")
        return result

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        outer = _call.set(_Call())
        try:
            with jaxtyping.jaxtyped("context"):  # type: ignore[attr-defined]
                return call(*args, **kwargs)
        finally:
            _call.reset(outer)

    return checked


def check_type(value: Any, expected_type: Any) -> Any:
    """Returns a value if it matches an annotation, and otherwise raises `TypeCheckError`.

    Args:
        value: What to check.
        expected_type: An annotation. Its axes have the sizes of the running `typechecked` function.
    """
    _check(value, expected_type, "The value")
    return value


def _check(value: Any, hint: Any, place: str) -> None:
    if not _matches(value, hint):
        found = jax.tree.map(
            lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x, value
        )
        axes = f" The axes so far: {seen}." if (seen := _call.get(_Call()).axes) else ""
        raise TypeCheckError(f"{place} is {found!s:.200}, not {hint}.{axes}")


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    hints, namespace = {}, getattr(inspect.unwrap(function), "__globals__", {})
    for name, hint in inspect.get_annotations(function).items():
        try:
            hints[name] = eval(hint, namespace) if isinstance(hint, str) else hint
        except NameError as error:
            logging.getLogger(__name__).warning(
                "%s: %r is not checked: %s.", function.__qualname__, name, error
            )
    return hints


def _matches(value: Any, hint: Any) -> bool:
    """Whether `value` fits. A hint that cannot be checked, such as a protocol, fits everything."""
    kind, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        call = _call.get(_Call())
        before, found = call.readings, []
        for option in args:
            found += call.readings if _matches(value, option) else []
            call.readings = before
        return call.narrow(found)
    if kind is PyTree:
        if not args or _matches(value, args[0]):
            return True
        children = jax.tree.leaves(value, is_leaf=lambda node: node is not value)
        return all(child is not value and _matches(child, hint) for child in children)
    try:
        if kind is not typing.Annotated and not isinstance(value, _WIDER.get(kind, kind)):
            return False
    except TypeError:
        return True
    if kind is tuple and len(args) > 1 and args[1] is not ...:
        return len(value) == len(args) and all(map(_matches, value, args))
    if args and kind in (dict, Mapping):
        return all(_matches(item, args[-1]) for item in value.values())
    return not (args and kind in (list, tuple, Sequence)) or all(
        _matches(x, args[0]) for x in value
    )
