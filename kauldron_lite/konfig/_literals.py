"""Reading the text of a flag as a value of the type that its field has."""

import ast
import inspect
import math
import os
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from kauldron_lite._errors import UserError
from kauldron_lite.konfig._config import Name
from kauldron_lite.konfig._refs import Placeholder

_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}


class FlagText(str):
    """An override that is still text. Any other value is taken as it is."""


def parse(text: str, old: Any, declared: set[type]) -> Any:
    """Reads a literal. Nothing is evaluated.

    Args:
        text: What the user typed.
        old: The field's value or default so far.
        declared: The types that the field's annotation allows.
    """
    text = str(text)
    if text == "None" and declared != {str}:
        return None
    if text.startswith("py::") or (isinstance(old, Name) and text.partition(".")[2].isidentifier()):
        raise UserError(
            f"{text!r} is code, and an override is a literal. Let an argument of the config "
            "choose it: --cfg=FILE.py:ARGS."
        )
    kinds = declared | (types_in(old.field_type) if isinstance(old, Placeholder) else {type(old)})
    kinds.discard(type(None))
    textual = {kind for kind in kinds if issubclass(kind, str | os.PathLike)}
    if textual and textual == kinds:
        return text
    try:
        value = literal(text)
    except ValueError:
        needs_literal = any(issubclass(kind, int | float | Sequence | Mapping) for kind in kinds)
        if textual or not (needs_literal or text.startswith(("(", "[", "{"))):
            return text
        raise UserError(
            f"cannot read {text!r}. Write a Python literal, such as 3, 1e-3, true, None, (8,) "
            "or ['a', 'b']."
        ) from None
    value = _convert(value, text, kinds)
    return text if textual and type(value) not in (*kinds, str, list, tuple, dict) else value


def literal(text: str) -> Any:
    """`ast.literal_eval`, also with the words true, false, inf and nan. Raises ValueError."""
    try:
        return ast.literal_eval(_Words().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(text) from error


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _convert(value: Any, text: str, kinds: set[type]) -> Any:
    if kinds == {bool}:
        if value not in (0, 1):
            raise UserError(f"this is true or false, not {text!r}.")
        return bool(value)
    is_sequence = kinds and all(issubclass(kind, Sequence) for kind in kinds)
    if is_sequence and isinstance(value, int | float):
        raise UserError(f"this is a sequence. For one item, write [{text}] or ({text},).")
    if type(value) is int and float in kinds and int not in kinds:
        return float(value)
    is_count = type(value) is float and "e" in text.lower() and value.is_integer()
    return int(value) if is_count and int in kinds and float not in kinds else value


def declared_types(callee: Any, parameter: inspect.Parameter) -> set[type]:
    """The types that a parameter's annotation allows, as far as it can be understood."""
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    module = sys.modules.get(getattr(callee, "__module__", ""))
    try:
        return types_in(typing.get_type_hints(holder, vars(module) if module else {})["it"])
    except Exception:  # A postponed annotation may name what exists only for type checkers.
        return set()


def types_in(hint: Any) -> set[type]:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(types_in, args))
    if origin is typing.Literal:
        return set(map(type, args))
    kind = origin or hint
    says_nothing = kind in (Any, object, inspect.Parameter.empty)
    return {kind} if isinstance(kind, type) and not says_nothing else set()
