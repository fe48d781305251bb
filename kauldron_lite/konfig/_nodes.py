"""One view of the containers that a config is made of."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import ml_collections

from kauldron_lite import kontext
from kauldron_lite._aliases import ALIASES

QUALNAME = "__qualname__"
"""The field of a constructor call that names the callee, as `module:attribute`."""

CALL = "operator:call"
"""The callee of `f(a)(b)`. Its field "0" is `f(a)`, and the rest are the second arguments."""


class Deferred:
    """Base of what stands in for a value until the config is resolved."""


class Importable(Deferred):
    """Base of what stands in for the object that its `__qualname__` names."""

    __qualname__: str


def is_dict(node: Any) -> bool:
    return isinstance(node, dict | ml_collections.ConfigDict)


def is_call(node: Any) -> bool:
    return is_dict(node) and QUALNAME in node


def calls_a_result(node: Any) -> bool:
    return is_call(node) and node[QUALNAME] == CALL and "0" in node


def is_sequence(node: Any) -> bool:
    return type(node) in (list, tuple) or (isinstance(node, tuple) and hasattr(node, "_fields"))


def is_record(node: Any) -> bool:
    """Whether it is a real dataclass object, such as a model that the config file defines."""
    return dataclasses.is_dataclass(node) and not isinstance(node, type | Deferred)


def children(node: Any) -> dict[Any, Any]:
    """What a container holds, references unevaluated. Unlike `items`, no field can hide it."""
    if isinstance(node, ml_collections.ConfigDict):
        return {key: ml_collections.ConfigDict.__getitem__(node, key) for key in node}
    if isinstance(node, dict):
        return dict(node)
    if is_sequence(node):
        return dict(enumerate(node))
    if is_record(node):
        return {f.name: getattr(node, f.name, None) for f in dataclasses.fields(node) if f.init}
    return {}


def key_in(node: Any, key: Any) -> Any:
    """The key as `children` spells it. Positional arguments are the fields "0", "1" and so on."""
    if is_call(node) and isinstance(key, int):
        return str(key)
    if is_sequence(node):
        if key in getattr(node, "_fields", ()):
            return node._fields.index(key)
        if str(key).removeprefix("-").isdecimal():
            return int(key) + len(node) if -len(node) <= int(key) < 0 else int(key)
    return key


def part_for(node: Any, key: Any) -> Any:
    """The key as a path spells it: a positional argument by its index."""
    return int(key) if is_call(node) and str(key).isdecimal() else key


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A container like `node` that holds `items`."""
    if is_record(node):
        return dataclasses.replace(node, **items)
    if is_sequence(node):
        return getattr(node, "_make", type(node))(items.values())
    return items


def map_children(node: Any, fn: Callable[[Any, Any], Any]) -> Any:
    """Rebuilds a container from `fn(key, child)`. Any other value is returned as it is."""
    if is_dict(node) or is_sequence(node) or (is_record(node) and holds_config(node)):
        return rebuild(node, {key: fn(key, child) for key, child in children(node).items()})
    return node


def holds_config(node: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether there is anything to resolve in `node`."""
    if isinstance(node, Deferred | ml_collections.ConfigDict | ml_collections.FieldReference):
        return True
    return id(node) not in above and any(
        holds_config(child, (*above, id(node))) for child in children(node).values()
    )


def redefined_classes(node: Any, above: tuple[int, ...] = ()) -> set[str]:
    """The classes of the objects in `node` that a notebook has defined again since."""
    cls, found = node if isinstance(node, type) else type(node), set()
    latest = getattr(sys.modules["__main__"], cls.__qualname__, cls)
    if cls.__module__ == "__main__" and isinstance(latest, type) and latest is not cls:
        found.add(cls.__qualname__)
    inside = () if id(node) in above else children(node).values()
    return found.union(*(redefined_classes(child, (*above, id(node))) for child in inside))


def place(path: tuple[Any, ...]) -> str:
    """A path as the command line spells it, such as `cfg.model.layers[0]`."""
    return str(kontext.Path("cfg", *path))


def positions(call: Any) -> list[str]:
    """The fields of a constructor call that are its positional arguments."""
    keys = sorted((key for key in call if str(key).isdecimal()), key=int)
    return keys[1:] if calls_a_result(call) else keys


def callee_name(call: Any) -> str:
    """What is called, as a config spells it."""
    return repr(children(call)["0"]) if calls_a_result(call) else short_name(call[QUALNAME])


def short_name(qualname: str) -> str:
    """`kauldron_lite.kd:train.Trainer` as a config spells it: `kd.train.Trainer`."""
    dotted = qualname.replace(":", ".").rstrip(".")
    root, _, rest = dotted.partition(".")
    return rest if rest and root in ("kauldron_lite", *ALIASES) else dotted


def identity(qualname: str) -> str:
    """The same for `kauldron_lite.kd:train.Trainer` and `kauldron_lite.train:Trainer`."""
    return short_name(qualname).removeprefix("kd.")
