"""Configs as strict JSON. What JSON has no spelling for is an object with one `__marked__` key."""

import dataclasses
import enum
import json
import math
import operator
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.konfig import _nodes
from kauldron_lite.konfig._config import ConfigDict
from kauldron_lite.konfig._imports import Name, identity
from kauldron_lite.konfig._nodes import QUALNAME
from kauldron_lite.konfig._refs import Placeholder, evaluate, evaluate_within, required

CONFIG_MODULE_PREFIX = "_config_file_"
"""Starts the module name of a loaded config file, which no other process can import."""

_MARKS = {
    "__const__",
    "__description__",
    "__float__",
    "__id__",
    "__items__",
    "__required__",
    "__tuple__",
}
_MOVED_MODULES = {  # A saved config names a real class by the module that defined it then.
    "kauldron_lite.nn._classifiers": "kauldron_lite.models._classifiers",
    "kauldron_lite.nn._gpt2": "kauldron_lite.models._gpt2",
    "kauldron_lite.nn._hub": "kauldron_lite.models._tokenizers",
    "kauldron_lite.nn._lora": "kauldron_lite.models._lora",
    "kauldron_lite.nn._sampler": "kauldron_lite.models._sampler",
    "kauldron_lite.nn._vit": "kauldron_lite.models._vit",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Description(_nodes.Deferred):
    """All that JSON kept of a value such as a lambda."""

    text: str

    def __repr__(self) -> str:
        return self.text


def to_json(cfg: ConfigDict, **dumps_kwargs: Any) -> str:
    return json.dumps(_Encoder().encode(cfg), **{"indent": 2, **dumps_kwargs}, allow_nan=False)


def from_json(text: str) -> ConfigDict:
    shared: dict[Any, ConfigDict] = {}
    try:
        cfg = json.loads(text, object_hook=lambda fields: _decode(fields, shared))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"This is not a config in JSON: {error}") from None
    if not isinstance(cfg, ConfigDict):
        raise UserError(f"A config in JSON is an object, not {text[:40]!r}.")
    return cfg


def differences(old_json: str, new_json: str) -> list[tuple[str, str, str]]:
    """Where two configs in JSON differ: the path, and each value as one line of text.

    >>> differences('{"aux": {"lr": 0.1}}', '{"aux": {"lr": 0.2}, "name": "b"}')
    [('aux.lr', '0.1', '0.2'), ('name', '<not set>', "'b'")]
    """
    return list(_differences(from_json(old_json), from_json(new_json), ()))


class _Encoder:
    def __init__(self) -> None:
        self._refs: dict[int, Any] = {}
        self._calls: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._num_shared = 0

    def encode(self, value: Any) -> Any:
        value = evaluate(value, self._refs)
        if _nodes.is_dict(value):
            return self._encode_dict(value)
        if type(value) in (list, tuple):
            items = [self.encode(item) for item in value]
            return items if isinstance(value, list) else {"__tuple__": items}
        match value:
            case Name():
                return {"__const__": value.__qualname__}
            case Placeholder():
                return {"__required__": True} if value.required else None
            case _ if qualname := _importable_name(value):
                return {"__const__": qualname}
            case float() if not math.isfinite(value):
                return {"__float__": str(value)}
            case None | int() | float() | str():
                return value
            case np.integer() | np.floating() | np.bool_():
                return self.encode(value.item())
            case os.PathLike() | kontext.Path() | kontext.PathBuilder():
                return str(value)
            case np.dtype():
                return self.encode(Name("numpy:dtype")(value.name))
            case slice():
                return self.encode(Name("builtins:slice")(value.start, value.stop, value.step))
            case set() | frozenset():
                return self.encode(
                    Name(f"builtins:{type(value).__name__}")(sorted(value, key=repr))
                )
        # An address would make every launch look like a changed config.
        text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(evaluate_within(value, self._refs)))
        return {"__description__": _one_line(text)}

    def _encode_dict(self, node: Any) -> dict[str, Any]:
        if id(node) in self._calls:  # A shared call is written in full each time, under one id.
            encoded = self._calls[id(node)][1]
            if "__id__" not in encoded:
                encoded["__id__"] = self._num_shared
                self._num_shared += 1
            return encoded
        fields = sorted(_nodes.children(node).items(), key=lambda field: field[0] != QUALNAME)
        if all(isinstance(key, str) and key not in _MARKS for key, _ in fields):
            encoded = {key: self.encode(child) for key, child in fields}
        else:
            encoded = {"__items__": [self.encode(list(field)) for field in fields]}
        if _nodes.is_call(node):
            self._calls[id(node)] = (node, encoded)
        return encoded


def _importable_name(value: Any) -> str | None:
    """The name by which another process finds this very class, function or enum member."""
    if value is ...:
        return "builtins:Ellipsis"
    if isinstance(value, enum.Enum):
        owner = _importable_name(type(value))
        return f"{owner}.{value.name}" if owner and value.name in type(value).__members__ else None
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    try:
        found = operator.attrgetter(name)(sys.modules.get(module))
    except AttributeError:
        return None
    is_script = module == "__main__" or module.startswith(CONFIG_MODULE_PREFIX)
    return f"{module}:{name}" if found is value and not is_script else None


def _decode(fields: dict[str, Any], shared: dict[Any, ConfigDict]) -> Any:
    match fields:
        case {"__const__": str(qualname)}:
            module, colon, attribute = qualname.partition(":")
            return Name(_MOVED_MODULES.get(module, module) + colon + attribute)
        case {"__description__": text}:
            return Description(text)
        case {"__float__": text}:
            return float(text)
        case {"__required__": _}:
            return required()
        case {"__tuple__": items}:
            return tuple(items)
    number = fields.pop("__id__", None)
    cfg = ConfigDict(dict(fields.get("__items__", fields)))
    return cfg if number is None else shared.setdefault(number, cfg)


def _differences(old: Any, new: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, str, str]]:
    olds, news = _nodes.children(old), _nodes.children(new)
    if _nodes.is_dict(old) and _nodes.is_dict(new):
        comparable = identity(olds.pop(QUALNAME, "")) == identity(news.pop(QUALNAME, ""))
        # Only here does the order of keywords matter: it is the order of the optimizer's steps.
        if _nodes.is_call(old) and old[QUALNAME].endswith("named_chain"):
            comparable &= list(olds) == list(news)
    else:
        comparable = _nodes.is_sequence(old) and type(old) is type(new) and len(old) == len(new)
    if comparable:
        unset = Description("<not set>")
        for key in olds | news:
            yield from _differences(olds.get(key, unset), news.get(key, unset), (*path, key))
    elif repr(old) != repr(new):
        where = _nodes.place(path).removeprefix("cfg.")
        yield where, _one_line(repr(old)), _one_line(repr(new))


def _one_line(text: str) -> str:
    text = re.sub(r"(?<=[(\[{])\n *|,?\n *(?=[)\]}])", "", text)
    return re.sub(r"\n *", " ", text)
