"""Errors that name a user's mistake and the nearest valid choice."""

import contextlib
import difflib
import importlib
import importlib.metadata
import math
import numbers
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, NoReturn

_MAX_LISTED = 12
WINDOWS_DEVICE = r"(?i:aux|con|nul|prn|com\d|lpt\d)"


class UserError(ValueError):
    """A mistake in a config, a file or a command. The command line shows it with no traceback."""


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    """Names `place` in any error: before a user's mistake, or as a note under a traceback."""
    try:
        yield
    except UserError as error:
        error.args = (f"{place}: {error.args[0]}", *error.args[1:])
        raise
    except Exception as error:
        error.add_note(f"Raised in {place}.")
        raise


def suggest(name: object, choices: Iterable[object]) -> str:
    """A sentence that offers the choices nearest to `name`, or else lists some.

    >>> suggest("lrr", ["lr", "width"])
    "Did you mean 'lr'?"
    >>> suggest("depth", ["lr", "seed"])
    "The choices are 'lr', 'seed'."
    """
    names = sorted({str(choice) for choice in choices})
    if near := difflib.get_close_matches(str(name), names):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "There is nothing to choose from."
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return f"The choices are {', '.join(map(repr, names[:_MAX_LISTED]))}{more}."


def brief(value: Any, limit: int = 80) -> str:
    """The start of a value's `repr`, on one line and without addresses."""
    text = re.sub(r"\s+", " ", re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)))
    return text if len(text) <= limit else f"{text[:limit]}…"


def require_kind(place: str, value: Any, kind: Any, example: str) -> None:
    """Refuses anything but an instance of `kind`, which `example` describes to the user."""
    if not isinstance(value, kind):
        raise UserError(f"{place} must be {example}, not {brief(value)}.")


def require_choice(place: str, value: Any, choices: Collection[Any]) -> None:
    """Refuses anything but one of a few values."""
    if value not in list(choices):  # A dict would ask the value for a hash.
        raise UserError(f"{place} must be {' or '.join(map(repr, choices))}, not {brief(value)}.")


def require_count(place: str, value: Any, *, least: int = 1) -> None:
    """Refuses anything but a whole number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UserError(f"{place} must be a whole number of {least} or more, not {value!r}.")


def require_optional_counts(owner: Any, *fields: str, least: int = 1) -> None:
    """Refuses each field of `owner` that is neither None nor a whole number of `least` or more."""
    for field in fields:
        if (value := getattr(owner, field)) is not None:
            require_count(f"{type(owner).__name__}.{field}", value, least=least)


def require_positive(place: str, value: Any, *, or_zero: bool = False) -> None:
    """Refuses anything but a finite number above 0, or with `or_zero` also 0."""
    is_array = getattr(value, "shape", None) == () and value.dtype.kind in "iuf"
    is_number = is_array or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not (is_number and (0 < value < math.inf or (or_zero and value == 0))):
        kind = "a number of 0 or more" if or_zero else "a positive number"
        raise UserError(f"{place} must be {kind}, not {brief(value)}.")


def require_within(place: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Refuses a number outside these bounds, NaN included, and text in the place of a number.

    Anything else passes: None, a traced value, or a config's reference that is yet to be resolved.
    """
    is_number = isinstance(value, numbers.Real)
    if isinstance(value, str) or (is_number and not low <= value <= high):
        bounds = f" of {low} or more" if high == math.inf else f" from {low} to {high}"
        kind = "a number" + bounds * (low > -math.inf)
        raise UserError(f"{place} must be {kind}, not {brief(value)}.")


def require_sizes(owner: Any, *fields: str, least: int = 1) -> None:
    """Refuses a field, or an item of a list or dict in it, that is a number but no such count."""
    for field in fields:
        value, place = getattr(owner, field), f"{type(owner).__name__}.{field}"
        value = list(value.values()) if isinstance(value, Mapping) else value
        is_list = isinstance(value, list | tuple)
        for size in value if is_list else [value]:
            if isinstance(size, numbers.Number | str):
                require_count(f"Each of {place}" if is_list else place, size, least=least)


def require_folder_name(kind: str, name: Any) -> None:
    """Refuses a name that could not be one folder inside the workdir."""
    if not (isinstance(name, str) and re.fullmatch(r"\w([\w.\-]{0,98}[\w\-])?", name)):
        raise UserError(
            f"{name!r} cannot name {kind}. Use up to 100 letters, digits, '_', '-' and '.', "
            "with a letter or digit first and no '.' last."
        )
    if sys.platform == "win32" and re.fullmatch(WINDOWS_DEVICE, name.partition(".")[0]):
        raise UserError(f"{name!r} cannot name {kind}: Windows keeps that name for a device.")


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # Where ours is not installed, pip would look for that name among strangers' packages.
        is_installed = any(importlib.metadata.distributions(name="kauldron-lite"))
        source = "kauldron-lite" if is_installed else "path/to/clone"
        raise UserError(
            f"This needs the package {error.name!r}. Run: pip install '{source}[{extra}]'"
        ) from error


def explain_missing_names(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a public package: it offers near names and the migration page."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(
            f"{module} has no {name!r}. {suggest(name, sys.modules[module].__all__)} "
            "If Kauldron has it, see docs/from-kauldron.md."
        )

    return missing
