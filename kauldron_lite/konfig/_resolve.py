"""Building the objects that a config describes."""

import contextlib
import copy
import dataclasses
import inspect
import sys
import textwrap
from typing import Any

from kauldron_lite._errors import UserError, located, suggest
from kauldron_lite.konfig import _nodes
from kauldron_lite.konfig._config import Name
from kauldron_lite.konfig._hashable import with_hashable_dicts
from kauldron_lite.konfig._imports import import_name
from kauldron_lite.konfig._json import Description
from kauldron_lite.konfig._nodes import QUALNAME, place, positions
from kauldron_lite.konfig._refs import Placeholder, evaluate

_Path = tuple[Any, ...]
_BUSY = object()


def resolve(cfg: Any, *, freeze: bool = True) -> Any:
    """Builds the objects that a config describes. A call that is reached twice is built once.

    An object with a `__post_konfig_resolve__(cfg)` method is then given a copy of its config.
    Fields that a class lists in `__konfig_resolve_exclude_fields__` reach it unresolved.

    Args:
        cfg: A config, or any part of one. It stays as it is.
        freeze: Whether lists become tuples, and the dicts that a Flax module is given hashable.
            Such a module can then be a static argument of `jax.jit`.

    Examples:
        >>> resolve({"half": {"__qualname__": "fractions:Fraction", "0": 1, "1": 2}})
        {'half': Fraction(1, 2)}
    """
    return _Resolver(freeze).value(cfg, ())


@dataclasses.dataclass
class _Resolver:
    freeze: bool
    refs: dict[int, Any] = dataclasses.field(default_factory=dict)
    built: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    def value(self, node: Any, path: _Path) -> Any:
        with blame(path):
            node = evaluate(node, self.refs)
            if isinstance(node, Name):
                return import_name(node.__qualname__)
        if isinstance(node, Placeholder):
            return node.value_at(place(path))
        if isinstance(node, Description):
            start = textwrap.shorten(repr(node), 120, placeholder=" ...")
            raise UserError(
                f"{place(path)} could not be saved as JSON, which only describes it: {start}. "
                "Set it again, or define it in a module that the config imports inside "
                "`with konfig.imports():`."
            )
        if id(node) not in self.built:
            self.built[id(node)] = (node, _BUSY)
            build = self.call if _nodes.is_call(node) else self.container
            self.built[id(node)] = (node, build(node, path))
        if (result := self.built[id(node)][1]) is _BUSY:
            raise UserError(f"{place(path)} contains itself.")
        return result

    def container(self, node: Any, path: _Path) -> Any:
        result = _nodes.map_children(node, lambda key, child: self.value(child, (*path, key)))
        if isinstance(result, dict):
            return {self.value(key, path): item for key, item in result.items()}
        return tuple(result) if self.freeze and type(result) is list else result

    def call(self, node: Any, path: _Path) -> Any:
        fields = _nodes.children(node)
        with blame(path):
            callee = import_name(fields.pop(QUALNAME))
        if _nodes.calls_a_result(node):
            callee = self.value(fields.pop("0"), (*path, 0))
        _check_arguments(callee, node, path)
        unresolved = getattr(callee, "__konfig_resolve_exclude_fields__", ())
        kwargs = {
            key: copy.deepcopy(node[key])
            if key in unresolved
            else self.value(child, (*path, _nodes.part_for(node, key)))
            for key, child in fields.items()
        }
        if self.freeze and _is_flax_module(callee):
            kwargs = {key: with_hashable_dicts(value) for key, value in kwargs.items()}
        args = [kwargs.pop(key) for key in positions(node)]
        with blame(path):
            result = callee(*args, **kwargs)
            if hasattr(type(result), "__post_konfig_resolve__"):
                result.__post_konfig_resolve__(copy.deepcopy(node))
        return result


def _is_flax_module(callee: Any) -> bool:
    linen = sys.modules.get("flax.linen")
    return linen is not None and isinstance(callee, type) and issubclass(callee, linen.Module)


def blame(path: _Path) -> contextlib.AbstractContextManager[None]:
    """Adds the place in the config to an error."""
    return located(place(path)) if path else contextlib.nullcontext()


def signature_of(callee: Any) -> inspect.Signature | None:
    """None for the built-in functions that publish no signature."""
    try:
        return inspect.signature(callee)
    except (TypeError, ValueError):
        return None


def keywords_of(callee: Any) -> dict[str, inspect.Parameter]:
    """The public parameters that can be given by name."""
    signature = signature_of(callee)
    return {
        name: parameter
        for name, parameter in (signature.parameters if signature else {}).items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and not name.startswith("_")
    }


def _check_arguments(callee: Any, call: Any, path: _Path) -> None:
    name = _nodes.callee_name(call)
    if not callable(callee):
        raise UserError(f"{place(path)}: {name} cannot be called. Leave out the parentheses.")
    if (signature := signature_of(callee)) is None:
        return
    args = positions(call)
    kwargs = {key: None for key in call if key != QUALNAME and not str(key).isdecimal()}
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        for key in kwargs:
            if key not in signature.parameters:
                hint = suggest(key, keywords_of(callee))
                raise UserError(f"{place((*path, key))}: {name} has no argument {key!r}. {hint}")
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UserError(f"{place(path)}: cannot call {name}: {error}.") from None
