"""Reading, writing, filtering and flattening nested values by path."""

import dataclasses
import difflib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kauldron_lite._errors import UserError, suggest
from kauldron_lite.kontext._builder import PathBuilder
from kauldron_lite.kontext._path import Path, Wildcard, has_wildcard

PathLike = str | tuple[Any, ...] | Path
_Parts = tuple[Any, ...]
_MISSING: Any = object()


class MissingPathError(UserError, KeyError):
    """A path leads nowhere."""

    __str__ = Exception.__str__  # That of KeyError would add quotes.


def get_by_path(obj: Any, path: PathLike, default: Any = ...) -> Any:
    """The value at a path.

    Args:
        obj: Nested dicts, lists, tuples, arrays and objects.
        path: A key, such as `a.b[0]`.
        default: Returned if the path leads nowhere. Without it, that is an error that offers the
            nearest key.

    Examples:
        >>> get_by_path({"batch": {"values": [1, 2, 3]}}, "batch.values[1:]")
        [2, 3]
    """
    parts = _parts(path)
    node = obj
    for depth, part in enumerate(parts):
        if (child := _child(node, part)) is _MISSING:
            if default is not ...:
                return default
            hint = _hint(obj, node, parts, depth)
            raise MissingPathError(f"There is no {str(Path(*parts))!r}. {hint}")
        node = child
    return node


def find_paths(obj: Any, path: PathLike) -> list[Path]:
    """The existing places that `path` matches, without those that lie inside another match."""
    parts = _parts(path)
    found: list[_Parts] = []
    for match in _matches(obj, parts, ()):
        if not any(match[: len(outer)] == outer for outer in found):
            found = [inner for inner in found if inner[: len(match)] != match] + [match]
    if not found:
        if not has_wildcard(Path(*parts)):
            get_by_path(obj, parts)
        hint = suggest(Path(*parts), _named_like(obj, parts[-1]) or _all_paths(obj))
        raise MissingPathError(f"Nothing matches {str(Path(*parts))!r}. {hint}")
    return [Path(*match) for match in found]


def set_by_path(obj: Any, path: PathLike, value: Any) -> list[str]:
    """Sets the values that a path matches, and returns their paths.

    Args:
        obj: A nested value or a config, which is changed in place.
        path: A key. `*` matches one level and `**` any number. With those, no new key is added.
        value: The new value.
    """
    pattern = Path(*_parts(path))
    paths = find_paths(obj, pattern) if has_wildcard(pattern) else [pattern]
    for target in paths:
        _set(obj, target.parts, value)
    return [str(target) for target in paths]


def filter_by_path(obj: Any, path: PathLike) -> Any:
    """The parts of `obj` that `path` matches, in their dicts, lists and tuples.

    Args:
        obj: A nested value.
        path: A key. `*` matches one level and `**` any number. No match is an error.

    Examples:
        >>> filter_by_path({"a": {"bias": 1, "kernel": 2}, "b": {"kernel": 3}}, "**.bias")
        {'a': {'bias': 1}}
    """
    return _keep(obj, [match.parts for match in find_paths(obj, path)])


