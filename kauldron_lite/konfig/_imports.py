"""Imports that give stand-ins while a config is written, and real objects when it is resolved."""

import builtins
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from kauldron_lite._aliases import ALIASES, HOW_TO_ALIAS
from kauldron_lite._errors import UserError, suggest
from kauldron_lite.konfig._config import Name, register_default_values
from kauldron_lite.konfig._nodes import identity, short_name
from kauldron_lite.konfig._refs import placeholder, required


@contextlib.contextmanager
def imports(*, lazy: bool = False) -> Iterator[None]:
    """Makes the block's `import` statements give proxies, whose calls build configs.

    Args:
        lazy: Imports nothing until the config is resolved.

    Examples:
        >>> with imports():
        ...     import fractions
        >>> fractions.Fraction(1, denominator=3)
        fractions.Fraction(1, denominator=3)
    """
    real_import, importer = builtins.__import__, sys._getframe(2).f_globals

    def import_stand_in(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if globals is not importer:
            return real_import(name, globals, locals, fromlist, level)
        if "*" in (fromlist or ()):
            raise UserError(f"`from {name} import *` cannot be used inside konfig.imports().")
        if not lazy:
            with explaining_kauldron():
                real_import(name, globals, locals, fromlist, level)
        name = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
        if not fromlist:
            return Name(name.partition(".")[0], (name,))
        found = {} if lazy else vars(sys.modules[name])
        modules = (f"{name}.{item}" for item in fromlist if isinstance(found.get(item), ModuleType))
        return Name(name, tuple(modules))

    builtins.__import__ = import_stand_in
    try:
        yield
    finally:
        builtins.__import__ = real_import


@contextlib.contextmanager
def mock_modules() -> Iterator[None]:
    """Within the block, the caller's global modules act as if `imports` had imported them."""
    scope = sys._getframe(2).f_globals
    modules = {
        name: value
        for name, value in scope.items()
        if isinstance(value, ModuleType)
        and name.isidentifier()
        and not name.startswith("__")
        and identity(value.__name__) != "konfig"
    }
    scope.update({name: Name(module.__name__) for name, module in modules.items()})
    try:
        yield
    finally:
        scope.update({name: modules[name] for name in modules if isinstance(scope.get(name), Name)})


@contextlib.contextmanager
def explaining_kauldron() -> Iterator[None]:
    """Says what to do if a module of Kauldron's, or one of ours by its name, is not found."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) == "kauldron_lite":
            message = f"{error}. See docs/from-kauldron.md for what to import."
        elif package in ("kauldron", "xmanager"):
            message = str(error) if ALIASES else f"{error}. {HOW_TO_ALIAS}"
        else:
            raise
        raise UserError(message).with_traceback(error.__traceback__) from None


@explaining_kauldron()
def import_name(qualname: str) -> Any:
    """The real object that `module:attribute` names."""
    module, _, attributes = qualname.partition(":")
    if module.partition(".")[0] == "kauldron":
        importlib.import_module(module)
    if (found := _import_if_present(module)) is None:
        raise UserError(f"There is no module {module!r} to import {short_name(qualname)} from.")
    for name in filter(None, attributes.split(".")):
        try:
            found = getattr(found, name)
        except AttributeError as error:
            owner = found
            is_package = isinstance(owner, ModuleType) and hasattr(owner, "__path__")
            found = _import_if_present(f"{owner.__name__}.{name}") if is_package else None
            if found is None:
                raise UserError(_no_attribute(qualname, owner, name, error)) from None
        if isinstance(found, Name) and module == "__main__":
            raise UserError(
                f"`from __main__ import {name}` has put a config proxy where {name} was. Define it "
                f"again, and write `import __main__ as notebook` and `notebook.{name}`."
            )
    return found


def _import_if_present(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # It is there, but something that it imports is not.
        return None


def _no_attribute(qualname: str, owner: Any, name: str, error: AttributeError) -> str:
    if "has no attribute" not in str(error):
        return str(error)  # The module explains itself.
    public = (choice for choice in dir(owner) if not choice.startswith("_"))
    return f"There is no {name!r} in {short_name(qualname)}. {suggest(name, public)}"


def _register_trainer_defaults() -> None:
    """These fields exist from the start, so that `cfg.evals["test"] = ...` works at once."""
    train = Name("kauldron_lite.kd:train")
    fields = {
        "workdir": placeholder(str),
        "evals": {},
        "schedules": {},
        "callbacks": {},
        "setup": train.Setup(),
        "xm_job": Name("kauldron_lite.kxm:Job")(),
    }
    register_default_values(train.Trainer(**fields))
    register_default_values(train.Trainer.eval_only(**fields, aux={"workdir": required(str)}))


_register_trainer_defaults()
