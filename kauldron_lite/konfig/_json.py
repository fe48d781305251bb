"""Configs as strict JSON. What JSON has no spelling for is an object with one `__marked__` key."""

import dataclasses
import enum
import json
import math
import operator
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from kauldron_lite import kontext
from kauldron_lite._errors import UserError
from kauldron_lite.konfig import _nodes
from kauldron_lite.konfig._display import one_line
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


def to_json(cfg: Any, **dumps_kwargs: Any) -> str:
    return json.dumps(_Encoder().encode(cfg), **{"indent": 2, **dumps_kwargs}, allow_nan=False)


def from_json(text: str, *, new_config: Callable[..., Any], new_name: Callable[..., Any]) -> Any:
    try:
        cfg = json.loads(text, object_hook=_Decoder(new_config, new_name).decode)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"This is not a config in JSON: {error}") from None
    if not _nodes.is_dict(cfg):
        raise UserError(f"A config in JSON is an object, not {text[:40]!r}.")
    return cfg


def has_marks(node: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether plain dicts and lists hold what `to_json` writes for a tuple, a name and so on."""
    if type(node) not in (dict, list) or id(node) in above:
        return False
    is_marked = type(node) is dict and not _MARKS.isdisjoint(node)
    children = _nodes.children(node).values()
    return is_marked or any(has_marks(child, (*above, id(node))) for child in children)


def from_loaded(tree: Any, *, new_config: Callable[..., Any], new_name: Callable[..., Any]) -> Any:
    """Like `from_json`, for what `json.loads` gave."""
    decoder = _Decoder(new_config, new_name)

    def decode(node: Any) -> Any:
        if type(node) is dict:
            return decoder.decode({key: decode(child) for key, child in node.items()})
        return [decode(child) for child in node] if type(node) is list else node

    try:
        if not _nodes.is_dict(cfg := decode(tree)):
            raise ValueError(f"it stands for {cfg!r}")
        return cfg
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"This dict has the keys of `to_json`, but is not a config: {error}"
        ) from None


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
            case _nodes.Importable():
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
                return self._encode_call("numpy:dtype", value.name)
            case slice():
                return self._encode_call("builtins:slice", value.start, value.stop, value.step)
            case set() | frozenset():
                return self._encode_call(
                    f"builtins:{type(value).__name__}", sorted(value, key=repr)
                )
        # An address would make every launch look like a changed config.
        text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(evaluate_within(value, self._refs)))
        return {"__description__": one_line(text)}

    def _encode_call(self, qualname: str, *args: Any) -> dict[str, Any]:
        return {QUALNAME: qualname} | {str(i): self.encode(arg) for i, arg in enumerate(args)}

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


@dataclasses.dataclass
class _Decoder:
    new_config: Callable[[dict[Any, Any]], Any]
    new_name: Callable[[str], Any]
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def decode(self, fields: dict[str, Any]) -> Any:
        match fields:
            case {"__const__": str(qualname)}:
                module, colon, attribute = qualname.partition(":")
                return self.new_name(_MOVED_MODULES.get(module, module) + colon + attribute)
            case {"__description__": text}:
                return Description(text)
            case {"__float__": text}:
                return float(text)
            case {"__required__": _}:
                return required()
            case {"__tuple__": items}:
                return tuple(items)
        number = fields.pop("__id__", None)
        cfg = self.new_config(dict(fields.get("__items__", fields)))
        return cfg if number is None else self.shared.setdefault(number, cfg)