def flatten_with_path(
    pytree: Any,
    *,
    prefix: str = "",
    separator: str | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> dict[str, Any]:
    """The leaves of a pytree or a config, by their path.

    Args:
        pytree: The pytree or config.
        prefix: A first part for every path.
        separator: Joins the parts of a path. None spells paths as keys.
        is_leaf: Says which nodes to keep whole.

    Examples:
        >>> flatten_with_path({"a": [1, {"b": 2}]}, prefix="x")
        {'x.a[0]': 1, 'x.a[1].b': 2}
    """
    import jax  # Only here, so that a config can be read without it.

    def leaves(tree: Any, above: _Parts) -> Iterator[tuple[_Parts, Any]]:
        for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
            parts = above + Path.from_jax_path(keys).parts
            if isinstance(leaf, Mapping) and not (is_leaf and is_leaf(leaf)):
                yield from leaves(_children(leaf), parts)
            else:
                yield parts, leaf

    return {
        str(Path(*parts)) if separator is None else separator.join(map(str, parts)): leaf
        for parts, leaf in leaves(pytree, (prefix,) if prefix else ())
    }


def _parts(path: Any) -> _Parts:
    if isinstance(path, tuple):
        return path
    if isinstance(path, Path):
        return path.parts
    if isinstance(path, str | PathBuilder):
        return Path.from_str(str(path)).parts
    raise UserError(f"A key is a string such as 'batch.image', not {path!r}.")


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping):
        return {key: node[key] for key in node}
    if isinstance(node, list | tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return {}


def _child(node: Any, part: Any) -> Any:
    try:
        if isinstance(node, Mapping):
            return node[part] if part in node else _MISSING  # noqa: SIM401 (`get` may be a key)
        if isinstance(part, str):
            if not (part.isdecimal() and isinstance(node, list | tuple)):
                return getattr(node, part, _MISSING)
            part = int(part)
        is_jax = (jax := sys.modules.get("jax")) and isinstance(node, jax.Array)
        if is_jax and all(isinstance(size, int) for size in node.shape):
            np.broadcast_to(0, node.shape)[part]  # JAX would clamp an index that is out of range.
        return node[part]
    except (LookupError, TypeError):
        return _MISSING


def _matches(node: Any, pattern: _Parts, above: _Parts) -> Iterator[_Parts]:
    if not pattern:
        yield above
        return
    part, rest = pattern[0], pattern[1:]
    if part is Wildcard.MANY:
        yield from _matches(node, rest, above)
        rest = pattern
    if isinstance(node, list | tuple) and str(part).removeprefix("-").isdecimal():
        keys, index = list(_children(node)), int(part)
        part = keys[index] if -len(keys) <= index < len(keys) else part
    for key, child in _children(node).items():
        if isinstance(part, Wildcard) or key == part:
            yield from _matches(child, rest, (*above, key))


def _set(root: Any, parts: _Parts, value: Any) -> None:
    if not parts:
        raise UserError("set_by_path changes the inside of a mutable value, not the value itself.")
    parent, last = get_by_path(root, parts[:-1]), parts[-1]
    if isinstance(parent, Mapping):
        parent[last] = value  # type: ignore[index]
        return
    get_by_path(root, parts)
    if not isinstance(parent, list | tuple):
        setattr(parent, last, value)
        return
    fields = getattr(parent, "_fields", ())
    items = parent if isinstance(parent, list) else list(parent)
    items[fields.index(last) if last in fields else int(last)] = value
    if isinstance(parent, tuple):
        _set(root, parts[:-1], type(parent)(*items) if fields else tuple(items))


def _keep(node: Any, matches: list[_Parts]) -> Any:
    if () in matches:
        return node
    kept = {}
    for key, child in _children(node).items():
        if below := [match[1:] for match in matches if match[0] == key]:
            kept[key] = _keep(child, below)
    return type(node)(kept.values()) if type(node) in (list, tuple) else kept


def _walk(node: Any, above: _Parts = ()) -> Iterator[_Parts]:
    for key, child in _children(node).items():
        yield (*above, key)
        yield from _walk(child, (*above, key))


def _all_paths(root: Any) -> list[Path]:
    return [Path(*parts) for parts in _walk(root)]


def _named_like(root: Any, name: Any) -> list[Path]:
    return [path for path in _all_paths(root) if _nearest(name, path.parts[-1:])]


def _nearest(name: Any, choices: Any) -> list[str]:
    return difflib.get_close_matches(str(name), [key for key in choices if isinstance(key, str)])


def _hint(root: Any, node: Any, parts: _Parts, depth: int) -> str:
    """What the user may have meant, when `parts[depth]` is not in `node`."""
    above, rest, siblings = parts[:depth], parts[depth + 1 :], _children(node)
    near = [(*above, name) for name in _nearest(parts[depth], siblings)]
    whole = [start + rest for start in near if get_by_path(root, start + rest, None) is not None]
    moved = [path for path in _walk(root) if isinstance(parts[-1], str) and path[-1] == parts[-1]]
    if guesses := whole or moved or near:
        return f"Did you mean {' or '.join(repr(str(Path(*guess))) for guess in guesses[:3])}?"
    if siblings:
        return suggest("", (Path(*above, key) for key in siblings))
    if hasattr(node, "shape"):
        return f"{str(Path(*above))!r} is an array of shape {node.shape}."
    return f"{str(Path(*above))!r} is {node!r:.80}."
