"""Fields annotated as `Key`, and their values in a context."""

import ast
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from kauldron_lite._errors import UserError
from kauldron_lite.kontext._path import Path
from kauldron_lite.kontext._trees import get_by_path

_T = TypeVar("_T")
_MARK = "kontext.Key"

Key: TypeAlias = Annotated[Any, _MARK]
"""Annotates a field that holds a path into the context, or a dict or list of such paths."""

if TYPE_CHECKING:
    KeyTree: TypeAlias = Any
    """Annotates a field that holds a tree of keys, as in `KeyTree[Float["b n"]]`."""
else:
    KeyTree = Annotated[_T, _MARK]

REQUIRED = "__KEY_REQUIRED__"
"""The default of a key that the user must set."""


def is_key_annotated(cls_or_obj: Any) -> bool:
    """Whether a class or an instance has `Key` fields or a `__kontext_keys__` method.

    Args:
        cls_or_obj: The class or the instance.
    """
    cls = cls_or_obj if isinstance(cls_or_obj, type) else type(cls_or_obj)
    return hasattr(cls, "__kontext_keys__") or bool(_key_fields(cls))


def get_keypaths(keyed_obj: Any) -> dict[str, Any]:
    """An object's keys by name: what `__kontext_keys__()` returns, or else its `Key` fields.

    Args:
        keyed_obj: A model, loss, metric or other object with keys.
    """
    if hasattr(type(keyed_obj), "__kontext_keys__"):
        return dict(keyed_obj.__kontext_keys__())
    return {name: getattr(keyed_obj, name) for name in _key_fields(type(keyed_obj))}


def resolve_from_keyed_obj(
    context: Any, keyed_obj: Any, *, func: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """The value in `context` of each key of an object, leaving out the keys that are None.

    Args:
        context: What the paths lead into.
        keyed_obj: An object with `Key` fields or a `__kontext_keys__` method.
        func: If given, it must accept the result as keyword arguments.
    """
    owner = type(keyed_obj).__name__
    paths = {name: path for name, path in get_keypaths(keyed_obj).items() if path is not None}
    values = _resolve(context, paths, (owner,))
    if func is not None:
        try:
            inspect.signature(func).bind(**values)
        except TypeError as error:
            raise UserError(
                f"The keys of {owner}, {list(values)}, do not fit "
                f"{getattr(func, '__qualname__', func)}: {error}."
            ) from None
    return values


def resolve_from_keypaths(context: Any, key_paths: Any) -> Any:
    """Replaces each path in a pytree by its value in `context`.

    Args:
        context: What the paths lead into.
        key_paths: A path, or a dict or list of them.

    Examples:
        >>> resolve_from_keypaths({"batch": {"x": 1}}, {"inputs": ["batch.x"]})
        {'inputs': [1]}
    """
    return _resolve(context, key_paths, ())


def _resolve(context: Any, paths: Any, owner: tuple[str, ...]) -> Any:
    import jax  # Only here, so that a config can be read without it.

    def value_of(keys: Any, path: Any) -> Any:
        place = str(Path(*owner, *Path.from_jax_path(keys).parts)) or "The key"
        if isinstance(path, str) and path == REQUIRED:
            raise UserError(f"{place} is required. Set it to a key, such as 'batch.image'.")
        try:
            return get_by_path(context, path)
        except UserError as error:
            raise type(error)(f"{place}: {error}") from None

    values = jax.tree.map_with_path(value_of, paths)
    return {name: values[name] for name in paths} if isinstance(paths, dict) else values


def _key_fields(cls: type) -> list[str]:
    is_key = {}
    for base in reversed(cls.__mro__):
        module = sys.modules.get(base.__module__)
        for name, annotation in inspect.get_annotations(base).items():
            is_key[name] = _is_key(annotation, module)
    return [name for name in is_key if is_key[name]]


def _is_key(hint: Any, module: types.ModuleType | None) -> bool:
    """Reads a postponed annotation without running it, as its names may be out of reach."""
    match hint:
        case typing.ForwardRef():
            return _is_key(hint.__forward_arg__, module)
        case str():
            return _is_key(_syntax(hint), module)
        case ast.Constant(value):
            return _is_key(value, module)
        case ast.BinOp(left, _, right):
            return _is_key(left, module) or _is_key(right, module)
        case ast.Tuple(items):
            return any(_is_key(item, module) for item in items)
        case ast.Subscript(outer, inner):
            wraps = ast.unparse(outer).rpartition(".")[2] in ("Optional", "Union", "Annotated")
            return _is_key(inner if wraps else outer, module)
        case ast.Name() | ast.Attribute():
            names = ast.unparse(hint).split(".")
            found = vars(module).get(names[0]) if module and len(names) == 1 else None
            if found is None or isinstance(found, str):
                return names[-1] in ("Key", "KeyTree")
            return _is_key(found, module)
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return any(_is_key(option, module) for option in typing.get_args(hint))
    return typing.get_origin(hint) is Annotated and any(m is _MARK for m in hint.__metadata__)


@functools.cache
def _syntax(annotation: str) -> ast.expr | None:
    try:
        return ast.parse(annotation, mode="eval").body
    except SyntaxError:
        return None
