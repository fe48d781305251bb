"""A config, or an object built from one, as text and as a notebook shows it."""

import dataclasses
import html
import os
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from kauldron_lite._inherit import is_inherited
from kauldron_lite.konfig import _nodes
from kauldron_lite.konfig._nodes import QUALNAME, positions

_LINE_LENGTH = 72
_MAX_ITEMS = 100
_MAX_DEPTH = 12


def as_code(cfg: Any) -> str:
    """A config in full, as its file could have spelt it."""
    if QUALNAME not in cfg:
        return _bracket("{", [f"{k!r}: {_spell(v)}" for k, v in _nodes.children(cfg).items()], "}")
    start, arguments, end = _call_parts(cfg)
    return _bracket(start, [label + _spell(value) for label, value in arguments], end)


def for_notebook(value: Any) -> dict[str, str]:
    """What a `_repr_mimebundle_` method returns."""
    return {"text/plain": as_text(value), "text/html": as_html(value)}


def as_text(value: Any, depth: int = 0) -> str:
    """`value` as constructor calls, with an array's shape in place of its numbers.

    >>> import numpy as np
    >>> as_text({"mean": np.zeros((8, 3)), "activation": np.tanh})
    "{'mean': float64[8, 3], 'activation': tanh}"
    """
    if not (parts := _parts(value)):
        return _leaf(value)
    start, items, end = parts
    shown = items[: _MAX_ITEMS if depth < _MAX_DEPTH else 0]
    texts = [label + as_text(item, depth + 1) for label, item in shown]
    return _bracket(start, texts + ["…"] * (len(shown) < len(items)), end)


def as_html(value: Any) -> str:
    """The same, with each field of several lines folded."""
    start, items, end = _parts(value) or (_leaf(value), [], "")
    rows = []
    for label, item in items:
        first, _, rest = html.escape(label + as_text(item)).partition("\n")
        folded = f"<details><summary>{first}</summary>{rest}</details>"
        rows.append(f'<div style="margin-left: 2em">{folded if rest else first}</div>')
    body = html.escape(start) + "".join(rows) + end
    return f'<pre style="white-space: pre-wrap">{body}</pre>'  # In a `pre`, a "$" starts no maths.


def _parts(value: Any) -> tuple[str, list[tuple[str, Any]], str] | None:
    """A container's opening, its labelled items and its closing."""
    items = _nodes.children(value)
    if _nodes.is_call(value):
        return _call_parts(value)
    if _nodes.is_dict(value) or isinstance(value, Mapping):
        return "{", [(f"{key!r}: ", item) for key, item in (items or value).items()], "}"
    if _nodes.is_record(value):
        chosen = [f.name for f in dataclasses.fields(value) if f.init and _was_set(value, f)]
        return f"{type(value).__name__}(", [(f"{key}=", items[key]) for key in chosen], ")"
    if items and hasattr(value, "_fields") and all(map(callable, value)):  # An Optax optimizer.
        return f"{type(value).__name__}(…", [], ")"
    return ("[", [("", item) for item in items.values()], "]") if items else None


def _was_set(record: Any, field: dataclasses.Field[Any]) -> bool:
    """Whether a field is the user's choice, not a default or inherited from the trainer."""
    value = getattr(record, field.name, None)
    if not field.repr or value is field.default or is_inherited(record, field.name):
        return False
    make = field.default_factory
    default = field.default if make is dataclasses.MISSING else make()
    spell = as_text if _nodes.is_record(default) else _leaf
    return type(value) is not type(default) or spell(value) != spell(default)


def _leaf(value: Any) -> str:
    if isinstance(value, _nodes.Deferred):
        return repr(value)
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"{getattr(value, 'dtype', type(value).__name__)}{list(shape)}"
    text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return getattr(value, "__name__", text if len(text) <= 200 else f"{text[:200]}…")


def _call_parts(call: Any) -> tuple[str, list[tuple[str, Any]], str]:
    """A constructor call's opening, its labelled arguments and its closing."""
    fields = _nodes.children(call)
    name, args = _nodes.callee_name(call), [("", fields.pop(k)) for k in positions(call)]
    fields = {key: value for key, value in fields.items() if key not in (QUALNAME, "0")}
    return f"{name}(", args + [(f"{key}=", value) for key, value in fields.items()], ")"


def _spell(value: Any) -> str:
    if type(value) is list:
        return _bracket("[", [_spell(item) for item in value], "]")
    if type(value) is tuple and "\n" in repr(value):
        return _bracket("(", [_spell(item) for item in value], ")")
    return repr(value)


def _bracket(start: str, items: list[str], end: str) -> str:
    line = f"{start}{', '.join(items)}{end}"
    if len(line) <= _LINE_LENGTH and "\n" not in line:
        return line
    return "\n".join([start, *(textwrap.indent(f"{item},", "    ") for item in items), end])


def one_line(text: str) -> str:
    """What `as_code` has spread over several lines, on one."""
    text = re.sub(r"(?<=[(\[{])\n *|,?\n *(?=[)\]}])", "", text)
    return re.sub(r"\n *", " ", text)
