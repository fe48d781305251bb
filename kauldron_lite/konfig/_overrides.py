"""Changing the fields of a config by path, as `--cfg.a.b=VALUE` does."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any

from kauldron_lite import kontext
from kauldron_lite._errors import UserError, suggest
from kauldron_lite.konfig import _nodes
from kauldron_lite.konfig._config import ConfigDict
from kauldron_lite.konfig._imports import import_name
from kauldron_lite.konfig._literals import FlagText, declared_types, parse
from kauldron_lite.konfig._nodes import QUALNAME, place, positions
from kauldron_lite.konfig._refs import evaluate
from kauldron_lite.konfig._resolve import blame, keywords_of, resolve

_Path = tuple[Any, ...]


def apply_overrides(cfg: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Sets each path in turn. It must exist, or be a named argument of the call that it is in.

    >>> cfg = ConfigDict(aux={"name": "a", "steps": 10})
    >>> apply_overrides(cfg, {"aux.name": FlagText("1e3"), "**.steps": FlagText("1e3")})
    >>> cfg
    {'aux': {'name': '1e3', 'steps': 1000}}
    """
    for text, value in overrides.items():
        pattern = kontext.Path.from_str(text)
        if not pattern.parts or any(isinstance(part, slice | list) for part in pattern.parts):
            raise UserError(f"An override needs a path of names and indices, not {text!r}.")
        for path in _expand(cfg, pattern) if kontext.has_wildcard(pattern) else [pattern]:
            _assign(cfg, (), path.parts, value)


def read_value(value: Any, old: Any, callee: Any, key: Any, path: _Path) -> Any:
    """Parses an override that is text, by the old value and what `callee` declares for `key`."""
    if not isinstance(value, FlagText):
        return value
    parameter = keywords_of(callee).get(key)
    if parameter and old is inspect.Parameter.empty:
        old = parameter.default
    declared = declared_types(callee, parameter) if parameter else set()
    with blame(path):
        value = parse(value, None if old is inspect.Parameter.empty else old, declared)
        hint = parameter.annotation if parameter else None
        if typing.get_origin(hint) is typing.Literal and value not in (
            choices := typing.get_args(hint)
        ):
            raise UserError(f"{value!r} is not a valid choice. {suggest(value, choices)}")
    return value


def _expand(cfg: ConfigDict, pattern: kontext.Path) -> list[kontext.Path]:
    """`**.x` matches the fields that are set. `a.*.x` also adds `x` to each call that takes it."""
    parent, name = kontext.Path(*pattern.parts[:-1]), pattern.parts[-1]
    takers = [
        kontext.Path(*path.parts, name)
        for path in ([] if str(parent).endswith("**") else kontext.find_paths(cfg, parent))
        if name in keywords_of(_callee(kontext.get_by_path(cfg, path), path.parts))
    ]
    try:
        return list(dict.fromkeys(takers + kontext.find_paths(cfg, pattern)))
    except kontext.MissingPathError:
        if not takers:
            raise
        return takers


def _assign(node: Any, above: _Path, parts: _Path, value: Any) -> Any:
    """Changes a config in place. Of any other container it returns a changed copy."""
    items, name, rest = _nodes.children(node), _nodes.key_in(node, parts[0]), parts[1:]
    path = (*above, _nodes.part_for(node, name))
    callee = None if name in items and rest else _callee(node, above)
    keywords = list(keywords_of(callee))
    slots = positions(node) if _nodes.is_call(node) else []
    given_by_position = dict(zip(keywords, slots, strict=False))
    key = name if name in items else given_by_position.get(name, name)
    if key not in items and (rest or key not in keywords):
        raise UserError(_no_such_field(node, path, rest, keywords))

    old = _current(items[key]) if key in items else inspect.Parameter.empty
    if not rest:
        new = read_value(value, old, callee, name, path)
    else:
        new = _assign(evaluate(items[key], {}) if old is None else old, path, rest, value)
        if new is _current(items[key]):  # Changed in place: a reference to it stays one.
            return node
    if isinstance(node, ConfigDict):
        node[key] = new
        return node
    return _nodes.rebuild(node, items | {key: new})


def _current(value: Any) -> Any:
    """None for a reference that cannot be followed yet: the override may be what mends it."""
    try:
        return evaluate(value, {})
    except UserError:
        return None


def _callee(node: Any, path: _Path) -> Any:
    """What declares the fields of `node`, if anything does."""
    if _nodes.calls_a_result(node):
        with blame(path):
            return resolve(node["0"])
    if _nodes.is_call(node):
        with blame(path):
            callee = import_name(node[QUALNAME])
        # A class method that names no argument, such as `eval_only(**fields)`, passes them on.
        owner = getattr(callee, "__self__", None)
        return owner if isinstance(owner, type) and not keywords_of(callee) else callee
    return type(node) if _nodes.is_record(node) else None


def _no_such_field(node: Any, path: _Path, rest: _Path, keywords: list[str]) -> str:
    problem, parent = f"Cannot set --{place(path + rest)}", path[:-1]
    if path[-1] in keywords:
        return f"{problem}: the config does not set {place(path)}. Set it there first."
    keys = [key for key in [*_nodes.children(node), *keywords] if key != QUALNAME]
    choices = {str(key): _nodes.part_for(node, key) for key in keys}
    if not choices or isinstance(node, _nodes.Deferred):
        return f"{problem}: {place(parent)} is {node!r:.80}, which has no fields to change."
    for key, child in _nodes.children(node).items():
        if path[-1] in _nodes.children(child):  # As in --cfg.lr for --cfg.aux.lr.
            below = place((*parent, _nodes.part_for(node, key), path[-1]))
            return f"{problem}: there is no {place(path)}. Did you mean {below!r}?"
    hint = suggest(path[-1], choices)
    for text, key in choices.items():
        hint = hint.replace(repr(text), repr(place((*parent, key))))
    return f"{problem}: there is no {place(path)}. {hint}"
